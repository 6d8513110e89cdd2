"""A player's mean strength after two wins (Gerstenberg and Goodman, 2012): the gallery's model."""

from functools import partial
from inspect import unwrap

import numpy as np
from gricean.models.sampled.tug_of_war import MATCHES, observer

from .problem import Problem


def compute_reference() -> np.ndarray:
    """Use rejection sampling, with a standard error of 0.0006."""
    generator, players, means = np.random.default_rng(0), ["Ann", "Bo", "Cy", "Di", "Ed"], []
    for _ in range(8):
        strengths, is_accepted = np.maximum(generator.normal(1, 1, (len(players), 10**6)), 0.01), True
        for winners, losers in MATCHES:
            signs = np.array([(player in winners) - (player in losers) for player in players])
            is_accepted &= (
                signs @ np.where(generator.random(strengths.shape) < 1 / 3, strengths / 2, strengths) > 0
            )
        means.append(strengths[0, is_accepted].mean())
    return np.array([np.mean(means)])


PROBLEM = Problem(
    partial(unwrap(observer), "Ann"),
    lambda result: [result.mean],
    compute_reference,
    target_error=0.005,
    webppl_methods=["rejection", "MCMC", "SMC"],
    inputs={"matches": MATCHES},
)
