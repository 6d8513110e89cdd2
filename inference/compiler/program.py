"""A program as hashable data, and the execution of a single instruction with JAX.

A buffer is an array with a leading batch dimension, whose entries are called items. The buffer with id `i`
is the result of instruction `i` if `i >= 0`, and otherwise argument `-1 - i` of the program.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.axes import align_dims
from ..ir.ops import Backend, Op, Shape


class Operand(NamedTuple):
    """An input of an instruction: a selection of items from a concatenation of buffers."""

    buffer_ids: tuple[int, ...]
    selection: int | range | None
    """The id of a buffer of indices, a contiguous range, or None for all items."""
    batch_shape: Shape
    """The batch size (1 if all nodes read the same item) and, for a variadic operation, the input count."""
    item_shape: Shape
    axis_positions: tuple[int, ...]
    """The index of each of the input's axes among the operation's broadcast axes, without the row axis."""
    has_tangent: bool

    @property
    def size(self) -> int:
        return prod(self.batch_shape + self.item_shape)


class Instruction(NamedTuple):
    """One operation, applied to a batch of nodes."""

    op: Op
    operands: tuple[Operand, ...]
    rank: int
    """The number of leading dimensions of each aligned input: the batch and the broadcast axes."""
    pointwise_ndim: int
    """The number of trailing dimensions that the inputs broadcast to; 0 unless `op` is pointwise."""
    shape: Shape
    dtype: np.dtype

    @property
    def buffer_ids(self) -> list[int]:
        return [buffer_id for operand in self.operands for buffer_id in operand.buffer_ids]


class Output(NamedTuple):
    operand: Operand
    shape: Shape


class Program(NamedTuple):
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]

    @property
    def output_buffer_ids(self) -> list[int]:
        return [buffer_id for output in self.outputs for buffer_id in output.operand.buffer_ids]


def load_operand(operand: Operand, buffers: Mapping[int, jax.Array]) -> jax.Array:
    # An input from outside the graph is a buffer of one item, without the batch dimension.
    arrays, item_ndim = [buffers[buffer_id] for buffer_id in operand.buffer_ids], len(operand.item_shape)
    arrays = [array if array.ndim > item_ndim else lax.expand_dims(array, [0]) for array in arrays]
    items = lax.concatenate(arrays, 0) if len(arrays) > 1 else arrays[0]
    if isinstance(operand.selection, range):
        items = lax.slice_in_dim(items, operand.selection.start, operand.selection.stop)
    elif operand.selection is not None:
        dimensions = lax.GatherDimensionNumbers(tuple(range(1, items.ndim)), (0,), (0,))
        indices = lax.expand_dims(buffers[operand.selection], [1])
        items = lax.gather(items, indices, dimensions, (1, *operand.item_shape), mode="promise_in_bounds")
    return items.reshape(operand.batch_shape + operand.item_shape)


def run_instruction(instruction: Instruction, index: int, inputs: Sequence[jax.Array]) -> jax.Array:
    op, operands, rank, pointwise_ndim, shape, dtype = instruction
    if op.is_variadic:
        inputs = [jnp.moveaxis(inputs[0], 1, rank)]
    aligned_inputs = [
        align_dims(array, [0, *[position + 1 for position in operand.axis_positions]], rank, pointwise_ndim)
        for array, operand in zip(inputs, operands, strict=True)
    ]
    backend = Backend(jnp, rank, tuple(operand.has_tangent for operand in operands), index)
    result = cast(jax.Array, op.run(backend, *aligned_inputs, *op.params))
    if result.dtype != dtype or jax.typeof(result).weak_type:
        result = lax.convert_element_type(result, dtype)
    if result.shape != shape:
        result = jnp.broadcast_to(result, shape)
    return shard_batch(result)


def shard_batch(batch: jax.Array) -> jax.Array:
    """Under `jax.set_mesh`, shard the leading dimension of `batch` across all devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto or not batch.ndim or batch.shape[0] < mesh.size:
        return batch
    return lax.with_sharding_constraint(batch, jax.sharding.PartitionSpec(mesh.axis_names))
