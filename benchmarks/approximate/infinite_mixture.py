"""Clustering twelve numbers under a Chinese restaurant process, with each cluster's mean integrated out.

The result says whether each of three pairs of points shares a cluster.
"""

from functools import cache
from math import factorial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from gricean.inference import Choice
from numpyro import sample
from scipy.stats import multivariate_normal

from .problem import Problem

POINTS = [-2.1, 1.8, -1.4, 2.6, 0.2, -2.5, 1.1, 2.2, -0.6, -1.8, 1.5, 0.5]
PAIRS = [(0, 2), (1, 4), (8, 11)]
PRIOR_VARIANCE = 4.0
"""The variance of a cluster's mean. The noise has variance 1, and the process has concentration 1."""


def compare_clusters() -> tuple[object, ...]:
    indices, assignments = np.arange(len(POINTS)), []
    sizes = sums = jnp.zeros(len(POINTS))
    for point in POINTS:
        cluster = sample(None, Choice(indices, sizes + (indices == (sizes > 0).sum())))
        variance = 1 / (1 / PRIOR_VARIANCE + sizes[cluster])
        sample(None, dist.Normal(sums[cluster] * variance, jnp.sqrt(variance + 1)), obs=point)
        sizes, sums = sizes + (indices == cluster), sums + point * (indices == cluster)
        assignments.append(cluster)
    return tuple(assignments[first] == assignments[second] for first, second in PAIRS)


def compute_reference() -> np.ndarray:
    """Sum over all partitions, by dynamic programming over subsets of the points, which are bit masks."""

    @cache
    def compute_weight(cluster: int) -> float:
        points = [point for index, point in enumerate(POINTS) if cluster >> index & 1]
        covariance = np.eye(len(points)) + PRIOR_VARIANCE
        return factorial(len(points) - 1) * float(multivariate_normal.pdf(points, None, covariance))

    @cache
    def sum_partitions(subset: int, pair: int) -> float:
        total, cluster = float(not subset), subset
        while cluster:
            if cluster & subset & -subset and cluster & pair in (0, pair):
                total += compute_weight(cluster) * sum_partitions(subset ^ cluster, pair)
            cluster = cluster - 1 & subset
        return total

    everything = 2 ** len(POINTS) - 1
    totals = [sum_partitions(everything, 1 << first | 1 << second) for first, second in PAIRS]
    return np.array(totals) / sum_partitions(everything, 0)


PROBLEM = Problem(
    compare_clusters,
    lambda result: [result.marginal(index).prob(True) for index in range(len(PAIRS))],
    compute_reference,
    target_error=0.01,
    webppl_methods=["SMC", "MCMC"],
    inputs={"points": POINTS, "pairs": PAIRS, "priorVariance": PRIOR_VARIANCE},
)
