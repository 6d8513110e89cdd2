"""Means, entropies and marginals, which a model requests from one memoized result in each execution."""

from collections.abc import Callable, Hashable
from typing import cast

from ..ir.graph import get_current_graph
from ..sum_product.log_weights import LogWeight
from .finite_measure import FiniteMeasure
from .measure import Measure
from .pushforward import query_numbers


class _SummaryCache(dict[Hashable, object]):
    """Per-graph cache of the summaries of finite distributions."""


def compute_once[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Return `compute()`, which is called once for each `key` on the current graph."""
    cache = get_current_graph().get_state(_SummaryCache)
    if key not in cache:
        cache[key] = compute()
    return cast(T, cache[key])


def compute_mean(measure: Measure) -> LogWeight:
    return compute_once((measure, "mean"), lambda: query_numbers(measure, _compute_uncached_mean))


def _compute_uncached_mean(measure: Measure) -> LogWeight:
    return measure.expectation(None)


def compute_entropy(measure: Measure) -> LogWeight:
    is_finite = isinstance(measure, FiniteMeasure)
    return compute_once((measure, "entropy"), measure.entropy) if is_finite else measure.entropy()
