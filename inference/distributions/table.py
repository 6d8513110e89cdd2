"""The storage of a finite distribution's log weights, and lookups in them, which run on a graph."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError
from ..ir.axes import Axes, Axis
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate, make_axis_index, reshape, stack, take
from ..ir.node import Node
from ..ir.ops import Array
from ..ir.variables import check_not_continuous
from ..sum_product.log_weights import (
    LOG_ZERO,
    LogWeight,
    multiply_weights,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from ..sum_product.reductions import sum_equal_entries, sum_last_dimension
from .columns import convert_to_array
from .label_supports import VaryingLabelSupport
from .labels import VectorizedLabel
from .rounding import compute_match_mask
from .support import Support, compute_equality_matrix, has_traced_leaves, match_values
from .values import is_flat_value, iterate_leaves

if TYPE_CHECKING:
    import pandas as pd

type LogWeights = list[LogWeight] | Array
"""One log weight for each value: a list, or an array with the values along its last dimension."""


@dataclass(eq=False)
class RowMetadata:
    """The description of a batch's rows, apart from their weights."""

    support_indices: np.ndarray | None = None
    """If rows have different values: the support index of each row's columns, padded with -1."""
    columns: Mapping[Hashable, Array | pd.Series] = field(default_factory=dict)
    """The input columns that define the rows."""
    index: pd.Index | None = None
    inverse_indices: np.ndarray | None = None
    """If weights are stored only for the unique rows: the index of each row among the unique rows."""


