"""Why say "it wasn't amazing"? A speaker wants to be informative, to be kind, and to be seen as both.

    L₀(s | u)       ∝ m(u, s)
    S₁(u | s, φ)    ∝ exp(α₁ (φ log L₀(s | u) + (1 − φ) E_{L₀(· | u)}[s] − C(u)))
    L₁(s, φ | u)    ∝ S₁(u | s, φ)
    S₂(u | s, φ, w) ∝ exp(α₂ (w_inf log L₁(s | u) + w_soc E_{L₁(· | u)}[s] + w_pres log L₁(φ | u) − C(u)))

Yoon, Tessler, Goodman and Frank (2020), "Polite speech emerges from competing social goals". Textbook
chapter 9.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer


class Scale(NamedTuple):
    """The ratings and the graded meaning of each utterance."""

    states: Sequence[float] | np.ndarray
    meaning: Mapping[str, Sequence[ArrayLike] | ArrayLike]
    """m(u, s): the graded truth value of each utterance in each of `states`."""


HEARTS = Scale(
    states=np.array([0, 1, 2, 3]),
    meaning={
        "yes_terrible": [0.9999, 0.3142, 0.0708, 0.0198],
        "yes_bad": [0.9999, 0.8777, 0.1759, 0.005],
        "yes_good": [0.0145, 0.1126, 0.9893, 0.9999],
        "yes_amazing": [0.0004, 0.0002, 0.1048, 0.9788],
        "not_terrible": [0.2749, 0.5285, 0.728, 0.9203],
        "not_bad": [0.0967, 0.365, 0.7597, 0.9174],
        "not_good": [0.9909, 0.736, 0.2552, 0.2228],
        "not_amazing": [0.9652, 0.9857, 0.7873, 0.0018],
    },
)
PHIS = np.arange(20) / 20


def cost(utterance: str, cost_not: ArrayLike) -> ArrayLike:
    """Return C(u): `cost_not` if `utterance` is negated, and otherwise 0."""
    return cost_not if utterance.startswith("not_") else 0.0


@infer
def literal_listener(utterance: str, scale: Scale = HEARTS) -> object:
    """L₀: infers the state from `utterance`. `scale` is as for `pragmatic_speaker`."""
    return numpyro.sample("state", Choice(scale.states, scale.meaning[utterance]))


@infer
def speaker(
    state: ArrayLike,
    phi: ArrayLike,
    alpha1: ArrayLike = 4.0,
    cost_not: ArrayLike = 0.35,
    scale: Scale = HEARTS,
) -> object:
    """S₁: chooses an utterance for `state`, with the weight `phi` on informativity.

    `alpha1`, `cost_not` and `scale` are as for `pragmatic_speaker`.
    """
    utterance: Any = numpyro.sample("utterance", Choice(list(scale.meaning)))
    listener = literal_listener(utterance, scale)
    utility = phi * listener.log_prob(state) + (1 - phi) * listener.mean
    numpyro.factor("utility", alpha1 * (utility - cost(utterance, cost_not)))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any, alpha1: ArrayLike = 4.0, cost_not: ArrayLike = 0.35, scale: Scale = HEARTS
) -> object:
    """L₁: infers `state` and `phi` from `utterance`.

    `alpha1`, `cost_not` and `scale` are as for `pragmatic_speaker`.
    """
    state = numpyro.sample("state", Choice(scale.states))
    phi = numpyro.sample("phi", Choice(PHIS))
    numpyro.sample("heard", speaker(state, phi, alpha1, cost_not, scale), obs=utterance)
    return {"state": state, "phi": phi}


@infer
def pragmatic_speaker(
    state: ArrayLike,
    phi: ArrayLike,
    weights: Mapping[str, ArrayLike],
    alpha1: ArrayLike = 4.0,
    alpha2: ArrayLike = 4.0,
    cost_not: ArrayLike = 0.35,
    scale: Scale = HEARTS,
) -> object:
    """S₂: chooses an utterance by its informational, social and presentational utilities.

    Args:
        state: s, the true rating.
        phi: φ, the weight on informativity that the speaker wants to project. It must be one of `PHIS`.
        weights: w, with the keys "inf", "soc" and "pres".
        alpha1: α₁, the rationality of S₁.
        alpha2: α₂, the rationality of S₂.
        cost_not: The cost of negation.
        scale: The states and the meanings.

    >>> utterances = pragmatic_speaker(0, phi=0.5, weights={"inf": 0.35, "soc": 0.05, "pres": 0.6})
    >>> print(f"{utterances.prob('not_amazing'):.2f}")
    0.07
    """
    utterance: Any = numpyro.sample("utterance", Choice(list(scale.meaning)))
    listener = pragmatic_listener(utterance, alpha1, cost_not, scale)
    utility = (
        weights["inf"] * listener.marginal("state").log_prob(state)
        + weights["soc"] * listener.marginal("state").mean
        + weights["pres"] * listener.marginal("phi").log_prob(phi)
    )
    numpyro.factor("utility", alpha2 * (utility - cost(utterance, cost_not)))
    return utterance
