"""Indexing and stacking nodes, and converting between named axes and positional dimensions."""

from collections.abc import Collection, Sequence
from math import prod

import jax
import numpy as np

from .axes import (
    Axes,
    Axis,
    align_dims,
    count_positions,
    drop_row_axis,
    get_axis_sizes,
    has_row_axis,
    merge_axes,
)
from .graph import get_current_graph
from .node import Node, make_aval
from .ops import ALIAS, Array, Backend, Op, Shape, apply_identity, vmap_leading_dims

BROADCAST = Op(apply_identity, is_pointwise=True)


def make_axis_index(axis: Axis, start: int = 0) -> Node:
    """Return a scalar node whose values along `axis` are `start`, `start + 1` and so on."""
    return get_current_graph().make_constant(np.arange(start, start + axis.size), (axis,))


def broadcast_to_axes(node: Node, axes: Axes) -> Node:
    return node if node.axes == axes else get_current_graph().apply_op(BROADCAST, [node], node.aval, axes)


def reshape(node: Node, shape: Shape) -> Node:
    if node.op and node.op.run is _run_reshape:
        node = node.inputs[0]
    if node.aval.shape == shape:
        return node
    op = Op(_run_reshape, (shape,), is_data_movement=True)
    return get_current_graph().apply_op(op, [node], node.aval.update(shape=shape))


def _run_reshape(backend: Backend, array: Array, shape: Shape) -> Array:
    return array.reshape(array.shape[: backend.rank] + shape)


def flatten_axes(node: Node, axes: Axes) -> Node:
    """Turn `axes` into one new leading dimension, in row-major order."""
    other_axes = tuple(axis for axis in node.axes if axis not in axes)
    aval = make_aval((count_positions(axes), *node.aval.shape), node.aval.dtype)
    op = Op(_run_flatten, (get_axis_sizes(axes),), is_data_movement=True)
    return get_current_graph().apply_op(op, [node], aval, other_axes + axes, other_axes)


def unflatten_axes(node: Node, axes: Axes) -> Node:
    """Invert `flatten_axes`."""
    return take(reshape(node, get_axis_sizes(axes) + node.shape[1:]), *map(make_axis_index, axes))


def get_flatten_source(node: Node) -> tuple[Node, Axes] | None:
    """Return the arguments of the `flatten_axes` call that created the vector `node`, or else None."""
    is_flattened = node.op and node.op.run is _run_flatten and node.ndim == 1
    return (node.inputs[0], node.broadcast_axes[len(node.axes) :]) if is_flattened else None


def _run_flatten(backend: Backend, array: Array, sizes: Shape) -> Array:
    batch_shape, shape = array.shape[: backend.rank - len(sizes)], array.shape[backend.rank :]
    array = backend.xp.broadcast_to(array, batch_shape + sizes + shape)
    return array.reshape(*batch_shape, prod(sizes), *shape)


def take(node: Node, *indices: Node) -> Node:
    """Return `node[indices]`. An index out of range is clamped."""
    if not indices:
        return node
    first_index = indices[0]
    if not any(index.aval.shape for index in indices):
        element = _take_without_gather(node, first_index)
        if element is None and not first_index.axes and any(index.axes for index in indices):
            element = take(node, first_index)
        if element is not None:
            return take(element, *indices[1:])
    if len(indices) == 1 and not first_index.axes and _is_full_range(first_index, node):
        return node
    shape = np.broadcast_shapes(*[index.aval.shape for index in indices]) + node.aval.shape[len(indices) :]
    return get_current_graph().apply_op(TAKE, [node, *indices], node.aval.update(shape=shape))


def _take_without_gather(node: Node, index: Node) -> Node | None:
    """Return `node[index]` for a scalar `index` if that is an input or a layout change of `node`, or None."""
    if node.variables:
        # A `Subgraph` identifies axes by name, so they are not renamed here. However, one input of a stack
        # may have fewer variables than the stack.
        is_stack = node.op and node.op.is_variadic and node.op.run is apply_identity
        if not is_stack or index.axes or index.data is None:
            return None
        element = node.inputs[min(max(int(index.data), 0), len(node.inputs) - 1)]
        return element.inputs[0] if element.op is BROADCAST else element
    if not _is_full_range(index, node) or index.axes[0] in node.axes:
        return None
    (axis,) = index.axes
    graph, aval = get_current_graph(), node.aval.update(shape=node.aval.shape[1:])
    source, dim = node, len(node.axes)
    is_flattened = node.op and node.op.run is _run_flatten
    if is_flattened and len(node.broadcast_axes) == dim + 1 == len(node.inputs[0].axes):
        # The first dimension was a single axis of the input, so the input is renamed directly.
        source = node.inputs[0]
        dim = source.axes.index(node.broadcast_axes[-1])
    before, after = source.axes[:dim], source.axes[dim + 1 :]
    if not has_row_axis(index.axes):
        return graph.apply_op(ALIAS, [source], aval, (*before, axis, *after))
    if has_row_axis(node.axes):
        return None
    op = Op(_move_dim_to_rows, (dim - len(source.axes) - source.ndim, axis.size), creates_row_axis=True)
    return graph.apply_op(op, [source], aval, source.axes, (axis, *before, *after))


