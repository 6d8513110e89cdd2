"""The implicature of "some" weakens when the speaker has not seen every apple.

    L₀(s | u)    ∝ ⟦u⟧(s)
    S₁(u | a, s) ∝ Σ_b B(b | s, a) exp(α (log L₀(b | u) − 1))
    L₁(s | u, a) ∝ P(s) S₁(u | a, s)

The speaker samples the apples that she cannot see, so her utterance may be false. This is textbook
chapter 2's simplification of Goodman and Stuhlmüller (2013), "Knowledge and implicature: Modeling language
understanding as social cognition". The speaker of `scalar_knowledge` maximises expected utility instead.
"""

from collections.abc import Sequence
from typing import Any

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer, require

MEANING = {
    "all": lambda count: count == 3,
    "some": lambda count: count >= 1,
    "none": lambda count: count == 0,
}
COST = 1.0


def sample_apples(base_rate: ArrayLike) -> tuple[ArrayLike, ...]:
    """Sample whether each of three apples is red, with probability `base_rate`."""
    return tuple(numpyro.sample(f"apple {i}", dist.Bernoulli(base_rate)) for i in (1, 2, 3))


@infer
def belief(state: Sequence[ArrayLike], access: Sequence[bool], base_rate: ArrayLike = 0.8) -> object:
    """B: the speaker's distribution over states, if the true state is `state`.

    `access` and `base_rate` are as for `pragmatic_listener`.
    """
    guesses = sample_apples(base_rate)
    return tuple(red if seen else guess for red, seen, guess in zip(state, access, guesses, strict=True))


@infer
def literal_listener(utterance: str) -> object:
    """L₀: infers which apples are red from `utterance`."""
    state = sample_apples(0.5)
    require(MEANING[utterance](sum(state)))
    return state


@infer
def speaker(
    access: Sequence[bool], state: Sequence[ArrayLike], alpha: ArrayLike = 1.0, base_rate: ArrayLike = 0.8
) -> object:
    """S₁: chooses an utterance for a state sampled from her belief about `state`.

    `access`, `alpha` and `base_rate` are as for `pragmatic_listener`.
    """
    believed = numpyro.sample("believed", belief(state, access, base_rate))
    utterance: Any = numpyro.sample("utterance", Choice(list(MEANING)))
    numpyro.factor("utility", alpha * (literal_listener(utterance).log_prob(believed) - COST))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any, access: Sequence[bool], alpha: ArrayLike = 1.0, base_rate: ArrayLike = 0.8
) -> object:
    """L₁: infers the number of red apples.

    Args:
        utterance: The observed utterance.
        access: a, whether the speaker saw each of the three apples.
        alpha: α, the speaker's rationality.
        base_rate: The prior probability that an apple is red.

    >>> for access in [(True, True, True), (True, False, False)]:
    ...     print(f"{pragmatic_listener('some', access).prob(3):.2f}")
    0.12
    0.31
    """
    state = sample_apples(base_rate)
    numpyro.sample("heard", speaker(access, state, alpha, base_rate), obs=utterance)
    return sum(state)
