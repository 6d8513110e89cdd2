"""Means of a user's function over a finite support. Values of probability zero are skipped."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Number
from operator import mul
from typing import TYPE_CHECKING, TypeGuard

import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import PROGRAMMING_ERRORS, ModelError, abbreviate_value
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import concatenate, flatten_axes, reshape, stack, take
from ..ir.node import Node
from ..ir.user_code import run_as_user_code
from ..sum_product.log_weights import LOG_ZERO, LogWeight, to_log_weight, to_node
from ..sum_product.reductions import compute_weighted_mean
from .callbacks import call_on_scalars, find_type_test
from .columnar import ColumnarValues
from .table import WeightTable, stack_log_weights
from .values import ARRAY_TYPES, copy_value, iterate_leaves

if TYPE_CHECKING:
    from .finite_measure import FiniteMeasure

type ResultChunk = list[LogWeight] | Node
"""A function's results for consecutive values: a list, or an array along its first dimension."""


def compute_expectation(table: "FiniteMeasure", function: Callable[[object], object] | None) -> LogWeight:
    support = table.support
    if not support.size:
        return 0.0
    if function is None and support.array is not None:
        mean = _compute_float_mean(table, support.entries)
        return _compute_scalar_mean(table, to_node(support.array)) if mean is None else mean
    chunks = evaluate_on_support(function or check_numeric_value, table)
    if function:
        table.check_gradient(chunks, is_vectorized=not has_no_nodes(chunks))
    mean = _compute_float_mean(table, chunks[0]) if isinstance(chunks[0], list) else None
    if mean is not None:
        return mean
    arrays = [*map(stack_chunk, chunks)]
    shape = np.broadcast_shapes(*[array.shape[1:] for array in arrays])
    if not shape:
        return _compute_scalar_mean(table, concatenate(arrays))
    columns = [jnp.broadcast_to(jnp.moveaxis(array, 0, -1), (*shape, len(array))) for array in arrays]
    log_probs = reshape(table.compute_log_probs(), (*table.batch_shape, *[1] * len(shape), support.size))
    return compute_weighted_mean(log_probs, to_node(jnp.concatenate(columns, -1)))


def _get_float_log_probs(table: WeightTable) -> list[float] | None:
    """Return the log probabilities if all are floats, or None. For a planner, a graph is ten times slower."""
    log_weights, log_scale = table.log_weights, table.log_scale
    if type(log_weights) is not list or type(log_scale) is not float or table.support.columnar_entries:
        return None
    log_probs = [log_weight + log_scale for log_weight in log_weights if type(log_weight) is float]
    return log_probs if len(log_probs) == len(log_weights) else None


def has_no_nodes(numbers: Sequence[object]) -> TypeGuard[Sequence[float]]:
    return Node not in map(type, numbers)


def _compute_float_mean(table: WeightTable, numbers: Sequence[object]) -> float | None:
    log_probs = _get_float_log_probs(table)
    if log_probs is None or not has_no_nodes(numbers):
        return None
    mean = sum(map(mul, map(math.exp, log_probs), numbers, strict=True))
    return float(mean) if math.isfinite(mean) else None


def _compute_scalar_mean(table: WeightTable, numbers: Node) -> LogWeight:
    if numbers.ndim > 1 or table.support_indices is None:
        return compute_weighted_mean(table.compute_log_probs(), numbers)
    row_numbers = take(numbers, get_current_graph().make_constant(table.support_indices))
    return compute_weighted_mean(table.compute_column_log_probs(), row_numbers)


