"""An inexact result that a model reads as an argument or a global counts as if the model had computed it."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require
from numpyro import factor, sample


@infer(samples=200)
def count_heads():
    return sum(sample(None, Choice([0, 1])) for _ in range(14))


@pytest.fixture(scope="module")
def heads():
    return count_heads()


def weigh_options(utility):
    option = sample("option", Choice([0, 1]))
    factor("utility", 5 * option * utility)
    return option


USES = {
    "sample": lambda result: sample("heads", result) > 7,
    "observe": lambda result: sample("heads", result, obs=5 + sample("extra", Choice([0, 2]))),
    "mean": lambda result: weigh_options(result.mean - 7),
    "probs": lambda result: weigh_options(result.probs.max() - 0.2),
    "marginal": lambda result: sample("parity", result.marginal(lambda count: count % 2)),
    "nested": lambda result: weigh_options(infer(lambda: sample("heads", result))().mean - 7),
}


@pytest.mark.parametrize("name", USES)
def test_error_equals_that_of_a_nested_call(heads, name):
    use = USES[name]
    expected = infer(lambda: use(count_heads()))()
    for actual in (infer(use)(heads), infer(lambda: use(heads))()):
        assert actual.probs.tolist() == pytest.approx(expected.probs.tolist())
        assert 0 < float(actual.error) == pytest.approx(float(expected.error))
        assert actual.effective_sample_size == heads.effective_sample_size


def test_relay_has_the_error_of_its_input(heads):
    relay = infer(lambda prior: sample("heads", prior))
    assert relay(relay(pickle.loads(pickle.dumps(heads)))).error == pytest.approx(float(heads.error))
    assert relay.over({"prior": [heads, Choice([0])]}).error.tolist() == pytest.approx(
        [float(heads.error), 0]
    )


def test_unused_result_leaves_a_model_exact(heads):
    assert infer(lambda is_used: heads.mean if is_used else 0)(False).error == 0


def test_value_that_was_never_drawn_is_not_impossible(heads):
    relay = infer(lambda: sample("heads", heads))
    assert relay().prob(14) == 0
    for query in (infer(lambda: sample("heads", relay(), obs=14)), lambda: relay().log_prob(14)):
        with pytest.raises(ModelError, match="never drawn"):
            query()
    with pytest.raises(ModelError, match="options="):
        relay().with_lapse(0.1)


def test_unknown_error_stays_unknown(heads):
    relay = infer(lambda prior: sample("heads", prior))
    assert np.isnan(relay(jax.jit(relay)(heads)).error)


def test_error_of_an_integral_passes_to_the_caller():
    @infer(tolerance=1e-3)
    def is_positive():
        x = sample("x", dist.Beta(0.5, 2.5))
        require(x < 0.9)
        return x > 0.1

    result = is_positive()
    assert 0 < result.error == infer(lambda: sample("sign", result))().error
