"""Sums of weights over named axes or over an array's last dimension, each by the lowest-cost algorithm."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax.typing import ArrayLike

from ..ir.axes import Axis, count_positions, get_reduced_dims, merge_axes
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate, get_flatten_source, reshape, take
from ..ir.node import Node, make_aval
from ..ir.ops import ALIAS, Op
from .contractions import contract_factors, get_contracted_factors
from .log_sum_exp import compute_logsumexp
from .log_weights import (
    LOG_ADD,
    LOG_RECIPROCAL,
    LOG_ZERO,
    MEAN_LAST_DIMENSION,
    SUM_LAST_DIMENSION,
    LogWeight,
    multiply_weights,
    reduce_last_dimension,
    split_factors,
    to_log_indicator,
    to_log_weight,
    to_node,
)


def sum_over_axes(log_factors: Sequence[LogWeight], axes: Sequence[Axis]) -> LogWeight:
    """Return the sum over `axes` of the product of the factors."""
    dependent_factors: list[Node] = []
    independent_factors: list[LogWeight] = []
    for log_factor in log_factors:
        if isinstance(log_factor, Node) and not set(axes).isdisjoint(log_factor.axes):
            dependent_factors.append(log_factor)
        else:
            independent_factors.append(log_factor)
    used_axes = merge_axes([factor.axes for factor in dependent_factors])
    log_multiplicity = math.fsum(math.log(axis.size) for axis in axes if axis not in used_axes)
    if dependent_factors:
        summed_axes = [axis for axis in axes if axis in used_axes]
        log_sum = _sum_constants_first(dependent_factors, summed_axes)
        if log_sum is None:
            log_sum = to_log_weight(_sum_product(dependent_factors, summed_axes))
        independent_factors.append(log_sum)
    return multiply_weights([log_multiplicity, *independent_factors])


def _sum_product(factors: list[Node], summed_axes: list[Axis]) -> Node:
    if len(factors) == 1 and factors[0].op is ALIAS:
        (source,) = factors[0].inputs
        if source.ndim == 1 and factors[0].axes == (*source.axes, *summed_axes):
            # The same sum normalized the site's own weights, so its node exists already.
            return to_node(sum_last_dimension(source))
    graph, axes = get_current_graph(), merge_axes([factor.axes for factor in factors])
    kept_axes = tuple(axis for axis in axes if axis not in summed_axes)
    divisors, factors = _extract_divisors(factors)
    inputs, term_count = [*divisors, *factors], count_positions(axes)
    is_traced = any(node.is_traced for node in inputs)
    if any(node.variables for node in inputs):
        axes = (*kept_axes, *summed_axes)  # A subgraph requires the reduced axes to come last.
    elif term_count >= graph.tuning.min_contraction_terms and (
        is_traced or term_count > graph.max_folded_elements
    ):
        merged_factors = _merge_factors(factors)
        # In a traced sum, the exponentials of constants are computed only once.
        exponential_count = sum(
            node.element_count for node in (*divisors, *merged_factors) if node.is_traced == is_traced
        )
        if 2 * exponential_count <= term_count and len(merged_factors) in ((0, 1) if divisors else (2, 3)):
            return contract_factors(divisors, merged_factors, axes, kept_axes)
    if len(factors) > graph.tuning.max_fused_factors:
        inputs = [*divisors, to_node(multiply_weights(factors))]
    op = Op(compute_logsumexp, (get_reduced_dims(axes, kept_axes), len(divisors)))
    return graph.apply_op(op, inputs, make_aval((), graph.float_dtype), axes, kept_axes)


def _extract_divisors(factors: list[Node]) -> tuple[Sequence[Node], list[Node]]:
    """Return the summands of a factor 1 / (a + b + ...) larger than each summand, and the other factors."""
    for index, factor in enumerate(factors):
        if factor.op is LOG_RECIPROCAL and factor.inputs[0].op is LOG_ADD:
            divisors = factor.inputs[0].inputs
            if factor.element_count > max(divisor.element_count for divisor in divisors):
                return divisors, factors[:index] + factors[index + 1 :]
    return (), factors


def _merge_factors(factors: list[Node]) -> list[Node]:
    """Multiply each factor into one that has all its axes, unless that makes a larger constant traced."""
    groups: list[list[Node]] = []
    for factor in sorted(factors, key=lambda factor: -factor.element_count):
        for group in reversed(groups):
            largest_factor = group[0]
            adds_tracing = factor.is_traced and not largest_factor.is_traced
            is_smaller = factor.element_count < largest_factor.element_count
            if set(factor.axes) <= set(largest_factor.axes) and not (adds_tracing and is_smaller):
                group.append(factor)
                break
        else:
            groups.append([factor])
    return [to_node(multiply_weights(group)) for group in groups]


def _sum_constants_first(factors: list[Node], axes: list[Axis]) -> LogWeight | None:
    """Compute Σₘ Σₛ K(m, s) x(s) as Σₛ (Σₘ K(m, s)) x(s) if only x is traced. Otherwise return None.

    Σₘ K is then evaluated only once, which makes a planner's expected values five times as fast.
    """
    traced_factors = [factor for factor in factors if factor.is_traced]
    inner_factors = get_contracted_factors(traced_factors[0]) if len(traced_factors) == 1 else ()
    if not inner_factors:
        return None
    inner_sum, constants = traced_factors[0], [factor for factor in factors if not factor.is_traced]
    traced_inner_factors = [factor for factor in inner_factors if factor.is_traced]
    if any(set(factor.axes) & set(axes) for factor in traced_inner_factors):
        return None
    if any(set(constant.axes) - set(inner_sum.axes) for constant in constants):
        return None
    constants += [factor for factor in inner_factors if not factor.is_traced]
    inner_axes = [axis for axis in inner_sum.broadcast_axes if axis not in inner_sum.axes]
    return sum_over_axes([sum_over_axes(constants, axes), *traced_inner_factors], inner_axes)


def sum_last_dimension(log_weights: Node) -> LogWeight:
    source = get_flatten_source(log_weights)
    if source is None:
        return reduce_last_dimension(SUM_LAST_DIMENSION, log_weights)
    product, flattened_axes = source
    return sum_over_axes(split_factors(product), flattened_axes)


def sum_segments(log_weights: Node, segment_ids: np.ndarray, segment_count: int) -> Node:
    """Sum the weights with equal `segment_ids` along the last dimension. An id of −1 drops its weight."""
    graph, shape = get_current_graph(), (*log_weights.shape[:-1], segment_count)
    if not segment_ids.size or not segment_count:
        return to_node(np.full(shape, LOG_ZERO))
    segment_ids = np.broadcast_to(segment_ids, log_weights.shape).reshape(-1, log_weights.shape[-1])
    flat_log_weights = reshape(log_weights, (log_weights.size,))
    output_indices, log_sums = [], []
    for segments, member_indices in _bucket_segments(segment_ids, segment_count):
        # With flat indices, `take` omits the gather if the members are already in order.
        members = take(flat_log_weights, graph.make_constant(np.maximum(member_indices, 0).ravel()))
        members = reshape(members, member_indices.shape)
        if member_indices.min() < 0:
            members = to_node(multiply_weights([members, to_log_indicator(member_indices >= 0)]))
        output_indices.append(segments)
        if member_indices.shape[1] == 1:
            log_sums.append(reshape(members, segments.shape))
        else:
            log_sums.append(to_node(sum_last_dimension(members)))
    permutation = np.argsort(np.concatenate(output_indices))
    return reshape(take(concatenate(log_sums), graph.make_constant(permutation)), shape)


def _bucket_segments(segment_ids: np.ndarray, segment_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield buckets of flat (row, segment) indices, each with its members' flat indices, padded with −1.

    The segments of a bucket have similar sizes, which bounds the padding.
    """
    (members,) = np.nonzero(segment_ids.ravel() >= 0)
    segments = members // segment_ids.shape[1] * segment_count + segment_ids.ravel()[members]
    sorted_members = np.append(members[np.argsort(segments, kind="stable")], -1)
    sizes = np.bincount(segments, minlength=len(segment_ids) * segment_count)
    starts = np.cumsum(sizes) - sizes
    size_classes = np.ceil(np.log2(np.maximum(sizes * len(sizes) / (4 * segment_ids.size), 1)) / 2)
    for size_class in np.unique(size_classes):
        (bucket,) = np.nonzero(size_classes == size_class)
        offsets = np.arange(max(sizes[bucket].max(), 1))
        is_member = offsets < sizes[bucket, None]
        yield bucket, sorted_members[np.where(is_member, starts[bucket, None] + offsets, -1)]


def sum_equal_entries(log_weights: Node, equality_matrix: ArrayLike) -> Node:
    """For each entry `i` of the last dimension, sum the weights of all `j` with `equality_matrix[i, j]`."""
    rows = reshape(log_weights, (*log_weights.shape[:-1], 1, log_weights.shape[-1]))
    return to_node(sum_last_dimension(to_node(multiply_weights([rows, to_log_indicator(equality_matrix)]))))


def compute_weighted_mean(log_probs: Node, values: Node) -> float | Node:
    """Return the mean of `values` along the last dimension, ignoring values of probability 0."""
    return reduce_last_dimension(MEAN_LAST_DIMENSION, log_probs, values)
