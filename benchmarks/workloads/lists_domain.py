"""The `lists` workload with domains, and with its `if` statements in tabulated functions."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, Domain, infer, require, tabulate
from gricean.models.comparison_class import PEOPLE, UTTERANCES, height_grid

from ..workload import GRICEAN, JAX, Query
from . import comparison_class, lists


@tabulate
def is_true(utterance, height, thresholds):
    if utterance == "tall":
        return height >= thresholds["tall"]
    if utterance == "short":
        return height <= thresholds["short"]
    return True


@tabulate
def select_category(comparison, subordinate):
    return subordinate if comparison == "subordinate" else PEOPLE


def build_gricean(bins: int) -> Query:
    heights, utterances = Domain(height_grid(bins)), Domain(UTTERANCES)
    comparisons = Domain(["subordinate", "superordinate"])

    @tabulate
    def compute_height_weights(category):
        mean, sd = category
        return np.array([math.exp(-(((height - mean) / sd) ** 2) / 2) for height in heights])

    @infer
    def literal_listener(utterance, thresholds, category):
        height = numpyro.sample("height", Choice(heights, compute_height_weights(category)))
        require(is_true(utterance, height, thresholds))
        return height

    @infer
    def speaker(height, thresholds, category, alpha):
        utterance = numpyro.sample("utterance", Choice(utterances))
        listener = literal_listener(utterance, thresholds, category)
        numpyro.factor("informative", alpha * listener.log_prob(height))
        return utterance

    @infer
    def pragmatic_listener(utterance, subordinate, alpha):
        comparison = numpyro.sample("comparison", Choice(comparisons))
        height = numpyro.sample("height", Choice(heights, compute_height_weights(subordinate)))
        thresholds = {word: numpyro.sample(word, Choice(heights)) for word in ("tall", "short")}
        category = select_category(comparison, subordinate)
        numpyro.sample("heard", speaker(height, thresholds, category, alpha), obs=utterance)
        return comparison

    def compute_probabilities(alpha):
        rows = {name: Domain(cells).encode(cells) for name, cells in comparison_class.ROWS.items()}
        return jnp.reshape(pragmatic_listener.over(rows, alpha=alpha).prob("superordinate"), (-1, 2))

    return compute_probabilities


WORKLOAD = replace(lists.WORKLOAD, builders={GRICEAN: build_gricean, JAX: comparison_class.build_jax})
