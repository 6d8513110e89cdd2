"""Does "every apple isn't red" mean that none is, or that not all are?

    L₀(x | u, i, q) ∝ Σ_s ⟦u⟧ᵢ(s) [q(s) = x]
    S₁(u | i, s, q) ∝ exp(α (log L₀(q(s) | u, i, q) − 1))
    L₁(s | u)       ∝ P(s) Σ_{i,q} P(i) P(q) S₁(u | i, s, q)
    S₂(u | s)       ∝ L₁(s | u)

Scontras and Pearl (2021), "When pragmatics matters more for truth-value judgments: An investigation of
quantifier scope ambiguity". Textbook chapter 4.
"""

from collections.abc import Sequence
from typing import Any

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer, require

STATES = [0, 1, 2, 3]
SCOPES = ["surface", "inverse"]
QUDS = {"how many?": lambda n: n, "all red?": lambda n: n == 3, "none red?": lambda n: n == 0}
UTTERANCES = ["null", "every-not"]
COST = 1.0


def meaning(utterance: str, scope: str, state: Any) -> ArrayLike:
    """Return whether `utterance` is true under `scope` if `state` of three apples are red."""
    return utterance == "null" or (state == 0 if scope == "surface" else state < 3)


@infer
def literal_listener(utterance: str, scope: str, qud: str) -> object:
    """L₀: infers the answer to `qud` from `utterance`, under `scope`."""
    state = numpyro.sample("state", Choice(STATES))
    require(meaning(utterance, scope, state))
    return QUDS[qud](state)


@infer
def speaker(scope: str, state: int, qud: str, alpha: ArrayLike = 1.0) -> object:
    """S₁: chooses an utterance that answers `qud` for `state`, under `scope`.

    `alpha` is as for `pragmatic_speaker`.
    """
    utterance: Any = numpyro.sample("utterance", Choice(UTTERANCES))
    informativity = literal_listener(utterance, scope, qud).log_prob(QUDS[qud](state))
    numpyro.factor("utility", alpha * (informativity - COST))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any,
    alpha: ArrayLike = 1.0,
    state_prior: Sequence[ArrayLike] | ArrayLike = (1, 1, 1, 1),
    scope_prior: Sequence[ArrayLike] | ArrayLike = (1, 1),
    qud_prior: Sequence[ArrayLike] | ArrayLike = (1, 1, 1),
) -> object:
    """L₁: infers the number of red apples from `utterance`.

    `alpha`, `state_prior`, `scope_prior` and `qud_prior` are as for `pragmatic_speaker`.
    """
    state: Any = numpyro.sample("state", Choice(STATES, state_prior))
    scope: Any = numpyro.sample("scope", Choice(SCOPES, scope_prior))
    qud: Any = numpyro.sample("qud", Choice(list(QUDS), qud_prior))
    numpyro.sample("heard", speaker(scope, state, qud, alpha), obs=utterance)
    return state


@infer
def pragmatic_speaker(
    state: int,
    alpha: ArrayLike = 1.0,
    state_prior: Sequence[ArrayLike] | ArrayLike = (1, 1, 1, 1),
    scope_prior: Sequence[ArrayLike] | ArrayLike = (1, 1),
    qud_prior: Sequence[ArrayLike] | ArrayLike = (1, 1, 1),
) -> object:
    """S₂: chooses an utterance. The probability of "every-not" models the endorsement rate.

    Args:
        state: s, the number of red apples.
        alpha: α, the rationality of S₁.
        state_prior: P(s), as a weight for each of `STATES`.
        scope_prior: P(i), as a weight for each of `SCOPES`.
        qud_prior: P(q), as a weight for each of `QUDS`.

    >>> print(f"{pragmatic_speaker(2).prob('every-not'):.2f}")
    0.50
    """
    utterance: Any = numpyro.sample("utterance", Choice(UTTERANCES))
    listener = pragmatic_listener(utterance, alpha, state_prior, scope_prior, qud_prior)
    numpyro.sample("understood", listener, obs=state)
    return utterance
