"""Variable elimination: sums axes out of a product of factors, in an order that keeps the arrays small.

A delta factor determines one axis from others, so that a lookup replaces the sum over that axis.
"""

from collections.abc import Collection, Sequence
from heapq import heappop, heappush
from math import prod
from typing import NamedTuple

import jax
import numpy as np

from ..compiler.scheduling import find_pending_nodes
from ..ir.axes import Axis, count_positions, drop_row_axis, get_axis_sizes, has_row_axis, merge_axes
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate_rows, flatten_axes, unflatten_axes
from ..ir.node import Node, get_axes, has_variables, make_aval
from ..ir.ops import Array, Backend, Op
from ..options import get_tuning
from .log_weights import (
    LOG_INDICATOR,
    LOG_ZERO,
    LogWeight,
    multiply_weights,
    to_log_indicator,
    to_node,
)
from .lookups import AxisLookup, find_sparse_lookup
from .reductions import sum_last_dimension, sum_over_axes, sum_segments

_MAX_TABLE_OPERATIONS = 8


class _Priority(NamedTuple):
    """The sort key for eliminating `axis`. The axis with the lowest key is eliminated first."""

    cost: int
    depth: int
    factor_count: int
    axis_index: int
    axis: Axis


class _FactorGraph:
    """The remaining factors by id, and the ids of the factors of each axis that remains to be eliminated."""

    def __init__(self, log_factors: Sequence[LogWeight], axes: Collection[Axis]) -> None:
        self.log_factors: dict[int, LogWeight] = {}
        self.factor_ids: dict[Axis, set[int]] = {axis: set() for axis in axes}
        self._depths: list[int] = []
        """For each factor id, the length of the longest chain of sums that the factor depends on."""
        self._axis_indices = {axis: index for index, axis in enumerate(self.factor_ids)}
        self._tuning = get_tuning()
        self._minimizes_depth = len(self.factor_ids) > self._tuning.max_greedy_axes
        for log_factor in log_factors:
            self._add_factor(log_factor, 0)

    def _add_factor(self, log_factor: LogWeight, depth: int) -> None:
        factor_id = len(self._depths)
        self.log_factors[factor_id] = log_factor
        self._depths.append(depth)
        for axis in get_axes(log_factor):
            if axis in self.factor_ids:
                self.factor_ids[axis].add(factor_id)

    def compute_priority(self, axis: Axis) -> _Priority:
        ids = self.factor_ids[axis]
        log_factors = [self.log_factors[factor_id] for factor_id in ids]
        scope = {other for log_factor in log_factors for other in get_axes(log_factor)}
        substitution = _find_substitution(log_factors)
        cost = prod(get_axis_sizes(scope - substitution.keys()))
        if substitution:
            summed_axes = {
                other for other in scope if other in self.factor_ids and self.factor_ids[other] <= ids
            }
            cost = max(cost, prod(get_axis_sizes(scope - summed_axes)))
        if not self._minimizes_depth:
            return _Priority(cost, 0, len(ids), self._axis_indices[axis], axis)
        depth = max([self._depths[factor_id] for factor_id in ids], default=0)
        cost = max(cost, self._tuning.negligible_sum_terms)
        return _Priority(cost, depth, 0, self._axis_indices[axis], axis)

    def eliminate_axis(self, axis: Axis, depth: int) -> set[Axis]:
        """Sum out `axis`, with any axes that the same sum can cover. Return the remaining neighbors."""
        ids = set(self.factor_ids[axis])
        log_factors = [self.log_factors.pop(factor_id) for factor_id in sorted(ids)]
        scope = {other for factor in log_factors for other in get_axes(factor) if other in self.factor_ids}
        scope.add(axis)
        is_covered = ids.issuperset if _find_substitution(log_factors) else ids.__eq__
        summed_axes = [other for other in scope if is_covered(self.factor_ids[other])]
        summed_axes.sort(key=self._axis_indices.__getitem__)
        for other in summed_axes:
            del self.factor_ids[other]
        neighbors = scope.difference(summed_axes)
        for other in neighbors:
            self.factor_ids[other] -= ids
        self._add_factor(_sum_with_lookups(log_factors, summed_axes), depth + 1)
        return neighbors


def eliminate_variables(log_factors: Sequence[LogWeight], axes: Collection[Axis]) -> list[LogWeight]:
    """Return factors whose product is the sum over `axes` of the product of `log_factors`.

    The lowest-cost sum is computed first. With many axes, the lowest depth breaks ties. Each of a few rounds
    then eliminates every second site of a long chain, and compiles to one instruction.
    """
    if not axes:
        return list(log_factors)
    graph = _FactorGraph(log_factors, axes)
    priorities = {axis: graph.compute_priority(axis) for axis in graph.factor_ids}
    queue = sorted(priorities.values())
    while graph.factor_ids:
        priority = heappop(queue)
        if priority.axis not in graph.factor_ids or priorities[priority.axis] != priority:
            continue  # The entry is stale.
        for neighbor in graph.eliminate_axis(priority.axis, priority.depth):
            priorities[neighbor] = graph.compute_priority(neighbor)
            heappush(queue, priorities[neighbor])
    return list(graph.log_factors.values())


