"""The default options of `with_lapse` on a model whose executions are truncated."""

import math

import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require
from numpyro import sample


def count_failures(count=0):
    return count if sample(f"success {count}", dist.Bernoulli(0.5)) else count_failures(count + 1)


def sample_small_count():
    """The result is exact, but the rejected executions have infinitely many values."""
    count = sample("count", dist.Geometric(0.5))
    require(count < 4)
    return int(count)


def score_directly(model, value, **arguments):
    return model().with_lapse(0.1, **arguments).prob(value)


def score_in_caller(model, value, **arguments):
    return infer(lambda: sample("response", model().with_lapse(0.1, **arguments)))().prob(value)


def count_slowly():
    """No feasible depth tells these values from those of a constant."""
    return count_failures() // 10_000


def relay_count():
    return sample("count", infer(count_slowly)())


def relay_batch():
    return sample("counts", infer(lambda offset: count_slowly() + offset).over({"offset": [0]})).sum()


@pytest.mark.parametrize("score", [score_directly, score_in_caller])
@pytest.mark.parametrize(
    "function",
    [
        count_failures,
        sample_small_count,
        lambda: count_failures() // 20,
        count_slowly,
        relay_count,
        relay_batch,
    ],
)
def test_options_of_truncated_executions_are_required(function, score):
    with pytest.raises(ModelError, match=r"with_lapse.*infinitely many.*options="):
        score(infer(function), 1)


@pytest.mark.parametrize("score", [score_directly, score_in_caller])
def test_listed_options_are_accepted(score):
    assert score(infer(count_failures), 1, options=range(10)) == pytest.approx(0.9 / 4 + 0.1 / 10, abs=1e-5)


@pytest.mark.parametrize("score", [score_directly, score_in_caller])
@pytest.mark.parametrize("maximum", [2, 30])
def test_listed_options_may_exceed_the_converged_depth(maximum, score):
    model = infer(lambda: min(count_failures(), maximum))
    expected = 0.9 / 4 + 0.1 / (maximum + 1)
    assert score(model, 1, options=range(maximum + 1)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("score", [score_directly, score_in_caller])
def test_finite_model_that_scores_an_unbounded_one_has_default_options(score):
    @infer
    def guess_count():
        count = sample("count", Choice([0, 1, 2]))
        require(count < 2)
        sample("failures", infer(lambda: sample("failures", infer(count_failures)()))(), obs=count)
        return count

    assert score(guess_count, 1) == pytest.approx(0.9 / 3 + 0.1 / 3, abs=1e-5)


def test_options_may_depend_on_callers_unbounded_count():
    @infer
    def select_first(option_count):
        index = sample("index", Choice(range(option_count)))
        require(index == 0)
        return index

    @infer
    def guess_count():
        option_count = count_failures() + 1
        sample("response", select_first(option_count).with_lapse(1.0), obs=0)
        return option_count

    # The sum of 1 / (n 2^n) over the positive integers is log(2).
    assert guess_count().prob(1) == pytest.approx(0.5 / math.log(2), abs=1e-5)
