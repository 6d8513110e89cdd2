"""A model with many paths and only labels: the distribution of the last of five words.

No word may follow itself, and a word is favoured if it starts with the letter that ended the one before.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer, require

from ..minimal_enumerator import create_minimal_builder
from ..workload import GRICEAN, JAX, MEMO, MINIMAL, Case, Query, Workload
from ._peers import compile_memo_models, normalize

ANIMALS = ["cat", "tiger", "rat", "toad", "dog", "goat", "eel", "lion", "newt", "mole"]
LENGTH = 5


@infer
def infer_last_word(words: list[str], alpha):
    sequence = [numpyro.sample(f"word {i}", Choice(words)) for i in range(LENGTH)]
    require(all(a != b for a, b in pairwise(sequence)))
    numpyro.factor("links", alpha * sum(a[-1] == b[0] for a, b in pairwise(sequence)))
    return sequence[-1]


def build_gricean(words: list[str]) -> Query:
    return lambda alpha: infer_last_word(words, alpha).prob(np.array(words))


def compute_links(words: list[str]) -> np.ndarray:
    """For the peers, which have no strings: whether the word of each row links to that of each column."""
    return np.array([[a[-1] == b[0] for b in words] for a in words])


MEMO_MODEL = """
@memo
def infer_last_word[w: W](alpha):
    player: chooses(a in W, b in W, c in W, d in W, e in W, wpp=(
        step(a, b, alpha) * step(b, c, alpha) * step(c, d, alpha) * step(d, e, alpha)
    ))
    return Pr[player.e == w]
"""


def build_memo(words: list[str]) -> Query:
    linked = jnp.asarray(
        compute_links(words), float
    )  # With booleans, memo would fall back to single precision.
    step = jax.jit(lambda a, b, alpha: (a != b) * jnp.exp(alpha * linked[a, b]))
    return compile_memo_models(MEMO_MODEL, W=jnp.arange(len(words)), step=step)["infer_last_word"]


def build_jax(words: list[str]) -> Query:
    """Sums the words out one at a time, without enumerating the paths."""
    linked, differs = compute_links(words), 1 - np.eye(len(words))

    @jax.jit
    def compute_answer(alpha):
        step, weights = differs * jnp.exp(alpha * linked), jnp.ones(len(words))
        for _ in range(LENGTH - 1):
            weights = weights @ step
        return normalize(weights)

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("1,024 paths", {"words": ANIMALS[:4]}, small=True, webppl=True),
        Case("100,000 paths", {"words": ANIMALS}, webppl=True),
    ],
    builders={
        GRICEAN: build_gricean,
        MINIMAL: create_minimal_builder(__name__),
        MEMO: build_memo,
        JAX: build_jax,
    },
    alpha=1.0,
    webppl_file="labels.wppl",
    build_webppl_inputs=lambda words: {"words": words, "length": LENGTH},
)