def _is_full_range(index: Node, node: Node) -> bool:
    """Return whether the data of `index` is `arange(len(node))`."""
    data, shape = index.data, node.aval.shape
    return data is not None and data.shape == shape[:1] and np.array_equal(data, np.arange(shape[0]))


def _run_take(backend: Backend, array: Array, *indices: Array) -> Array:
    rank = backend.rank
    if backend.xp is not np:
        return vmap_leading_dims(_gather_with_clamping, rank, array, *indices)
    ndim, batch_shape = max(index.ndim for index in indices), array.shape[:rank]
    key = [np.arange(size).reshape(-1, *[1] * (ndim - dim - 1)) for dim, size in enumerate(batch_shape)]
    for index, size in zip(indices, array.shape[rank:], strict=False):
        key.append(np.minimum(np.maximum(align_dims(index, range(rank), rank, ndim - rank), 0), size - 1))
    return array[tuple(key)]


def _gather_with_clamping(array: jax.Array, *indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _move_dim_to_rows(backend: Backend, array: Array, dim: int, row_count: int) -> Array:
    if backend.xp is np:
        return backend.xp.moveaxis(array, dim, 0)
    batch = backend.xp.moveaxis(array, dim, 1)
    return batch.reshape(len(array) * row_count, *batch.shape[2:])


def apply_variadic(op: Op, inputs: Sequence[Node], shape: Shape = ()) -> Node:
    """Apply a variadic operation to inputs of one shape and dtype. The result has the shape `shape`."""
    axes = merge_axes([node.axes for node in inputs])
    site_axes = drop_row_axis(axes)
    inputs = [broadcast_to_axes(node, axes if has_row_axis(node.axes) else site_axes) for node in inputs]
    return get_current_graph().apply_op(op, inputs, make_aval(shape, inputs[0].aval.dtype), axes)


def stack(nodes: Sequence[Node]) -> Node:
    op = Op(apply_identity, (len(nodes),), is_variadic=True)
    return apply_variadic(op, nodes, (len(nodes), *nodes[0].aval.shape))


def concatenate_rows(nodes: Sequence[Node]) -> Node:
    """Join the results of an outermost `over`, each of which is one row or has a row axis."""
    graph, row_count = get_current_graph(), sum(count_positions(node.axes) for node in nodes)
    graph.row_counts.add(row_count)
    op = Op(apply_identity, (row_count,), is_variadic=True, is_data_movement=True)
    return graph.apply_op(op, nodes, make_aval((row_count, *nodes[0].aval.shape), nodes[0].aval.dtype), ())


def stack_single_elements(nodes: Sequence[Node], shape: Shape) -> Node | None:
    """Join traced `nodes` of one element each into an array of `shape`. Return None for any other `nodes`.

    A batch of variadic operations compiles to one gather, instead of one for each input.
    """
    is_traced = any(node.is_traced for node in nodes)
    if not is_traced or any(node.size != 1 or node.axes or node.variables for node in nodes):
        return None
    return reshape(stack([_remove_unit_dims(node) for node in nodes]), shape)


def _remove_unit_dims(node: Node) -> Node:
    """Return the only element of `node`, skipping the operations that merely added dimensions to it."""
    while node.op and node.op.run in REARRANGING_FUNCTIONS:
        if node.inputs[0].axes or node.inputs[0].ndim >= node.ndim:
            break
        node = node.inputs[0]
    return reshape(node, ())


def concatenate(vectors: Sequence[Node]) -> Node:
    if len(vectors) == 1:
        return vectors[0]
    stacked_elements = stack_single_elements(vectors, (len(vectors),))
    if stacked_elements is not None:
        return stacked_elements
    aval = make_aval((sum(vector.aval.shape[0] for vector in vectors),), vectors[0].aval.dtype)
    return get_current_graph().apply_op(Op(_run_concatenate), vectors, aval)


def _run_concatenate(backend: Backend, *arrays: Array) -> Array:
    xp, batch_shape = backend.xp, np.broadcast_shapes(*[array.shape[:-1] for array in arrays])
    return xp.concatenate([xp.broadcast_to(array, batch_shape + array.shape[-1:]) for array in arrays], -1)


def pad_index_lists(rows: Sequence[Collection[int]], padding_value: int = -1) -> np.ndarray:
    width = max(1, *map(len, rows))
    return np.array([[*row, *[padding_value] * (width - len(row))] for row in rows], np.int32)


TAKE = Op(_run_take)
REARRANGING_FUNCTIONS = (apply_identity, _run_reshape, _run_flatten, _run_concatenate)
