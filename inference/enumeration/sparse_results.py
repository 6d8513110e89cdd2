"""Computes the mean of a nested result from the values that are possible at each position of its callers.

A model that samples a successor for each of its caller's states would otherwise cost their count squared.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..distributions.choice import Choice, create_lazy_choice, wrap_measure
from ..distributions.introspection import find_captured_nodes
from ..distributions.measure import Measure
from ..ir.axes import Axis, has_row_axis
from ..ir.graph import get_current_graph
from ..ir.node import Node
from ..sum_product.log_weights import LogWeight
from ..sum_product.lookups import AxisLookup, find_sparse_lookup
from .aggregation import aggregate_executions
from .results import Returned

if TYPE_CHECKING:
    from .enumerator import Enumerator


class _LargeResult(NamedTuple):
    executions: Sequence[Returned]
    needs_merging: bool
    """Whether the measure was built without `merges_values`, which evaluates every position."""


class _LargeResults(dict[Measure, _LargeResult]):
    """The measures that `aggregate_sparse_results` has returned and `wrap_sparse_result` has not received."""


def aggregate_sparse_results(enumerator: "Enumerator") -> Measure:
    """Return the measure of the results of a call whose callers have open axes."""
    context, graph = enumerator.context, enumerator.graph
    results = [result for result in enumerator.results if type(result) is Returned]
    is_large = len(results) == len(enumerator.results) and any(map(_find_large_axes, results))
    if not is_large or graph.has_variables or [*find_captured_nodes([item.template for item in results])]:
        return context.aggregate_executions(enumerator.results)
    defers_merging = any(map(_varies_with_callers, results)) and any(map(_find_lookup, results))
    merges_values = not context.state.environment.may_use_lapses
    measure = aggregate_executions(results, [], merges_values and not defers_merging)
    graph.get_state(_LargeResults)[measure] = _LargeResult(results, merges_values and defers_merging)
    return measure


def wrap_sparse_result(measure: Measure) -> Choice:
    """Return the `Choice` of `measure`. Only its mean omits values, because user code may index `probs`."""
    large_result = get_current_graph().get_state(_LargeResults).pop(measure, None)
    if large_result is None:
        return wrap_measure(measure)
    results, needs_merging = large_result

    def build_measure() -> Measure:
        if not needs_merging:
            return measure
        merged_measure = aggregate_executions(results, [], merges_values=True)
        return replace(merged_measure, compute_full_support=measure.compute_full_support)

    def compute_mean() -> LogWeight:
        lookups = [*map(_find_lookup, results)]
        if not any(lookups):
            return measure.expectation(None)
        pairs = zip(results, lookups, strict=True)
        sparse_results = [_apply_lookup(result, lookup) if lookup else result for result, lookup in pairs]
        return aggregate_executions(sparse_results, [], merges_values=False).expectation(None)

    return create_lazy_choice(build_measure, compute_mean)


def _find_large_axes(result: Returned) -> list[Axis]:
    return [axis for axis in result.axes if axis.size > get_current_graph().tuning.max_unmerged_values]


def _varies_with_callers(result: Returned) -> bool:
    return any(not set(leaf.axes) <= set(result.axes) for leaf in result.varying_leaves.values())


def _find_lookup(result: Returned) -> AxisLookup | None:
    lookups = (
        find_sparse_lookup(factor, axis)
        for axis in _find_large_axes(result)
        for factor in result.log_factors
        if type(factor) is Node and not set(factor.axes) <= set(result.axes) and not has_row_axis(factor.axes)
    )
    return next(filter(None, lookups), None)


def _apply_lookup(result: Returned, lookup: AxisLookup) -> Returned:
    leaves = {path: lookup.apply_to_node(leaf) for path, leaf in result.varying_leaves.items()}
    log_factors = [*map(lookup.apply_to_weight, result.log_factors)]
    for node in (*leaves.values(), *log_factors):
        if type(node) is Node and not node.is_traced:
            # An input is too large for constant folding. If this node were pending, so would all callers be.
            node.get_concrete_value()
    axes = (*[axis for axis in result.axes if axis != lookup.source_axis], *lookup.axes)
    return result._replace(varying_leaves=leaves, axes=axes, log_factors=log_factors)
