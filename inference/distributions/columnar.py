"""Values stored as a struct of arrays, which can be enumerated in parallel.

An entry of a support is either a `ColumnarValues` or one plain value.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from ..ir.axes import Axes, Axis, get_axis_sizes
from ..ir.graph import get_current_graph
from ..ir.indexing import make_axis_index, take
from ..ir.node import Node
from ..ir.ops import Array
from .columns import widen_dtype
from .labels import LabelTable
from .values import KeyPath, is_varying, iterate_leaves, split_varying_leaves, substitute_leaves


@dataclass(eq=False)
class ColumnarValues:
    """`size` values that equal `template`, except at the leaves that have a column."""

    template: object
    columns: dict[KeyPath, Array]
    size: int
    ndims: dict[KeyPath, int] | None = None
    """The original rank of each column, if `vmap` may have added batch dimensions before it."""

    @classmethod
    def from_columns(cls, template: object, columns: Mapping[KeyPath, object]) -> ColumnarValues:
        arrays = {path: array if is_varying(array) else np.asarray(array) for path, array in columns.items()}
        return cls(template, arrays, next(iter(arrays.values())).shape[0])

    @property
    def is_concrete(self) -> bool:
        return all(isinstance(column, np.ndarray) for column in self.columns.values())

    @cached_property
    def label_paths(self) -> list[KeyPath]:
        """The paths of the columns that hold indices into a `LabelTable`."""
        return [path for path, leaf in iterate_leaves(self.template) if type(leaf) is LabelTable]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        if not self.ndims:
            return ()
        path, column = next(iter(self.columns.items()))
        return column.shape[: column.ndim - self.ndims[path]]

    def list_values(self, convert: Callable[[object], object] | None = None) -> Sequence[object]:
        """Return the values. Each concrete leaf is a Python number, or `convert(number)` if given."""

        def list_cells(column: Array) -> Sequence[object]:
            if isinstance(column, np.ndarray) and not self.batch_shape:
                cells = column.tolist() if column.ndim == 1 else list(widen_dtype(column))
                return [*map(convert, cells)] if convert else cells
            return [column[(slice(None),) * len(self.batch_shape) + (row,)] for row in range(self.size)]

        if () in self.columns:
            cells, table = list_cells(self.columns[()]), self.template
            return [*map(table.decode_index, cells)] if type(table) is LabelTable else cells
        rows = zip(*map(list_cells, self.columns.values()), strict=True) if self.columns else [()] * self.size
        return [substitute_leaves(self.template, dict(zip(self.columns, row, strict=True))) for row in rows]

    def select_rows(self, indices: np.ndarray | list[int]) -> ColumnarValues:
        columns = {path: array[indices] for path, array in self.columns.items()}
        return self.from_columns(self.template, columns)

    def vectorize_values(self, axis: Axis) -> object:
        """Return one value whose leaves range over all rows along `axis`."""
        graph = get_current_graph()

        def vectorize_column(column: Array) -> Node:
            if isinstance(column, np.ndarray):
                return graph.make_constant(column, (axis,))
            return take(graph.lift_value(column), make_axis_index(axis))

        leaves = {path: vectorize_column(widen_dtype(column)) for path, column in self.columns.items()}
        return substitute_leaves(self.template, leaves)


def make_entry(value: object) -> object:
    """Return `value` as an entry, which is columnar with one row if any leaf varies."""
    template, leaves = split_varying_leaves(value)
    columns = {path: jnp.asarray(leaf)[None] for path, leaf in leaves.items()}
    return ColumnarValues.from_columns(template, columns) if leaves else template


def flatten_node_data(node: Node, axes: Axes) -> np.ndarray:
    """Return the data of `node`, with one leading dimension over all positions on `axes`."""
    return np.broadcast_to(node.align_data(axes), get_axis_sizes(axes) + node.shape).reshape(-1, *node.shape)


def get_template(entry: object) -> object:
    return entry.template if type(entry) is ColumnarValues else entry


def get_entry_size(entry: object) -> int:
    return entry.size if type(entry) is ColumnarValues else 1


def find_unique_rows(columns: Iterable[Array]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first indices and inverse indices of the unique rows, in order of first appearance."""
    first_indices = inverse_indices = np.zeros(1, int)
    for column in columns:
        for numbers in column.reshape(len(column), -1).T:
            levels, level_indices = np.unique(numbers, return_inverse=True)
            row_keys = inverse_indices * len(levels) + level_indices
            _, first_indices, inverse_indices = np.unique(row_keys, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)
    return first_indices[order], np.argsort(order)[inverse_indices]
