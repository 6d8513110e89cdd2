"""Queries with invalid fields, `Choice.best` on tiny utilities, and batches above `limits.elements`."""

from collections import namedtuple

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, LimitError, ModelError, infer, limits
from numpyro import factor, sample

Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "query",
    [
        {"color": "red", "size": {"width": 1}},
        {"colour": "red"},
        "red",
        {"colour": "red", "size": {"with": 1}},
    ],
)
def test_query_with_wrong_fields_raises(pick, query):
    joint = infer(
        lambda: {"colour": sample("colour", Choice(["red"])), "size": {"width": pick("x", [1, 2])}}
    )()
    assert joint.prob({"size": {"width": 1}, "colour": "red"}) == pytest.approx(0.5)
    assert joint.prob({"size": {"width": 1}, "colour": "blue"}) == 0
    for method in (joint.prob, joint.log_prob):
        with pytest.raises(ModelError, match="with the fields"):
            method(query)


def test_fields_are_checked_for_named_tuples_and_densities():
    assert Choice([Point(1, 2)]).prob((1, 2)) == 1
    with pytest.raises(ModelError, match="with the fields"):
        Choice([Point(1, 2)]).prob({"x": 1, "y": 2})
    with pytest.raises(ModelError, match="with the fields"):
        infer(lambda: {"height": sample("height", dist.Normal())})().log_prob({"hieght": 0.0})


def test_values_with_varying_fields_accept_any_query():
    assert Choice([{"a": 1}, {"b": 1}]).prob({"c": 1}) == 0


@pytest.mark.parametrize("likelihood", [0.5**40, 0.5**60, 0.3**31, 1e-300])
def test_best_prefers_a_small_likelihood_to_zero(kind, likelihood):
    assert Choice.best(kind([0, 1]), [0.0, likelihood]).prob(1) == 1
    assert Choice.best(kind([0, 1]), lambda x: x * likelihood).prob(1) == 1
    assert jax.jit(lambda x: Choice.best(kind([0, 1]), [0.0, x]).prob(1))(likelihood) == 1


@pytest.mark.parametrize("utilities", [[0, 0.1 + 0.2 - 0.3], [0, 100.1 + 200.2 - 300.3]])
def test_best_ties_zero_with_a_cancellation_error(utilities):
    assert Choice.best(["a", "b"], utilities).probs.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_rows_do_not_count_toward_the_element_limit(monkeypatch, repeat_count):
    @infer
    def guesser(target, size):
        guess = sample("guess", Choice(np.arange(float(size))))
        factor("accuracy", -((guess - target) ** 2))
        return guess

    monkeypatch.setattr(limits, "elements", 1000)
    targets = np.tile(np.arange(20.0, 80.0), repeat_count)
    np.testing.assert_allclose(guesser.over({"target": targets}, size=100).mean, targets)
    with pytest.raises(LimitError):
        guesser.over({"target": targets}, size=2000)
