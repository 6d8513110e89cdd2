"""Why "the weather is terrible" can mean that it is amazing: both have high arousal.

    L₀(x | u, g)       = Σ_{v,a} P(v | s = u) P(a | s = u) [g(u, v, a) = x]
    S₁(u | s, v, a, g) ∝ L₀(g(s, v, a) | u, g)^α
    L₁(s, v, a | u)    ∝ P(s) P(v | s) P(a | s) Σ_g S₁(u | s, v, a, g)

Textbook chapter 3's reduced version of Kao and Goodman (2015), "Let's talk (ironically) about the weather:
Modeling verbal irony".
"""

from collections.abc import Sequence
from typing import Any

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer

STATES = ["terrible", "ok", "amazing"]
NEGATIVE = {"terrible": 0.99, "ok": 0.5, "amazing": 0.01}
AROUSED = {"terrible": 0.9, "ok": 0.1, "amazing": 0.9}
GOALS = ["state", "valence", "arousal"]


def sample_world(state: Any) -> dict[str, Any]:
    """Sample the speaker's valence and arousal for the weather `state`, and return all three."""
    valence = numpyro.sample("valence", Choice([-1, 1], [NEGATIVE[state], 1 - NEGATIVE[state]]))
    arousal = numpyro.sample("arousal", Choice(["low", "high"], [1 - AROUSED[state], AROUSED[state]]))
    return {"state": state, "valence": valence, "arousal": arousal}


@infer
def literal_listener(utterance: str, goal: str) -> object:
    """L₀: infers the dimension `goal`, one of `GOALS`, from `utterance`."""
    return sample_world(utterance)[goal]


@infer
def speaker(state: str, valence: int, arousal: str, goal: str, alpha: ArrayLike = 1.0) -> object:
    """S₁: chooses an utterance that conveys `state`, `valence` or `arousal`, as selected by `goal`.

    `alpha` is as for `pragmatic_listener`.
    """
    utterance: Any = numpyro.sample("utterance", Choice(STATES))
    answer = {"state": state, "valence": valence, "arousal": arousal}[goal]
    numpyro.factor("utility", alpha * literal_listener(utterance, goal).log_prob(answer))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any, alpha: ArrayLike = 1.0, state_prior: Sequence[ArrayLike] | ArrayLike = (1, 50, 50)
) -> object:
    """L₁: infers `state`, `valence` and `arousal`.

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        state_prior: P(s), as a weight for each of `STATES`. By default, terrible weather is rare.

    >>> print(f"{pragmatic_listener('terrible').marginal('state').prob('amazing'):.2f}")
    0.47
    """
    world = sample_world(numpyro.sample("state", Choice(STATES, state_prior)))
    goal: Any = numpyro.sample("goal", Choice(GOALS))
    numpyro.sample("heard", speaker(**world, goal=goal, alpha=alpha), obs=utterance)
    return world
