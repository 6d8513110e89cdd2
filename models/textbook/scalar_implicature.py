"""Why "some of the apples are red" suggests that not all are.

    L₀(s | u) ∝ ⟦u⟧(s)
    S₁(u | s) ∝ exp(α (log L₀(s | u) − C(u)))
    L₁(s | u) ∝ P(s) S₁(u | s)

Goodman and Stuhlmüller (2013), "Knowledge and implicature: Modeling language understanding as social
cognition". Textbook chapter 2, where only the pragmatic listener has the prior.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer
from .. import rsa

STATES = [0, 1, 2, 3]
COST = {"all": 1.0, "some": 1.0, "none": 1.0}


def meaning(utterance: str, state: int) -> bool:
    """Return whether `utterance` is true if `state` of three apples are red."""
    return {"all": state == 3, "some": state >= 1, "none": state == 0}[utterance]


def game(alpha: ArrayLike = 1.0, cost: Mapping[str, ArrayLike] = COST) -> rsa.Game:
    """Return the RSA game over `STATES`, with a uniform prior.

    `alpha` and `cost` are as for `pragmatic_listener`.
    """
    return rsa.Game(Choice(STATES), list(cost), meaning, alpha, lambda utterance: cost[utterance])


@infer
def literal_listener(utterance: str) -> object:
    """L₀: infers the number of red apples from `utterance`."""
    return numpyro.sample("state", rsa.literal_listener(utterance, game()))


@infer
def speaker(state: ArrayLike, alpha: ArrayLike = 1.0, cost: Mapping[str, ArrayLike] = COST) -> object:
    """S₁: chooses an utterance for `state`, the number of red apples.

    `alpha` and `cost` are as for `pragmatic_listener`.
    """
    return numpyro.sample("utterance", rsa.speaker(state, game(alpha, cost)))


@infer
def pragmatic_listener(
    utterance: Any,
    alpha: ArrayLike = 1.0,
    cost: Mapping[str, ArrayLike] = COST,
    state_prior: Sequence[ArrayLike] | ArrayLike = (1, 1, 1, 1),
) -> object:
    """L₁: infers how many of three apples are red.

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        cost: C(u) for each utterance.
        state_prior: P(s), as a weight for each of `STATES`.

    >>> print(f"{pragmatic_listener('some').prob(3):.4f}")
    0.1111
    """
    state = numpyro.sample("state", Choice(STATES, state_prior))
    numpyro.sample("heard", speaker(state, alpha, cost), obs=utterance)
    return state