@dataclass(eq=False)
class WeightTable:
    """A log weight for each row and column. A column is a support index, unless `support_indices` is set."""

    support: Support
    log_weights: LogWeights
    log_scale: LogWeight = 0.0
    """The term that normalizes `log_weights`, stored separately because it often has more named axes."""
    rows: RowMetadata | None = field(default=None, kw_only=True)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shape = () if isinstance(self.log_weights, list) else self.log_weights.shape[:-1]
        return shape if self.inverse_indices is None else shape[:-1] + self.inverse_indices.shape

    @property
    def support_indices(self) -> np.ndarray | None:
        return self.rows.support_indices if self.rows else None

    @property
    def inverse_indices(self) -> np.ndarray | None:
        return self.rows.inverse_indices if self.rows else None

    def get_log_weight_array(self) -> Node:
        if self.rows:
            get_current_graph().row_counts.update(self.batch_shape)
        if isinstance(self.log_weights, list):
            return stack_log_weights(self.log_weights)
        return to_node(self.log_weights)

    def get_log_weight(self, index: int) -> LogWeight:
        """Return the log weight of one value of an unbatched table."""
        if isinstance(self.log_weights, (list, np.ndarray)):
            log_weight = self.log_weights[index]
            return log_weight if type(log_weight) is Node else float(log_weight)
        log_weights = self.get_log_weight_array()
        if log_weights.data is not None and not log_weights.axes:
            return float(log_weights.data[index])
        return to_log_weight(take(log_weights, get_current_graph().make_constant(index)))

    def list_log_weights(self, start: int = 0, stop: int | None = None) -> list[LogWeight]:
        """Return the log weights of a range of values of an unbatched table."""
        if isinstance(self.log_weights, list):
            return self.log_weights[start:stop]
        return [*map(self.get_log_weight, range(self.support.size)[start:stop])]

    def get_log_weights_along(self, axis: Axis, start: int) -> LogWeight:
        """Return the log weights of the values from index `start`, along `axis`."""
        log_weights = self.get_log_weight_array()
        if log_weights.data is None or log_weights.axes:
            return take(log_weights, make_axis_index(axis, start))
        data = log_weights.data[start : start + axis.size]
        return float(data[0]) if (data == data[0]).all() else get_current_graph().make_constant(data, (axis,))

    def normalize_weights(self) -> Self:
        """Return this table with one array of log probabilities, which includes repeated rows."""
        log_probs = self.compute_column_log_probs()
        if self.rows and self.inverse_indices is not None:
            return replace(self, log_weights=log_probs, rows=replace(self.rows, inverse_indices=None))
        return replace(self, log_weights=log_probs, log_scale=0.0)

    def compute_column_log_probs(self) -> Node:
        """Return the log probabilities of each row's own values, in the layout of `support_indices`."""
        log_weights, log_scale = self.get_log_weight_array(), self.log_scale
        if self.inverse_indices is not None:
            return take(log_weights, *self._make_row_indices())
        if isinstance(log_scale, Node) and log_scale.shape:
            log_scale = reshape(log_scale, (*log_scale.shape, 1))
        elif isinstance(log_scale, float) and log_scale == LOG_ZERO:
            log_scale = 0.0  # Every weight is already zero.
        return to_node(multiply_weights([log_weights, log_scale]))

    def compute_log_probs(self) -> Node:
        """Return one log probability for each support index."""
        if self.support_indices is None:
            return self.compute_column_log_probs()
        return self.gather_log_probs(self.find_value_columns(np.arange(self.support.size)[None]))

    def compute_log_masses(self) -> Node:
        """Return `compute_log_probs()`, summed over the equal values that a traced support may contain."""
        if not self.support.is_traced:
            return self.compute_log_probs()
        return sum_equal_entries(self.compute_log_probs(), compute_equality_matrix(self.support))

    def compute_merged_log_probs(self) -> Node:
        """Return `compute_log_masses()`, with all the probability on the first of equal values."""
        if not self.support.is_traced:
            return self.compute_log_probs()
        is_first = compute_equality_matrix(self.support).argmax(-1) >= np.arange(self.support.size)
        return to_node(jnp.where(is_first, self.compute_log_masses(), LOG_ZERO))

    def find_value_columns(self, indices: np.ndarray) -> np.ndarray:
        """Return the column at which each row stores each of the support `indices`, or -1 if it is absent."""
        return indices if self.support_indices is None else find_columns(self.support_indices, indices)

    def gather_log_probs(self, columns: np.ndarray) -> Node:
        """Return each row's log probabilities in `columns`, where -1 has probability zero."""
        table, indices = self.normalize_weights(), get_current_graph().make_constant(np.maximum(columns, 0))
        log_probs = take(to_node(table.log_weights), *table._make_row_indices(trailing_dims=1), indices)
        return to_node(multiply_weights([log_probs, _mask_missing_columns(columns, ())]))

    def log_prob(self, value: object) -> LogWeight:
        support = self.support
        if is_flat_value(value) and not support.is_traced and not self.batch_shape:
            index = support.find_index(value)
            return LOG_ZERO if index < 0 else multiply_weights([self.get_log_weight(index), self.log_scale])
        if type(value) is not VectorizedLabel:
            value = unwrap_series(value)
            if support.is_batch(value) and self.batch_shape[-1:] == (len(value),):
                value = convert_to_array(value)
        if type(support) is VaryingLabelSupport:
            log_indicator = to_log_indicator(support.match_values(value))
            return sum_last_dimension(to_node(multiply_weights([self.compute_log_probs(), log_indicator])))
        if not (support.is_traced or has_traced_leaves(value)):
            return self._score_indices(*support.find_indices(value))
        columns = [column for entry in support.columnar_entries for column in entry.columns.values()]
        leaves = [leaf for _, leaf in iterate_leaves(value)]
        check_not_continuous([*columns, *leaves], "looked up among exact values")
        row_indices, codes = self.support_indices, None if support.is_traced else support.array
        if (
            row_indices is not None
            and codes is not None
            and _is_integer_array(codes)
            and _is_integer_array(value)
        ):
            # The union of the rows' values may be far larger than a row.
            return self._score_columns(
                compute_match_mask(codes[row_indices], value, True) & (row_indices >= 0)
            )
        return self._score_mask(match_values(support, value))

    def _score_columns(self, matches: Array) -> LogWeight:
        graph = get_current_graph()
        mask = graph.lift_value(matches)
        log_weight = take(
            self.get_log_weight_array(), *self._make_row_indices(), graph.lift_value(mask.argmax(-1))
        )
        return multiply_weights([to_log_weight(log_weight), self.log_scale, to_log_indicator(mask.any(-1))])

    def _score_mask(self, matches: Array) -> LogWeight:
        graph, log_probs = get_current_graph(), self.compute_log_probs()
        mask = graph.lift_value(matches)
        if not self.support.size or (self.support.is_traced and set(log_probs.axes) <= set(mask.axes)):
            return sum_last_dimension(to_node(multiply_weights([log_probs, to_log_indicator(mask)])))
        # A masked sum would multiply the sizes of the mask and the table, so the first match is gathered.
        row_indices = self.normalize_weights()._make_row_indices()
        log_mass = take(self.compute_log_masses(), *row_indices, graph.lift_value(mask.argmax(-1)))
        return multiply_weights([to_log_weight(log_mass), to_log_indicator(mask.any(-1))])

    def _score_indices(self, axes: Axes, indices: np.ndarray) -> LogWeight:
        graph, value_shape = get_current_graph(), indices.shape[len(axes) :]
        padding = len(broadcast_value_shapes(self.batch_shape, [value_shape])) - len(value_shape)
        indices = indices.reshape(indices.shape[: len(axes)] + (1,) * padding + value_shape)
        columns = self.find_value_columns(indices[..., None])[..., 0]
        if not self.support.size:
            return to_log_weight(graph.make_constant(np.full(columns.shape, LOG_ZERO), axes))
        valid_columns = graph.make_constant(np.maximum(columns, 0), axes)
        log_weights = take(self.get_log_weight_array(), *self._make_row_indices(), valid_columns)
        return multiply_weights(
            [to_log_weight(log_weights), self.log_scale, _mask_missing_columns(columns, axes)]
        )

    def _make_row_indices(self, trailing_dims: int = 0) -> list[Node]:
        """Return indices that select each row's weights, followed by `trailing_dims` dimensions of size 1."""
        graph, indices = get_current_graph(), list(np.indices(self.batch_shape, sparse=True))
        if self.inverse_indices is not None:
            indices[-1] = self.inverse_indices[indices[-1]]
        return [graph.make_constant(index.reshape(index.shape + (1,) * trailing_dims)) for index in indices]


