"""How saying what everyone knows, and then saying nothing, tells children that they are muddy.

Each child sees every forehead but her own. Their father says that at least one is muddy. Then he asks, round
after round, who knows whether she is.

    C₀(w)         ∝ P(w) [someone is muddy in w]
    B_t(w | i, v) ∝ C_t(w) [w agrees with v on everyone but i]
    C_{t+1}(w)    ∝ C_t(w) Π_i [B_t(w_i | i, w) is certain if and only if i said that she knew]

C is what is common knowledge. The puzzle is as in Fagin, Halpern, Moses and Vardi (1995), *Reasoning About
Knowledge*.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer, require

Rounds = Sequence[Collection[int]]
"""For each round so far, the children who said that they knew."""


@infer
def common_ground(children: int, rounds: Rounds = (), prior: ArrayLike = 0.5) -> object:
    """C: infers which children are muddy from the public announcements alone.

    Args:
        children: The number of children.
        rounds: For each completed round, the indices of the children who said that they knew.
        prior: The prior probability that a child is muddy.

    >>> print(f"{common_ground(3, [[], [0, 2]]).prob((1, 0, 1)):.2f}")
    1.00
    """
    if not rounds:
        muddy: Any = tuple(numpyro.sample(f"child {i}", dist.Bernoulli(prior)) for i in range(children))
        require(sum(muddy) > 0)
        return muddy
    *earlier_rounds, last_round = rounds
    muddy = numpyro.sample("muddy", common_ground(children, earlier_rounds, prior))
    for child in range(children):
        require(certain(belief(child, muddy, earlier_rounds, prior)) == (child in last_round))
    return muddy


@infer
def belief(child: int, world: Sequence[ArrayLike], rounds: Rounds = (), prior: ArrayLike = 0.5) -> object:
    """B: the belief of the child with index `child` about whether she is muddy.

    `world` has a 1 for each muddy child. The entry for `child` is ignored.

    `rounds` and `prior` are as for `common_ground`.

    >>> [f"{belief(0, (1, 1, 1, 0), [[]] * silences).prob(1):.1f}" for silences in range(3)]
    ['0.5', '0.5', '1.0']
    """
    muddy = numpyro.sample("muddy", Choice(np.arange(2)))
    candidate_world: Any = (*world[:child], muddy, *world[child + 1 :])
    numpyro.sample("world", common_ground(len(world), list(rounds), prior), obs=candidate_world)
    return muddy


def certain(muddy: Choice) -> jax.Array:
    """Return whether the belief `muddy` gives probability 0 to one of the values 0 and 1."""
    return (muddy.prob(0) == 0) | (muddy.prob(1) == 0)
