"""Sums finite executions by return value, which gives a `FiniteMeasure`."""

import math
from collections.abc import Collection, Hashable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..diagnostics.errors import format_largest_sites, limits, make_limit_error
from ..distributions.columnar import ColumnarValues
from ..distributions.deduplication import merge_close_floats, merge_weighted_entries
from ..distributions.equality import compute_equality_key
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.introspection import find_captured_nodes
from ..distributions.support import Support
from ..distributions.table import concatenate_log_weights
from ..distributions.values import (
    ATOMIC_TYPES,
    KeyPath,
    check_no_tracer_text,
    copy_value,
    is_flat_value,
    is_varying,
    split_varying_leaves,
)
from ..ir.axes import Axes, get_axis_sizes
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import flatten_axes
from ..ir.node import Node
from ..memoization.unique_values import merge_dependent_values
from ..sum_product.elimination import eliminate_variables
from ..sum_product.log_weights import LogWeight, multiply_weights, sum_weights, to_node
from .results import Returned

_get_log_weight, _get_log_factors = attrgetter("log_weight"), attrgetter("log_factors")


class SplitValue(NamedTuple):
    """A return value, separated into its template, its nodes and their axes."""

    template: object
    varying_leaves: dict[KeyPath, Node]
    axes: Axes


def summarize_result(
    value: object, log_weight: float, log_factors: Sequence[LogWeight], axes: Axes
) -> Returned:
    """Return the result of an execution, after summing over the `axes` that `value` does not depend on."""
    if type(value) is np.float64:  # Every execution of a planner returns one.
        value = float(value)
    if type(value) in ATOMIC_TYPES:
        template, varying_leaves, value_axes = value, {}, ()
    elif is_flat_value(value):
        template, varying_leaves, value_axes = copy_value(value), {}, ()
    else:
        template, varying_leaves, value_axes = split_return_value(value, axes)
    if len(value_axes) < len(axes):
        log_factors = eliminate_variables(log_factors, [axis for axis in axes if axis not in value_axes])
    return Returned(template, varying_leaves, value_axes, log_weight, log_factors)


def split_return_value(value: object, axes: Axes) -> SplitValue:
    """Separate the nodes in `value` from its structure, and find which of `axes` they have."""
    template, leaves = split_into_nodes(value)
    value_axes = tuple(axis for axis in axes if any(axis in leaf.axes for leaf in leaves.values()))
    label_paths = ColumnarValues(template, {}, 1).label_paths if leaves else ()
    if label_paths:
        # With the axes of labels first, the values are in the order of sequential enumeration.
        label_axes = {axis for path in label_paths for axis in leaves[path].axes}
        value_axes = tuple(sorted(value_axes, key=lambda axis: axis not in label_axes))
    if axes:
        captured_axes = [axis for node in find_captured_nodes(template) for axis in node.axes if axis in axes]
        if captured_axes:
            raise ConcretizationRequired(tuple(captured_axes))
        _check_value_count(value_axes)
        for leaf in leaves.values():
            # Such values mostly belong to rejected positions, which only sequential enumeration removes.
            has_own_axes = set(leaf.axes) <= set(value_axes)
            if has_own_axes and leaf.data is not None and not np.isfinite(leaf.data).all():
                raise ConcretizationRequired(leaf.axes)
    if get_current_graph().error_mask_message:
        # The execution's weight already includes the error masks.
        leaves = {path: leaf if leaf.is_traced else leaf.unmasked for path, leaf in leaves.items()}
    return SplitValue(copy_value(template), leaves, value_axes)


def split_into_nodes(value: object) -> tuple[object, dict[KeyPath, Node]]:
    template, arrays = split_varying_leaves(value)
    return template, {path: get_current_graph().lift_value(array) for path, array in arrays.items()}


def _check_value_count(axes: Axes) -> None:
    value_count = math.prod(get_axis_sizes(axes))
    if value_count > limits.paths:
        sites = format_largest_sites((get_current_graph().display_names[axis], axis.size) for axis in axes)
        problem = f"The result depends on {value_count:,} combinations of the sites {sites}"
        raise make_limit_error("paths", problem, "Return less, or add the parts up in nested models.")


def aggregate_executions(
    results: Sequence[Returned], failure_log_weights: Sequence[LogWeight], merges_values: bool
) -> FiniteMeasure:
    """Return the normalized measure of `results`. Failures add to the normalizer, but have no value.

    With `merges_values`, values that vary with a caller's sites may be replaced by their union.
    """
    graph = get_current_graph()
    # Subtracting the maximum keeps the precision when all executions share a very small factor.
    offset = max(filter(math.isfinite, map(_get_log_weight, results)), default=0.0)
    groups = _group_by_value(results)
    entries: list[object] = []
    log_weights: list[LogWeight] = []
    has_varying_leaves = False
    for group in groups:
        result, total = group[0], _sum_executions(group, offset, () if entries else failure_log_weights)
        if result.varying_leaves:
            has_varying_leaves, total = True, flatten_axes(to_node(total), result.axes)
        entries.append(convert_to_columns(result) if result.varying_leaves else result.template)
        log_weights.append(total)
    if graph.has_variables or not graph.is_eager:
        check_no_tracer_text([group[0].template for group in groups])
    if has_varying_leaves:
        if merges_values:
            entries, log_weights = merge_dependent_values(entries, log_weights)
        support, weights = merge_weighted_entries(entries, concatenate_log_weights(log_weights))
    else:
        support, weights = Support(entries), log_weights
        rounded_entries = merge_close_floats(support)
        if rounded_entries:
            support, weights = merge_weighted_entries(rounded_entries, log_weights)
    measure = FiniteMeasure.from_log_weights(support, weights)
    log_normalizer = measure.log_normalizer if groups else sum_weights(failure_log_weights)
    measure.log_normalizer = multiply_weights([log_normalizer, offset])
    return measure


def _group_by_value(results: Sequence[Returned]) -> Collection[list[Returned]]:
    groups: dict[Hashable, list[Returned]] = {}
    for result in results:
        key = (
            result.template
            if type(result.template) in ATOMIC_TYPES
            else compute_equality_key(result.template)
        )
        if result.varying_leaves:
            key = Returned, key, frozenset((path, leaf.id) for path, leaf in result.varying_leaves.items())
        groups.setdefault(key, []).append(result)
    return groups.values()


def _sum_executions(
    results: Sequence[Returned], offset: float, other_terms: Sequence[LogWeight]
) -> LogWeight:
    """Return the total of `other_terms` and of the results' log weights minus `offset`."""
    if not other_terms and not any(map(_get_log_factors, results)):
        return sum_weights([result.log_weight - offset for result in results])
    # Executions with identical factors are summed as plain numbers.
    groups: dict[Hashable, tuple[Sequence[LogWeight], list[float]]] = {}
    for result in results:
        key = tuple([(factor.id,) if type(factor) is Node else factor for factor in result.log_factors])
        groups.setdefault(key, (result.log_factors, []))[1].append(result.log_weight - offset)
    terms = [multiply_weights([sum_weights(constants), *factors]) for factors, constants in groups.values()]
    return sum_weights([*terms, *other_terms])


def convert_to_columns(result: Returned) -> ColumnarValues:
    """Return the values that `result` has along its axes."""
    nodes = {path: flatten_axes(leaf, result.axes) for path, leaf in result.varying_leaves.items()}
    columns = {path: node if is_varying(node) else node.get_concrete_value() for path, node in nodes.items()}
    return ColumnarValues.from_columns(result.template, columns)
