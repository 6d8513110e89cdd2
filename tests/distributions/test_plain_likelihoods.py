"""Observations whose parameters and values are plain numbers."""

import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer
from numpyro import sample
from scipy import stats

CASES = [
    (dist.Normal, (1, 2.5), -0.3, stats.norm(1, 2.5).logpdf),
    (dist.Uniform, (-1.0, 3), 0.5, stats.uniform(-1, 4).logpdf),
    (dist.Exponential, (2.5,), 0.3, stats.expon(scale=0.4).logpdf),
    (dist.Gamma, (3, 2.5), 0.3, stats.gamma(3, scale=0.4).logpdf),
    (dist.Beta, (0.5, 4), 0.3, stats.beta(0.5, 4).logpdf),
    (dist.Poisson, (2.5,), 4, stats.poisson(2.5).logpmf),
    (dist.Binomial, (10, 0.3), np.int64(4), stats.binom(10, 0.3).logpmf),
]


@infer
def observe_value(create_distribution, parameters, value):
    is_observed = sample("is_observed", Choice([True, False]))
    if is_observed:
        sample("value", create_distribution(*parameters), obs=value)
    return is_observed


def compute_log_likelihood(*args):
    result = observe_value(*args)
    return result.log_prob(True) - result.log_prob(False)


@pytest.mark.parametrize(("create_distribution", "parameters", "value", "reference"), CASES)
def test_plain_observation_matches_scipy_without_calling_numpyro(
    create_distribution, parameters, value, reference, monkeypatch
):
    monkeypatch.setattr(type(create_distribution(*parameters)), "log_prob", None)
    actual = compute_log_likelihood(create_distribution, parameters, value)
    assert actual == pytest.approx(reference(value), abs=1e-12)


@pytest.mark.parametrize(
    ("create_distribution", "parameters", "value", "expected"),
    [
        (dist.Uniform, (0, 0.3), 0.4, -np.inf),
        (dist.Uniform, (0, 0.3), -0.1, -np.inf),
        (dist.Uniform, (0, 0.3), 0, -np.log(0.3)),
        (dist.Exponential, (2.0,), -1.0, -np.inf),
        (dist.Poisson, (2.0,), 1.5, -np.inf),
        (dist.Binomial, (3, 0.5), 4, -np.inf),
        (dist.Binomial, (3, 1.0), 3, 0.0),
    ],
)
def test_plain_observation_at_or_beyond_the_edge_of_the_support(
    create_distribution, parameters, value, expected
):
    assert compute_log_likelihood(create_distribution, parameters, value) == pytest.approx(expected)


@pytest.mark.parametrize("parameters", [(0.0, -1.0), (np.nan, 1.0)])
def test_invalid_plain_parameter_raises_an_error(parameters):
    with pytest.raises(ModelError):
        observe_value(dist.Normal, parameters, 0.5)
