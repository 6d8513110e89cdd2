"""The `teaching` workload with domains of points and intervals."""

from dataclasses import replace

import numpy as np
import numpyro
from gricean.inference import Choice, Domain, infer, require, tabulate

from ..workload import GRICEAN, JAX, Query
from . import teaching


@tabulate
def contains_point(interval, point):
    return interval[0] <= point <= interval[1]


def build_gricean(point_count: int) -> Query:
    points = Domain(range(point_count))
    intervals = Domain((low, high) for low in points for high in points[low:])

    @infer
    def literal_learner(examples):
        interval = numpyro.sample("interval", Choice(intervals))
        for point in examples:
            require(contains_point(interval, point))
        return interval

    @infer
    def teacher(interval, alpha):
        examples = tuple(numpyro.sample(name, Choice(points)) for name in ("first", "second"))
        numpyro.factor("helpful", alpha * literal_learner(examples).log_prob(interval))
        return examples

    @infer
    def learner(examples, alpha):
        interval = numpyro.sample("interval", Choice(intervals))
        numpyro.sample("shown", teacher(interval, alpha), obs=examples)
        return interval

    def compute_memberships(interval):
        return np.array([contains_point(interval, point) for point in points])

    return lambda alpha: learner(teaching.EXAMPLES, alpha).expectation(compute_memberships)


WORKLOAD = replace(teaching.WORKLOAD, builders={GRICEAN: build_gricean, JAX: teaching.build_jax})