def have_equal_unique_rows(tables: Sequence[WeightTable]) -> bool:
    """Return whether all `tables` store unique rows, in the same order, which depends on their groups."""
    first, *others = [table.inverse_indices for table in tables]
    return first is not None and all(other is not None and np.array_equal(other, first) for other in others)


def find_columns(support_indices: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the column of each query in its row of `support_indices`, or -1. Rows are dimension -2."""
    row_count, column_count = support_indices.shape
    support_size = max(support_indices.max(initial=0), queries.max(initial=0)) + 1
    if queries.shape[-1] * column_count <= support_size:
        matches = (queries[..., None] == support_indices[:, None]) & (queries[..., None] >= 0)
        return np.where(matches.any(-1), matches.argmax(-1), -1)
    rows = np.arange(row_count)[:, None]
    columns = np.full((row_count, support_size + 1), -1, np.int32)
    columns[rows, support_indices] = np.arange(column_count)
    columns[:, -1] = -1
    return columns[rows, queries]


def _is_integer_array(value: object) -> TypeGuard[jax.Array]:
    return getattr(getattr(value, "dtype", None), "kind", "") == "i"


def _mask_missing_columns(columns: np.ndarray, axes: Axes) -> LogWeight:
    is_present = columns >= 0
    return 0.0 if is_present.all() else to_log_indicator(get_current_graph().make_constant(is_present, axes))


def broadcast_value_shapes(batch_shape: tuple[int, ...], shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(batch_shape, *shapes)
    except ValueError:
        raise ModelError(
            f"Values of shape {max(shapes, key=len)} do not match a batch of shape {batch_shape}. "
            "Give one value for each row."
        ) from None


def check_plate_shape(batch_shape: tuple[int, ...], plate_shape: tuple[int, ...]) -> None:
    try:
        np.broadcast_to(np.broadcast_to(0, batch_shape), plate_shape)
    except ValueError:
        message = f"A batch of shape {batch_shape} does not fit a plate of shape {plate_shape}."
        raise ModelError(message) from None


def unwrap_series(value: object) -> object:
    """Return a one-dimensional pandas or xarray object as a NumPy array, and any other value unchanged."""
    to_numpy = getattr(value, "to_numpy", None)
    return to_numpy() if to_numpy and getattr(value, "ndim", 1) == 1 else value


def stack_log_weights(log_weights: Sequence[LogWeight]) -> Node:
    if all(isinstance(log_weight, float) for log_weight in log_weights):
        return to_node(np.array(log_weights))
    return stack([*map(to_node, log_weights)])


def concatenate_log_weights(log_weights: Sequence[LogWeight]) -> Node:
    """Concatenate `log_weights`, each of which is a scalar or a vector, into one vector."""
    vectors: list[Node] = []
    for is_vector, group in groupby(log_weights, lambda item: isinstance(item, Node) and bool(item.shape)):
        items = list(group)
        vectors += map(to_node, items) if is_vector else [stack_log_weights(items)]
    return concatenate(vectors)
