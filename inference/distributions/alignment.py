"""Aligns pandas data with a batch's rows: by label, raising an error if the labels are ambiguous.

In messages, `description` names the data, as in "The lapse rate".
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import permutations
from typing import TYPE_CHECKING, cast

import numpy as np
from numpyro.primitives import apply_stack

from ..diagnostics.errors import ModelError, abbreviate_value
from ..ir.graph import is_recording
from ..ir.ops import Array
from .columns import PandasData, convert_to_array, is_pandas
from .equality import compute_equality_key
from .finite_measure import FiniteMeasure
from .labels import VectorizedLabel
from .measure import Measure
from .table import RowMetadata
from .values import ATOMIC_TYPES, is_varying

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

type Columns = Mapping[Hashable, Array | pd.Series]

_ALIGNMENT_ADVICE = (
    "Take both from one table, after any sorting or filtering, and look values up with column.map(values). "
    "To pair them by position, pass lists or arrays."
)
_UNLABELLED_SITE_NOTE = (
    "The site's distribution has no row labels, so the rows of every earlier over() are compared. "
)


def align_to_index[T](
    description: str, data: T, index: pd.Index | None, columns: Columns, reorder: bool = True
) -> T | PandasData:
    """Return `data` in the order of the rows that have `index` and were made from `columns`.

    The index of `data` may match `index` or, as in a crosstab, hold the values of some of `columns`.
    If `reorder` is false, `data` in a different order raise a `ModelError`.
    """
    if index is None and not columns:
        return data
    labelled_data = convert_to_pandas(data)
    if not is_pandas(labelled_data):
        return labelled_data
    data_index = labelled_data.index
    if index is not None and data_index.names == index.names and data_index.equals(index):
        return labelled_data
    if any(len(cells) != len(data_index) for cells in (columns.values() if index is None else [index])):
        return labelled_data  # The caller reports mismatched shapes.
    names_columns = all(name in columns for name in data_index.names)
    if index is None:
        is_in_order, is_positional = is_default_index(data_index), has_row_numbers(data_index)
    else:
        is_in_order = data_index.name is None and data_index.equals(index)
        is_positional = _is_unlabelled(labelled_data)
    if is_in_order and not names_columns:
        return labelled_data

    keys = _compute_keys(data_index)
    if names_columns:
        selections = [data_index.names]
    else:
        selections = [] if is_default_index(data_index) else permutations(columns, data_index.nlevels)
    orders = [_compute_keys(_zip_columns([columns[name] for name in names])) for names in selections]
    matches = [order for order in orders if _is_permutation(order, keys)]
    # Unnamed integers may be row numbers or values, and a default index may have been reset.
    is_unambiguous = names_columns or not has_row_numbers(data_index)
    index_has_values = names_columns or (data_index.name is not None and bool(matches))
    if index is not None and not index_has_values and _is_permutation(_compute_keys(index), keys):
        matches = [_compute_keys(index)]
        is_unambiguous = not (is_default_index(data_index) or is_default_index(index))

    if all(order == keys for order in matches) and (matches or (is_positional and not names_columns)):
        return labelled_data
    if reorder and is_unambiguous and len(matches) == 1 and data_index.is_unique:
        positions = {key: position for position, key in enumerate(keys)}
        return labelled_data.iloc[[positions[key] for key in matches[0]]]
    if names_columns:
        raise _create_label_error(description, data_index.tolist(), orders[0])
    if index is not None:
        raise _create_label_error(description, data_index.tolist(), index.tolist())
    raise ModelError(
        f"{description} has the labels {abbreviate_value(data_index.tolist())}, but the rows have no index, "
        f"and their columns {abbreviate_value(list(columns))} do not identify them. {_ALIGNMENT_ADVICE}"
    )


def align_to_measure[T](description: str, data: T, measure: Measure, reorder: bool = True) -> T | PandasData:
    rows = measure.rows
    return align_to_index(description, data, rows.index, rows.columns, reorder) if rows else data


def align_column(measure: Measure, data: object, description: str = "The column of values") -> object:
    """Apply `align_to_measure` to pandas `data`, which must be a single column. Return other data as is."""
    if type(data) in ATOMIC_TYPES or type(data) is VectorizedLabel:
        return data
    data = convert_to_pandas(data)
    if not is_pandas(data):
        return data
    if type(measure) is FiniteMeasure and any(map(is_pandas, measure.support.entries[:1])):
        return data  # The measure's values are themselves pandas objects.
    if data.ndim == 2 and data.shape[1] != 1:
        raise ModelError(f"{description} is a table with the columns {list(data)}. Select one of them.")
    return align_to_measure(description, data.iloc[:, 0] if data.ndim == 2 else data, measure)


def find_shared_index(columns: Mapping[str, object], *, defines_rows: bool = True) -> pd.Index | None:
    """Return the index of the pandas objects in `columns`, which must agree. The keys are descriptions.

    If `defines_rows` is true, `columns` define a batch, whose `RowMetadata` is sent to NumPyro's handlers.
    """
    pandas_items = [(description, column) for description, column in columns.items() if is_pandas(column)]
    pandas_items.sort(key=lambda item: (_is_unlabelled(item[1]), not item[1].index.is_unique))
    index = pandas_items[0][1].index if pandas_items else None
    for description, column in pandas_items[1:]:
        siblings = {name: other for name, other in pandas_items if other.ndim == 1 and name != description}
        align_to_index(description, column, index, cast("Columns", siblings), reorder=False)
    if defines_rows and not is_recording():
        concrete_columns = {
            description: column for description, column in columns.items() if not is_varying(column)
        }
        apply_stack(
            {"type": "rows", "value": RowMetadata(columns=cast("Columns", concrete_columns), index=index)}
        )
    return index


def check_row_order(description: str, data: object, batches: Sequence[RowMetadata]) -> None:
    """Raise `ModelError` if `data` has the labels of the rows of any of `batches`, in another order.

    Also raise if `data` has the same row count as a batch, but shares only some of its row numbers.
    This check is for sites whose distribution has no row labels, but may be computed from labelled rows.
    """
    data = convert_to_pandas(data)
    if is_pandas(data) and not _is_unlabelled(data):
        indexes = [rows.index for rows in batches if rows.index is not None]
        overlapping_indexes = [index for index in indexes if _is_filtered_differently(data.index, index)]
        if overlapping_indexes and not any(map(data.index.equals, indexes)):
            raise _create_label_error(
                description, data.index.tolist(), overlapping_indexes[0].tolist(), _UNLABELLED_SITE_NOTE
            )
    for axis in getattr(data, "axes", ()):
        keys = _compute_keys(axis)
        for rows in batches:
            orders = [] if rows.index is None else [rows.index.tolist()]
            if not has_row_numbers(axis):
                arrays = map(convert_to_array, rows.columns.values())
                columns = [array for array in arrays if array.shape == axis.shape and not is_varying(array)]
                orders += map(_zip_columns, permutations(columns, axis.nlevels))
            matches = [order for order in orders if _is_permutation(_compute_keys(order), keys)]
            if matches and keys not in map(_compute_keys, matches):
                raise _create_label_error(description, axis.tolist(), matches[0], _UNLABELLED_SITE_NOTE)


def convert_to_pandas[T](data: T) -> T | PandasData:
    """Return an xarray column or table with coordinates as pandas data, and anything else unchanged."""
    has_coordinates = hasattr(data, "to_pandas") and getattr(data, "indexes", None)
    if has_coordinates and getattr(data, "ndim", 0) in (1, 2):
        return cast("PandasData", cast("xr.DataArray", data).to_pandas())
    return data


def is_default_index(index: pd.Index) -> bool:
    return has_row_numbers(index) and np.array_equal(index, np.arange(len(index)))


def has_row_numbers(index: pd.Index) -> bool:
    """Return whether `index` may be a default index after sorting or filtering."""
    return index.name is None and index.dtype.kind in "iu"


def _is_unlabelled(data: PandasData) -> bool:
    """Return whether `data` is an unnamed Series with a default index, as `pd.Series(values)` is."""
    return data.ndim == 1 and data.name is None and is_default_index(data.index)


def _is_filtered_differently(first: pd.Index, second: pd.Index) -> bool:
    """Return whether two indexes of equal length share some, but not all, of their row numbers."""
    if len(first) != len(second) or not (has_row_numbers(first) and has_row_numbers(second)):
        return False
    is_shared = first.isin(second)
    return bool(is_shared.any() and not is_shared.all())


def _zip_columns(columns: Sequence[Array | pd.Series]) -> list[object]:
    """Return each row's label: its cell if there is one column, and otherwise a tuple of cells."""
    cells = [column.tolist() for column in columns]
    return cells[0] if len(cells) == 1 else list(zip(*cells, strict=True))


def _compute_keys(labels: Iterable[object]) -> list[Hashable]:
    return [*map(compute_equality_key, labels)]


def _is_permutation(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    return Counter(first) == Counter(second)


def _create_label_error(
    description: str, labels: Sequence[object], row_labels: Sequence[object], note: str = ""
) -> ModelError:
    return ModelError(
        f"{description} has the labels {abbreviate_value(labels)}, but the rows have "
        f"{abbreviate_value(row_labels)}. {note}{_ALIGNMENT_ADVICE}"
    )
