"""Labelled data are never paired with labelled rows by position."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, fit, infer, optimize, plot_predictions, predictions
from numpyro import factor, handlers, sample
from pytest import approx
from scipy.special import expit

TRIALS = pd.DataFrame({"x": [-2.0, 0.0, 2.0], "who": ["b", "a", "b"], "said": list("baa")}, [10, 11, 12])
TRIALS["answer"] = 3 * expit(TRIALS["x"])
REVERSED = TRIALS[::-1]


@infer
def chooser(x, who=None):
    option = sample("option", Choice(["a", "b"]))
    factor("utility", x * (option == "a"))
    return option


def observe_slider(rows, answers):
    gain = sample("gain", dist.Normal(0, 10))
    sample("answer", dist.Normal(gain * chooser.over(rows).prob("a"), 1), obs=answers)


def observe_positions(rows, answers):
    belief, positions = sample("gain", dist.Normal()) * chooser.over(rows).prob("a"), np.arange(4)
    sample("answer", Choice(positions, logits=-((positions - belief[:, None]) ** 2)), obs=answers.round())


@pytest.mark.parametrize("model", [observe_slider, observe_positions])
@pytest.mark.parametrize(
    ("rows", "answers"),
    [
        (REVERSED[["x"]], TRIALS["answer"]),
        (REVERSED[["x"]], TRIALS["answer"].to_xarray()),
        ({"x": [2.0, 0.0, -2.0]}, TRIALS.groupby("x")["answer"].mean()),
    ],
)
def test_a_site_without_row_labels_refuses_reordered_data(model, rows, answers):
    with pytest.raises(ModelError, match="'answer' has the labels"):
        optimize(model, rows, answers)


@pytest.mark.parametrize("answers", [REVERSED["answer"], list(REVERSED["answer"])])
def test_a_site_without_row_labels_accepts_data_in_row_order(answers):
    assert optimize(observe_slider, REVERSED[["x"]], answers, use_priors=False).params["gain"] == approx(3)


def test_groups_and_conditions_must_have_the_order_of_the_rows():
    arguments = REVERSED[["x"]], REVERSED["answer"].to_numpy()
    with pytest.raises(ModelError, match="leave_out has the labels"):
        fit(observe_slider, *arguments, leave_out=TRIALS["who"])
    with pytest.raises(ModelError, match="by has the labels"):
        plot_predictions(observe_slider, {"gain": 3}, *arguments, by=TRIALS["who"])


def test_labels_that_identify_no_row_are_refused():
    counts = pd.crosstab(TRIALS["who"], TRIALS["said"])
    with pytest.raises(ModelError, match="do not identify them"):
        chooser.over({"x": [0.0, 2.0]}).counts().log_prob(counts)
    rates = pd.Series({"a": 0.0, "b": 1.0})
    for column in (rates[TRIALS["who"]], pd.Series([1.0, 0.0, 1.0], name="rate")):
        with pytest.raises(ModelError, match="has the labels"):
            chooser.over(TRIALS[["x"]]).with_lapse(column)
    assert chooser.over(TRIALS[["x", "who"]]).with_lapse(rates[TRIALS["who"]]).prob("a") == approx(0.5)


def test_xarray_data_are_aligned_by_coordinates():
    probs = chooser.over(REVERSED[["x"]]).prob(TRIALS["said"].to_xarray())
    assert probs == approx(expit([2, 0, 2]))


def test_predictions_for_a_reordered_design_keep_their_row_labels():
    def model():
        sample("said", chooser.over(50 * REVERSED[["x"]] + 50), obs=TRIALS.assign(said=None)["said"])

    table = predictions(model, None, draws=1)
    assert table.set_index("row")["value"].to_dict() == {10: "b", 11: "a", 12: "a"}


def test_reordered_rows_raise_in_mixtures_and_scaled_sites():
    def observe_mixture():
        weights = dist.Categorical(jnp.broadcast_to(sample("p", dist.Dirichlet(np.ones(2))), (3, 2)))
        parts = [chooser.over(rows[["x"]]) for rows in (TRIALS, REVERSED)]
        sample("said", dist.MixtureGeneral(weights, parts), obs=list(TRIALS["said"]))

    def observe_weighted():
        choosers = chooser.over(REVERSED[["x"]]).with_lapse(sample("p", dist.Uniform()))
        with handlers.scale(scale=np.array([1.0, 2.0, 3.0])):
            sample("said", choosers, obs=TRIALS["said"])

    for model in (observe_mixture, observe_weighted):
        with pytest.raises(ModelError, match="has the labels"):
            optimize(model)


def test_rows_of_a_table_of_weights_pair_by_label():
    weights = pd.DataFrame([[3.0, 1.0], [1.0, 4.0]], index=["near", "far"], columns=["a", "b"])
    responses = pd.Series({"far": "b", "near": "a"})
    assert Choice(["a", "b"], weights).prob(responses).tolist() == pytest.approx([0.75, 0.8])


def test_a_site_without_row_labels_refuses_data_that_were_filtered_differently():
    with pytest.raises(ModelError, match=r"'answer' has the labels.*every earlier over"):
        optimize(observe_slider, TRIALS[["x"]][1:], TRIALS["answer"][:2])


def observe_with_columns(rows, mask, scale):
    choosers = chooser.over(rows[["x"]])
    with handlers.mask(mask=mask), handlers.scale(scale=scale):
        sample("said", choosers, obs=rows["said"])
    sample("heads", dist.Bernoulli(sample("q", dist.Beta(2, 2))), obs=1)


@pytest.mark.slow
def test_a_mask_and_a_scale_may_be_columns():
    estimate = optimize(observe_with_columns, REVERSED, REVERSED["x"] != 0, REVERSED["x"] + 3)
    assert estimate.log_likelihood == approx((5 + 1) * np.log(expit(2)) + np.log(2 / 3))


@pytest.mark.parametrize(("mask", "scale"), [(TRIALS["x"] > 0, 1.0), (True, TRIALS["x"] + 3)])
def test_a_reordered_mask_or_scale_is_refused(mask, scale):
    with pytest.raises(ModelError, match=r"column 'x' in the mask, scale or parameters.*has the labels"):
        optimize(observe_with_columns, REVERSED, mask, scale)


def test_parameters_may_be_columns_in_the_order_of_the_data():
    def model(totals, heads):
        sample("heads", dist.Binomial(totals, sample("p", dist.Uniform())), obs=heads)

    totals, heads = pd.Series({"a": 4, "b": 6}), pd.Series({"a": 1, "b": 2})
    assert optimize(model, totals, heads).params["p"] == approx(0.3)
    with pytest.raises(ModelError, match="has the labels"):
        optimize(model, totals[::-1], heads)


def test_series_passed_to_jax_raises_and_suggests_to_numpy():
    def model():
        mean = sample("gain", dist.Normal()) * jnp.exp(TRIALS["x"])
        sample("answer", dist.Normal(mean), obs=TRIALS["answer"])

    with pytest.raises(ModelError, match="to_numpy"):
        optimize(model)
