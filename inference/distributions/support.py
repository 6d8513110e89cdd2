"""The values of a finite distribution, and lookups by index or, if values or query are traced, by mask."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from difflib import get_close_matches
from functools import cached_property, lru_cache, reduce
from itertools import accumulate
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..diagnostics.errors import ModelError, abbreviate_value, suggest_literal_eval
from ..ir.axes import Axes, get_axis_sizes, merge_axes
from ..ir.graph import get_current_graph, is_opaque
from ..ir.node import Node, get_axes
from ..ir.ops import Array
from ..sum_product.log_weights import NUMBER_TYPES
from .columnar import ColumnarValues, find_unique_rows, flatten_node_data, get_entry_size, get_template
from .equality import compute_equality_key, compute_fingerprint
from .labels import VectorizedLabel, concretize_label, split_label
from .rounding import compute_match_mask, find_grid_indices
from .values import (
    ARRAY_TYPES,
    LIST_TYPES,
    KeyPath,
    check_no_tracer_text,
    copy_value,
    is_flat_value,
    is_varying,
    iterate_leaves,
    map_leaves,
    split_varying_leaves,
    substitute_leaves,
)

_NUMERIC_TYPES = (*NUMBER_TYPES, *ARRAY_TYPES)
LOOKUP_OBSERVER: ContextVar[Callable[[object, bool], None] | None] = ContextVar("on_lookup", default=None)
"""Receives `(value, True)` if a concrete support lacks `value`, and `(value, False)` if `value` is traced."""


class _CachedIfConcrete[T]:
    """A `cached_property` that is recomputed for a traced support, whose values belong to one graph."""

    def __init__(self, compute: Callable[[Support], T]) -> None:
        self.compute = compute

    def __get__(self, support: Support, _owner: type) -> T:
        value = self.compute(support)
        if not support.is_traced:
            setattr(support, self.compute.__name__, value)
        return value


class Support:
    """A sequence of entries. The values are distinct, unless the support `is_traced`."""

    vectorized_entries: Sequence[object] = ()
    """If the values come from a `Domain`: the same values with label columns, for parallel enumeration."""

    def __init__(self, entries: Sequence[object], is_traced: bool = False) -> None:
        self.entries, self.is_traced = entries, is_traced
        self.columnar_entries = [entry for entry in entries if type(entry) is ColumnarValues]
        self.size = len(entries)
        for entry in self.columnar_entries:
            self.size += entry.size - 1
        self._inexact_lookups: dict[Hashable, int] = {}

    def __eq__(self, other: object) -> bool:
        if type(other) is not Support:
            return False
        return compute_fingerprint(self.values) == compute_fingerprint(other.values)

    def __hash__(self) -> int:
        return self.size

    def enumerate_entries(self) -> Iterable[tuple[int, object]]:
        """Return `(start, entry)` for each entry, where `start` is the index of its first value."""
        return zip(accumulate(map(get_entry_size, self.entries), initial=0), self.entries, strict=False)

    @_CachedIfConcrete
    def values(self) -> list[object]:
        groups = [entry.list_values() if type(entry) is ColumnarValues else [entry] for entry in self.entries]
        return [value for group in groups for value in group]

    @_CachedIfConcrete
    def array(self) -> Array | None:
        """The values as an array, if they are all scalar numbers."""
        if self.event_dim or not all(map(_has_only_numbers, self.entries)):
            return None
        if self.is_traced:
            return self.stack_leaves(())
        if self.columnar_entries:
            columns = [item.columns[()] if type(item) is ColumnarValues else [item] for item in self.entries]
            array = np.concatenate([*map(np.asarray, columns)])
        else:
            array = np.array(self.entries)
        return array if array.dtype != object else None

    @cached_property
    def event_dim(self) -> int:
        """The rank of one value, if the values are arrays."""
        first = self.entries[0] if self.entries else None
        if type(first) is ColumnarValues:
            return first.columns[()].ndim - 1 - len(first.batch_shape) if () in first.columns else 0
        return first.ndim if isinstance(first, np.ndarray) else 0

    @property
    def is_numeric(self) -> bool:
        """Whether the values are numbers or arrays, which JAX can represent, or the support is traced."""
        return self.is_traced or self.array is not None or self.event_dim > 0

    @cached_property
    def has_floats(self) -> bool:
        return not {str, int}.issuperset(map(type, self.entries)) and any(map(_contains_float, self.entries))

    @cached_property
    def indices_by_key(self) -> dict[Hashable, int]:
        return {compute_equality_key(value): index for index, value in enumerate(self.values)}

    @cached_property
    def leaf_grids(self) -> dict[KeyPath, np.ndarray]:
        """The sorted unique numbers that occur at each leaf."""
        numbers: dict[KeyPath, list[ArrayLike]] = {}
        for entry in self.entries:
            for path, leaf in iterate_leaves(get_template(entry)):
                if type(entry) is ColumnarValues and path in entry.columns:
                    numbers.setdefault(path, []).append(entry.columns[path].ravel())
                elif isinstance(leaf, float) or _is_grid_point(leaf):
                    cells = leaf.ravel() if isinstance(leaf, np.ndarray) else [leaf]
                    numbers.setdefault(path, []).append(cells)
        return {path: np.unique(np.concatenate(arrays)) for path, arrays in numbers.items()}

    @cached_property
    def _max_list_depth(self) -> int:
        return max((_compute_list_depth(get_template(entry)) for entry in self.entries), default=0)

    @cached_property
    def _sort_order(self) -> np.ndarray:
        return np.argsort(np.asarray(self.array))

    def is_batch(self, value: object) -> TypeGuard[list[object]]:
        """Return whether `value` is a list of values, because its list depth exceeds that of the support."""
        return isinstance(value, LIST_TYPES) and _compute_list_depth(value) > self._max_list_depth

    def copy_values(self) -> list[object]:
        """Return copies of the values, which a user may mutate."""
        if not self.is_traced:
            return [*map(copy_value, self.values)]
        pairs = [(value, *split_varying_leaves(value)) for value in self.values]
        return [copy_value(value) if leaves else template for value, template, leaves in pairs]

    def take_values(self, indices: Array) -> object:
        """Return the values at `indices`, as a numeric array if possible and otherwise as Python objects."""
        if self.event_dim and not self.is_traced:
            arrays = [*map(np.asarray, self.values)]
            if len({array.shape for array in arrays}) == 1:
                return jnp.asarray(np.stack(arrays))[indices]
        array = self.array
        if array is not None and (is_varying(indices) or np.ndim(indices) or self.is_traced):
            # After `vmap`, each row has its own values.
            return jnp.asarray(array)[(*np.indices(array.shape[:-1], sparse=True), indices)]
        if is_opaque(indices):
            raise ModelError(
                f"JAX cannot hold a label such as {abbreviate_value(self.values[0])} while it traces. "
                "Use fit() or predictions(), or wrap the model in encode_labels() to work with codes."
            )
        if np.ndim(indices):
            return np.fromiter(self.values, object, self.size)[np.asarray(indices)]
        return copy_value(self.values[np.asarray(indices).item()])

    def stack_leaves(self, path: KeyPath, mask: np.ndarray | None = None) -> Array:
        """Return the leaf at `path` of each value. Values outside `mask` repeat another value's leaf."""
        batch_shape = max((entry.batch_shape for entry in self.columnar_entries), default=())
        xp = jnp if self.is_traced else np

        def get_column(entry: object) -> Array:
            if type(entry) is ColumnarValues and path in entry.columns:
                return entry.columns[path]
            leaf = np.asarray(dict(iterate_leaves(get_template(entry)))[path])
            return np.broadcast_to(leaf, (*batch_shape, get_entry_size(entry), *leaf.shape))

        entries = self.enumerate_entries()
        columns = [get_column(entry) for start, entry in entries if mask is None or mask[start]]
        stacked_leaves = xp.concatenate(columns, len(batch_shape)) if len(columns) > 1 else columns[0]
        if mask is None or mask.all():
            return stacked_leaves
        return xp.take(stacked_leaves, np.maximum(np.cumsum(mask) - 1, 0), len(batch_shape))

    def find_index(self, value: object) -> int:
        """Return the index of a concrete `value`, ignoring rounding errors, or -1 if it is absent."""
        key = compute_equality_key(value)
        index = self.indices_by_key.get(key)
        if index is None:
            if key not in self._inexact_lookups:
                self._inexact_lookups[key] = self._find_nearest_index(value)
            index = self._inexact_lookups[key]
            if index < 0:
                _report_lookup(value, is_missing=True)
        return index

    def _find_nearest_index(self, value: object) -> int:
        check_no_tracer_text(value)
        if not (self.has_floats or _contains_float(value)):
            return -1
        return self.indices_by_key.get(compute_equality_key(map_leaves(self._snap_to_grid, value)), -1)

    def _snap_to_grid(self, path: KeyPath, leaf: object) -> object:
        if path not in self.leaf_grids or not _is_grid_point(leaf):
            return leaf
        grid = self.leaf_grids[path]
        indices = find_grid_indices(grid, np.asarray(leaf))
        if (indices < 0).any():
            return leaf
        return grid[indices] if indices.ndim else grid[indices].item()

    def find_indices(self, value: object) -> tuple[Axes, np.ndarray]:
        """Return the named axes of `value`, and its support indices (-1 if absent) with those axes first."""
        if type(value) is VectorizedLabel:
            if any(self.is_batch(item) or getattr(item, "ndim", 0) for item in split_label(value)[0].values):
                concretize_label(value)
        elif isinstance(value, ARRAY_TYPES):
            array = value.get_concrete_value() if type(value) is Node else np.asarray(value)
            return get_axes(value), self._find_array_indices(array)
        template, leaves = split_varying_leaves(value)
        if not leaves:
            return (), np.array(self.find_index(template))
        nodes = {path: get_current_graph().lift_value(leaf) for path, leaf in leaves.items()}
        axes = merge_axes([node.axes for node in nodes.values()])
        columns = {path: flatten_node_data(node, axes) for path, node in nodes.items()}
        queries = ColumnarValues.from_columns(template, columns)
        return axes, self._find_columnar_indices(queries).reshape(get_axis_sizes(axes))

    def _find_array_indices(self, array: np.ndarray) -> np.ndarray:
        if self.size and self.array is not None and array.dtype.kind in "biuf":
            ranks = find_grid_indices(np.asarray(self.array)[self._sort_order], array)
            if (ranks < 0).any():
                _report_lookup(array[ranks < 0], is_missing=True)
            return np.where(ranks < 0, -1, self._sort_order[ranks])
        batch_shape = array.shape[: array.ndim - self.event_dim]
        flat_array = array.reshape(-1, *array.shape[len(batch_shape) :])
        cells = flat_array if self.event_dim else flat_array.tolist()
        indices = [self.find_index(split_varying_leaves(cell)[0]) for cell in cells]
        return np.array(indices, int).reshape(batch_shape)

    def _find_columnar_indices(self, queries: ColumnarValues) -> np.ndarray:
        entry = self.entries[0] if len(self.entries) == 1 else None
        if (
            type(entry) is ColumnarValues
            and entry.columns.keys() == queries.columns.keys()
            and compute_equality_key(entry.template) == compute_equality_key(queries.template)
        ):
            pairs = [(entry.columns[path], column) for path, column in queries.columns.items()]
            # Integers need no rounding, so all rows are compared as arrays.
            if all(column.ndim == 1 and column.dtype.kind in "bi" for pair in pairs for column in pair):
                indices = find_unique_rows(map(np.concatenate, pairs))[1][self.size :]
                return np.where(indices < self.size, indices, -1)
        first_indices, inverse_indices = find_unique_rows(queries.columns.values())
        unique_values = queries.select_rows(first_indices).list_values()
        if queries.label_paths:
            unique_values = [split_varying_leaves(value)[0] for value in unique_values]
        return np.array([*map(self.find_index, unique_values)])[inverse_indices]

    def suggest_value(self, value: object) -> str:
        """Return a hint that names the closest match to a missing `value`, or an empty string."""
        text = str(value).strip()
        options = {str(option).strip(): option for option in self.values}
        matches = get_close_matches(text.lower(), {*map(str.lower, options)}, 1)
        if not matches:
            return suggest_literal_eval(value)
        case_variants = [option for option in options if option.lower() == matches[0]]
        match = options[get_close_matches(text, case_variants, 1, cutoff=0)[0]]
        question = f"Did you mean {match!r}?"
        if isinstance(value, str) and not isinstance(match, str):
            return suggest_literal_eval(value) or f"{question} Its type is {type(match).__name__}, not str."
        return question


