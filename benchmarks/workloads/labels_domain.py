"""The `labels` workload with a `Domain` of words."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import numpyro
from gricean.inference import Choice, Domain, infer, require, tabulate

from ..workload import GRICEAN, JAX, Query
from . import labels


@tabulate
def is_linked(first, second):
    return first[-1] == second[0]


@infer
def last_word(words: Domain[str], alpha):
    said = [numpyro.sample(f"word {i}", Choice(words)) for i in range(labels.LENGTH)]
    for first, second in pairwise(said):
        require(first != second)
        numpyro.factor(None, alpha * is_linked(first, second))
    return said[-1]


def build_gricean(words: list[str]) -> Query:
    return lambda alpha: last_word(Domain(words), alpha).prob(np.array(words))


WORKLOAD = replace(labels.WORKLOAD, builders={GRICEAN: build_gricean, JAX: labels.build_jax})
