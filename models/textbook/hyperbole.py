"""Why "the kettle cost $10,000" means that it cost too much.

    L₀(x | u, q)    = Σ_v P(v | p = u) [q(u, v) = x]
    S₁(u | p, v, q) ∝ exp(α (log L₀(q(p, v) | u, q) − C(u)))
    L₁(p, v | u)    ∝ P(p) P(v | p) Σ_q S₁(u | p, v, q)

Kao, Wu, Bergen and Goodman (2014), "Nonliteral understanding of number words". Textbook chapter 3.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer


class Item(NamedTuple):
    """The priors for an item whose price is stated."""

    prices: np.ndarray
    """The possible prices, in ascending order. These are also the utterances."""
    weights: ArrayLike
    """P(p) for each price."""
    too_much: ArrayLike
    """P(v | p) for each price: the probability that the buyer considers the price too high."""

    def valence(self, price: ArrayLike) -> dist.Distribution:
        """Return P(v | p) at `price`, interpolated between `prices`."""
        return dist.Bernoulli(jnp.interp(price, self.prices, self.too_much))


KETTLE = Item(
    prices=np.array([50, 51, 500, 501, 1000, 1001, 5000, 5001, 10000, 10001]),
    weights=np.array([0.4205, 0.3865, 0.0533, 0.0538, 0.0223, 0.0211, 0.0112, 0.0111, 0.0083, 0.0120]),
    too_much=np.array([0.3173, 0.3173, 0.7920, 0.7920, 0.8933, 0.8933, 0.9524, 0.9524, 0.9864, 0.9864]),
)
QUDS = {
    "price": lambda price, valence: price,
    "valence": lambda price, valence: valence,
    "price_valence": lambda price, valence: (price, valence),
    "approx": lambda price, valence: rounded(price),
    "approx_valence": lambda price, valence: (rounded(price), valence),
}


def rounded(price: Any) -> Any:
    """Return the multiple of 10 that is nearest to `price`."""
    return (price + 5) // 10 * 10


@infer
def literal_listener(utterance: ArrayLike, qud: str, item: Item = KETTLE) -> object:
    """L₀: infers the answer to `qud`, a key of `QUDS`, from `utterance`.

    `item` is as for `pragmatic_listener`.
    """
    valence = numpyro.sample("valence", item.valence(utterance))
    return QUDS[qud](utterance, valence)


@infer
def speaker(
    price: ArrayLike,
    valence: ArrayLike,
    qud: str,
    alpha: ArrayLike = 1.0,
    precise_cost: ArrayLike = 1.0,
    item: Item = KETTLE,
) -> object:
    """S₁: chooses an utterance that answers `qud` for `price` and `valence`.

    `alpha`, `precise_cost` and `item` are as for `pragmatic_listener`.
    """
    utterance = numpyro.sample("utterance", Choice(item.prices))
    informativity = literal_listener(utterance, qud, item).log_prob(QUDS[qud](price, valence))
    cost = precise_cost * (utterance != rounded(utterance))
    numpyro.factor("utility", alpha * (informativity - cost))
    return utterance


@infer
def pragmatic_listener(
    utterance: ArrayLike, alpha: ArrayLike = 1.0, precise_cost: ArrayLike = 1.0, item: Item = KETTLE
) -> object:
    """L₁: infers `price` and `valence`, which is 1 if the speaker considers the price too high.

    Args:
        utterance: The stated price, one of `item.prices`.
        alpha: α, the speaker's rationality.
        precise_cost: C(u) for a number that is not a multiple of 10. Other numbers cost 0.
        item: The prices and their priors.

    >>> print(f"{pragmatic_listener(10000).marginal('valence').prob(1):.2f}")
    0.95
    """
    price = numpyro.sample("price", Choice(item.prices, item.weights))
    valence = numpyro.sample("valence", item.valence(price))
    qud: Any = numpyro.sample("qud", Choice(list(QUDS)))
    numpyro.sample("heard", speaker(price, valence, qud, alpha, precise_cost, item), obs=utterance)
    return {"price": price, "valence": valence}
