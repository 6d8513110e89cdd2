"""Concept learning over formulae (Goodman et al., 2008): the gallery's model, with seven predictions."""

from inspect import unwrap

import numpy as np
from gricean.models.sampled.rational_rules import (
    EXAMPLES,
    OUTLIER_RATE,
    RECURSION_RATE,
    TRANSFER_ITEMS,
    learner,
)

from .problem import Problem


def compute_reference() -> np.ndarray:
    """Sum over the 65,536 truth tables. Bit `int(item, 2)` of a table is its value for that item."""
    tables = np.arange(2**16)
    literals = np.zeros(len(tables))
    for index, value in np.ndindex(4, 2):
        literals[sum(1 << item for item in range(16) if item >> index & 1 == value)] = 1 / 8

    def sum_sequences(part_probs: np.ndarray, combine: np.ufunc) -> np.ndarray:
        probs, total = part_probs, np.zeros(len(tables))
        for length in range(13):
            total += (1 - RECURSION_RATE) * RECURSION_RATE**length * probs
            parts = np.flatnonzero(part_probs)
            probs = sum(
                part_probs[part] * np.bincount(combine(tables, part), probs, len(tables)) for part in parts
            )
        return total

    weights = sum_sequences(sum_sequences(literals, np.bitwise_and), np.bitwise_or)
    for item, label in EXAMPLES.items():
        weights *= np.where(tables >> int(item, 2) & 1 == label, 1 - OUTLIER_RATE, OUTLIER_RATE)
    return np.array([np.average(tables >> int(item, 2) & 1, weights=weights) for item in TRANSFER_ITEMS])


PROBLEM = Problem(
    unwrap(learner),
    lambda result: [result.expectation(lambda labels, item=item: labels[item]) for item in TRANSFER_ITEMS],
    compute_reference,
    target_error=0.005,
    webppl_methods=["enumerate", "MCMC", "SMC"],
    inputs={
        "examples": [*EXAMPLES.items()],
        "items": TRANSFER_ITEMS,
        "outlierRate": OUTLIER_RATE,
        "recursionRate": RECURSION_RATE,
    },
)