def is_possible(log_factors: Sequence[LogWeight]) -> bool | None:
    """Whether the product is nonzero anywhere on its axes, or None if that is unknown until run time."""
    if any(map(has_variables, log_factors)):
        is_rejected = is_possible([factor for factor in log_factors if not has_variables(factor)]) is False
        return False if is_rejected else None
    axes = merge_axes([*map(get_axes, log_factors)])
    log_total = multiply_weights(eliminate_variables(log_factors, drop_row_axis(axes)))
    if isinstance(log_total, Node) and log_total.axes:
        log_total = sum_last_dimension(concatenate_rows([log_total]))
    try:
        return bool(log_total != LOG_ZERO)
    except jax.errors.ConcretizationTypeError:
        return None


type Substitution = dict[Axis, Node]
"""For each determined axis, the concrete index along it as a function of other axes."""


def _compute_log_delta(backend: Backend, indices: Array, axis_index: Array) -> Array:
    return backend.xp.where(indices == axis_index, 0.0, LOG_ZERO)


_LOG_DELTA = Op(_compute_log_delta, is_pointwise=True, is_lazy=True)


def make_delta_factor(indices: Node, axis_index: Node) -> LogWeight:
    """Return weight 1 where the concrete `indices` equal `axis_index`, the index along one axis.

    The cost of a sum with this factor is the size of `indices`, regardless of the size of the axis.
    """
    graph = get_current_graph()
    if has_row_axis(indices.axes) or not axis_index.axes:
        return to_log_indicator(indices == axis_index)
    return graph.apply_op(_LOG_DELTA, [indices, axis_index], make_aval((), graph.float_dtype))


def is_delta_factor(log_factor: LogWeight) -> bool:
    return type(log_factor) is Node and log_factor.op is _LOG_DELTA


def _find_substitution(log_factors: Sequence[LogWeight]) -> Substitution:
    """Return the substitution that the delta factors define. In an integrand, they are ordinary factors."""
    deltas = [factor for factor in log_factors if type(factor) is Node and factor.op is _LOG_DELTA]
    if deltas and any(map(has_variables, log_factors)):
        return {}
    return {delta.inputs[1].axes[0]: delta.inputs[0] for delta in deltas}


def _sum_with_lookups(log_factors: Sequence[LogWeight], axes: Sequence[Axis]) -> LogWeight:
    """Like `sum_over_axes`, but exploit delta factors, and sparse factors such as `a == b`."""
    substitution = _find_substitution(log_factors)
    if substitution:
        remaining_factors = [factor for factor in log_factors if not is_delta_factor(factor)]
        return _sum_with_substitution(remaining_factors, substitution, axes)
    is_traced = any(type(factor) is Node and factor.is_traced for factor in log_factors)
    for factor in log_factors if len(axes) == 1 else ():
        if type(factor) is Node and (factor.op is LOG_INDICATOR or (_is_table(factor) and not is_traced)):
            lookup = find_sparse_lookup(factor, axes[0])
            # A traced sum can be a matrix product, which is faster than a lookup of several terms.
            if lookup and not (lookup.axes and is_traced):
                return sum_over_axes([*map(lookup.apply_to_weight, log_factors)], lookup.axes)
    return sum_over_axes(log_factors, axes)


def _is_table(log_factor: Node) -> bool:
    """Return whether `log_factor` renames a matrix that takes few operations to compute, unlike a message."""
    is_renamed_matrix = log_factor.duplicate_of is not None and len(log_factor.axes) > 1
    return is_renamed_matrix and len(find_pending_nodes([log_factor])) <= _MAX_TABLE_OPERATIONS


def _sum_with_substitution(
    log_factors: Sequence[LogWeight], substitution: Substitution, axes: Sequence[Axis]
) -> LogWeight:
    """Sum over `axes` after `substitution`. A determined axis that is not summed receives a scatter-add."""
    for axis in list(substitution):
        lookup = AxisLookup(axis, substitution[axis])
        log_factors = [*map(lookup.apply_to_weight, log_factors)]
        substitution = {other: lookup.apply_to_node(node) for other, node in substitution.items()}
    scatter_indices = {axis: indices for axis, indices in substitution.items() if axis not in axes}
    source_axes = merge_axes([indices.axes for indices in scatter_indices.values()])
    free_axes = [axis for axis in axes if axis not in substitution and axis not in source_axes]
    log_sum = sum_over_axes(log_factors, free_axes)
    if not scatter_indices:
        return log_sum
    source_shape = get_axis_sizes(source_axes)
    grids = zip(source_axes, np.indices(source_shape), strict=True)
    coordinates = {axis: grid for axis, grid in grids if axis not in axes}
    for axis, indices in scatter_indices.items():
        coordinates[axis] = np.broadcast_to(indices.align_data(source_axes), source_shape)
    result_axes = tuple(coordinates)
    segment_ids = np.ravel_multi_index([*coordinates.values()], get_axis_sizes(result_axes)).ravel()
    flat_log_sum = flatten_axes(to_node(log_sum), source_axes)
    return unflatten_axes(sum_segments(flat_log_sum, segment_ids, count_positions(result_axes)), result_axes)
