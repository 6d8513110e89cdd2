"""Marginal likelihoods against closed forms. Coverage over many seeds is in benchmarks/evidence.py."""

import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from gricean.inference import FitWarning, ModelError, marginal_likelihood
from gricean.inference.fitting.density import Density
from gricean.inference.fitting.evidence import BridgeSampler
from numpyro import handlers, sample
from pytest import approx
from scipy import stats

rng = np.random.default_rng(0)
COUNTS = rng.poisson(5, 100)


def rates(counts):
    sample("counts", dist.Poisson(sample("rate", dist.Gamma(2, 0.5).expand([len(counts)]))), obs=counts)


def compute_exact_log_evidence(counts):
    return stats.nbinom.logpmf(counts, 2, 1 / 3).sum()


def sample_exact_posterior(counts, draws=1000):
    rate = rng.gamma(2 + counts, 1 / 1.5, (4, draws, len(counts)))
    return xr.Dataset({"rate": (("chain", "draw", "item"), rate)})


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 100])
def test_evidence_matches_the_closed_form(size):
    estimate = marginal_likelihood(rates, sample_exact_posterior(COUNTS[:size]), COUNTS[:size])
    assert (
        abs(estimate.log_evidence - compute_exact_log_evidence(COUNTS[:size]))
        < 3 * estimate.error
        < 0.02 * np.sqrt(size)
    )


@pytest.mark.slow
def test_error_accounts_for_autocorrelation():
    counts, scores = COUNTS[:5], []
    bridge = BridgeSampler(Density(rates, (counts,), {}))
    for _ in range(200):
        # Each draw is repeated for 8 steps on average.
        z = np.log(sample_exact_posterior(counts, 500)["rate"].to_numpy())[
            :, np.cumsum(rng.random(500) < 1 / 8)
        ]
        estimate = bridge.estimate_evidence(z, {}, rng).evidence
        scores.append((estimate.log_evidence - compute_exact_log_evidence(counts)) / estimate.error)
    assert 0.9 <= np.mean(np.abs(scores) < 2) < 0.995


def test_evidence_with_a_simplex_and_a_conditioned_parameter():
    def model():
        weight = sample("weight", dist.Gamma(2, 1))
        sample(
            "y",
            dist.Multinomial(9, sample("p", dist.Dirichlet(weight * np.ones(3)))),
            obs=np.array([1, 3, 5]),
        )

    draws = xr.Dataset({"p": (("chain", "draw", "option"), rng.dirichlet([3, 5, 7], (2, 1000)))})
    estimate = marginal_likelihood(handlers.condition(model, {"weight": 2.0}), draws)
    assert estimate.log_evidence == approx(
        stats.dirichlet_multinomial.logpmf([1, 3, 5], [2] * 3, 9), abs=0.02
    )


def test_r_hat_warning_names_the_parameter():
    draws = sample_exact_posterior(COUNTS[:2], 200)
    draws["rate"][0, :, 1] += 5
    with pytest.warns(FitWarning, match=r"chains disagree: R-hat is 1\.\d\d for rate\[1\]\."):
        marginal_likelihood(rates, draws, COUNTS[:2])


def test_too_few_draws_warn_or_raise():
    with pytest.warns(FitWarning, match="cannot be trusted"):
        marginal_likelihood(rates, sample_exact_posterior(COUNTS, 70), COUNTS)
    with pytest.raises(ModelError, match="too few"):
        marginal_likelihood(rates, sample_exact_posterior(COUNTS, 40), COUNTS)


@pytest.mark.parametrize(
    "prior", [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal().mask(False)]
)
def test_improper_priors_are_refused(prior):
    with pytest.raises(ModelError, match="prior of 'rate' is improper"):
        marginal_likelihood(
            lambda: sample("y", dist.Normal(sample("rate", prior)), obs=0.0), sample_exact_posterior(COUNTS)
        )


@pytest.mark.parametrize("size", [1, 20])
@pytest.mark.parametrize("change", [1, 10])
def test_an_external_posterior_of_other_data_is_refused(size, change):
    counts = COUNTS[:size]
    with pytest.raises(ModelError, match="do not follow this density"):
        marginal_likelihood(rates, sample_exact_posterior(counts), counts + change * (np.arange(size) == 0))
