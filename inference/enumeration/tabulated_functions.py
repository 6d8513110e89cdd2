"""`tabulate`: evaluates a pure Python function for each combination of its vectorized arguments."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from math import prod
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import Tracer, eval_context
from numpyro.primitives import Messenger

from ..diagnostics.errors import ModelError, format_largest_sites, limits, make_limit_error
from ..distributions.columnar import ColumnarValues, find_unique_rows, flatten_node_data
from ..distributions.columns import factorize_objects
from ..distributions.domain import Domain
from ..distributions.introspection import find_captured_nodes
from ..distributions.labels import LabelTable, VectorizedLabel, concretize_label, request_concrete_values
from ..distributions.support import has_traced_leaves
from ..distributions.values import ATOMIC_TYPES, KeyPath, is_flat_value
from ..ir.axes import Axes, count_positions, get_axis_sizes, merge_axes
from ..ir.graph import get_current_graph
from ..ir.in_place import attach_array_handle
from ..ir.indexing import take
from ..ir.node import Node
from ..ir.user_code import run_as_engine_code
from ..memoization.snapshots import Snapshot, restore_snapshots
from ..memoization.summaries import PureFunction
from ..sum_product.elimination import is_possible
from ..sum_product.log_weights import to_log_indicator
from .aggregation import split_into_nodes
from .choice_points import EnumerationMode, fits_jax_dtypes
from .context import InferenceContext, find_current_context

_ARRAY_RESULT_TYPES = (np.number, np.bool_, jax.Array)
_MAX_EXACT_INTEGER = 2**53


class _SplitArgument(NamedTuple):
    template: object
    leaves: dict[KeyPath, Node]


class _ResultTable(NamedTuple):
    """A function's results, with one dimension for each group of arguments that share axes."""

    results: Node
    """The numbers, or the indices into `labels`."""
    labels: LabelTable | None
    is_undefined: np.ndarray
    """Where the function raised or returned None, which `is None` could not detect in a vectorized label."""


class _ResultTableCache(dict[Hashable, _ResultTable | None]):
    """The tables of one graph. None means that every result is undefined, or that the function mutates."""


