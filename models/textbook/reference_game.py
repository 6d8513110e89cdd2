"""Which object does "blue" pick out?

    L₀(o | u) ∝ ⟦u⟧(o)
    S₁(u | o) ∝ exp(α (log L₀(o | u) − C(u)))
    L₁(o | u) ∝ S₁(u | o)

Frank and Goodman (2012), "Predicting pragmatic reasoning in language games". Textbook chapter 1.
"""

from collections.abc import Mapping

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer
from .. import rsa

OBJECTS = ["blue square", "blue circle", "green square"]
COST = {"blue": 0.0, "green": 0.0, "square": 0.0, "circle": 0.0}


def meaning(utterance: str, object: str) -> bool:
    """Return whether `utterance` is true of `object`."""
    return utterance in object.split()


def game(alpha: ArrayLike = 1.0, cost: Mapping[str, ArrayLike] = COST) -> rsa.Game:
    """Return the RSA game over `OBJECTS`. `alpha` and `cost` are as for `pragmatic_listener`."""
    return rsa.Game(Choice(OBJECTS), list(cost), meaning, alpha, lambda utterance: cost[utterance])


@infer
def literal_listener(utterance: str) -> object:
    """L₀: infers the object from `utterance`."""
    return numpyro.sample("object", rsa.literal_listener(utterance, game()))


@infer
def speaker(object: str, alpha: ArrayLike = 1.0, cost: Mapping[str, ArrayLike] = COST) -> object:
    """S₁: chooses an utterance for `object`. `alpha` and `cost` are as for `pragmatic_listener`."""
    return numpyro.sample("utterance", rsa.speaker(object, game(alpha, cost)))


@infer
def pragmatic_listener(
    utterance: str, alpha: ArrayLike = 1.0, cost: Mapping[str, ArrayLike] = COST
) -> object:
    """L₁: infers the object. "blue" suggests the square, since the circle has the unambiguous word "circle".

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        cost: C(u) for each utterance.

    >>> print(f"{pragmatic_listener('blue').prob('blue square'):.2f}")
    0.60
    """
    return numpyro.sample("object", rsa.listener(utterance, game(alpha, cost)))
