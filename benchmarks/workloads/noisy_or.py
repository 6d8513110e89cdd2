"""A noisy-or network of 19 coins under `and` and `or`: the posteriors of two diseases, given four symptoms.

The cases differ only in the distribution of a coin. Alpha is the prior probability of a cold. The network is
the medical diagnosis example of Goodman, Tenenbaum and contributors, *Probabilistic Models of Cognition*.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from gricean.inference import Choice, infer, require

from ..workload import GRICEAN, JAX, Case, Query, Workload

COIN_DISTRIBUTIONS = {
    "list": lambda p: Choice([True, False], [p, 1 - p]),
    "Bernoulli": lambda p: dist.Bernoulli(p),
    "Categorical": lambda p: dist.Categorical(
        np.array([1 - p, p]) if np.isscalar(p) else jnp.array([1 - p, p])
    ),
}


def build_gricean(distribution: str) -> Query:
    create_coin = COIN_DISTRIBUTIONS[distribution]

    def flip(name, probability):
        return numpyro.sample(name, create_coin(probability))

    @infer
    def diagnose(cold_prior):
        cancer = flip("cancer", 0.01)
        tuberculosis = flip("tuberculosis", 0.005)
        flu = flip("flu", 0.1)
        cold = flip("cold", cold_prior)
        other = flip("other", 0.1)
        cough = (
            (cold and flip("cough from cold", 0.5))
            or (cancer and flip("cough from cancer", 0.3))
            or (tuberculosis and flip("cough from tuberculosis", 0.7))
            or (other and flip("cough from other", 0.01))
        )
        fever = (
            (cold and flip("fever from cold", 0.3))
            or (flu and flip("fever from flu", 0.5))
            or (tuberculosis and flip("fever from tuberculosis", 0.1))
            or (other and flip("fever from other", 0.01))
        )
        pain = (
            (cancer and flip("pain from cancer", 0.5))
            or (tuberculosis and flip("pain from tuberculosis", 0.5))
            or (other and flip("pain from other", 0.01))
        )
        dyspnea = (
            (cancer and flip("dyspnea from cancer", 0.5))
            or (tuberculosis and flip("dyspnea from tuberculosis", 0.2))
            or (other and flip("dyspnea from other", 0.01))
        )
        require(cough and fever and pain and dyspnea)
        return cancer, tuberculosis

    def compute_posteriors(alpha):
        posterior = diagnose(alpha)
        return jnp.array([posterior.expectation(lambda diseases, i=i: 1.0 * diseases[i]) for i in range(2)])

    return compute_posteriors


def build_jax(distribution: str) -> Query:
    """Sums over the 32 combinations of diseases, with each symptom's probability in closed form."""
    diseases = np.array(list(itertools.product([0, 1], repeat=5)))
    strengths = [
        [0.3, 0.7, 0, 0.5, 0.01],
        [0, 0.1, 0.5, 0.3, 0.01],
        [0.5, 0.5, 0, 0, 0.01],
        [0.5, 0.2, 0, 0, 0.01],
    ]
    likelihood = (1 - (1 - diseases[:, None] * np.array(strengths)).prod(-1)).prod(-1)

    @jax.jit
    def compute_posteriors(alpha):
        priors = jnp.array([0.01, 0.005, 0.1, alpha, 0.1])
        weights = jnp.where(diseases, priors, 1 - priors).prod(-1) * likelihood
        return weights @ diseases[:, :2] / weights.sum()

    return compute_posteriors


WORKLOAD = Workload(
    cases=[Case(name, {"distribution": name}, small=True, webppl=True) for name in COIN_DISTRIBUTIONS],
    builders={GRICEAN: build_gricean, JAX: build_jax},
    alpha=0.2,
    webppl_file="noisy_or.wppl",
)
