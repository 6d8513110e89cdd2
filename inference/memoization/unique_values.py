"""Makes the cost of a nested call depend on its unique arguments and results, and not on their axes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from ..distributions.choice import Choice, get_measure, is_lazy_choice, is_plain_choice
from ..distributions.columnar import ColumnarValues, find_unique_rows, flatten_node_data
from ..distributions.equality import compute_equality_key
from ..distributions.introspection import find_captured_nodes
from ..distributions.labels import VectorizedLabel, split_label
from ..distributions.lazy_choices import map_choice_nodes
from ..distributions.measure import Measure
from ..distributions.table import concatenate_log_weights
from ..distributions.values import is_flat_value
from ..ir.axes import Axes, count_positions, get_axis_sizes, has_row_axis, merge_axes
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import REARRANGING_FUNCTIONS, TAKE, flatten_axes, take, unflatten_axes
from ..ir.node import Node
from ..ir.ops import ALIAS, ERROR_MASKED
from ..ir.rewrites import exceeds_float_range
from ..sum_product.log_weights import LOG_ZERO, LogWeight
from ..sum_product.reductions import sum_segments

type ArgumentFunction[T] = Callable[[tuple[object, ...], dict[str, object]], T]
"""A function of the positional and the keyword arguments of a call."""


class _UniqueValues(NamedTuple):
    """The unique combinations of values that some nodes take, in sorted order."""

    columns: list[np.ndarray]
    """For each node, its value in each combination."""
    inverse_indices: np.ndarray
    """For each position on the nodes' axes, the index of its combination."""
    is_whole_table: bool = False


class _UniqueValuesCache(dict[Hashable, _UniqueValues]):
    """Unique values, keyed by nodes and mask."""


class _RequestedValues(dict[Hashable, list[np.ndarray]]):
    """The `columns` of all recursive calls so far, keyed by the rest of the call."""


@dataclass
class MergeState:
    has_merged_values: bool = False
    """Whether some result of the graph lists the values for all of its arguments, and not only its own."""


class Widening(NamedTuple):
    """Lets a recursive call also cover other argument values, so that more calls have equal keys."""

    build_key: ArgumentFunction[Hashable]
    """Returns a call's cache key. A call covers the values of earlier ones with the same other arguments."""
    use_whole_table: bool
    """Whether an argument that was looked up takes every value of its table, whatever the initial state."""
    compute_full_support: Callable[[], Measure]
    """Repeats the call without widening, whose additional arguments may add values to the support."""


def call_on_unique_arguments(
    call: ArgumentFunction[Choice],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    log_factors: Sequence[LogWeight],
    widening: Widening | None,
) -> Choice | None:
    """Call a model on one axis over the unique values of its arguments, and gather the result.

    An argument such as a next state would otherwise gain an axis at every step of a recursion, or have
    different data for every sequence of moves.

    Args:
        call: Runs the model on `args` and `kwargs`.
        args: The positional arguments.
        kwargs: The keyword arguments.
        log_factors: The caller's factors. Positions that they reject are excluded.
        widening: For a recursive call, which further values it covers.

    Returns:
        The result on the original axes, or None if the arguments cannot be deduplicated.
    """
    graph, arguments = get_current_graph(), (*args, *kwargs.values())
    nodes = _select_joint_nodes(arguments, is_recursive=widening is not None)
    axes = merge_axes([node.axes for node in nodes])
    max_size = graph.tuning.max_compared_elements / count_positions(axes)
    if not nodes or any(node.op is ERROR_MASKED or node.size > max_size for node in nodes):
        return None
    if any(map(exceeds_float_range, nodes)):
        return None

    def replace_nodes[T](function: ArgumentFunction[T], values: Sequence[object]) -> T:
        replacements = dict(zip([node.id for node in nodes], values, strict=True))
        items = [_map_nodes(item, lambda node: replacements.get(node.id, node)) for item in arguments]
        return function(tuple(items[: len(args)]), dict(zip(kwargs, items[len(args) :], strict=True)))

    is_possible = _compute_possible_mask(log_factors, axes)
    use_whole_table = widening is not None and widening.use_whole_table
    node_keys = [(node.canonical_node.id, node.aval, *map(axes.index, node.axes)) for node in nodes]
    cache, key = graph.get_state(_UniqueValuesCache), (use_whole_table, is_possible.tobytes(), *node_keys)
    if key not in cache:
        cache[key] = _find_unique_values(nodes, axes, is_possible, use_whole_table)
    unique_values, merged_values = cache[key], None
    if widening and not unique_values.is_whole_table:
        call_key = replace_nodes(widening.build_key, [f"<argument {index}>" for index in range(len(nodes))])
        merged_values = _merge_requested_values(unique_values, (call_key, *[node.aval for node in nodes]))
    if merged_values:
        unique_values = merged_values
    elif not unique_values.is_whole_table and 2 * len(unique_values.columns[0]) > len(is_possible):
        return None

    level = graph.level
    axis = graph.create_axis(graph.display_names[max(axes)], len(unique_values.columns[0]))
    pairs = zip(nodes, unique_values.columns, strict=True)
    try:
        result = replace_nodes(call, [graph.make_constant(data, (axis,), node.aval) for node, data in pairs])
    except ConcretizationRequired as request:
        required_axes = request.axes + graph.required_axes
        if axis not in required_axes:
            raise
        graph.required_axes = (*[other for other in required_axes if other != axis], *axes)
        raise ConcretizationRequired(graph.required_axes) from None
    finally:
        graph.level = level
    if not can_substitute_axes(result):
        return None
    index = graph.make_constant(unique_values.inverse_indices.reshape(get_axis_sizes(axes)), axes)
    return map_choice_nodes(
        result,
        lambda node: take(flatten_axes(node, (axis,)), index) if axis in node.axes else node,
        widening.compute_full_support
        if widening and (unique_values.is_whole_table or merged_values)
        else None,
    )


