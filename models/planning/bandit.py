"""Explore or exploit? An agent plans its pulls of a bandit's arms, knowing that it will learn from them.

    b_a′(θ | r)  ∝ b_a(θ) θ^r (1 − θ)^(1 − r)
    Q_n(b, a)    = Σ_θ b_a(θ) Σ_r P(r | θ) (r + V_{n−1}(b′))
    π_n(a | b)   ∝ exp(α Q_n(b, a))
    V_n(b)       = Σ_a π_n(a | b) Q_n(b, a), and V₀ = 0

The state is the belief b, with a `Choice` over each arm's reward probability θ. After the agent of Evans,
Stuhlmüller, Salvatier and Filan, *Modeling Agents with Probabilistic Programs*.
"""

from collections.abc import Mapping
from typing import Any

import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer

Beliefs = Mapping[Any, Choice]
"""For each arm, a distribution over the probability of a reward of 1."""


@infer
def posterior(belief: Choice, reward: int) -> object:
    """Infers an arm's reward probability θ from the prior `belief` and one `reward`, 0 or 1."""
    theta = numpyro.sample("chance", belief)
    numpyro.sample("reward", dist.Bernoulli(theta), obs=reward)
    return theta


@infer
def updated_belief(belief: Choice, reward: int) -> object:
    """The posterior of `belief` after `reward`, without the evidence, which depends on reward order."""
    return numpyro.sample("chance", posterior(belief, reward))


@infer
def worth(arm: Any, beliefs: Beliefs, pulls: int, alpha: ArrayLike | None = None) -> object:
    """The distribution of the return after pulling `arm`. Its mean is Q.

    `beliefs`, `pulls` and `alpha` are as for `agent`.
    """
    theta = beliefs[arm].mean
    reward: Any = numpyro.sample("reward", Choice([0, 1], [1 - theta, theta]))
    if pulls == 1:
        return reward
    return reward + value({**beliefs, arm: updated_belief(beliefs[arm], reward)}, pulls - 1, alpha).mean


@infer
def agent(beliefs: Beliefs, pulls: int, alpha: ArrayLike | None = None) -> object:
    """π: chooses the next arm.

    Args:
        beliefs: For each arm, a `Choice` over its reward probability.
        pulls: n, the number of remaining pulls.
        alpha: α, the agent's rationality. With `None`, the agent maximises Q.

    >>> beliefs = {"known": Choice([0.55]), "new": Choice([0.2, 0.8])}
    >>> [agent(beliefs, pulls).mode for pulls in (1, 5)]
    ['known', 'new']
    """
    if alpha is None:
        return numpyro.sample("arm", Choice.best(list(beliefs), lambda arm: worth(arm, beliefs, pulls).mean))
    arm = numpyro.sample("arm", Choice(list(beliefs)))
    numpyro.factor("utility", alpha * worth(arm, beliefs, pulls, alpha).mean)
    return arm


@infer
def value(beliefs: Beliefs, pulls: int, alpha: ArrayLike | None = None) -> object:
    """The distribution of Q over the arms that `agent` chooses. Its mean is V.

    `beliefs`, `pulls` and `alpha` are as for `agent`.
    """
    arm = numpyro.sample("arm", agent(beliefs, pulls, alpha))
    return worth(arm, beliefs, pulls, alpha).mean
