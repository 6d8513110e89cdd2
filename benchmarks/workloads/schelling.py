"""Schelling's coordination game: where to go, given that the other must choose the same of many locations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer, require

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize

DEPTH = 10


def create_utilities(location_count: int) -> np.ndarray:
    return np.random.default_rng(0).random(location_count)


@infer
def player(utilities: np.ndarray, alpha, depth: int):
    location = numpyro.sample("location", Choice(np.arange(len(utilities)), logits=alpha * utilities))
    if depth > 0:
        require(location == numpyro.sample("other", player(utilities, alpha, depth - 1)))
    return location


def build_gricean(location_count: int) -> Query:
    utilities = create_utilities(location_count)
    return lambda alpha: player(utilities, alpha, DEPTH).probs


MEMO_MODEL = """
@memo
def player[p: P](alpha, depth):
    me: thinks[
        other: chooses(p in P, wpp=player[p](alpha, depth - 1) if depth > 1 else prior_weight(p, alpha))
    ]
    me: chooses(p in P, wpp=prior_weight(p, alpha) * Pr[other.p == p])
    return Pr[me.p == p]
"""


def build_memo(location_count: int) -> Query:
    utilities = jnp.asarray(create_utilities(location_count))
    prior_weight = jax.jit(lambda p, alpha: jnp.exp(alpha * utilities[p]))
    model = compile_memo_models(MEMO_MODEL, P=jnp.arange(location_count), prior_weight=prior_weight)["player"]
    return lambda alpha: model(alpha, DEPTH)


def build_jax(location_count: int) -> Query:
    """Each level multiplies by the prior once more, so the recursion has a closed form."""
    utilities = create_utilities(location_count)
    return jax.jit(lambda alpha: normalize(jnp.exp((DEPTH + 1) * alpha * utilities)))


WORKLOAD = Workload(
    cases=[
        Case("20 locations", {"location_count": 20}, small=True),
        Case("1,000 locations", {"location_count": 1000}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=1.0,
)
