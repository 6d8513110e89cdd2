"""RSA on a random graded lexicon: the listener's whole table, shaped (utterance, state)."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.inference import Choice
from gricean.models import rsa

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models


def create_lexicon(size: int, depth: int) -> tuple[jax.Array]:
    """About half of the meanings are 0, but no whole row or column is."""
    rng = np.random.default_rng(0)
    is_nonzero = (rng.random((size, size)) < 0.5) | np.eye(size, dtype=bool)
    return (jnp.asarray(is_nonzero * rng.uniform(0.1, 1, (size, size))),)


def build_gricean(size: int, depth: int) -> Query:
    items = np.arange(size)

    def compute_answer(alpha, lexicon):
        game = rsa.Game(Choice(items), items, lambda utterance, state: lexicon[utterance, state], alpha)
        return rsa.listener.over({"utterance": items}, game=game, depth=depth).probs

    return compute_answer


MEMO_MODEL = """
@memo
def literal[u: U, s: S](lexicon: ...):
    hearer: knows(u)
    hearer: chooses(s in S, wpp=meaning(lexicon, u, s))
    return Pr[hearer.s == s]

@memo
def listener[u: U, s: S](lexicon: ..., alpha, depth):
    hearer: thinks[
        speaker: given(s in S, wpp=1),
        speaker: chooses(u in U, wpp=(
            listener[u, s](lexicon, alpha, depth - 1) if depth > 1 else literal[u, s](lexicon)
        ) ** alpha),
    ]
    hearer: observes[speaker.u] is u
    hearer: knows(s)
    return hearer[Pr[speaker.s == s]]
"""


def build_memo(size: int, depth: int) -> Query:
    """A power, since exp(α log L) has a NaN gradient where L is 0."""
    items = jnp.arange(size)
    meaning = jax.jit(lambda lexicon, u, s: lexicon[u, s])
    listener = compile_memo_models(MEMO_MODEL, U=items, S=items, meaning=meaning)["listener"]
    return lambda alpha, lexicon: listener(lexicon, alpha, depth)


def build_jax(size: int, depth: int) -> Query:
    """The loop carries the listener's log probabilities, so a level costs one exponential for each entry."""

    @jax.jit
    def compute_answer(alpha, lexicon):
        is_nonzero = lexicon > 0

        def compute_level(_, previous):
            logits = alpha * previous[0]
            weights = jnp.where(is_nonzero, jnp.exp(logits), 0)
            total = weights.sum(0)
            speaker = weights / total
            evidence = speaker.sum(1, keepdims=True)
            return jnp.where(is_nonzero, logits - jnp.log(total) - jnp.log(evidence), 0), speaker / evidence

        literal = lexicon / lexicon.sum(1, keepdims=True)
        start = jnp.log(jnp.where(is_nonzero, literal, 1)), literal
        return jax.lax.fori_loop(0, depth, compute_level, start, unroll=depth <= 10)[1]

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case(f"{size} × {size}, depth {depth}", {"size": size, "depth": depth}, small=size == 10)
        for size in (10, 100, 1000)
        for depth in (1, 10)
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=1.2,
    build_data=create_lexicon,
)
