"""Floats that differ only by rounding are one value, and no others are."""

import math

import jax
import numpy as np
import pytest
from gricean.inference import Choice, infer
from numpyro import sample
from pytest import approx
from quick_jit import quick_jit

FORMS = {"bare": lambda x: x, "tuple": lambda x: (x, "p"), "dict": lambda x: {"total": x, "unit": "p"}}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("last", "total"), [(0.3, 0.3), (-0.3, 0)])
def test_sums_that_round_differently_are_one_value(pick, form, last, total):
    @infer
    def model(coins):
        return form(sum(coin * pick(str(i), [0, 1]) for i, coin in enumerate(coins)))

    def queries(coins):
        return (
            model(coins).prob(form(total)),
            model(coins).prob(form(0.1 + 0.2 + total - 0.3)),
            model(coins).entropy(),
        )

    coins, expected = [0.1, 0.2, last], (0.25, 0.25, 2.75 * math.log(2))
    assert len(model(coins).values) == 7 and form(total) in model(coins).values
    assert queries(coins) == approx(expected) and quick_jit(queries)(coins) == approx(expected)


def test_marginals_vectors_and_rows_merge_rounding_differences():
    joint = Choice([{"x": 0.1 + 0.2, "y": "a"}, {"x": 0.3, "y": "b"}])
    assert joint.marginal("x").values == [0.3]
    vectors = Choice(np.array([[0.1 + 0.2, 1], [0.3, 1], [0.5, 1]]))
    assert vectors.prob(np.array([0.1 * 3, 1])) == approx(2 / 3)
    assert jax.jit(vectors.prob)(np.array([0.1 * 3, 1])) == approx(2 / 3)
    rows = Choice.from_rows([[0.3, 0.1 + 0.2], [0.1 + 0.2, 1]], np.zeros((2, 2)))
    assert rows.prob(0.3).tolist() == approx([1, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        [1e-300, 2e-300, 0],
        [0, 1e-16, 1e-15, 1],
        [0, 1e-20, 1],
        [0, *0.5 ** np.arange(70)],
        [0, math.exp(-30), math.exp(-40), 1],
        [1e15, 1e15 + 1, 0.5],
        [1.7e9, 1.7e9 + 0.001],
        [1, 1 - 2**-20, 1 + 1e-10],
    ],
)
def test_distinct_floats_are_not_merged(kind, values):
    choice = infer(lambda: sample("x", Choice(kind(values))))()
    assert len(choice.values) == len(values)
    for probs in (choice.prob(np.array(values)), quick_jit(choice.prob)(np.array(values))):
        np.testing.assert_allclose(probs, 1 / len(values))


@pytest.mark.parametrize("large", [1e6, 1e18, 1e300])
def test_number_outside_the_rounding_tolerance_has_probability_zero(kind, large):
    choice, absent_values = (
        Choice(kind([0, 1.0, large])),
        np.array([0.5, 1e-7, 1e-30, 1.000001, large * 1.000001]),
    )
    assert (
        not any(map(choice.prob, absent_values))
        and not choice.prob(absent_values).any()
        and not jax.jit(choice.prob)(absent_values).any()
    )


def test_float32_grid_values_match_queries_after_inference():
    grid = np.linspace(-1, 1, 21, dtype=np.float32)
    result = infer(lambda: sample("x", Choice(grid)))()
    assert [result.prob(x) for x in (0.1, 0.7, grid[3], 0.15)] == approx([1 / 21] * 3 + [0])
