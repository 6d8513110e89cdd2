"""MCMC's moves of several continuous sites at once."""

import numpyro.distributions as dist
import pytest
from gricean.inference import infer
from numpyro import sample
from scipy.stats import norm

pytestmark = pytest.mark.slow


def test_correlated_sites_mix():
    @infer(samples=8000, method="mcmc")
    def model():
        first, second = sample("first", dist.Normal()), sample("second", dist.Normal())
        sample("total", dist.Normal(first + second, 0.1), obs=1.0)
        return first

    result = model()
    assert result.effective_sample_size > 200
    assert abs(result.mean - 1 / 2.01) < 3 * result.error * result.variance**0.5
    assert result.variance == pytest.approx(1 - 1 / 2.01, rel=0.2)


def test_site_that_exists_only_for_some_values_of_another():
    @infer(samples=16_000, method="mcmc")
    def model():
        switch, total = sample("switch", dist.Normal()), sample("first", dist.Normal())
        if switch > 0:
            total += sample("second", dist.Normal(0, 2))
        sample("total", dist.Normal(total, 2), obs=3.0)
        return switch > 0

    with_second, without_second = norm.pdf(3, 0, 3), norm.pdf(3, 0, 5**0.5)
    result = model()
    assert abs(result.prob(True) - with_second / (with_second + without_second)) < 3 * result.error < 0.06
