"""Muddy children: the expected number who are muddy, after some silent rounds. Alpha is the prior."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.planning.muddy_children import common_ground

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize


def build_gricean(child_count: int, round_count: int) -> Query:
    return lambda alpha: common_ground(child_count, [[]] * round_count, alpha).expectation(sum)


MEMO_MODEL = """
@cached
@memo
def common_belief[w: W](alpha, t):
    nature: chooses(
        w in W, wpp=common_belief[w](alpha, t - 1) * silent[w](alpha, t - 1) if t > 0 else prior(w, alpha)
    )
    return Pr[nature.w == w]

@memo
def belief[c: C, v: V](alpha, t):
    child: knows(c)
    child: thinks[
        nature: knows(c),
        nature: chooses(w in W, wpp=common_belief[w](alpha, t)),
        nature: chooses(v in V, wpp=1.0 * (view(w, c) == v)),
    ]
    child: observes [nature.v] is v
    return child[Pr[muddy(nature.w, c) == 1] * Pr[muddy(nature.w, c) == 0]]

@memo
def silent[w: W](alpha, t):
    father: knows(w)
    father: chooses(c in C, wpp=1)
    father: chooses(v in V, wpp=1.0 * (view(w, c) == v))
    return Pr[belief[father.c, father.v](alpha, t) == 0] == 0

@memo
def count(alpha, t):
    nature: chooses(w in W, wpp=common_belief[w](alpha, t))
    return E[total(nature.w)]
"""


def build_memo(child_count: int, round_count: int) -> Query:
    """A world is a number with a bit for each child, and a view is one without the viewer's bit."""
    total = jax.jit(jax.lax.population_count)
    count = compile_memo_models(
        MEMO_MODEL,
        W=jnp.arange(1, 2**child_count),
        V=jnp.arange(2 ** (child_count - 1)),
        C=jnp.arange(child_count),
        total=total,
        prior=jax.jit(lambda w, alpha: (alpha / (1 - alpha)) ** total(w)),
        muddy=jax.jit(lambda w, c: w >> c & 1),
        view=jax.jit(lambda w, c: w >> (c + 1) << c | w & ((1 << c) - 1)),
    )["count"]
    return lambda alpha: count(alpha, round_count)


def build_jax(child_count: int, round_count: int) -> Query:
    """A child is unsure while the world in which only she differs is still possible."""
    worlds = np.arange(2**child_count)
    total, flipped = np.bitwise_count(worlds), worlds[:, None] ^ 1 << np.arange(child_count)

    @jax.jit
    def compute_answer(alpha):
        possible = jax.lax.fori_loop(
            0, round_count, lambda _, is_possible: is_possible & is_possible[flipped].all(1), total > 0
        )
        return normalize(possible * (alpha / (1 - alpha)) ** total) @ total

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("8 children, 5 rounds", {"child_count": 8, "round_count": 5}, small=True)],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=0.3,
    is_sequential=True,
)
