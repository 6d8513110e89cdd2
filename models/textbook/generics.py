"""Why "mosquitoes carry malaria" is true, though few do: a generic is judged against a prior.

    P(x)      = φ D(x; m, k) + (1 − φ) D(x; 0.01, 100)
    L₀(x | u) ∝ P(x) Σ_θ ⟦u⟧_θ(x)
    S₁(u | x) ∝ exp(α (log L₀(x | u) − C(u)))

Tessler and Goodman (2019), "The language of generalization". Textbook chapter 7, which puts prevalences
and thresholds on a grid. With `continuous=True`, D is a beta distribution and θ is uniform, as in the paper.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer, require

PREVALENCES = np.arange(1, 100, 2) / 100
THRESHOLDS = np.arange(2, 100, 2) / 100


def discrete_beta(mean: ArrayLike, concentration: ArrayLike) -> Choice:
    """D: the beta density with `mean` and `concentration`, discretized on `PREVALENCES`."""
    a, b = mean * concentration, (1 - mean) * concentration
    return Choice(PREVALENCES, logits=(a - 1) * np.log(PREVALENCES) + (b - 1) * np.log(1 - PREVALENCES))


@infer
def prior(
    potential: ArrayLike, mean: ArrayLike, concentration: ArrayLike, continuous: bool = False
) -> object:
    """P(x): the prior over prevalences.

    `potential`, `mean`, `concentration` and `continuous` are as for `speaker`.
    """
    beta = dist.BetaProportion if continuous else discrete_beta
    if numpyro.sample("possible", dist.Bernoulli(potential)):
        return numpyro.sample("prevalence", beta(mean, concentration))
    return numpyro.sample("prevalence", beta(0.01, 100.0))


@infer
def literal_listener(
    utterance: str, potential: ArrayLike, mean: ArrayLike, concentration: ArrayLike, continuous: bool = False
) -> object:
    """L₀: infers the prevalence from `utterance`.

    `potential`, `mean`, `concentration` and `continuous` are as for `speaker`.
    """
    prevalence: Any = numpyro.sample("prevalence", prior(potential, mean, concentration, continuous))
    threshold = numpyro.sample("threshold", dist.Uniform(0, 1) if continuous else Choice(THRESHOLDS))
    require(utterance == "silence" or prevalence > threshold)
    return prevalence


@infer
def speaker(
    prevalence: ArrayLike,
    potential: ArrayLike,
    mean: ArrayLike,
    concentration: ArrayLike,
    alpha: ArrayLike = 2.0,
    cost_generic: ArrayLike = 1.0,
    continuous: bool = False,
) -> object:
    """S₁: chooses between "generic" and "silence".

    Args:
        prevalence: x, the proportion of the kind that has the property.
        potential: φ, the proportion of kinds that can have the property.
        mean: m, the mean prevalence among those kinds.
        concentration: k, the concentration of the prevalence among those kinds.
        alpha: α, the speaker's rationality.
        cost_generic: C(generic). The cost of silence is 1.
        continuous: Whether prevalences and thresholds are continuous instead of on a grid.

    >>> print(f"{speaker(0.03, potential=0.01, mean=0.01, concentration=5).prob('generic'):.2f}")
    0.97
    """
    cost = {"generic": cost_generic, "silence": 1.0}
    utterance: Any = numpyro.sample("utterance", Choice(list(cost)))
    listener = literal_listener(utterance, potential, mean, concentration, continuous)
    informativity = listener.log_prob(prevalence)
    numpyro.factor("utility", alpha * (informativity - cost[utterance]))
    return utterance
