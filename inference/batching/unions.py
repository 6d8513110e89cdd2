"""Unions of supports. An index array gives each row's values in the union, and is padded with -1."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ..distributions.columnar import ColumnarValues
from ..distributions.deduplication import deduplicate_entries
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.label_supports import VaryingLabelSupport
from ..distributions.support import Support
from ..distributions.table import find_columns
from ..ir.axes import has_row_axis
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import concatenate_rows, pad_index_lists
from ..ir.node import get_axes
from ..ir.ops import Array


def has_full_rows(indices: np.ndarray, support: Support) -> bool:
    """Return whether every row of `indices` lists the whole support in order."""
    return indices.shape[1] == support.size and bool((indices == np.arange(support.size)).all())


def varies_by_row(support: Support) -> bool:
    columns = [column for entry in support.columnar_entries for column in entry.columns.values()]
    return any(has_row_axis(get_axes(column)) for column in columns)


def concatenate_row_supports(
    supports: Sequence[Support], group_sizes: np.ndarray
) -> tuple[Support, np.ndarray]:
    """Return the values of all rows of all groups, without merging equal ones, and each row's indices."""
    entries, offset = [], 0
    indices = np.full((group_sizes.sum(), max(support.size for support in supports)), -1)
    for support, group_indices in zip(supports, np.split(indices, np.cumsum(group_sizes)[:-1]), strict=True):
        if type(support) is VaryingLabelSupport:
            group_indices[:, : support.size] = offset + support.indices.get_concrete_value()
            entries += support.union.entries
            offset += support.union.size
            continue
        for start, entry in support.enumerate_entries():
            size, row_count = entry.size if type(entry) is ColumnarValues else 1, 1
            if type(entry) is ColumnarValues and varies_by_row(Support([entry])):
                row_count = len(group_indices)
                columns = {path: _flatten_rows(cells, row_count) for path, cells in entry.columns.items()}
                entry = ColumnarValues.from_columns(entry.template, columns)
            entry_indices = np.arange(row_count * size).reshape(row_count, size)
            group_indices[:, start : start + size] = offset + entry_indices
            entries.append(entry)
            offset += row_count * size
    is_traced = any(type(entry) is ColumnarValues and not entry.is_concrete for entry in entries)
    return Support(entries, is_traced), indices


def _flatten_rows(column: Array, row_count: int) -> Array:
    graph = get_current_graph()
    node = graph.lift_value(column)
    rows = jnp.broadcast_to(concatenate_rows([node]), (row_count, *node.shape))
    values = graph.lift_value(rows.reshape(-1, *node.shape[1:]))
    if values.is_traced:
        return values
    if not np.isfinite(values.get_concrete_value()).all():
        # Nonfinite values belong to executions that are rejected once each row runs separately.
        raise ConcretizationRequired(node.axes)
    return values.get_concrete_value()


def merge_supports(supports: Sequence[Support]) -> tuple[Support, np.ndarray]:
    """Return the union of `supports`, and a row of indices for each of them."""
    unique_supports = {id(support): support for support in supports}
    entries = [entry for support in unique_supports.values() for entry in support.entries]
    union, indices = deduplicate_entries(entries)
    ends = np.cumsum([support.size for support in unique_supports.values()])
    rows = np.split(np.arange(ends[-1]) if indices is None else indices, ends[:-1])
    rows_by_id = dict(zip(unique_supports, rows, strict=True))
    return union, pad_index_lists([rows_by_id[id(support)] for support in supports])


def align_row_supports(measures: Sequence[FiniteMeasure]) -> tuple[Support, np.ndarray, list[np.ndarray]]:
    """For batches with equal rows, return the union, each row's indices, and each batch's own columns."""
    union, mappings = merge_supports([measure.support for measure in measures])
    batch_indices = [
        np.tile(mapping, (*measure.batch_shape, 1))
        if measure.support_indices is None
        else np.r_[mapping, -1][measure.support_indices]
        for measure, mapping in zip(measures, mappings, strict=True)
    ]
    row_indices = pad_index_lists([dict.fromkeys(row[row >= 0].tolist()) for row in np.hstack(batch_indices)])
    return union, row_indices, [find_columns(indices, row_indices) for indices in batch_indices]