def has_traced_leaves(value: object) -> bool:
    leaves = (leaf for _, leaf in iterate_leaves(value) if type(leaf) is not VectorizedLabel)
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return any(is_opaque(get_current_graph().lift_value(array)) for array in arrays)


def match_values(support: Support, value: object) -> Array:
    """Return a mask, along the last dimension, of the values in `support` that equal `value`."""
    is_merged = not support.is_traced
    if is_merged:
        _report_lookup(value, is_missing=False)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        cell_masks = [match_values(support, cell) for cell in value.ravel().tolist()]
        return jnp.stack(cell_masks).reshape(*value.shape, support.size)
    structure = _compute_structure_key(value)
    entry_mask = [_compute_structure_key(entry) == structure for entry in support.entries]
    structure_mask = np.repeat(entry_mask, [*map(get_entry_size, support.entries)])
    if not structure_mask.any():
        return np.zeros((*(value.shape if isinstance(value, ARRAY_TYPES) else ()), support.size), bool)
    masks: list[Array] = [structure_mask]
    for path, leaf in iterate_leaves(value):
        if not isinstance(leaf, _NUMERIC_TYPES):
            continue
        column = support.stack_leaves(path, structure_mask)
        if np.ndim(leaf) and (path or support.event_dim):
            elements = column.reshape(support.size, -1).T
            masks.append(compute_match_mask(elements, jnp.ravel(leaf), is_merged).all(0))
        else:
            masks.append(compute_match_mask(column, leaf, is_merged))
    return reduce(jnp.logical_and, masks)


