"""Masked rows are not observations."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, fit, per, predictions
from gricean.inference.fitting.density import Density
from gricean.inference.fitting.results import create_pointwise_layout
from numpyro import factor, handlers, plate, sample
from pytest import approx

with warnings.catch_warnings(action="ignore"):
    import arviz as az

TRIALS = pd.DataFrame({"who": np.repeat([1, 2, 3], 10), "said": ["a", "a", "b"] * 10}, range(100, 130))
TRIALS.loc[[103, *range(120, 130)], "said"] = None
IS_OBSERVED = TRIALS["said"].notna().to_numpy()
CODES = (TRIALS["said"] == "a").to_numpy(int)


def observe_labels():
    p = sample("p", dist.Uniform())
    sample("said", Choice(["a", "b"], [p, 1 - p]).expand([30]).mask(IS_OBSERVED), obs=TRIALS["said"])


@pytest.mark.slow
def test_loo_counts_only_observed_rows():
    posterior = fit(observe_labels, draws=300, warmup=100, chains=2)
    p, said = posterior["posterior"]["p"].to_numpy()[..., None], TRIALS["said"].dropna()
    np.testing.assert_allclose(posterior["log_likelihood"]["said"], np.log(np.where(said == "a", p, 1 - p)))
    assert posterior["observed_data"]["said"].to_series().to_dict() == said.to_dict()
    assert az.loo(posterior).n_data_points == 19
    table = predictions(observe_labels, {"p": 0.5}, draws=1)
    assert table["log_prob"].count() == 19 and table["log_prob"].mean() == approx(np.log(0.5))


def observe_with_handler(p):
    with plate("trials", 30), handlers.mask(mask=jnp.logical_not(~IS_OBSERVED)):
        sample("y", dist.Bernoulli(p), obs=CODES)


def observe_pairs(p):
    pairs = dist.Bernoulli(p).expand([30, 2]).mask(np.c_[IS_OBSERVED, np.zeros(30, bool)]).to_event(1)
    sample("y", pairs, obs=np.c_[CODES, CODES])


@pytest.mark.parametrize(
    "observe",
    [
        observe_with_handler,
        observe_pairs,
        lambda p: sample("y", dist.Bernoulli(p).expand([30]), obs=CODES, obs_mask=IS_OBSERVED),
        handlers.mask(lambda p: factor("y", dist.Bernoulli(p).log_prob(CODES)), mask=IS_OBSERVED),
        handlers.scale(lambda p: sample("y", dist.Binomial(1 * IS_OBSERVED, p), obs=CODES), scale=2.0),
        lambda p: sample("y", Choice([0, 1], [p, 1]).counts(), obs={0: CODES, 1: 2 * IS_OBSERVED}),
    ],
)
def test_every_form_of_mask_removes_its_rows(observe):
    density = Density(lambda: observe(sample("p", dist.Uniform())), (), {})
    assert create_pointwise_layout(density, None).is_observed.tolist() == IS_OBSERVED.tolist()
    assert create_pointwise_layout(density, list(TRIALS["who"])).is_observed.tolist() == [True, True, False]


def test_a_mask_that_depends_on_a_parameter_removes_no_row():
    def model():
        mean = per(TRIALS["who"], "mean", dist.Normal())
        sample("y", dist.Normal(mean).mask(mean > 1), obs=CODES)

    assert create_pointwise_layout(Density(model, (), {}), None).is_observed.all()