def _select_joint_nodes(arguments: tuple[object, ...], is_recursive: bool) -> list[Node]:
    """Return the untraced nodes that vary along several axes, or along one axis of such a node.

    If there are none, a recursive call selects the nodes on the axis of its first computed argument.
    """
    nodes: list[Node] = []
    _map_nodes(arguments, nodes.append)
    nodes = [node for node in nodes if node.axes and not node.is_traced]
    joint_axes = {axis for node in nodes if len(node.axes) > 1 for axis in node.axes}
    if is_recursive and not joint_axes:
        computed_nodes = (
            node for node in nodes if node.op and (node.data is not None or node.dtype.kind == "i")
        )
        joint_axes = next((set(node.axes) for node in computed_nodes), joint_axes)
    return [node for node in nodes if joint_axes.issuperset(node.axes)]


def _map_nodes(value: object, transform: Callable[[Node], object]) -> object:
    """Apply `transform` to the nodes within tuples. A mutable container must keep its identity."""
    if type(value) is Node:
        return transform(value)
    if type(value) is VectorizedLabel:
        table, index = split_label(value)
        return VectorizedLabel(table, cast(Node, transform(index)))
    if not isinstance(value, tuple) or not (type(value) is tuple or hasattr(value, "_make")):
        return value
    make_tuple = getattr(value, "_make", tuple)
    return value if is_flat_value(value) else make_tuple([_map_nodes(item, transform) for item in value])


def _compute_possible_mask(log_factors: Sequence[LogWeight], axes: Axes) -> np.ndarray:
    is_possible = np.ones(get_axis_sizes(axes), bool)
    for factor in log_factors:
        if type(factor) is Node and factor.data is not None and set(factor.axes) <= set(axes):
            is_possible &= factor.align_data(axes) != LOG_ZERO
    return is_possible.ravel()


def _find_unique_values(
    nodes: Sequence[Node], axes: Axes, is_possible: np.ndarray, use_whole_table: bool
) -> _UniqueValues:
    # A rejected position takes the values of the first possible one.
    positions = np.where(is_possible, np.arange(len(is_possible)), is_possible.argmax())
    columns = [np.ascontiguousarray(flatten_node_data(node, axes)[positions]) for node in nodes]
    table_values = _find_table_values(nodes[0]) if use_whole_table and len(nodes) == 1 else None
    if table_values is None:
        return _sort_unique_rows(columns)
    return _UniqueValues([table_values], np.searchsorted(table_values, columns[0]), is_whole_table=True)


def _sort_unique_rows(columns: Sequence[np.ndarray]) -> _UniqueValues:
    first_indices, inverse_indices = find_unique_rows([data.view(f"u{data.itemsize}") for data in columns])
    columns = [column[first_indices] for column in columns]
    # Sorting gives equal sets of values equal cache keys.
    order = np.lexsort(np.hstack([column.reshape(len(column), -1) for column in columns]).T)
    return _UniqueValues([column[order] for column in columns], np.argsort(order)[inverse_indices])


def _merge_requested_values(values: _UniqueValues, key: Hashable) -> _UniqueValues | None:
    """Return the union of `values` and the earlier ones for `key`, or None if those are none or many."""
    graph = get_current_graph()
    requested_values = graph.get_state(_RequestedValues)
    earlier_columns = requested_values.get(key)
    requested_values[key] = values.columns
    if earlier_columns is None or len(earlier_columns[0]) > graph.tuning.max_widened_values:
        return None
    union = _sort_unique_rows([*map(np.concatenate, zip(earlier_columns, values.columns, strict=True))])
    requested_values[key] = union.columns
    return _UniqueValues(
        union.columns, union.inverse_indices[len(earlier_columns[0]) :][values.inverse_indices]
    )


