"""A speaker trades honesty (weight φ) against kindness, and a listener infers φ.

    L₀(s | u)    ∝ m(u, s)
    S₁(u | s, φ) ∝ exp(α (φ log L₀(s | u) + (1 − φ) λ E_{L₀(· | u)}[s]))
    L₁(s, φ | u) ∝ S₁(u | s, φ)

Yoon, Tessler, Goodman and Frank (2016), "Talking with tact: Polite language as a balance between kindness and
informativity". Textbook chapter 9.
"""

from typing import Any

import numpy as np
import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer

STATES = np.array([1, 2, 3, 4, 5])
PHIS = np.arange(1, 19) / 20
# m(u, s): the graded truth value of each word in each of STATES.
MEANING = {
    "terrible": [0.95, 0.85, 0.02, 0.02, 0.02],
    "bad": [0.85, 0.95, 0.02, 0.02, 0.02],
    "okay": [0.02, 0.25, 0.95, 0.65, 0.35],
    "good": [0.02, 0.05, 0.55, 0.95, 0.93],
    "amazing": [0.02, 0.02, 0.02, 0.65, 0.95],
}


@infer
def literal_listener(utterance: str) -> object:
    """L₀: infers the state from `utterance`."""
    return numpyro.sample("state", Choice(STATES, MEANING[utterance]))


@infer
def speaker(
    state: ArrayLike, phi: ArrayLike, alpha: ArrayLike = 10.0, value_scale: ArrayLike = 1.25
) -> object:
    """S₁: chooses an utterance for `state`, with the weight `phi` on epistemic utility.

    `alpha` and `value_scale` are as for `pragmatic_listener`.
    """
    utterance: Any = numpyro.sample("utterance", Choice(list(MEANING)))
    listener = literal_listener(utterance)
    epistemic_utility, social_utility = listener.log_prob(state), value_scale * listener.mean
    numpyro.factor("utility", alpha * (phi * epistemic_utility + (1 - phi) * social_utility))
    return utterance


@infer
def pragmatic_listener(utterance: Any, alpha: ArrayLike = 10.0, value_scale: ArrayLike = 1.25) -> object:
    """L₁: infers `state` and `phi`. After praise, the expected state is lower than for L₀.

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        value_scale: λ, the scale of the social utility.

    >>> posterior = pragmatic_listener("amazing").marginal("state")
    >>> print(f"{literal_listener('amazing').mean:.1f} {posterior.mean:.1f}")
    4.5 3.5
    """
    state = numpyro.sample("state", Choice(STATES))
    phi = numpyro.sample("phi", Choice(PHIS))
    numpyro.sample("heard", speaker(state, phi, alpha, value_scale), obs=utterance)
    return {"state": state, "phi": phi}
