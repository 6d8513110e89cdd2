"""Lowers batches of nodes to instructions over buffers.

Constants and indices become arguments of the program, so that new values need no recompilation.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.axes import drop_row_axis, get_axis_sizes, has_row_axis
from ..ir.indexing import pad_index_lists
from ..ir.node import Node
from ..ir.ops import ALIAS, Array, Op
from .program import Instruction, Operand, Output, Program
from .scheduling import count_rows, get_axis_positions, get_item_shape

type LoweredProgram = tuple[Program, list[Array]]
"""A program and its arguments."""


class _Concatenation(NamedTuple):
    """The buffers that hold some nodes, joined along the batch dimension."""

    buffer_ids: tuple[int, ...]
    offsets: dict[int, int]
    """The index of each node's first item, by node id."""
    length: int


def lower_groups(groups: Sequence[Sequence[Node]], outputs: Sequence[Node]) -> LoweredProgram:
    """Return a program with an instruction for each of `groups`, which must be in topological order."""
    builder = _ProgramBuilder()
    instructions = tuple([builder.lower_group(index, group) for index, group in enumerate(groups)])
    return Program(instructions, tuple(map(builder.lower_output, outputs))), builder.arguments


class _ProgramBuilder:
    def __init__(self) -> None:
        self.arguments: list[Array] = []
        self._buffer_lengths: dict[int, int] = {}
        self._locations: dict[int, tuple[int, int]] = {}
        """The buffer id and the offset of each node that is not a constant, by node id."""
        self._constant_buffer_ids: dict[Hashable, int] = {}

    def lower_group(self, buffer_id: int, group: Sequence[Node]) -> Instruction:
        first, op = group[0], group[0].op
        assert op is not None
        inputs = [[operand.canonical_node for operand in node.inputs] for node in group]
        operands = []
        for index, operand in enumerate(first.inputs[:1] if op.is_variadic else first.inputs):
            sources = inputs if op.is_variadic else [[nodes[index]] for nodes in inputs]
            operands.append(self._lower_operand(op, group, sources, get_axis_positions(operand, first)))
        length = 0
        for node in group:
            self._locations[node.id] = (buffer_id, length)
            length += count_rows(node)
        self._buffer_lengths[buffer_id] = length
        rank = 1 + len(drop_row_axis(first.broadcast_axes))
        pointwise_ndim = len(first.aval.shape) if op.is_pointwise else 0
        shape = (length, *get_item_shape(first))
        return Instruction(op, tuple(operands), rank, pointwise_ndim, shape, first.aval.dtype)

    def lower_output(self, node: Node) -> Output:
        operand = self._lower_operand(ALIAS, [node], [[node.canonical_node]], ())
        return Output(operand, get_axis_sizes(node.axes) + node.shape)

    def _lower_operand(
        self, op: Op, consumers: Sequence[Node], inputs: list[list[Node]], axis_positions: tuple[int, ...]
    ) -> Operand:
        """Return the operand that loads `inputs[i]` for `consumers[i]`: one node, unless `op` is variadic."""
        unique_inputs = list({node.id: node for nodes in inputs for node in nodes}.values())
        concatenation = self._concatenate_buffers(unique_inputs, op.padding_value)
        indices = _compute_item_indices(op, consumers, inputs, concatenation.offsets)
        return Operand(
            concatenation.buffer_ids,
            self._encode_selection(indices.ravel(), concatenation.length),
            indices.shape if op.is_variadic else indices.shape[:1],
            get_item_shape(unique_inputs[0]),
            axis_positions,
            any(node.is_traced for node in unique_inputs),
        )

    def _encode_selection(self, indices: np.ndarray, length: int) -> int | range | None:
        start, stop = int(indices[0]), int(indices[0]) + indices.size
        if np.array_equal(indices, np.arange(start, stop)):
            return None if indices.size == length else range(start, stop)
        key = indices.tobytes()
        if key not in self._constant_buffer_ids:
            self._constant_buffer_ids[key] = self._add_argument(indices)
        return self._constant_buffer_ids[key]

    def _concatenate_buffers(self, nodes: Sequence[Node], padding_value: float | None) -> _Concatenation:
        """Lay out a padding item if there is one, then the constants, then the buffers of the other nodes."""
        shape, dtype = get_item_shape(nodes[0]), nodes[0].aval.dtype
        constants = [] if padding_value is None else [np.full((1, *shape), padding_value, dtype)]
        length = len(constants)
        offsets: dict[int, int] = {}
        for node in nodes:
            if node.data is not None:
                offsets[node.id] = length
                length += count_rows(node)
                item_count = -1 if node.element_count else 1
                constants.append(np.asarray(node.data, dtype).reshape(item_count, *shape))
        buffer_offsets: dict[int, int] = {}
        if constants:
            key = (padding_value, shape, dtype, *offsets)
            if key not in self._constant_buffer_ids:
                self._constant_buffer_ids[key] = self._add_argument(np.concatenate(constants))
            buffer_offsets[self._constant_buffer_ids[key]] = 0
        for node in nodes:
            if node.data is None:
                buffer_id, offset = self._locations.get(node.id) or self._add_external_input(node)
                if buffer_id not in buffer_offsets:
                    buffer_offsets[buffer_id] = length
                    length += self._buffer_lengths[buffer_id]
                offsets[node.id] = buffer_offsets[buffer_id] + offset
        return _Concatenation(tuple(buffer_offsets), offsets, length)

    def _add_external_input(self, node: Node) -> tuple[int, int]:
        assert node.jax_value is not None
        buffer_id = self._add_argument(node.jax_value)
        self._buffer_lengths[buffer_id], self._locations[node.id] = 1, (buffer_id, 0)
        return self._locations[node.id]

    def _add_argument(self, array: Array) -> int:
        self.arguments.append(array)
        return -len(self.arguments)


def _compute_item_indices(
    op: Op, consumers: Sequence[Node], inputs: Sequence[Sequence[Node]], offsets: Mapping[int, int]
) -> np.ndarray:
    """Return the indices that each item of the result reads, or one list if all lists are equal.

    A consumer with rows reads the matching row of each input that has rows. Other consumers read all rows.
    """
    is_rowwise = [has_row_axis(consumer.axes) and not op.creates_row_axis for consumer in consumers]
    index_lists = [
        [offsets[node.id] for node in nodes]
        if rowwise
        else [offsets[node.id] + row for node in nodes for row in range(count_rows(node))]
        for nodes, rowwise in zip(inputs, is_rowwise, strict=True)
    ]
    indices = pad_index_lists(index_lists, 0)
    if any(is_rowwise):
        row_counts = np.array([*map(count_rows, consumers)])
        rows = np.arange(row_counts.sum()) - (row_counts.cumsum() - row_counts).repeat(row_counts)
        strides = pad_index_lists([[has_row_axis(node.axes) for node in nodes] for nodes in inputs], 0)
        row_offsets = rows[:, None].astype(np.int32) * strides.repeat(row_counts, 0)
        indices = indices.repeat(row_counts, 0) + row_offsets
    return indices[:1] if not op.creates_row_axis and (indices == indices[0]).all() else indices
