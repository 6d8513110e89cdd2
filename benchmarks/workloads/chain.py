"""Scalar implicature under a deep chain of speakers and listeners: the last listener's table.

At α = 1 the chain converges slowly enough that every level still changes the answer.
"""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.inference import Choice
from gricean.models import rsa

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from . import lexicon
from ._peers import compile_memo_models, normalize

STATES = [0, 1, 2, 3]
EXTENSIONS = {"none": [0], "some": [1, 2, 3], "all": [3]}
LITERAL = normalize(np.array([np.isin(STATES, states) for states in EXTENSIONS.values()]))


def build_gricean(depth: int) -> Query:
    def compute_answer(alpha):
        game = rsa.Game(
            Choice(STATES), list(EXTENSIONS), lambda word, state: state in EXTENSIONS[word], alpha
        )
        posteriors = rsa.listener.over({"utterance": list(EXTENSIONS)}, game=game, depth=depth)
        return jnp.stack([posteriors.prob(state) for state in STATES], 1)

    return compute_answer


MEMO_MODEL = """
@memo
def compute_level[u: U, s: S](previous_listener: ..., alpha):
    hearer: thinks[
        speaker: given(s in S, wpp=1),
        speaker: chooses(u in U, wpp=get_entry(previous_listener, u, s) ** alpha),
    ]
    hearer: observes[speaker.u] is u
    hearer: knows(s)
    return hearer[Pr[speaker.s == s]]
"""


def build_memo(depth: int) -> Query:
    """One level is a memo model. memo's own recursion would overflow the stack, and unroll under `jit`."""
    domains = {"U": jnp.arange(len(EXTENSIONS)), "S": jnp.arange(len(STATES))}
    compute_level = compile_memo_models(
        MEMO_MODEL, get_entry=jax.jit(lambda table, u, s: table[u, s]), **domains
    )["compute_level"]
    return jax.jit(
        lambda alpha: jax.lax.fori_loop(
            0, depth, lambda _, previous_listener: compute_level(previous_listener, alpha), LITERAL
        )
    )


def build_jax(depth: int) -> Query:
    listener = lexicon.build_jax(len(STATES), depth)
    return jax.jit(lambda alpha: listener(alpha, LITERAL))


WORKLOAD = Workload(
    cases=[
        Case("depth 10", {"depth": 10}, small=True, webppl=True),
        Case("depth 1,000", {"depth": 1000}, webppl=True),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=1.0,
    webppl_file="chain.wppl",
    build_webppl_inputs=lambda depth: {"depth": depth, "states": STATES, "extensions": EXTENSIONS},
)
