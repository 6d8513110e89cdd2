"""The Rational Speech Act agents of Frank and Goodman (2012), for any states, utterances and meanings.

    L₀(s | u) ∝ P(s) ⟦u⟧(s)
    Sₙ(u | s) ∝ exp(α (log Lₙ₋₁(s | u) − C(u)))
    Lₙ(s | u) ∝ P(s) Sₙ(u | s)

A false utterance stays impossible at α = 0, and a state that no utterance fits has probability 0.
With finitely many states, `depth=math.inf` gives the limit of the recursion.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from ..inference import Choice, find_fixed_point, infer, temper

MAX_ALPHA = 1e9
"""The bound that `temper` puts on a concrete α. Code that traces α must check the bound first."""


def get_zero_cost(utterance: object) -> float:
    """Return 0, the default cost of every utterance."""
    return 0.0


@dataclass(frozen=True)
class Game:
    """The common knowledge of a speaker and a listener.

    Args:
        prior: P(s), a `Choice` or any other distribution over states. With a continuous one, L₀ is a density.
        utterances: The speaker's alternatives. A list is enumerated sequentially, and an array in parallel.
        meaning: ⟦u⟧(s) as `meaning(utterance, state)`, which is true, false or a graded weight.
        alpha: The speaker's rationality, at most 1e9. For a speaker who maximizes, use `Choice.best`.
        cost: C(u) as `cost(utterance)`.

    >>> def meaning(utterance, n):
    ...     return {"none": n == 0, "some": n > 0, "all": n == 3}[utterance]
    >>> game = Game(Choice([0, 1, 2, 3]), ["none", "some", "all"], meaning)
    >>> print(f"{listener('some', game).prob(3):.4f}")
    0.1111
    """

    prior: Distribution
    utterances: Iterable[object]
    meaning: Callable[..., ArrayLike]
    alpha: ArrayLike = 1.0
    cost: Callable[..., ArrayLike] = get_zero_cost


@infer
def literal_listener(utterance: object, game: Game) -> object:
    """L₀: the prior, restricted to the states that the utterance fits.

    Args:
        utterance: The utterance that was heard.
        game: The prior and the meanings.

    Returns:
        The distribution over states.
    """
    state = numpyro.sample("state", game.prior)
    numpyro.factor("meaning", jnp.log(game.meaning(utterance, state)))
    return state


@infer
def speaker(state: object, game: Game, depth: float = 1) -> object:
    """Sₙ: prefers utterances of low cost that lead the listener one level down to the state.

    Args:
        state: The state that the speaker means.
        game: The prior, utterances, meanings, rationality and costs.
        depth: The level n, from 1, or `math.inf` for the limit of the recursion.

    Returns:
        The distribution over utterances.
    """
    if depth == math.inf:
        utterances = list(game.utterances)
        index = cast(int, numpyro.sample("utterance", Choice(range(len(utterances)))))
        utterance, addressee = utterances[index], _sample_limit_listener(index, game)
    else:
        utterance = numpyro.sample("utterance", Choice(game.utterances))
        addressee = literal_listener(utterance, game) if depth == 1 else listener(utterance, game, depth - 1)
    informativity = addressee.log_prob(state)
    numpyro.factor("utility", temper(informativity - game.cost(utterance), game.alpha))
    return utterance


@infer
def listener(utterance: object, game: Game, depth: float = 1) -> object:
    """Lₙ: infers the state from the speaker's choice.

    Args:
        utterance: The utterance that was heard.
        game: The prior, utterances, meanings, rationality and costs.
        depth: The level n, where 0 is the literal listener, or `math.inf` for the limit of the recursion.

    Returns:
        The distribution over states.

    >>> game = Game(Choice([1, 2]), ["some", "all"], lambda word, n: word == "some" or n == 2, alpha=2.0)
    >>> [f"{listener('some', game, depth).prob(1):.3f}" for depth in (0, 1, math.inf)]
    ['0.500', '0.833', '1.000']
    """
    if depth < 0:
        raise ValueError(f"depth is {depth}, but listeners start at depth 0 and speakers at depth 1.")
    if depth == 0:
        return numpyro.sample("state", literal_listener(utterance, game))
    state = numpyro.sample("state", game.prior)
    numpyro.sample("heard", speaker(state, game, depth), obs=cast(ArrayLike, utterance))
    return state


@infer
def _sample_state(game: Game) -> object:
    return numpyro.sample("state", game.prior)


@infer
def _iterate_listeners(game: Game) -> object:
    """log L∞(s | u), with a row for each utterance. This is a model so that all agents share one call."""
    prior = _sample_state(game)
    states, costs = prior.enumerate_support(), jnp.array([*map(game.cost, game.utterances)])
    # The listener of an utterance that is never true has no values, and may give one -inf for all states.
    rows = [literal_listener(word, game).log_prob(states) for word in game.utterances]
    literal_logits = jnp.stack([jnp.broadcast_to(row, len(states)) for row in rows])

    def update_listeners(listeners: Choice) -> Choice:
        speakers = Choice(np.arange(len(costs)), logits=temper(listeners.logits.T - costs, game.alpha))
        return Choice(np.arange(len(states)), logits=speakers.logits.T + prior.logits)

    return find_fixed_point(update_listeners, Choice(np.arange(len(states)), logits=literal_logits)).logits


@infer
def _sample_limit_listener(utterance_index: int, game: Game) -> object:
    (logits,) = _iterate_listeners(game).values
    states = _sample_state(game).enumerate_support()
    return numpyro.sample("state", Choice(states, logits=logits[utterance_index]))
