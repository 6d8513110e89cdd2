"""Sites whose name is None."""

import math

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require


def flip(probability):
    return numpyro.sample(None, dist.Bernoulli(probability))


@pytest.mark.parametrize("values", [[0, 1], np.arange(2)], ids=["list", "array"])
def test_unnamed_sites_in_a_loop_are_independent(values):
    @infer
    def count_heads():
        return sum(numpyro.sample(None, Choice(values, [3, 1])) for _ in range(3))

    assert [count_heads().prob(count) for count in range(4)] == pytest.approx(np.array([27, 27, 9, 1]) / 64)


def test_unnamed_factors_and_observations_multiply():
    @infer
    def coin():
        bias = numpyro.sample(None, Choice([0.25, 0.75]))
        for _ in range(2):
            numpyro.sample(None, dist.Bernoulli(bias), obs=1)
            numpyro.factor(None, math.log(bias))
        return bias

    assert coin().prob(0.75) == pytest.approx(81 / 82)


def test_unnamed_sites_in_an_unbounded_recursion():
    def count_failures():
        return 0 if flip(0.5) else 1 + count_failures()

    assert infer(count_failures)().prob(2) == pytest.approx(1 / 8, rel=1e-4)


def test_unnamed_continuous_sites_are_independent():
    @infer
    def larger():
        first, second = (numpyro.sample(None, dist.Uniform(0, 1)) for _ in range(2))
        require(first > second)
        return first

    assert larger().mean == pytest.approx(2 / 3, rel=1e-4)


def test_unnamed_sites_with_obs_mask():
    @infer
    def impute():
        return sum(numpyro.sample(None, dist.Bernoulli(0.25), obs=1, obs_mask=mask) for mask in (True, False))

    assert impute().prob(2) == pytest.approx(0.25)


def test_error_identifies_an_unnamed_site_by_its_line():
    @infer
    def invalid():
        numpyro.factor(None, math.nan)
        return 0

    line_number = invalid.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(ModelError, match=f"'test_unnamed_sites.py, line {line_number}'"):
        invalid()
