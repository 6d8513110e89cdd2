"""Inferring the strengths of players from the results of their teams.

    strength(player) = max(Normal(1, 1), 0.01)
    force(team)      = Σ strength(player), halved for each player who is lazy in that match
    P(strengths | matches) ∝ P(strengths) Π P(force(winners) > force(losers))

After Gerstenberg and Goodman (2012), "Ping pong in Church: Productive use of concepts in human probabilistic
inference". The code has no `if` on a sampled value, so all particles run in one vectorized execution.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from ...inference import infer, require


class Match(NamedTuple):
    """The names of the players on the winning and the losing team."""

    winners: Sequence[str]
    losers: Sequence[str]


MATCHES = (Match(["Ann", "Bo"], ["Cy", "Di"]), Match(["Ann", "Di"], ["Cy", "Ed"]))


@infer(samples=50_000)
def observer(player: str, matches: Sequence[Match] = MATCHES, laziness: float = 1 / 3) -> jax.Array:
    """Infers the strength of `player`.

    Args:
        player: The name of a player.
        matches: The observed results.
        laziness: The probability that a player is lazy in a match.

    >>> print(f"{observer('Ann').mean:.1f}")
    1.7
    """

    # Each execution creates its own cache, so a player has one strength in all matches.
    @functools.cache
    def sample_strength(name: str) -> jax.Array:
        return jnp.maximum(numpyro.sample(f"strength of {name}", dist.Normal(1, 1)), 0.01)

    def sample_force(name: str, match_index: int) -> jax.Array:
        is_lazy = numpyro.sample(f"{name} is lazy in match {match_index}", dist.Bernoulli(laziness))
        return jnp.where(is_lazy, 0.5, 1.0) * sample_strength(name)

    strength = sample_strength(player)
    for index, (winners, losers) in enumerate(matches):
        require(
            sum(sample_force(name, index) for name in winners)
            > sum(sample_force(name, index) for name in losers)
        )
    return strength