def compute_equality_matrix(support: Support) -> Array:
    """Return a mask of the pairs of equal values in a traced support."""
    array = support.array
    if array is not None:
        return compute_match_mask(array[..., None, :], array, is_merged=False)
    return jnp.stack([match_values(support, value) for value in support.values], -2)


def _compute_structure_key(entry: object) -> Hashable:
    """Return a key of the containers and labels of `entry`, which ignores its numbers."""
    if type(entry) is ColumnarValues:
        entry = substitute_leaves(entry.template, dict.fromkeys(entry.columns, 0))
    structure = map_leaves(lambda _, leaf: 0 if isinstance(leaf, _NUMERIC_TYPES) else leaf, entry)
    return compute_equality_key(structure)


@lru_cache(maxsize=64)
def make_integer_support(low: int, high: int) -> Support:
    """Return the integers from `low` to `high`, inclusive."""
    return Support([ColumnarValues.from_columns(None, {(): np.arange(low, high + 1)})])


def _report_lookup(value: object, is_missing: bool) -> None:
    if observer := LOOKUP_OBSERVER.get():
        observer(value, is_missing)


def is_float(leaf: object) -> TypeGuard[ArrayLike]:
    return isinstance(leaf, float) or (isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind == "f")


def _is_grid_point(leaf: object) -> TypeGuard[np.ndarray | float]:
    return (isinstance(leaf, NUMBER_TYPES) and bool(abs(leaf) < 2**63)) or is_float(leaf)


def _has_only_numbers(entry: object) -> bool:
    return () in entry.columns if type(entry) is ColumnarValues else isinstance(entry, NUMBER_TYPES)


def _contains_float(entry: object) -> bool:
    if type(entry) is ColumnarValues:
        return any(map(is_float, entry.columns.values())) or _contains_float(entry.template)
    if not is_flat_value(entry):
        return any(is_float(leaf) for _, leaf in iterate_leaves(entry))
    if type(entry) is dict:
        return float in map(type, entry.values())
    return float in map(type, entry) if isinstance(entry, (tuple, list)) else type(entry) is float


def _compute_list_depth(value: object) -> int:
    return 1 + max(map(_compute_list_depth, value), default=0) if isinstance(value, LIST_TYPES) else 0
