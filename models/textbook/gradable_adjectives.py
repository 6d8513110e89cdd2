"""How much is "expensive"? A listener infers the price and the threshold together.

    L₀(p | u, θ) ∝ P(p) ⟦u⟧_θ(p)
    S₁(u | p, θ) ∝ exp(α (log L₀(p | u, θ) − C(u)))
    L₁(p, θ | u) ∝ P(p) S₁(u | p, θ)

Lassiter and Goodman (2013), "Context, scale structure, and statistics in the interpretation of positive-form
adjectives". Textbook chapter 5, where prices and thresholds lie on a grid. With `continuous=True`, prices are
log-normal, and the threshold is uniform over the grid's range.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer
from .. import rsa
from ._prices import PRICES, WEIGHTS


def prior(item: str, continuous: bool = False) -> dist.Distribution:
    """Return P(p), the prior over prices. `item` and `continuous` are as for `pragmatic_listener`."""
    if not continuous:
        return Choice(PRICES[item], WEIGHTS[item])
    log_prices, weights = np.log(PRICES[item]), WEIGHTS[item]
    mean = np.average(log_prices, weights=weights)
    return dist.LogNormal(mean, np.sqrt(np.average((log_prices - mean) ** 2, weights=weights)))


def game(
    threshold: ArrayLike, item: str, alpha: ArrayLike = 2.0, cost: ArrayLike = 1.0, continuous: bool = False
) -> rsa.Game:
    """Return the RSA game for a fixed `threshold`.

    `item`, `alpha`, `cost` and `continuous` are as for `pragmatic_listener`.
    """

    def meaning(utterance: str, price: Any) -> Any:
        return utterance == "silence" or price >= threshold

    costs = {"expensive": cost, "silence": 0.0}
    return rsa.Game(prior(item, continuous), list(costs), meaning, alpha, lambda utterance: costs[utterance])


@infer
def literal_listener(utterance: str, threshold: ArrayLike, item: str, continuous: bool = False) -> object:
    """L₀: infers the price from `utterance`, given `threshold`.

    `item` and `continuous` are as for `pragmatic_listener`.
    """
    return numpyro.sample(
        "price", rsa.literal_listener(utterance, game(threshold, item, continuous=continuous))
    )


@infer
def speaker(
    price: Any,
    threshold: ArrayLike,
    item: str,
    alpha: ArrayLike = 2.0,
    cost: ArrayLike = 1.0,
    continuous: bool = False,
) -> object:
    """S₁: chooses an utterance for `price`, given `threshold`.

    `item`, `alpha`, `cost` and `continuous` are as for `pragmatic_listener`.
    """
    return numpyro.sample("utterance", rsa.speaker(price, game(threshold, item, alpha, cost, continuous)))


@infer
def pragmatic_listener(
    utterance: Any, item: str, alpha: ArrayLike = 2.0, cost: ArrayLike = 1.0, continuous: bool = False
) -> object:
    """L₁: infers `price` and `threshold`. An expensive sweater costs less than an average laptop.

    Args:
        utterance: "expensive" or "silence".
        item: "coffee maker", "headphones", "laptop", "sweater" or "watch".
        alpha: α, the speaker's rationality.
        cost: C(expensive). The cost of silence is 0.
        continuous: Whether prices and thresholds are continuous instead of on a grid.

    >>> sweater = pragmatic_listener("expensive", "sweater").marginal("price")
    >>> print(f"{sweater.mean:.0f} {prior('laptop').mean:.0f}")
    137 1017
    """
    price = numpyro.sample("price", prior(item, continuous))
    thresholds = dist.Uniform(min(PRICES[item]), max(PRICES[item])) if continuous else Choice(PRICES[item])
    threshold = numpyro.sample("threshold", thresholds)
    numpyro.sample("heard", speaker(price, threshold, item, alpha, cost, continuous), obs=utterance)
    return {"price": price, "threshold": threshold}