def tabulate[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a pure Python function, so that a model can pass it vectorized values of a `Domain` or an array.

    The function receives plain values, once for each combination of them in an outermost call. Numbers and
    arrays that it returns become a vectorized array, and other results a vectorized label. Outside a model
    it is the plain function.

    Args:
        function: It must not sample, depend on a traced parameter, or have side effects.

    >>> import numpyro
    >>> from gricean.inference import Choice, Domain, infer, require
    >>> WORLDS = Domain([{"Ann"}, {"Bo"}, {"Ann", "Bo"}])
    >>> @tabulate
    ... def has_left(name, world):
    ...     return name in world
    >>> @infer
    ... def listener(name):
    ...     world = numpyro.sample("world", Choice(WORLDS))
    ...     require(has_left(name, world))
    ...     return world
    >>> print(listener("Ann").prob({"Ann"}))
    0.5
    """
    if not callable(function):
        raise TypeError("tabulate takes a function. Write @tabulate on the line before its `def`.")
    pure_function = PureFunction(function)

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        context = find_current_context()
        if not (context and context.call_stack):
            return cast(R, pure_function.function(*args, **kwargs))
        return cast(R, _call_in_model(context, pure_function.function, args, kwargs))

    return call_function


class _SiteGuard(Messenger):
    def process_message(self, msg: dict[str, object]) -> None:
        if msg["type"] == "sample":
            raise ModelError(
                f"Site {msg['name']!r} is inside a @tabulate function, which must be pure. Return a number "
                "from it, and pass that to numpyro.sample or numpyro.factor in the model."
            )


@run_as_engine_code
def _call_in_model(
    context: InferenceContext,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    # A result that is a vectorized Boolean here may be a Python bool after a fallback.
    context.fallback.prepare_python_scalars()
    arguments = _split_arguments(context, function, [*args, *kwargs.values()])
    call = partial(_call_with_keywords, function, tuple(kwargs)) if kwargs else function
    nodes = [node for argument in arguments for node in argument.leaves.values()]
    if not nodes:
        try:
            with eval_context(), _SiteGuard():
                result = call(*[argument.template for argument in arguments])
        except jax.errors.UnexpectedTracerError:
            raise _make_tracer_error(function) from None
        _inspect_returned_code(context, [result])
        return result
    columns, indices = _find_combinations(function, nodes)
    state = context.state
    shape = np.broadcast_shapes(*[column.shape[: len(indices)] for column in columns.values()])
    key_parts = [(argument.template, *argument.leaves) for argument in arguments]
    call_key = state.key_builder.build_call_key(function, [*kwargs, *key_parts, *columns.values()], {})
    key = call_key.canonical_key, state.key_builder, state.environment.search.write_set.version
    cache = context.graph.get_state(_ResultTableCache)
    if key not in cache:
        snapshots = _snapshot_mutable_state(context, [function, *[template for template, _ in arguments]])
        results = _evaluate_combinations(call, arguments, columns, shape)
        _inspect_returned_code(context, results)
        has_mutated = bool(restore_snapshots(snapshots))
        cache[key] = None if has_mutated else _create_table(results, shape)
    table = cache[key]
    if table is None or (table.labels and not context.allows_labels):
        request_concrete_values(nodes)
    if table.is_undefined.any():
        _check_undefined_results(context, take(context.graph.make_constant(table.is_undefined), *indices))
    result = take(table.results, *indices)
    return table.labels.decode_index(result) if table.labels else attach_array_handle(result)


def _call_with_keywords(function: Callable[..., object], names: Sequence[str], *values: object) -> object:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _split_arguments(
    context: InferenceContext, function: Callable[..., object], values: Sequence[object]
) -> list[_SplitArgument]:
    """Separate the vectorized leaves of `values`. A node that `function` could reach otherwise falls back."""
    environment = context.state.environment
    initial_objects = environment.search.initial_objects
    arguments = [
        _SplitArgument(value, {})
        if id(value) in initial_objects and not isinstance(value, Tracer)
        else _SplitArgument(*split_into_nodes(value))
        for value in values
    ]
    roots = [function, *[argument.template for argument in arguments]]
    roots = [root for root in roots if id(root) not in initial_objects]
    for snapshot in environment.mutable_snapshots:
        roots += () if snapshot.is_unchanged() else snapshot.refresh_state().get_references()
    captured_nodes = [*find_captured_nodes(roots)]
    leaves = [node for argument in arguments for node in argument.leaves.values()]
    if any(node.is_traced for node in captured_nodes + leaves):
        raise _make_tracer_error(function)
    if any(node.axes for node in captured_nodes):
        request_concrete_values(captured_nodes)
    return arguments


def _snapshot_mutable_state(context: InferenceContext, roots: Sequence[object]) -> list[Snapshot]:
    """Return the state through which one call in a table could affect the next."""
    environment = context.state.environment
    new_snapshots = environment.find_snapshots(roots)
    initial_snapshots = [snapshot.refresh_state() for snapshot in environment.mutable_snapshots]
    return initial_snapshots + environment.select_mutable_snapshots(new_snapshots)


def _find_combinations(
    function: Callable[..., object], nodes: Sequence[Node]
) -> tuple[dict[int, np.ndarray], list[Node]]:
    """Return the unique values of each node by id, and the index along each dimension of their table.

    Nodes that share an axis share a dimension, which has only the combinations that occur.
    """
    graph, groups = get_current_graph(), list[tuple[Axes, list[Node]]]()
    for node in nodes:
        connected = [group for group in groups if not set(group[0]).isdisjoint(node.axes)]
        groups = [group for group in groups if set(group[0]).isdisjoint(node.axes)]
        axes = merge_axes([node.axes, *[axes for axes, _ in connected]])
        groups.append((axes, [*[other for _, members in connected for other in members], node]))
    columns, indices, sizes = {}, [], []
    for dim, (axes, members) in enumerate(groups):
        if count_positions(axes) > limits.elements:
            raise _make_size_error(function, nodes, count_positions(axes))
        flat_columns = [flatten_node_data(node, axes) for node in members]
        first_indices, inverse_indices = find_unique_rows(flat_columns)
        first_indices = first_indices.reshape([-1 if other == dim else 1 for other in range(len(groups))])
        columns |= {node.id: data[first_indices] for node, data in zip(members, flat_columns, strict=True)}
        indices.append(graph.make_constant(inverse_indices.reshape(get_axis_sizes(axes)), axes))
        sizes.append(first_indices.size)
    if prod(sizes) > limits.paths:
        raise _make_size_error(function, nodes, prod(sizes))
    return columns, indices


def _make_size_error(function: Callable[..., object], nodes: Sequence[Node], count: int) -> ModelError:
    axes, names = merge_axes([node.axes for node in nodes]), get_current_graph().display_names
    sites = format_largest_sites((names[axis], axis.size) for axis in axes)
    problem = f"Tabulating {_get_name(function)}() takes {count:,} calls, across the sites {sites}"
    return make_limit_error("paths", problem, "Split it into functions that each take fewer of these values.")


def _make_tracer_error(function: Callable[..., object]) -> ModelError:
    return ModelError(
        f"The @tabulate function {_get_name(function)}() depends on a traced parameter or a continuous "
        "value. Let it return features or truth values, and combine them with that value in the model."
    )


def _get_name(function: Callable[..., object]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _evaluate_combinations(
    function: Callable[..., object],
    arguments: Sequence[_SplitArgument],
    columns: Mapping[int, np.ndarray],
    shape: tuple[int, ...],
) -> list[object]:
    """Return the results for a table of `shape` in row-major order, with None for each exception."""
    argument_lists = []
    for template, leaves in arguments:
        sizes = np.broadcast_shapes(*[columns[node.id].shape[: len(shape)] for node in leaves.values()])
        cells = {
            path: np.broadcast_to(columns[node.id], sizes + node.shape).reshape(-1, *node.shape)
            for path, node in leaves.items()
        }
        values = ColumnarValues.from_columns(template, cells).list_values() if leaves else [template]
        array = np.fromiter(values, object, len(values)).reshape(sizes)
        argument_lists.append(np.broadcast_to(array, shape).ravel().tolist())
    calls, results, count = map(function, *argument_lists, strict=True), list[object](), prod(shape)
    with eval_context(), _SiteGuard():
        while len(results) < count:
            with suppress(Exception):
                results.extend(calls)  # After an exception, the iterator resumes with the next call.
            if len(results) < count:
                results.append(None)
    return results


def _create_table(results: list[object], shape: tuple[int, ...]) -> _ResultTable | None:
    types, is_undefined = set(map(type, results)), np.zeros((), bool)
    if type(None) in types:
        types.remove(type(None))
        if not types:
            return None
        is_undefined = np.reshape([result is None for result in results], shape)
        placeholder = results[is_undefined.argmin()]
        results = [placeholder if result is None else result for result in results]
    array, labels = _convert_to_array(results, types), None
    if array is None:
        array, unique_results = factorize_objects(results)
        labels = LabelTable(tuple(unique_results))
    return _ResultTable(
        get_current_graph().make_constant(array.reshape(shape + array.shape[1:])), labels, is_undefined
    )


def _convert_to_array(results: list[object], types: set[type]) -> np.ndarray | None:
    """Return `results` as one numeric array, or None if that would change a value."""
    if not all(
        cls in (bool, int, float, np.ndarray) or issubclass(cls, _ARRAY_RESULT_TYPES) for cls in types
    ):
        return None
    if not types <= ATOMIC_TYPES and len({getattr(result, "shape", ()) for result in results}) > 1:
        return None
    array = np.array(results)
    if array.dtype.kind not in "biuf" or not fits_jax_dtypes(ColumnarValues(None, {(): array}, len(array))):
        return None
    return None if int in types and (abs(array[np.isfinite(array)]) >= _MAX_EXACT_INTEGER).any() else array


def _check_undefined_results(context: InferenceContext, is_undefined: Node) -> None:
    """Fall back, so that the call is repeated on plain values, unless those positions are rejected."""
    enumerator = context.call_stack[-1]
    factors = [factor for factor in enumerator.execution.log_factors if not has_traced_leaves(factor)]
    if not enumerator.prunes or is_possible([to_log_indicator(is_undefined), *factors]):
        request_concrete_values([is_undefined])
    enumerator.has_pruned = True  # The full support must not include values computed from placeholders.


def _inspect_returned_code(context: InferenceContext, results: Sequence[object]) -> None:
    """Repeat the query if `results` hold functions or methods whose type tests may see vectorized values."""
    environment = context.state.environment
    if environment.search.has_pure_tests and not all(map(is_flat_value, results)):
        environment.add_escaped_code(results)
        if environment.is_stale and environment.summary.type_test:
            context.fallback.minimum_mode = EnumerationMode.PYTHON_SCALARS


@tabulate
def _find_index(self: Domain[object], value: object, *args: int) -> int:
    """Return the first index of `value`, as `tuple.index` does. A vectorized value has a vectorized index.

    Args:
        value: A value of the domain.
        *args: The start and stop of the search.
    """
    return tuple.index(self, value, *args)


def _compare_label(compare: Callable[[object, object], object]) -> Callable[..., object]:
    def compare_values(label: VectorizedLabel, other: object) -> object:
        context = find_current_context()
        if not (context and context.call_stack) or has_traced_leaves(other):
            concretize_label(label)
        return _call_in_model(context, compare, (label, other), {})

    return compare_values


# These methods are tabulated, and their classes belong to a lower layer.
for _owner, _name, _method in [
    (VectorizedLabel, "__eq__", _compare_label(operator.eq)),
    (VectorizedLabel, "__ne__", _compare_label(operator.ne)),
    (Domain, "index", _find_index),
]:
    setattr(_owner, _name, _method)
