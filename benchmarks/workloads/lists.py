"""The comparison-class model as a newcomer from WebPPL would write it, with plain lists and `if`."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpyro
from gricean.inference import Choice, infer, require
from gricean.models.comparison_class import PEOPLE, UTTERANCES, height_grid

from ..minimal_enumerator import create_minimal_builder
from ..workload import GRICEAN, JAX, MEMO, MINIMAL, Case, Query
from . import comparison_class


def build_gricean(bins: int) -> Query:
    heights = height_grid(bins).tolist()

    def create_height_prior(category):
        mean, sd = category
        return Choice(heights, [math.exp(-(((height - mean) / sd) ** 2) / 2) for height in heights])

    @infer
    def literal_listener(utterance, threshold, category):
        height = numpyro.sample("height", create_height_prior(category))
        if utterance == "tall":
            require(height >= threshold)
        elif utterance == "short":
            require(height <= threshold)
        return height

    @infer
    def speaker(height, thresholds, category, alpha):
        utterance = numpyro.sample("utterance", Choice(UTTERANCES))
        listener = literal_listener(utterance, thresholds.get(utterance), category)
        numpyro.factor("informative", alpha * listener.log_prob(height))
        return utterance

    @infer
    def pragmatic_listener(utterance, subordinate, alpha):
        comparison = numpyro.sample("comparison", Choice(["subordinate", "superordinate"]))
        height = numpyro.sample("height", create_height_prior(subordinate))
        thresholds = {word: numpyro.sample(word, Choice(heights)) for word in ("tall", "short")}
        category = subordinate if comparison == "subordinate" else PEOPLE
        numpyro.sample("heard", speaker(height, thresholds, category, alpha), obs=utterance)
        return comparison

    def compute_answer(alpha):
        posteriors = pragmatic_listener.over(comparison_class.ROWS, alpha=alpha)
        return jnp.reshape(posteriors.prob("superordinate"), (-1, 2))

    return compute_answer


WORKLOAD = replace(
    comparison_class.WORKLOAD,
    cases=[
        Case("6 heights", {"bins": 1}, small=True, webppl=True),
        Case("18 heights", {"bins": 3}, webppl=True),
    ],
    builders={
        GRICEAN: build_gricean,
        MINIMAL: create_minimal_builder(__name__),
        JAX: comparison_class.build_jax,
    },
    unsupported_tools={
        MEMO: "memo cannot run Python's `if` on a choice; see comparison-class for its version"
    },
)
