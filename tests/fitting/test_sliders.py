"""Responses on a slider, scored by a listener's density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, fit, infer, optimize, per, predictions, require
from numpyro import sample
from scipy import special, stats

pytestmark = pytest.mark.slow


@infer
def listener(word, theta, mean):
    height = sample("height", dist.Normal(mean, 1))
    require({"tall": height > theta, "short": height < theta, "silence": True}[word])
    return sample("slider", dist.Normal(height, 0.3))


def study(trials):
    theta, mean = sample("theta", dist.Normal(0, 2)), sample("mean", dist.Normal(0, 2))
    sample("slider", listener.over(trials[["word"]], theta=theta, mean=mean), obs=trials["slider"])


def test_a_threshold_and_a_priors_mean_are_recovered():
    rng = np.random.default_rng(0)
    heights = rng.normal(0.4, 1, 90)
    words = np.where(np.arange(90) < 30, "silence", np.where(heights > 1, "tall", "short"))
    trials = pd.DataFrame({"word": words, "slider": rng.normal(heights, 0.3)})
    posterior = fit(study, trials, draws=100, warmup=60, chains=2, progress=False)
    for name, truth, max_sd in [("theta", 1, 0.15), ("mean", 0.4, 0.25)]:
        draws = np.ravel(posterior["posterior"][name])
        assert abs(draws.mean() - truth) < 3 * draws.std() < 3 * max_sd
    simulated = predictions(study, posterior, trials.head(4), draws=20)
    assert len(simulated) == 80 and np.isfinite(simulated.select_dtypes(float)).all(axis=None)


def test_participant_types_are_marginalized_for_slider_responses():
    @infer
    def rater(kind, mean):
        height = sample("height", dist.Normal(mean, 1))
        require(kind == "lax" or height > 0)
        return height

    def analysis(trials):
        kinds = per(trials["who"], "kind", Choice(["lax", "strict"]))
        sample(
            "slider", rater.over({"kind": kinds}, mean=sample("mean", dist.Normal())), obs=trials["slider"]
        )

    trials = pd.DataFrame({"who": [*"aabb"], "slider": [-0.5, 1.0, 0.3, 0.8]})
    estimate = optimize(analysis, trials, starts=2)
    mean = estimate.params["mean"]
    expected = stats.norm(mean).logpdf(trials["slider"]).sum() + np.log((1 + special.ndtr(mean) ** -2) / 4)
    assert estimate.log_likelihood == pytest.approx(expected, abs=1e-4)


def test_fit_raises_if_integration_fails_for_some_parameters():
    heavy = infer(lambda df: sample("x", dist.StudentT(df)))

    def analysis():
        size = heavy(sample("df", dist.Uniform(0.5, 3))).expectation(jnp.abs)
        sample("seen", dist.Normal(jax.nn.sigmoid(size), 1), obs=1.0)

    with pytest.raises(ModelError, match=r"draws encountered parameters.*df = "):
        fit(analysis, draws=50, warmup=30, chains=1, progress=False)
