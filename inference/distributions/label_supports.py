"""Supports of vectorized labels.

Concrete labels are decoded, so a result has the entries that it would have with lists. Labels that vary with
a caller's sites, or with the rows of `over`, are stored as indices into a concrete support.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from operator import is_
from typing import TypeGuard

import numpy as np

from ..ir.axes import get_axis_sizes, merge_axes
from ..ir.graph import get_current_graph
from ..ir.node import Node, get_axes
from ..ir.ops import Array
from .columnar import ColumnarValues, find_unique_rows, get_entry_size
from .columns import factorize_objects
from .labels import LabelTable, request_concrete_values
from .support import Support, has_traced_leaves
from .values import is_varying, split_varying_leaves, substitute_leaves

type Deduplicator = Callable[[Sequence[object]], tuple[Support, np.ndarray | None]]


class VaryingLabelSupport(Support):
    """The values of `union` at the vector `indices`, which has axes. Reading `entries` causes a fallback."""

    def __init__(self, union: Support, indices: Node) -> None:
        self.union, self.indices, self.size, self.is_traced = union, indices, len(indices), True
        self.columnar_entries = [ColumnarValues(LabelTable(tuple(union.entries)), {(): indices}, self.size)]
        self.vectorized_entries, self.event_dim = self.columnar_entries, union.event_dim

    @cached_property
    def entries(self) -> Sequence[object]:
        request_concrete_values([self.indices])

    def enumerate_entries(self) -> Iterable[tuple[int, object]]:
        return enumerate(self.columnar_entries)

    def is_batch(self, value: object) -> TypeGuard[list[object]]:
        return self.union.is_batch(value)

    def match_values(self, value: object) -> Array:
        if has_traced_leaves(value):
            request_concrete_values([self.indices])
        axes, indices = self.union.find_indices(value)
        return self.indices == get_current_graph().make_constant(indices[..., None], axes)


def deduplicate_labels(
    entries: Sequence[object], deduplicate: Deduplicator
) -> tuple[Support, np.ndarray | None]:
    """Implement `deduplicate_entries` for `entries` that have label columns."""
    labelled_entries = [entry for entry in entries if type(entry) is ColumnarValues and entry.label_paths]
    columns = [entry.columns[path] for entry in labelled_entries for path in entry.label_paths]
    if any(map(is_varying, columns)):
        return _merge_varying_labels(entries, columns, deduplicate), None
    unique_entries, row_indices = zip(*map(_remove_repeated_rows, entries), strict=True)
    decoded_entries = [decoded for entry in unique_entries for decoded in _decode_entry(entry)]
    support, inverse_indices = deduplicate(decoded_entries)
    if inverse_indices is None and all(map(is_, support.entries, decoded_entries, strict=True)):
        support.vectorized_entries = unique_entries
    elif not support.columnar_entries:
        support.vectorized_entries = [make_label_entry(tuple(support.entries))]
    starts = accumulate(map(get_entry_size, unique_entries), initial=0)
    indices = np.concatenate([start + rows for start, rows in zip(starts, row_indices, strict=False)])
    indices = indices if inverse_indices is None else inverse_indices[indices]
    return support, None if len(indices) == support.size else indices


def make_label_entry(values: tuple[object, ...]) -> ColumnarValues:
    return ColumnarValues(LabelTable(values), {(): np.arange(len(values))}, len(values))


def _remove_repeated_rows(entry: object) -> tuple[object, np.ndarray]:
    if type(entry) is not ColumnarValues or not (entry.label_paths and entry.is_concrete):
        return entry, np.arange(get_entry_size(entry))
    first_indices, inverse_indices = find_unique_rows(entry.columns.values())
    return entry.select_rows(first_indices), inverse_indices


def _decode_entry(entry: object) -> Sequence[object]:
    """Return entries without label columns. Consecutive rows with the same labels stay columnar."""
    if type(entry) is not ColumnarValues or not entry.label_paths:
        return [entry]
    labels = {path: np.asarray(entry.columns[path]) for path in entry.label_paths}
    numbers = {path: column for path, column in entry.columns.items() if path not in labels}
    starts = np.flatnonzero(np.diff([*labels.values()], prepend=-1).any(0)).tolist()
    if entry.is_concrete and len(starts) == entry.size:
        return entry.list_values()
    return [
        ColumnarValues.from_columns(
            substitute_leaves(entry.template, {path: column[start] for path, column in labels.items()}),
            {path: column[start:stop] for path, column in numbers.items()},
        )
        for start, stop in pairwise([*starts, entry.size])
    ]


def _merge_varying_labels(
    entries: Sequence[object], label_columns: Sequence[Array], deduplicate: Deduplicator
) -> Support:
    graph, axes = get_current_graph(), merge_axes([*map(get_axes, label_columns)])
    shape, values, index_arrays = get_axis_sizes(axes), [], []
    for entry in entries:
        if type(entry) is not ColumnarValues:
            entry = make_label_entry((entry,))
        if len(entry.label_paths) < len(entry.columns):
            request_concrete_values(label_columns)
        columns = {
            path: np.broadcast_to(graph.lift_value(column).align_data(axes), (*shape, entry.size)).ravel()
            for path, column in entry.columns.items()
        }
        unique_rows, indices = _remove_repeated_rows(ColumnarValues.from_columns(entry.template, columns))
        index_arrays.append(len(values) + indices.reshape(*shape, entry.size))
        values += _decode_entry(unique_rows)
    union, codes = create_union(values, deduplicate)
    if union is None:
        request_concrete_values(label_columns)
    return VaryingLabelSupport(union, graph.make_constant(codes[np.concatenate(index_arrays, -1)], axes))


def create_union(values: Sequence[object], deduplicate: Deduplicator) -> tuple[Support | None, np.ndarray]:
    """Return the support of `values` and their indices in it, or None if it would replace 1.0 by 1."""
    codes, unique_values = factorize_objects(values)
    union, inverse_indices = deduplicate(unique_values)
    is_exact = inverse_indices is None and all(map(is_, union.entries, unique_values, strict=True))
    return union if is_exact else None, codes


def index_label_lists(table: LabelTable, deduplicate: Deduplicator) -> tuple[Support, np.ndarray] | None:
    """Return the union of the lists in `table` and their indices in it, which are padded with -1.

    Return None if a list is invalid for `Choice`, or if `Choice` would convert its items.
    """
    rows = [row for row in table.values if isinstance(row, (list, tuple, range)) and row]
    union, codes = create_union([*chain.from_iterable(rows)], deduplicate)
    if union is None or len(rows) < len(table.values):
        return None
    if any(item is None or split_varying_leaves(item)[0] is not item for item in union.entries):
        return None
    lengths = np.array([*map(len, rows)])
    is_listed = np.arange(lengths.max()) < lengths[:, None]
    indices = np.full(is_listed.shape, -1)
    indices[is_listed] = codes
    return union, indices
