"""What "he is a whale" says about a man.

    L₀(x | u, g) = Σ_f P(f | c = u) [f_g = x]
    S₁(u | f, g) ∝ L₀(f_g | u, g)^α
    L₁(c, f | u) ∝ P(c) P(f | c) Σ_g P(g) S₁(u | f, g)

Kao, Bergen and Goodman (2014), "Formalizing the pragmatics of metaphor understanding". Textbook chapter 3.
"""

from collections.abc import Sequence
from typing import Any

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer

CATEGORIES = ["whale", "person"]
FEATURES = ["large", "graceful", "majestic"]
# P(f | c), with a row for each assignment to (large, graceful, majestic).
WEIGHTS = {
    (1, 1, 1): {"whale": 0.30592786494628, "person": 0.11687632453038},
    (1, 1, 0): {"whale": 0.138078454222818, "person": 0.105787535267869},
    (1, 0, 1): {"whale": 0.179114768847673, "person": 0.11568145784997},
    (1, 0, 0): {"whale": 0.13098781834847, "person": 0.130847056136141},
    (0, 1, 1): {"whale": 0.0947267162507846, "person": 0.15288225956497},
    (0, 1, 0): {"whale": 0.0531420411185539, "person": 0.128098151176801},
    (0, 0, 1): {"whale": 0.0601520520596695, "person": 0.114694702836614},
    (0, 0, 0): {"whale": 0.0378702842057509, "person": 0.135132512637255},
}


def sample_features(category: Any) -> dict[str, int]:
    """Sample from P(f | c) for `category`, and return each feature's value by name."""
    row: Any = numpyro.sample("features", Choice(list(WEIGHTS), [w[category] for w in WEIGHTS.values()]))
    return dict(zip(FEATURES, row, strict=True))


@infer
def literal_listener(utterance: str, goal: str) -> object:
    """L₀: infers the feature named `goal` from `utterance`."""
    return sample_features(utterance)[goal]


@infer
def speaker(large: int, graceful: int, majestic: int, goal: str, alpha: ArrayLike = 3.0) -> object:
    """S₁: chooses an utterance that conveys `large`, `graceful` or `majestic`, as selected by `goal`.

    `alpha` is as for `pragmatic_listener`.
    """
    utterance: Any = numpyro.sample("utterance", Choice(CATEGORIES))
    answer = {"large": large, "graceful": graceful, "majestic": majestic}[goal]
    numpyro.factor("utility", alpha * literal_listener(utterance, goal).log_prob(answer))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any, alpha: ArrayLike = 3.0, goal_prior: Sequence[ArrayLike] | ArrayLike = (1, 1, 1)
) -> object:
    """L₁: infers `category` and the features. After "whale", the category is still almost surely "person".

    Args:
        utterance: One of `CATEGORIES`.
        alpha: α, the speaker's rationality.
        goal_prior: P(g), as a weight for each of `FEATURES`.

    >>> print(f"{pragmatic_listener('whale').marginal('category').prob('person'):.2f}")
    0.99
    """
    category = numpyro.sample("category", Choice(CATEGORIES, [0.01, 0.99]))
    features = sample_features(category)
    goal: Any = numpyro.sample("goal", Choice(FEATURES, goal_prior))
    numpyro.sample("heard", speaker(**features, goal=goal, alpha=alpha), obs=utterance)
    return {"category": category, **features}
