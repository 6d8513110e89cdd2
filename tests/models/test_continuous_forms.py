"""The gallery's models without their grids, against SciPy's quadrature."""

import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.models import rsa
from gricean.models.textbook import generics, gradable_adjectives
from scipy import integrate, stats


def test_rsa_takes_a_continuous_prior():
    game = rsa.Game(dist.Uniform(0, 1), ["some", "most"], lambda word, share: word == "some" or share > 0.5)
    # Where both words are true, "most" has twice the density, so "some" is said a third of the time.
    assert rsa.listener("some", game).cdf(0.5) == pytest.approx(0.75, abs=1e-5)
    assert rsa.listener("some", game, depth=2).cdf(0.5) == pytest.approx(5 / 6, abs=1e-5)


def test_continuous_adjective_listener_matches_quadrature():
    price_prior = gradable_adjectives.prior("sweater", continuous=True)
    prices = stats.lognorm(price_prior.scale, scale=np.exp(price_prior.loc))

    def compute_integrand(theta):
        above = np.array([1, prices.mean()]) * prices.sf([theta, theta / np.exp(price_prior.scale**2)])
        return above / (1 + np.exp(2) * prices.sf(theta) ** 2)

    total, first_moment = integrate.quad_vec(compute_integrand, 1.5, 238.5)[0]
    posterior = gradable_adjectives.pragmatic_listener("expensive", "sweater", continuous=True)
    assert posterior.marginal("price").mean == pytest.approx(first_moment / total, rel=1e-5)


@pytest.mark.parametrize(("prevalence", "potential", "mean"), [(0.03, 0.01, 0.01), (0.5, 0.99, 0.5)])
def test_a_generic_is_endorsed_above_the_priors_mean(prevalence, potential, mean):
    odds = (prevalence / (potential * mean + (1 - potential) * 0.01)) ** 2
    endorsed = generics.speaker(prevalence, potential, mean, 5, continuous=True).prob("generic")
    assert endorsed == pytest.approx(odds / (1 + odds), abs=1e-5)
