"""A pragmatic listener of depth 3, who hears one word in a reference game with a simulated lexicon.

The size is the number of objects, which is also the number of words.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from gricean.inference import Choice, infer, require, temper
from numpy.typing import ArrayLike
from numpyro import factor, sample

from .family import Family

type Query = Callable[[], ArrayLike]

ALPHA, DEPTH = 2.0, 3


def build_lexicon(size: int) -> np.ndarray:
    """Return whether each word, in the rows, is true of each object."""
    return (np.random.default_rng(0).random((size, size)) < 0.3) | np.eye(size, dtype=bool)


def compute_expected(size: int) -> np.ndarray:
    listener = build_lexicon(size) / build_lexicon(size).sum(1, keepdims=True)
    for _ in range(DEPTH):
        speaker = listener**ALPHA / (listener**ALPHA).sum(0)
        listener = speaker / speaker.sum(1, keepdims=True)
    return listener[0]


def build_with_lists(size: int) -> Query:
    objects, words = ([f"{noun} {index}" for index in range(size)] for noun in ("object", "word"))
    extensions = [{objects[index] for index in np.flatnonzero(row)} for row in build_lexicon(size)]
    meanings = dict(zip(words, extensions, strict=True))

    @infer
    def listener(word, depth):
        referent = sample("referent", Choice(objects))
        if depth == 0:
            require(referent in meanings[word])
        else:
            sample("heard", speaker(referent, depth), obs=word)
        return referent

    @infer
    def speaker(referent, depth):
        word = sample("word", Choice(words))
        factor("utility", ALPHA * listener(word, depth - 1).log_prob(referent))
        return word

    return lambda: listener(words[0], DEPTH).prob(np.array(objects))


def build_with_weighted_lists(size: int) -> Query:
    lexicon, indices = build_lexicon(size).tolist(), list(range(size))

    @infer
    def listener(word, depth):
        weights = [speaker(index, depth).prob(word) for index in indices] if depth else lexicon[word]
        return sample("referent", Choice(indices, weights))

    @infer
    def speaker(referent, depth):
        weights = [math.pow(listener(word, depth - 1).prob(referent), ALPHA) for word in indices]
        return sample("word", Choice(indices, weights))

    return lambda: listener(0, DEPTH).prob(np.arange(size))


def build_with_arrays(size: int) -> Query:
    lexicon, indices = jnp.asarray(build_lexicon(size)), np.arange(size)

    @infer
    def listener(word, depth):
        referent = sample("referent", Choice(indices))
        if depth == 0:
            require(lexicon[word, referent])
        else:
            sample("heard", speaker(referent, depth), obs=word)
        return referent

    @infer
    def speaker(referent, depth):
        word = sample("word", Choice(indices))
        factor("utility", temper(listener(word, depth - 1).log_prob(referent), ALPHA))
        return word

    return lambda: listener(0, DEPTH).prob(indices)


def build_with_numpy_table(size: int) -> Query:
    lexicon, indices = build_lexicon(size), np.arange(size)

    @infer
    def listener(word, depth):
        referent = sample("referent", Choice(indices))
        if depth == 0:
            require(lexicon[word][referent])
        else:
            sample("heard", speaker(referent, depth), obs=word)
        return referent

    @infer
    def speaker(referent, depth):
        word = sample("word", Choice(indices))
        factor("utility", temper(listener(word, depth - 1).log_prob(referent), ALPHA))
        return word

    return lambda: listener(0, DEPTH).prob(indices)


def build_with_sampled_agents(size: int) -> Query:
    lexicon, indices = jnp.asarray(build_lexicon(size)), np.arange(size)

    @infer
    def listener(word, depth):
        if depth == 0:
            return sample("referent", dist.Categorical(lexicon[word] / lexicon[word].sum()))
        referent = sample("referent", dist.DiscreteUniform(0, size - 1))
        require(sample("said", speaker(referent, depth)) == word)
        return referent

    @infer
    def speaker(referent, depth):
        word = sample("word", dist.DiscreteUniform(0, size - 1))
        # With ALPHA = 2, the speaker requires that two independent listeners succeed.
        for index in range(int(ALPHA)):
            require(sample(f"guess {index}", listener(word, depth - 1)) == referent)
        return word

    return lambda: listener(0, DEPTH).prob(indices)


FAMILY = Family(
    {
        "lists": build_with_lists,
        "weighted lists": build_with_weighted_lists,
        "arrays": build_with_arrays,
        "NumPy table": build_with_numpy_table,
        "sampled agents": build_with_sampled_agents,
    },
    sizes=(30, 90),
    count_states=lambda size: (2 * DEPTH + 1) * size**2,
    compute_expected=compute_expected,
)