def evaluate_on_support(function: Callable[[object], object], table: WeightTable) -> list[ResultChunk]:
    """Return `function` of each value, vectorized where possible. Impossible values may give 0 or NaN."""
    support, is_possible, error_count = table.support, find_possible_values(table), 0

    def evaluate_value(call: Callable[[object], object], index: int, value: object) -> LogWeight:
        nonlocal error_count
        try:
            return convert_to_number(call(value)) if is_possible[index] else 0.0
        except Exception as error:
            error_count += 1
            if isinstance(error, PROGRAMMING_ERRORS) or error_count == support.size:
                raise
            raise_if_possible(error, table, index)
            return np.nan  # The value's traced probability may still be zero.

    may_test_types = support.columnar_entries and function is not check_numeric_value
    type_test = find_type_test(function) if may_test_types else None
    function = run_as_user_code(function)
    chunks: list[ResultChunk] = []
    for start, entry in support.enumerate_entries():
        if type(entry) is not ColumnarValues:
            chunk = [evaluate_value(function, start, copy_value(entry))]
        else:
            chunk = None if type_test else _evaluate_on_axis(function, entry)
            if chunk is None:
                call = partial(call_on_scalars, function, type_test)
                chunk = [evaluate_value(call, *item) for item in enumerate(entry.list_values(), start)]
        previous_chunk = chunks[-1] if chunks else None
        if isinstance(chunk, list) and isinstance(previous_chunk, list):
            previous_chunk += chunk
        else:
            chunks.append(chunk)
    return chunks


def raise_if_possible(error: Exception, table: WeightTable, index: int) -> None:
    """Raise `error`, which concerns the value at `index`, unless its probability is 0 or traced."""
    log_probs = table.compute_log_probs()
    is_possible = np.False_ if log_probs.is_traced else log_probs.get_concrete_value()[..., index] != LOG_ZERO
    if is_possible.any():
        # A caller may have rejected all positions at which the value is possible.
        raise ConcretizationRequired(log_probs.axes) if log_probs.axes and not is_possible.all() else error


def find_possible_values(table: WeightTable) -> list[bool] | np.ndarray:
    """Return a mask of the values whose probability is not known to be zero in every row."""
    float_log_probs = _get_float_log_probs(table)
    if float_log_probs is not None:
        return [log_prob != LOG_ZERO for log_prob in float_log_probs]
    log_probs = table.compute_log_probs().data
    if log_probs is None:
        return [True] * table.support.size
    return (log_probs != LOG_ZERO).reshape(-1, table.support.size).any(0)


def _evaluate_on_axis(function: Callable[[object], object], entry: ColumnarValues) -> Node | None:
    """Return `function` vectorized over `entry`, or None if it must be rerun on each concrete value."""
    graph = get_current_graph()
    level, required_count = graph.level, len(graph.required_axes)
    axis = graph.create_axis("value", entry.size)
    try:
        result = to_node(convert_to_number(function(entry.vectorize_values(axis))))
        return None if axis in graph.required_axes[required_count:] else flatten_axes(result, (axis,))
    except ConcretizationRequired as request:
        if axis not in request.axes:
            raise
        return None
    except Exception:
        return None  # A genuine error is raised again by the rerun.
    finally:
        graph.level = level
        graph.required_axes = tuple(other for other in graph.required_axes if other != axis)


def stack_chunk(chunk: ResultChunk) -> Node:
    if isinstance(chunk, Node):
        return chunk
    if any(getattr(result, "shape", ()) for result in chunk):
        shape = np.broadcast_shapes(*{getattr(result, "shape", ()) for result in chunk})
        nodes = map(to_node, chunk)
        return stack(
            [node if node.shape == shape else to_node(jnp.broadcast_to(node, shape)) for node in nodes]
        )
    return stack_log_weights(chunk)


def convert_to_number(result: object) -> LogWeight:
    if isinstance(result, (str, dict, type(None))):
        text = abbreviate_value(result)
        raise ModelError(f"expectation() needs a function that returns numbers, but it returned {text}.")
    return to_log_weight(jnp.array(result) if isinstance(result, (tuple, list)) else result)


def check_numeric_value(value: object) -> object:
    """Return `value`, or raise a `ModelError` if it has no mean."""
    types = (Number, *ARRAY_TYPES, np.generic)
    if isinstance(value, dict) or not all(isinstance(leaf, types) for _, leaf in iterate_leaves(value)):
        raise ModelError(
            f"Values such as {abbreviate_value(value)} have no mean. "
            "Select a numeric field with marginal(), or give expectation() a function that returns numbers."
        )
    return value


def make_non_scalar_error() -> ModelError:
    return ModelError("cdf() and icdf() need values that are single numbers. Select a field with marginal().")
