"""Merging the values of a support that are equal, or that differ only by rounding errors."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..sum_product.log_weights import LogWeight, sum_weights, to_node
from ..sum_product.reductions import sum_segments
from .columnar import ColumnarValues, find_unique_rows
from .equality import compute_equality_key
from .label_supports import deduplicate_labels
from .rounding import is_short_and_well_separated, is_well_separated, merge_close_points
from .support import Support, is_float
from .table import LogWeights
from .values import KeyPath, map_leaves


def deduplicate_entries(entries: Sequence[object]) -> tuple[Support, np.ndarray | None]:
    """Return the support of `entries` and, if any values were merged, the new index of each value."""
    if any(type(entry) is ColumnarValues and entry.label_paths for entry in entries):
        return deduplicate_labels(entries, deduplicate_entries)
    entry = entries[0] if len(entries) == 1 else None
    if type(entry) is ColumnarValues and is_well_separated(entry.columns.get(())):
        return Support(entries), None
    support, exact_indices = _merge_equal_values(entries)
    rounded_entries = merge_close_floats(support)
    if rounded_entries is None:
        return support, exact_indices
    support, rounded_indices = _merge_equal_values(rounded_entries)
    if rounded_indices is None:
        return support, exact_indices
    return support, rounded_indices if exact_indices is None else rounded_indices[exact_indices]


def merge_weighted_entries(entries: Sequence[object], log_weights: LogWeights) -> tuple[Support, LogWeights]:
    """Return the support of `entries` and its log weights, which are summed over equal values."""
    support, inverse_indices = deduplicate_entries(entries)
    if inverse_indices is None:
        return support, log_weights
    if not isinstance(log_weights, list):
        return support, sum_segments(to_node(log_weights), inverse_indices, support.size)
    groups: list[list[LogWeight]] = [[] for _ in range(support.size)]
    for index, log_weight in zip(inverse_indices.tolist(), log_weights, strict=True):
        groups[index].append(log_weight)
    return support, [*map(sum_weights, groups)]


def merge_close_floats(support: Support) -> list[object] | None:
    """Return the entries with floats that differ only by rounding made equal, or None if there are none."""
    if support.is_traced or support.size < 2:
        return None
    if is_short_and_well_separated(support.entries) or not support.has_floats:
        return None
    grids = support.leaf_grids
    merged_grids = {path: merge_close_points(grid) for path, grid in grids.items() if grid.dtype.kind == "f"}
    if all(grid is None for grid in merged_grids.values()):
        return None

    def round_leaf(path: KeyPath, leaf: object) -> object:
        merged_grid = merged_grids.get(path)
        if merged_grid is None or not is_float(leaf):
            return leaf
        rounded = merged_grid[np.searchsorted(grids[path], leaf)]
        return rounded if rounded.ndim else rounded.item()

    def round_entry(entry: object) -> object:
        if type(entry) is not ColumnarValues:
            return map_leaves(round_leaf, entry)
        columns = {path: np.asarray(round_leaf(path, column)) for path, column in entry.columns.items()}
        return replace(entry, template=map_leaves(round_leaf, entry.template), columns=columns)

    return [*map(round_entry, support.entries)]


def _merge_equal_values(entries: Sequence[object]) -> tuple[Support, np.ndarray | None]:
    columnar_entries = [entry for entry in entries if type(entry) is ColumnarValues]
    if not all(entry.is_concrete for entry in columnar_entries):
        return Support(entries, is_traced=True), None
    if len(entries) == 1 and columnar_entries and columnar_entries[0].columns:
        first_indices, inverse_rows = find_unique_rows(columnar_entries[0].columns.values())
        if len(first_indices) == len(inverse_rows):
            return Support(entries), None
        return Support([columnar_entries[0].select_rows(first_indices)]), inverse_rows
    indices_by_key: dict[Hashable, int] = {}
    unique_entries, inverse_indices = [], []
    for entry in entries:
        new_rows = []
        for row, value in enumerate(entry.list_values() if type(entry) is ColumnarValues else [entry]):
            unique_count = len(indices_by_key)
            inverse_indices.append(indices_by_key.setdefault(compute_equality_key(value), unique_count))
            if len(indices_by_key) > unique_count:
                new_rows.append(row)
        if not new_rows:
            continue
        if type(entry) is ColumnarValues and (len(new_rows) < entry.size or not entry.columns):
            entry = entry.select_rows(new_rows) if entry.columns else entry.template
        unique_entries.append(entry)
    support = Support(unique_entries)
    support.indices_by_key = indices_by_key
    return support, None if len(indices_by_key) == len(inverse_indices) else np.array(inverse_indices)
