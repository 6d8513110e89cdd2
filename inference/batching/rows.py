"""Validates the table and the keyword arguments that `over` receives, and finds which cells are equal."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import Parameter
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError
from ..distributions.alignment import find_shared_index
from ..distributions.columnar import find_unique_rows
from ..distributions.columns import (
    LatentColumn,
    convert_to_column,
    factorize_objects,
    get_pandas_index,
    resolve_column_origin,
    widen_dtype,
)
from ..distributions.equality import IdentityKey, compute_fingerprint
from ..distributions.values import ATOMIC_TYPES, is_varying, iterate_leaves, map_leaves
from ..enumeration.calls import ModelCall, get_signature
from ..ir.ops import Array
from .repeats import find_equal_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class RowTable:
    columns: dict[str, Array]
    """For a latent column, each cell holds all the values of the discrete parameter."""
    latent_columns: dict[str, LatentColumn]
    source_columns: dict[str, object]
    """The columns as passed to `over`, before conversion."""
    display_columns: dict[Hashable, Array]
    """The columns that label the rows of the result."""
    index: "pd.Index | None"
    row_count: int

    def is_list_column(self, name: str) -> bool:
        return isinstance(self.source_columns[name], Sequence)

    def get_row_label(self, row: int) -> object:
        return row if self.index is None else self.index[row]


def read_rows(call: ModelCall, rows: "pd.DataFrame | Mapping[str, object]") -> RowTable:
    """Return the validated table. All rows share the keyword arguments of `call`."""
    if not hasattr(rows, "items") or getattr(rows, "ndim", 2) != 2:
        raise ModelError(
            f"{call.name}.over() takes a DataFrame or a dict of columns, not {type(rows).__name__}. "
            'For one column, write trials[["utterance"]] or {"utterance": values}.'
        )
    _check_argument_names(call, [name for name, _ in rows.items()])
    sources: dict[str, object] = {str(name): cells for name, cells in rows.items()}
    latent_columns = {name: cells for name, cells in sources.items() if isinstance(cells, LatentColumn)}
    origins = {name: origin for name, cells in sources.items() if (origin := resolve_column_origin(cells))}
    columns = {
        name: repeat_value(cells.values, len(origins[name].codes))
        if isinstance(cells, LatentColumn)
        else widen_dtype(convert_to_column(f"Column {name!r}", cells))
        for name, cells in sources.items()
    }
    lengths = {name: len(cells) for name, cells in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ModelError(f"The columns of {call.name}.over() must be equally long, but have {lengths} rows.")
    if not any(lengths.values()):
        raise ModelError(
            f"The table given to {call.name}.over() is empty. Check the filter or the file that it came from."
        )
    labelled_columns = sources | {name: origin.labels for name, origin in origins.items()}
    columns_by_title = {
        f"Column {name!r} of {call.name}.over()": cells for name, cells in labelled_columns.items()
    }
    index = find_shared_index(columns_by_title)
    display_columns: dict[Hashable, Array] = {
        origin.name: convert_to_column(origin.name, origin.labels) for origin in origins.values()
    }
    display_columns |= {
        name: cells for name, cells in columns.items() if not (is_varying(cells) or name in latent_columns)
    }
    return RowTable(columns, latent_columns, sources, display_columns, index, max(lengths.values()))


def repeat_value(value: object, count: int) -> np.ndarray:
    return np.fromiter([value] * count, object, count)


def encode_cells(cells: Array, by_identity: bool) -> np.ndarray:
    """Return an integer code for each cell, which is equal for cells that a model cannot distinguish."""
    if is_varying(cells):
        origin = resolve_column_origin(cells)
        return origin.codes if origin else find_equal_rows(cells)
    if cells.dtype != object:
        return find_unique_rows([np.asarray(cells)])[1]

    def compute_key(cell: object) -> Hashable:
        has_identity = by_identity and type(cell) not in ATOMIC_TYPES
        return IdentityKey(cell) if has_identity else compute_fingerprint(cell)

    return factorize_objects(list(cells), compute_key)[0]


def _check_argument_names(call: ModelCall, column_names: Sequence[Hashable]) -> None:
    parameters = get_signature(call.function).parameters
    keyword_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    keywords = [name for name, parameter in parameters.items() if parameter.kind in keyword_kinds]
    accepts_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    supplied_names = [*column_names, *call.kwargs]
    for value in call.kwargs.values():
        if isinstance(value, LatentColumn):
            value.raise_usage_error()
    for name in supplied_names:
        if supplied_names.count(name) > 1:
            raise ModelError(
                f"{call.name}.over() was given {name!r} twice. Give it as one column, or as a keyword."
            )
        if name not in keywords and not (accepts_all and isinstance(name, str)):
            matches = get_close_matches(str(name).strip().lower(), keywords, 1)
            advice = f"Select the columns it needs, as in trials[{keywords[:1]}]."
            advice = f"Did you mean {matches[0]!r}?" if matches else advice
            raise ModelError(
                f"{call.name}() has no argument {name!r}; its arguments are {', '.join(keywords)}. {advice}"
            )
    required_names = [name for name in keywords if parameters[name].default is Parameter.empty]
    missing_names = [name for name in required_names if name not in supplied_names]
    if missing_names:
        raise ModelError(
            f"{call.name}.over() is missing {', '.join(map(repr, missing_names))}. "
            "Give each as a column or as a keyword."
        )


def check_shared_arguments(
    shared_arguments: Mapping[str, object],
    table: RowTable,
    accepts_arguments: Callable[[Mapping[str, object]], bool],
) -> None:
    """Raise a `ModelError` for a keyword argument of `over` that was intended as a column.

    A factor would sum an array that has one number for each row, and give every row that sum. An array that
    is meant for all rows may have the same length, but then the model fails if the array is replaced by a
    scalar, or extended by one element.
    """

    def accepts_replacement(name: str, array: object, replacement: object) -> bool:
        value = map_leaves(lambda _, leaf: replacement if leaf is array else leaf, shared_arguments[name])
        return accepts_arguments({**shared_arguments, name: value})

    for name, array in _find_column_shaped_arrays(shared_arguments, table):
        xp = jnp if is_varying(array) else np
        cells = xp.asarray(array)
        if cells.dtype.kind not in "biuf":
            continue
        if not accepts_replacement(name, array, 0.5 if is_varying(array) else cells[0].item()):
            continue
        index = get_pandas_index(array)
        has_row_labels = resolve_column_origin(array) or (index is not None and index.equals(table.index))
        if has_row_labels or accepts_replacement(name, array, xp.concatenate([cells, cells[:1]])):
            raise ModelError(
                f"The keyword {name!r} of over() has a number for each of the {table.row_count} rows, but "
                "every row gets the whole of a keyword. Make it a column, as in "
                f"over({{**rows, {name!r}: values}}). If every row needs them all, pass a tuple."
            )


def _find_column_shaped_arrays(
    shared_arguments: Mapping[str, object], table: RowTable
) -> Iterator[tuple[str, object]]:
    column_shapes = [(table.row_count,), (table.row_count, 1)] if table.row_count > 1 else []
    for name, value in shared_arguments.items():
        for path, leaf in iterate_leaves(value):
            is_candidate = getattr(leaf, "shape", None) in column_shapes and (not path or is_varying(leaf))
            # An array that is also a column is a grid, with one row for each of its points.
            if is_candidate and not any(leaf is column for column in table.source_columns.values()):
                yield name, leaf
