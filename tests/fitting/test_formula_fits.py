"""Fits with formulas: coordinates, saved coding, evidence and calibration. All data are simulated."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import (
    FitWarning,
    ModelError,
    fit,
    marginal_likelihood,
    optimize,
    predictions,
    recover,
    sample_linear_predictor,
)
from scipy import stats

with warnings.catch_warnings(action="ignore"):
    import arviz as az

pytestmark = pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning", "ignore::DeprecationWarning")

TRIALS = pd.MultiIndex.from_product(
    [["p1", "p2", "p3", "p4"], pd.Categorical(["yes/no", "open"], ["yes/no", "open"]), [1.0, 2.0, 6.0]],
    names=["participant", "task", "x"],
).to_frame(index=False)
TRIALS["rating"] = np.random.default_rng(0).normal(size=len(TRIALS)) + np.repeat([-1, 0, 1, 2], 6)
FORMULA = "mu ~ task + scale(x) + (1 + task | participant)"


def analysis(trials, formula=FORMULA):
    with numpyro.handlers.scope(prefix="study"):
        mean = sample_linear_predictor(formula, trials)
    with numpyro.plate("rows", len(trials)):
        numpyro.sample("rating", dist.Normal(mean), obs=trials["rating"])


@pytest.fixture(scope="module")
def saved_fit(tmp_path_factory):
    path = tmp_path_factory.mktemp("fits") / "fit.nc"
    fit(analysis, TRIALS, draws=1000, warmup=300, chains=2).to_netcdf(path)
    return az.from_netcdf(path)


@pytest.mark.slow
def test_saved_coordinates_are_readable(saved_fit):
    names = list(az.summary(saved_fit, kind="stats").index)
    assert names[:3] == [f"study.mu_coefficients[{term}]" for term in ("Intercept", "task[open]", "scale(x)")]
    assert "study.mu_participant_sd[task[open]]" in names
    assert "study.mu_participant_correlations[Intercept, task[open]]" in names
    assert "study.mu_participant_effects[p3, Intercept]" in names
    assert not [dim for dim in saved_fit["posterior"].dims if "_dim_" in dim]
    with warnings.catch_warnings(action="ignore"):
        assert az.loo(saved_fit).n_data_points == len(TRIALS)


def test_power_scaling_omits_the_standardized_effects(saved_fit):
    names = ("coefficients", "participant_sd", "participant_correlations")
    assert {*saved_fit["log_prior"].data_vars} == {f"study.mu_{name}" for name in names}


@pytest.mark.slow
def test_new_data_reuse_the_saved_coding(saved_fit):
    new_trials = pd.DataFrame({"participant": ["p3", "new"], "task": "open", "x": 10, "rating": 0.5})
    draws = saved_fit["posterior"].to_dataset()
    intercept, task, slope = draws["study.mu_coefficients"].to_numpy().reshape(-1, 3).T
    population_mean = intercept + task + slope * (10 - 3) / TRIALS["x"].std()
    effect = draws["study.mu_participant_effects"].sel(participant="p3").to_numpy().sum(-1).ravel()
    reordered = draws.isel(mu_term=[2, 0, 1], mu_participant_term=[1, 0])
    table = predictions(analysis, reordered, new_trials, draws=None)
    np.testing.assert_allclose(
        table.query("row == 0")["log_prob"], stats.norm.logpdf(0.5, population_mean + effect)
    )
    sd = draws["study.mu_participant_sd"].to_numpy().reshape(-1, 2)
    correlation = draws["study.mu_participant_correlations"].to_numpy().ravel()
    variance = 1 + (sd**2).sum(1) + 2 * correlation * sd.prod(1)
    residuals = (table.query("row == 1")["value"] - population_mean) / np.sqrt(variance)
    assert stats.kstest(residuals, "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("changes", "formula", "message"),
    [
        ({"task": "cloze"}, FORMULA, "'task' .* has 'cloze' in row 0 .* not among the fitted levels"),
        ({"x": "many"}, FORMULA, "'x' .* has 'many' in row 0"),
        ({}, "mu ~ task * scale(x) + (1 + task | participant)", "'study.mu_coefficients' was fitted for"),
    ],
)
def test_new_data_and_terms_that_the_fit_cannot_code_are_refused(saved_fit, changes, formula, message):
    with pytest.raises(ModelError, match=message):
        predictions(analysis, saved_fit, TRIALS.assign(**changes), formula)


@pytest.mark.slow
def test_marginal_likelihood_equals_an_integral_of_the_gaussian_marginal(saved_fit):
    is_open, x = (TRIALS["task"] == "open").to_numpy(), stats.zscore(TRIALS["x"].to_numpy(), ddof=1)
    fixed_covariance = 2.5**2 + np.outer(is_open, is_open) + np.outer(x, x) + np.eye(len(x))
    is_same = TRIALS["participant"].to_numpy()[:, None] == TRIALS["participant"].to_numpy()

    def compute_likelihood(quantiles):
        sd, slope_sd = stats.halfnorm.ppf(quantiles[:2])[..., None, None]
        correlation = stats.beta(2, 2, -1, 2).ppf(quantiles[2])[:, None, None]
        group_covariance = sd**2 + slope_sd**2 * np.outer(is_open, is_open)
        group_covariance += correlation * sd * slope_sd * np.add.outer(1.0 * is_open, is_open)
        covariance, ratings = fixed_covariance + is_same * group_covariance, TRIALS["rating"].to_numpy()
        quadratic = np.linalg.solve(covariance, ratings) @ ratings
        return np.exp(-(quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2)

    sampler = stats.qmc.Sobol(3, rng=0)
    expected = np.log(compute_likelihood(sampler.random(4096).T).mean())
    # As text, the factor would have another reference level without the fit's coding.
    evidence = marginal_likelihood(analysis, saved_fit, TRIALS.astype({"task": str}))
    assert abs(evidence.log_evidence - expected) < 4 * evidence.error < 0.3


@pytest.mark.slow
def test_recovery_from_a_fit_keeps_its_coding(saved_fit):
    design = TRIALS.astype({"task": str}).assign(rating=None)
    table = recover(analysis, design, params=saved_fit, runs=1, draws=20, warmup=20, chains=1)
    assert table["label"][:3].tolist() == ["Intercept", "task[open]", "scale(x)"]
    assert table["truth"].notna().all()


def test_maximum_likelihood_equals_least_squares():
    estimate = optimize(analysis, TRIALS, "mu ~ task + x", use_priors=False, starts=1)
    matrix = np.c_[np.ones(len(TRIALS)), TRIALS["task"] == "open", TRIALS["x"]]
    expected = pd.Series(np.linalg.lstsq(matrix, TRIALS["rating"])[0], ["Intercept", "task[open]", "x"])
    actual = estimate.params["study/mu_coefficients"]
    pd.testing.assert_series_equal(actual, expected, check_names=False, atol=1e-4)


@pytest.mark.slow
def test_an_estimate_keeps_its_coding_and_its_participants_on_new_data():
    formula = "mu ~ task + scale(x) + (1 + task || participant)"
    with pytest.warns(FitWarning, match="group effects .'study/mu_participant_z'."):
        estimate = optimize(analysis, TRIALS, formula, starts=1)
    intercept, task, slope = estimate.params["study/mu_coefficients"]
    effects = estimate.deterministic["study/mu_participant_effects"]
    assert [*effects.columns] == ["Intercept", "task[open]"] and abs(effects["Intercept"]).min() > 0.01
    # With their own coding, these rows would have another reference level, mean and standard deviation.
    rows = {"participant": ["p4", "p2"], "task": ["open", "yes/no"], "x": [10, 20], "rating": 0.5}
    expected = intercept + slope * (np.array([10, 20]) - 3) / TRIALS["x"].std()
    expected += [task + effects.loc["p4"].sum(), effects.loc["p2", "Intercept"]]
    table = predictions(analysis, {**estimate.params}, pd.DataFrame(rows), formula, draws=1)
    np.testing.assert_allclose(table["log_prob"], stats.norm.logpdf(0.5, expected))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        # Without the rows at x = 1, the intercept would silently be that of x = 2.
        ({"study/mu_coefficients": {"Intercept": 0, "x[2]": 1, "x[6]": 2}}, "not for .'Intercept', 'x.6.'."),
        ({"study/mu_participant_z": pd.DataFrame({"x": [0]}, ["p1"])}, "needs the columns .'Intercept'."),
    ],
)
def test_known_values_for_other_terms_are_refused(values, message):
    with pytest.raises(ModelError, match=message):
        predictions(analysis, values, TRIALS.query("x > 1"), "mu ~ factor(x) + (1 | participant)")


def test_a_mean_over_the_draws_is_refused(saved_fit):
    with pytest.raises(ModelError, match="no 'draw' coordinate"):
        predictions(analysis, saved_fit["posterior"].mean(["chain", "draw"]), TRIALS)


@pytest.mark.slow
def test_posterior_intervals_are_calibrated():
    """Simulation-based calibration (Talts et al., 2018), with ranks in three equally probable bins."""
    formula, run_count = "mu ~ task + (1 + task | participant) + (1 | x)", 90
    options = {"runs": run_count, "draws": 150, "warmup": 150, "chains": 1, "interval": 1 / 3}
    table = recover(analysis, TRIALS.assign(rating=None), formula, **options)
    table["rank"] = 1 * (table["truth"] > table["lower"]) + (table["truth"] > table["upper"])
    counts = pd.crosstab([table["parameter"], table["label"].astype(str)], table["rank"])
    assert counts.shape == (2 + 2 + 1 + 8 + 8 + 1 + 3 + 3, 3) and (counts.sum(axis=1) == run_count).all()
    assert stats.chisquare(counts, axis=1).pvalue.min() > 0.01 / len(counts)
    # The prior would also be calibrated, so check that the estimates follow the truth.
    intercepts = table.query("parameter == 'study/mu_coefficients' and label == 'Intercept'")
    assert np.corrcoef(intercepts["truth"], intercepts["estimate"])[0, 1] > 0.8
