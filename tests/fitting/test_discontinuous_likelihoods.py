"""Discontinuous or flat likelihoods, on which gradient-based optimization fails."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, FitWarning, fit, infer, optimize, per
from numpyro import sample
from pytest import approx
from scipy.special import xlogy

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
TRIALS = pd.DataFrame({"height": np.linspace(140, 200, 200), "flipped": rng.random(200) < 0.15})
TRIALS["said"] = np.where((TRIALS["height"] > 181) ^ TRIALS["flipped"], "tall", "not")


@infer
def labeller(height, theta):
    return sample(
        "word", Choice(["tall", "not"], jnp.where(height > theta, jnp.array([1, 0]), jnp.array([0, 1])))
    )


def threshold():
    labellers = labeller.over(TRIALS[["height"]], theta=sample("theta", dist.Normal(170, 20)))
    sample("said", labellers.with_lapse(sample("lapse", dist.Uniform())), obs=TRIALS["said"])


def test_hard_threshold_optimum_is_independent_of_the_seed():
    error_count = min(((TRIALS["height"] > x) != (TRIALS["said"] == "tall")).sum() for x in TRIALS["height"])
    first, second = (optimize(threshold, use_priors=False, seed=seed, starts=2) for seed in range(2))
    assert first.log_likelihood == approx(
        xlogy([error_count, 200 - error_count], [error_count / 200, 1 - error_count / 200]).sum()
    )
    assert first.params == second.params


def test_optimize_finds_a_threshold_per_participant():
    trials = pd.DataFrame({"who": np.repeat(range(14), 21), "height": np.tile(np.arange(21.0), 14)})
    said = np.where(trials["height"] > trials["who"] + 3, "tall", "not")

    def analysis():
        theta = per(trials["who"], "theta", dist.Uniform(0, 20))
        sample("said", labeller.over({"height": trials["height"], "theta": theta}).with_lapse(0.1), obs=said)

    assert list(optimize(analysis, starts=1).params["theta"] // 1) == list(range(3, 17))


def test_optimize_handles_a_discontinuity_with_a_nonzero_gradient():
    x = np.linspace(-3, 3, 61)

    def analysis():
        theta = sample("theta", dist.Uniform(-3, 3))
        sample("y", dist.Normal(5.0 * (x > theta) + 0.1 * theta), obs=5.0 * (x > 1.25) + 0.125)

    assert optimize(analysis, use_priors=False, starts=1).params["theta"] == approx(1.25, abs=1e-4)


def test_soft_threshold_is_found_far_from_the_initial_points():
    heights = np.repeat([178.0, 182.0], 4)

    def analysis():
        p = 0.05 + 0.9 * jax.nn.sigmoid(heights - sample("theta", dist.Normal(170, 20)))
        sample("tall", dist.Bernoulli(p), obs=[0, 0, 0, 1, 0, 1, 1, 1])

    assert optimize(analysis, use_priors=False, starts=1).params["theta"] == approx(180, abs=1e-4)


def test_optimum_may_lie_on_the_support_boundary():
    times = 0.3 + rng.exponential(0.2, 200)

    def analysis():
        shift = sample("shift", dist.Uniform(0, 1))
        sample("y", dist.Exponential(sample("rate", dist.LogNormal(0, 1))), obs=times - shift)

    estimate = optimize(analysis, use_priors=False)
    assert estimate.params == approx(
        {"shift": times.min(), "rate": 1 / (times - times.min()).mean()}, rel=1e-4
    )


@pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning")
def test_discontinuity_warning_names_the_parameter():
    with pytest.warns(FitWarning, match="jumps as 'theta' changes.*hard threshold"):
        fit(threshold, draws=10, warmup=10, chains=1, progress=False)
