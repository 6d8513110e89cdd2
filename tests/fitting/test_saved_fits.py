"""Fits that releases saved: discrete draws in 0.2.0, and a formula in 0.3.0. Never regenerate the files."""

import warnings
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, infer, per, predictions, sample_linear_predictor
from numpyro import sample

pytestmark = pytest.mark.slow

with warnings.catch_warnings(action="ignore"):
    import arviz as az

TRIALS = pd.DataFrame({"participant": [7] * 4 + ["pilot"] * 4, "said": list("aabababb")}, range(100, 108))


@infer
def speaker(kind, p):
    return sample("word", Choice(["a", "b"], [p, 1 - p] if kind == "biased" else [1, 1]))


def analysis(trials):
    kind = per(trials["participant"], "kind", Choice(["biased", "guessing"]))
    sample("said", speaker.over({"kind": kind}, p=sample("p", dist.Beta(2, 2))), obs=trials["said"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_saved_fit_with_discrete_draws_loads_and_predicts():
    saved = az.from_netcdf(Path(__file__).parent / "saved" / "0.2.0-discrete.nc")
    p, kind = saved["posterior"]["p"].to_numpy(), saved["posterior"].coords["kind"].sel(participant="7")
    assert p.shape == kind.shape == saved["sample_stats"]["diverging"].shape == (2, 10)
    assert set(kind.to_numpy().flat) == {"biased", "guessing"}
    assert saved["observed_data"]["said"].to_numpy().tolist() == list(TRIALS["said"])
    expected = np.log((p**3 * (1 - p) + 0.5**4) / 2)
    np.testing.assert_allclose(saved["log_likelihood"]["said"].sel(participant="7"), expected)
    log_probs = predictions(analysis, saved, TRIALS, draws=None).query("row == 100")["log_prob"]
    np.testing.assert_allclose(log_probs, np.log(np.where(kind == "biased", p, 0.5)).ravel())


FORMULA_TRIALS = pd.DataFrame(
    {"participant": list("xxyyzz"), "load": ["low", "high"] * 3, "age": [20, 20, 30, 30, 70, 70]}
).assign(rating=[0.1, 1.2, -0.3, 0.8, 0.5, 1.9])


def formula_analysis(trials):
    mean = sample_linear_predictor("mean ~ load + center(age) + (1 | participant)", trials)
    sample("rating", dist.Normal(mean, 1), obs=trials["rating"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_saved_formula_fit_predicts_a_subset_with_its_original_coding():
    saved = az.from_netcdf(Path(__file__).parent / "saved" / "0.3.0-formula.nc")
    assert {"prior", "log_prior", "log_likelihood", "sample_stats"} <= set(saved.children)
    intercept, low_load, age = np.moveaxis(saved["posterior"]["mean_coefficients"].to_numpy(), -1, 0)
    effect = saved["posterior"]["mean_participant_effects"].sel(participant="z").squeeze().to_numpy()
    expected = dist.Normal(intercept + low_load + age * (70 - 40) + effect, 1).log_prob(0.5)
    log_probs = predictions(formula_analysis, saved, FORMULA_TRIALS.iloc[[4]], draws=None)["log_prob"]
    np.testing.assert_allclose(log_probs, expected.ravel())
