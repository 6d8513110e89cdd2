"""Responses are aligned with rows, and parameters with their labels."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import (
    Choice,
    ModelError,
    encode_labels,
    fit,
    infer,
    inner_posterior,
    optimize,
    per,
    predictions,
)
from numpyro import factor, sample
from pytest import approx
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit
from scipy.stats import binom

with warnings.catch_warnings(action="ignore"):
    import arviz as az

rng = np.random.default_rng(0)
TRIALS = pd.DataFrame({"x": rng.choice([-1.0, 0.5, 2.0], 60), "who": [1, 2, 3] * 20})
TRIALS["said"] = np.where(rng.random(60) < expit(1.5 * TRIALS["x"]), "a", "b")
SIGNED = TRIALS["x"] * np.where(TRIALS["said"] == "a", 1, -1)
ALPHA = minimize_scalar(lambda alpha: -log_expit(alpha * SIGNED).sum()).x
SORTED, SHUFFLED = TRIALS.sort_values("x"), TRIALS.sample(frac=1, random_state=0)
CROSSTAB = pd.crosstab(TRIALS["x"], TRIALS["said"])


@infer
def speaker(x, alpha, who=None):
    word = sample("word", Choice(["a", "b"]))
    factor("utility", alpha * x * (word == "a"))
    return word


def estimate_alpha(rows, responses, counts=False):
    def analysis():
        speakers = speaker.over(rows, alpha=sample("alpha", dist.Normal(0, 5)))
        sample("said", speakers.counts() if counts else speakers, obs=responses)

    return optimize(analysis, use_priors=False, starts=1).params["alpha"]


@pytest.mark.parametrize(
    ("rows", "responses", "counts"),
    [
        (SORTED[["x"]], SHUFFLED["said"], False),
        (SORTED[["x"]], list(SORTED["said"]), False),
        (TRIALS[["x"]].drop_duplicates(), CROSSTAB, True),
        ({"x": [2.0, -1.0, 0.5]}, CROSSTAB.rename_axis("size"), True),
        ({"x": [2.0, -1.0, 0.5]}, dict(CROSSTAB.items()), True),
        (
            TRIALS[["x", "who"]].drop_duplicates(),
            pd.crosstab([TRIALS["who"], TRIALS["x"]], TRIALS["said"]),
            True,
        ),
    ],
)
def test_responses_are_aligned_by_unambiguous_labels(rows, responses, counts):
    assert estimate_alpha(rows, responses, counts) == approx(ALPHA, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "responses", "counts", "message"),
    [
        (TRIALS[["x"]], TRIALS[["said"]], False, r"shape \(60, 1\)"),
        (TRIALS[["x"]], "a", False, r"shape \(\)"),
        ({"x": [1.0, 2.0]}, {"a": 3, "b": 4}, True, "one value for each row"),
        (SORTED[["x"]], TRIALS["said"], False, "has the labels"),
        (SORTED[["x"]], pd.Series(list(TRIALS["said"])), False, "has the labels"),
        (TRIALS[["x"]][30:], TRIALS["said"][:30], False, "has the labels"),
        ({"x": SORTED["x"], "who": TRIALS["who"]}, SORTED["said"], False, "Column 'who'.*has the labels"),
        ({"x": [2.0, -1.0, 0.7]}, CROSSTAB, True, "has the labels"),
        ({"x": CROSSTAB.index}, CROSSTAB.assign(a=[1, -2, 3]), True, "-2 in row 0.5"),
    ],
)
def test_misaligned_responses_raise(rows, responses, counts, message):
    with pytest.raises(ModelError, match=message):
        estimate_alpha(rows, responses, counts)


def test_a_wide_table_has_a_column_for_each_row():
    wide = pd.DataFrame({-1.0: list("abbb"), 1.0: list("aaab")})
    assert estimate_alpha({"x": [1.0, -1.0]}, wide) == approx(np.log(3))


def test_observations_are_not_broadcast_against_the_distribution():
    def analysis():
        sample("y", dist.Normal(sample("b", dist.Normal()) * TRIALS["x"].to_numpy()), obs=TRIALS[["who"]])

    with pytest.raises(ModelError, match=r"shape \(60, 1\)"):
        optimize(analysis)


def test_queries_rates_and_totals_are_aligned_by_label_outside_a_fit():
    speakers, expected = speaker.over(SORTED[["x"]], alpha=1.0), expit(SIGNED[SORTED.index].to_numpy())
    np.testing.assert_allclose(speakers.prob(SHUFFLED[["said"]]), expected)
    rate = SORTED["who"].to_numpy() / 10
    lapsing = speakers.with_lapse(SHUFFLED["who"] / 10)
    np.testing.assert_allclose(lapsing.prob(SORTED["said"]), (1 - rate) * expected + rate / 2)
    with pytest.raises(ModelError, match="has the labels"):
        speakers.log_prob(TRIALS["said"])
    totals, x = CROSSTAB.sum(axis=1), [2.0, -1.0, 0.5]
    actual = speaker.over({"x": x}, alpha=1.0).counts(totals).log_prob(CROSSTAB)
    np.testing.assert_allclose(actual, binom.logpmf(CROSSTAB["a"][x], totals[x], expit(x)))


@pytest.mark.parametrize("changed", [lambda x: x, jnp.exp])
def test_per_must_have_the_order_of_the_rows(changed):
    def analysis():
        alpha = changed(per(SORTED["who"], "alpha", dist.Normal()))
        sample("said", speaker.over({"x": TRIALS["x"], "alpha": alpha}), obs=TRIALS["said"])

    with pytest.raises(ModelError, match="has the labels"):
        optimize(analysis)


def test_column_as_keyword_raises_but_shared_array_of_equal_length_is_accepted():
    column = TRIALS["who"].to_numpy() / 2

    def keyword(x):
        return speaker.over(TRIALS[["x"]], alpha=x)

    for call in (keyword, jax.jit(keyword)):
        with pytest.raises(ModelError, match=r"keyword 'alpha'.*Make it a column"):
            call(column)
    with pytest.raises(ModelError, match="keyword 'alpha'"):
        keyword(TRIALS[["who"]])
    weights = jnp.array([1.0, 3.0])
    for weigh in (lambda w, n: w[n], lambda w, n: (w * np.eye(2)[n]).sum()):
        model = infer(lambda n, w, weigh=weigh: sample("x", Choice(["a", "b"], [weigh(w, n), 1])))
        assert jax.jit(lambda w, model=model: model.over({"n": [0, 1]}, w=w).prob("a"))(
            weights
        ).tolist() == approx([0.5, 0.75])


def by_person(trials):
    speakers = speaker.over({"x": trials["x"], "alpha": per(trials["who"], "alpha", dist.Normal(0, 3))})
    sample("said", speakers, obs=trials["said"])
    return speakers


MIXED = SORTED.assign(who=SORTED["who"].map({1: 1, 2: 2, 3: "pilot"}))
SINGLE_TRIAL = pd.DataFrame({"x": [1.0], "who": [2.0], "said": ["a"]}, ["new"])


@pytest.fixture(scope="module")
def posterior():
    groups = MIXED["who"].loc[SHUFFLED.index]
    return fit(by_person, MIXED, draws=400, warmup=200, chains=1, progress=False, leave_out=groups)


@pytest.mark.slow
def test_leave_out_is_aligned_by_label(posterior):
    alpha = posterior["posterior"]["alpha"].sel(who="2").to_numpy()
    expected = log_expit(alpha[..., None] * SIGNED[TRIALS["who"] == 2].to_numpy()).sum(-1)
    np.testing.assert_allclose(posterior["log_likelihood"]["said"].sel(who="2"), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parameters_are_matched_by_label_after_saving_and_slicing(posterior, tmp_path):
    posterior.to_netcdf(tmp_path / "fit.nc")
    saved = az.from_netcdf(tmp_path / "fit.nc")
    expected = log_expit(posterior["posterior"]["alpha"].sel(who="2").to_numpy().ravel())
    extracted = az.extract(saved, keep_dataset=True)
    for part in (saved, saved.sel(chain=0), saved.sel(who=["pilot", "2"]), extracted):
        np.testing.assert_allclose(
            predictions(by_person, part, SINGLE_TRIAL, draws=None)["log_prob"], expected
        )
    with pytest.raises(ModelError, match="only some of the labels"):
        predictions(by_person, saved.sel(who=["1"]), SINGLE_TRIAL)
    with pytest.raises(ModelError, match="dropped"):
        predictions(by_person, extracted.drop_vars("alpha"), SINGLE_TRIAL)


@pytest.mark.slow
def test_numpyro_posterior_requires_the_fitted_labels():
    sampler = numpyro.infer.NUTS(encode_labels(by_person))
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=10, num_samples=10, progress_bar=False)
    mcmc.run(jax.random.key(0), TRIALS)
    data, alpha = az.from_numpyro(mcmc), mcmc.get_samples()["alpha"]
    table = predictions(by_person, data, TRIALS)
    np.testing.assert_allclose(table.query("row == 0")["log_prob"], log_expit(alpha[:, 0] * SIGNED[0]))
    for trials in (SINGLE_TRIAL, TRIALS.assign(who=TRIALS["who"] + 1)):
        with pytest.raises(ModelError, match="does not say whose"):
            predictions(by_person, data, trials)
    data = az.from_numpyro(mcmc, dims={"alpha": ["who"]}, coords={"who": [1, 2, 3]})
    np.testing.assert_allclose(predictions(by_person, data, SINGLE_TRIAL)["log_prob"], log_expit(alpha[:, 1]))


@pytest.mark.slow
def test_result_tables_include_row_labels(posterior):
    trials = MIXED.head(3).assign(x=1.0)
    table = inner_posterior(by_person, posterior, trials, draws=2).query("value == 'a' and draw == 0")
    assert list(table["row"]) == list(trials.index) and list(table["who"]) == list(trials["who"])
    assert list(predictions(by_person, posterior, trials.assign(said="a"), draws=1)["row"]) == list(
        trials.index
    )
    assert list(speaker.over({"x": [1.0, 1.0]}, alpha=1.0).to_frame()["row"]) == [0, 0, 1, 1]


def test_crosstab_with_other_index_names_is_not_misaligned():
    model = infer(lambda x, y=0: numpyro.sample("said", Choice(["a", "b"], [1, 1 + 2 * (x in (2, "p"))])))
    counts = pd.DataFrame({"a": [1, 1, 0], "b": [0, 0, 1]}, pd.Index([0, 1, 2], name="state"))
    actual = model.over(pd.DataFrame({"x": [2, 0, 1]})).counts().log_prob(counts)
    np.testing.assert_allclose(np.exp(actual), [0.75, 0.5, 0.5])
    both = pd.MultiIndex.from_tuples([("p", "q"), ("q", "p")], names=["Y", "X"])
    with pytest.raises(ModelError, match="has the labels"):
        model.over({"x": ["p", "q"], "y": ["q", "p"]}).counts().log_prob(counts[:2].set_axis(both))
