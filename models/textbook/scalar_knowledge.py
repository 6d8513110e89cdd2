"""A listener infers how many apples are red, and how much the speaker knows about them.

    B(s | a, k)     ∝ P(s) H(k | s, a)
    L₀(s | u)       ∝ P(s) ⟦u⟧(s)
    S₁(u | a, k)    ∝ w(u) exp(α Σ_s B(s | a, k) log L₀(s | u))
    L₁(s, a, k | u) ∝ P(s) H(k | s, a) S₁(u | a, k)

After Goodman and Stuhlmüller (2013), "Knowledge and implicature: Modeling language understanding as social
cognition". Textbook chapter 2.
"""

from math import comb
from typing import Any

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer, require

UTTERANCE_PRIOR = {"all": 1.0, "some": 1.0, "none": 1.0, "null": 1e-7}


def meaning(utterance: str, state: Any, n: int) -> ArrayLike:
    """Return whether `utterance` is true if `state` of `n` apples are red."""
    return {"all": state == n, "some": state >= 1, "none": state == 0, "null": True}[utterance]


def hypergeometric(state: Any, access: int, n: int) -> Choice:
    """H: the number of red apples in a sample of size `access`, if `state` of `n` apples are red."""
    counts = range(access + 1)
    return Choice(counts, [comb(state, k) * comb(n - state, access - k) for k in counts])


@infer
def belief(access: int, observed: ArrayLike, base_rate: ArrayLike = 0.8, n: int = 3) -> object:
    """B: infers the number of red apples, given that `observed` of the `access` visible apples are red.

    `base_rate` and `n` are as for `pragmatic_listener`.
    """
    state = numpyro.sample("state", dist.Binomial(n, base_rate))
    numpyro.sample("observed", hypergeometric(state, access, n), obs=observed)
    return state


@infer
def literal_listener(utterance: str, base_rate: ArrayLike = 0.8, n: int = 3) -> object:
    """L₀: infers the number of red apples from `utterance`.

    `base_rate` and `n` are as for `pragmatic_listener`.
    """
    state = numpyro.sample("state", dist.Binomial(n, base_rate))
    require(meaning(utterance, state, n))
    return state


@infer
def speaker(
    access: int, observed: ArrayLike, alpha: ArrayLike = 1.0, base_rate: ArrayLike = 0.8, n: int = 3
) -> object:
    """S₁: chooses an utterance, given that `observed` of the `access` visible apples are red.

    `alpha`, `base_rate` and `n` are as for `pragmatic_listener`.
    """
    utterance: Any = numpyro.sample(
        "utterance", Choice(list(UTTERANCE_PRIOR), list(UTTERANCE_PRIOR.values()))
    )
    listener = literal_listener(utterance, base_rate, n)
    numpyro.factor("utility", alpha * belief(access, observed, base_rate, n).expectation(listener.log_prob))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any, alpha: ArrayLike = 1.0, base_rate: ArrayLike = 0.8, n: int = 3
) -> object:
    """L₁: infers `state`, `access` and `observed`. Only a speaker with full access says "all".

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        base_rate: The prior probability that an apple is red.
        n: The number of apples.

    >>> print(f"{pragmatic_listener('all').marginal('access').prob(3):.2f}")
    1.00
    """
    state = numpyro.sample("state", dist.Binomial(n, base_rate))
    access: Any = numpyro.sample("access", Choice(range(n + 1)))
    observed = numpyro.sample("observed", hypergeometric(state, access, n))
    numpyro.sample("heard", speaker(access, observed, alpha, base_rate, n), obs=utterance)
    return {"state": state, "access": access, "observed": observed}
