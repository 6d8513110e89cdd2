"""Arrays of many independent choices, which are kept as separate elements.

Forty coins have 2⁴⁰ combinations, so their array is never materialized. Indexing and pointwise operations are
applied to the elements, and a reduction adds one element at a time. Any other operation exceeds
`limits.elements`.
"""

from collections.abc import Callable, Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
from jax.core import eval_context
from jax.extend.core import Primitive
from jax.lax import GatherScatterMode

from ..diagnostics.errors import limits, make_limit_error
from .axes import count_positions, drop_row_axis, merge_axes
from .graph import ConcretizationRequired, get_current_graph
from .indexing import take
from .node import Node, make_aval
from .numpy_rules import POINTWISE_PRIMITIVES
from .ops import ERROR_MASKED, Array, Backend, Op, Shape
from .primitives import LAYOUT_PRIMITIVES, Params

_INDEXING_PRIMITIVES = {*LAYOUT_PRIMITIVES, "dynamic_slice", "gather"}
_REDUCERS = {"reduce_sum": jnp.add, "reduce_prod": jnp.multiply, "reduce_max": jnp.maximum}
_REDUCERS |= {"reduce_min": jnp.minimum, "reduce_and": jnp.bitwise_and, "reduce_or": jnp.bitwise_or}


def _run_stack(backend: Backend, *arguments: Array | Shape) -> Array:
    *elements, shape = arguments
    stacked = backend.xp.stack(backend.xp.broadcast_arrays(*elements), -1)
    return stacked.reshape(stacked.shape[:-1] + shape)


def create_lazy_stack(elements: Sequence[Node], shape: Shape) -> Node:
    """Return the array of scalar `elements`, in row-major order. It is lazy if it has many positions."""
    if not shape:
        return elements[0]
    graph = get_current_graph()
    is_lazy = count_positions(merge_axes([node.axes for node in elements])) > graph.tuning.max_folded_elements
    if not is_lazy and any(node.op is ERROR_MASKED for node in elements):
        return graph.lift_value(jnp.stack(elements).reshape(shape))
    graph.has_lazy_stacks |= is_lazy
    op = Op(_run_stack, (shape,), is_lazy=is_lazy)
    return graph.apply_op(op, elements, make_aval(shape, elements[0].dtype))


def is_element_stack(node: Node) -> bool:
    """Return whether the inputs of `node` are its elements, whether or not it is lazy."""
    return node.op is not None and node.op.run is _run_stack


def is_lazy_stack(node: Node) -> bool:
    return node.op is not None and node.op.is_lazy and node.op.run is _run_stack


def select_elements(stack: Node, index: tuple[int, ...]) -> Node:
    flat_indices = np.arange(stack.size).reshape(stack.shape)[index]
    return create_lazy_stack(
        [stack.inputs[flat_index] for flat_index in flat_indices.flat], flat_indices.shape
    )


def get_elements(node: Node) -> Sequence[Node]:
    """Return the elements of a lazy stack, or else `node` alone."""
    return node.inputs if is_lazy_stack(node) else [node]


def _make_object_array(node: Node) -> np.ndarray:
    graph, is_lazy, elements = get_current_graph(), is_lazy_stack(node), np.empty(node.shape, object)
    for flat_index, index in enumerate(np.ndindex(node.shape)):
        elements[index] = node.inputs[flat_index] if is_lazy else take(node, *map(graph.make_constant, index))
    return elements


def map_elements(function: Callable[[list[Node]], Node], inputs: Sequence[Node], shape: Shape) -> Node:
    """Broadcast `inputs` to `shape`, and stack the results of `function` on corresponding elements."""
    columns = [np.broadcast_to(_make_object_array(node), shape).ravel() for node in inputs]
    return create_lazy_stack([function([*row]) for row in zip(*columns, strict=True)], shape)


def apply_to_lazy_stacks(
    record: Callable[[list[Node]], list[Node]],
    primitive: Primitive,
    inputs: list[Node],
    params: Params,
    shape: Shape,
) -> Node | None:
    """Return the result of `primitive` from the elements of `inputs`, or None if it has no such rule.

    `record` applies `primitive` to other inputs, and `shape` is the shape of the result.
    """
    name = primitive.name
    if name in POINTWISE_PRIMITIVES:
        return map_elements(lambda row: record(row)[0], inputs, shape)
    if name in _INDEXING_PRIMITIVES and not any(index.is_traced for index in inputs[1:]):
        return _index_elements(primitive, inputs[0], inputs[1:], params, shape)
    if name in _REDUCERS:
        elements = np.moveaxis(_make_object_array(inputs[0]), params["axes"], range(len(params["axes"])))
        columns = elements.reshape(-1, prod(shape)).T
        return create_lazy_stack([_reduce_elements(name, [*column]) for column in columns], shape)
    if name == "dot_general" and params["dimension_numbers"] == (((inputs[0].ndim - 1,), (0,)), ((), ())):
        left, right = inputs
        product = (left * right).sum(-1) if right.ndim == 1 else (left[..., None] * right).sum(-2)
        return get_current_graph().lift_value(product)
    return None


def _index_elements(
    primitive: Primitive, stack: Node, indices: list[Node], params: Params, shape: Shape
) -> Node | None:
    """Return the elements of `stack` at `indices`, or None if out of range, so that error masks apply."""
    index_axes = merge_axes([index.axes for index in indices])
    if index_axes:
        get_current_graph().required_axes += index_axes
        raise ConcretizationRequired(index_axes)
    arrays = [np.asarray(index) for index in indices]
    if primitive.name == "gather":
        params = {**params, "mode": GatherScatterMode.FILL_OR_DROP, "fill_value": -1}
    with eval_context():
        flat_indices = np.ravel(primitive.bind(np.arange(stack.size).reshape(stack.shape), *arrays, **params))
    starts = zip(arrays, stack.shape, strict=True) if primitive.name == "dynamic_slice" else ()
    if all(0 <= start < size for start, size in starts) and (flat_indices >= 0).all():
        return create_lazy_stack([stack.inputs[flat_index] for flat_index in flat_indices], shape)
    return None


def _reduce_elements(name: str, elements: Sequence[Node]) -> Node:
    graph, total = get_current_graph(), elements[0]
    for reduced_count, element in enumerate(elements[1:], 2):
        axes = merge_axes([total.axes, element.axes])
        combination_count = count_positions(drop_row_axis(axes))
        if combination_count > limits.elements:
            raise make_limit_error(
                "elements",
                f"A total of {len(elements)} choices has {combination_count:,} combinations after only "
                f"{reduced_count} of them, at {graph.display_names[max(axes)]!r}",
                "Combinations merge only if their totals are known and equal: use whole numbers as weights, "
                "and scale the total afterwards. A factor can take the array itself, element by element.",
            )
        total = graph.compress_axes(graph.lift_value(_REDUCERS[name](total, element)))
    return total