def _find_table_values(node: Node) -> np.ndarray | None:
    """Return the unique integers of the scalar `node`'s lookup table, or None above `max_widened_values`."""
    table, tuning = node, get_current_graph().tuning
    while table.axes and table.op and (table.op is TAKE or table.op.run in REARRANGING_FUNCTIONS):
        table = table.inputs[0]
    if node.shape or node.dtype.kind != "i":
        return None
    if table.axes or table.data is None or table.size > tuning.max_folded_elements:
        return None
    values = np.unique(table.data)
    is_usable = len(values) <= tuning.max_widened_values and np.isin(node.get_concrete_value(), values).all()
    return values if is_usable else None


def find_accumulated_axes(nodes: Sequence[Node], axes_by_call: Sequence[Axes]) -> Axes:
    """Return the axes of a node that has few unique values, but has accumulated axes over many calls.

    Where `call_on_unique_arguments` does not apply to the node, sequential enumeration enables memoization.
    """
    tuning = get_current_graph().tuning
    for node in nodes:
        if len(node.axes) <= tuning.max_accumulated_axes or node.data is None:
            continue
        call_count = sum(not set(axes).isdisjoint(node.axes) for axes in axes_by_call)
        if call_count > tuning.max_accumulating_calls:
            unique_count = len(np.unique(np.round(node.data * 1.0, 9)))
            if 4 * unique_count <= node.data.size:
                return node.axes
    return ()


def merge_dependent_values(
    entries: Sequence[object], log_weights: Sequence[LogWeight]
) -> tuple[list[object], list[LogWeight]]:
    """Replace `entries` that vary with a caller's sites by the constant values that they take, if fewer.

    The entry count could otherwise double at each recursive call.
    """
    groups: defaultdict[Hashable, dict[int, ColumnarValues]] = defaultdict(dict)
    for index, entry in enumerate(entries):
        if type(entry) is not ColumnarValues:
            continue
        if not any(getattr(column, "is_traced", False) for column in entry.columns.values()):
            layout = [(path, column.shape[1:], column.dtype) for path, column in entry.columns.items()]
            groups[compute_equality_key(entry.template), *layout][index] = entry
    weighted_entries = dict(enumerate(zip(entries, log_weights, strict=True)))
    for group in groups.values():
        merged_entry = _merge_group([*group.values()], [log_weights[index] for index in group])
        if merged_entry:
            get_current_graph().get_state(MergeState).has_merged_values = True
            first_index, *other_indices = group
            weighted_entries[first_index] = merged_entry
            for index in other_indices:
                del weighted_entries[index]
    pairs = weighted_entries.values()
    return [entry for entry, _ in pairs], [log_weight for _, log_weight in pairs]


def _merge_group(
    entries: Sequence[ColumnarValues], log_weights: list[LogWeight]
) -> tuple[ColumnarValues, LogWeight] | None:
    """Return the unique values of same-layout `entries` and their weights, or None if they are not fewer."""
    graph, value_count = get_current_graph(), sum(entry.size for entry in entries)
    if value_count <= graph.tuning.max_unmerged_values or all(entry.is_concrete for entry in entries):
        return None
    paths = entries[0].columns
    nodes_by_path = {path: [graph.lift_value(entry.columns[path]) for entry in entries] for path in paths}
    axes = merge_axes([node.axes for nodes in nodes_by_path.values() for node in nodes])
    if has_row_axis(axes) or value_count * count_positions(axes) > graph.tuning.max_compared_elements:
        return None
    columns = {}
    for path, nodes in nodes_by_path.items():
        data = np.concatenate([flatten_node_data(node, axes) for node in nodes], axis=1)
        columns[path] = data.reshape(-1, *data.shape[2:])
    first_indices, inverse_indices = find_unique_rows(columns.values())
    if len(first_indices) >= value_count or not all(np.isfinite(data).all() for data in columns.values()):
        return None
    flat_log_weights = flatten_axes(concatenate_log_weights(log_weights), axes)
    log_sums = sum_segments(flat_log_weights, inverse_indices.reshape(-1, value_count), len(first_indices))
    unique_columns = {path: data[first_indices] for path, data in columns.items()}
    return ColumnarValues.from_columns(entries[0].template, unique_columns), unflatten_axes(log_sums, axes)


def can_substitute_axes(result: Choice) -> bool:
    """Whether `map_choice_nodes` visits every node of `result`. It skips nodes that an object captures."""
    if get_current_graph().has_variables or not is_plain_choice(result):
        return False
    if is_lazy_choice(result):
        return True
    return next(find_captured_nodes([*get_measure(result).iterate_templates()]), None) is None


def rename_result_axes(result: Choice, old_axes: Axes, new_axes: Axes) -> Choice:
    """Return `result` with `old_axes` renamed to `new_axes`, for the same call from other sites."""
    replacements, graph = dict(zip(old_axes, new_axes, strict=True)), get_current_graph()

    def rename_axes(node: Node) -> Node:
        axes = tuple([replacements.get(axis, axis) for axis in node.axes])
        return node if axes == node.axes else graph.apply_op(ALIAS, [node], node.aval, axes)

    return map_choice_nodes(result, rename_axes)
