"""How `Choice` and its methods validate and align their arguments."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import Choice, ModelError
from pytest import approx

SAID = pd.Series(["all", "all", "all", "some"])


@pytest.mark.parametrize(
    "weights",
    [
        SAID.value_counts(),
        SAID.to_frame().value_counts(),
        SAID.astype("category").value_counts(),
        pd.DataFrame({"all": [3, 6], "some": [1, 2]}),
        xr.DataArray([3, 1], {"word": ["all", "some"]}),
    ],
)
def test_labelled_weights_are_aligned_with_values(kind, weights):
    values = kind(["some", "all"])
    for choice in (Choice(values, weights), Choice(values, logits=np.log(weights))):
        np.testing.assert_allclose(choice.prob("some"), 0.25)


def test_numeric_value_counts_are_aligned_with_values(kind):
    assert Choice(kind([0, 1]), pd.Series([1, 1, 1, 0]).value_counts()).prob(0) == approx(0.25)


def test_row_labels_do_not_reorder_weights():
    table = pd.DataFrame({"x": [0, 1, 2], "w": [1, 2, 5]}, index=[2, 0, 1])
    assert Choice(table.x, table.w).prob(2) == Choice([5, 6, 7], table.w).prob(7) == approx(5 / 8)
    assert Choice([1, 0], pd.Series([1, 3], name="weight")).prob(1) == approx(0.25)


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        (["some", "none"], SAID.value_counts()),
        ([0, 1], pd.Series([1, 3], index=[1, 0])),
        ([1, 2], pd.Series([3, 3, 1]).value_counts()),
        (pd.Series(["a", "b"]), pd.Series([3, 1]).sort_values()),
        (pd.Series(["a", "b"], index=["x", "y"]), pd.Series([3, 1], index=["y", "x"])),
        (pd.Series(["a", "b"]).iloc[::-1], pd.Series([3, 1])),
    ],
)
def test_ambiguous_labels_raise(values, weights):
    with pytest.raises(ModelError, match="by label"):
        Choice(values, weights)


def test_infinite_iterator_raises():
    with pytest.raises(ModelError, match="more than"):
        Choice(itertools.count())
    assert len(Choice(itertools.product([0, 1], repeat=3)).values) == 8


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_lapse_rate_gradient_is_correct_at_both_bounds(rate):
    def prob(rate, p):
        return Choice(["a", "b", "c"], [p, 1 - p, 0]).with_lapse(rate).prob("a")

    assert jax.grad(prob, (0, 1))(rate, 0.4) == approx((1 / 3 - 0.4, 1 - rate))
