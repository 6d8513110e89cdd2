"""Converts a finite measure to a DataFrame or a DataArray."""

from collections.abc import Collection, Hashable, Sequence
from math import prod
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd

from ..diagnostics.errors import ModelError
from ..distributions.columns import factorize_cells, get_row_labels
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.marginals import get_fields
from ..distributions.measure import Measure
from ..distributions.values import is_varying

if TYPE_CHECKING:
    import xarray as xr


def find_top_indices(weights: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` largest `weights`, in ascending order."""
    return np.sort(np.argsort(-weights, kind="stable")[:max_count])


def create_label_series(labels: Collection[object]) -> pd.Series:
    """Return `labels` as a Series in which each tuple or list is a single cell."""
    return pd.Series(np.fromiter(labels, object, len(labels)), dtype=object).infer_objects()


def create_value_frame(values: Sequence[object]) -> pd.DataFrame:
    """Return one column per field if all `values` have the same named fields, or else the column `value`."""
    records = [{} if type(value) in (tuple, list) else get_fields(value) for value in values]
    if records and records[0] and all(record.keys() == records[0].keys() for record in records):
        columns = {name: create_label_series([record[name] for record in records]) for name in records[0]}
        return pd.DataFrame(columns)
    return pd.DataFrame({"value": create_label_series(values)})


def create_row_frame(measure: Measure) -> pd.DataFrame:
    """Return the columns that a batch was made from, or else its row labels."""
    shape, rows = measure.batch_shape, measure.rows
    *outer_indices, row_indices = np.indices(shape).reshape(len(shape), -1)
    columns = {f"dim_{dim}": indices for dim, indices in enumerate(outer_indices)}
    if not (rows and rows.columns and all(len(cells) == shape[-1] for cells in rows.columns.values())):
        return pd.DataFrame(columns | {"row": _create_row_labels(measure)})
    inputs = {name: create_label_series(list(cells[row_indices])) for name, cells in rows.columns.items()}
    return pd.DataFrame(columns | inputs)


def _create_row_labels(measure: Measure) -> pd.Series:
    labels = get_row_labels(measure.rows.index if measure.rows else None, measure.batch_shape[-1])
    return create_label_series(list(labels) * prod(measure.batch_shape[:-1]))


def _create_unique_row_frame(measure: Measure) -> pd.DataFrame:
    """Return `create_row_frame`, with a column `row` if the rows have a pandas index or duplicates."""
    frame, rows, row_count = create_row_frame(measure), measure.rows, measure.batch_shape[-1]
    if not (rows and rows.columns) or list(frame)[-1:] == ["row"]:
        return frame
    _, unique_rows = factorize_cells(frame.head(row_count).itertuples(index=False, name=None))
    if rows.index is not None or len(unique_rows) < min(row_count, len(frame)):
        frame, labels = _rename_clashing_columns(frame, pd.DataFrame({"row": _create_row_labels(measure)}))
        frame.insert(len(measure.batch_shape) - 1, "row", labels["row"])
    return frame


def _rename_clashing_columns(*frames: pd.DataFrame) -> list[pd.DataFrame]:
    """Prefix `given_` to each column name that a later frame also has."""
    used_names: set[Hashable] = set()
    renamed_frames = []
    for frame in reversed(frames):
        new_names = {}
        for name in frame.columns:
            new_names[name] = name
            while new_names[name] in used_names:
                new_names[name] = f"given_{new_names[name]}"
            used_names.add(new_names[name])
        renamed_frames.insert(0, frame.rename(columns=new_names))
    return renamed_frames


def is_traced_measure(measure: Measure) -> bool:
    return any(map(is_varying, jax.tree.leaves(measure)))


def check_concrete_measure(measure: Measure) -> None:
    if is_traced_measure(measure):
        raise ModelError("A traced Choice has no concrete values. Return it from the jitted function first.")


def compute_sparse_probs(measure: FiniteMeasure) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row indices, value indices and probabilities of each row's support, in coordinate format."""
    probs, indices = np.asarray(measure.compute_row_probs()), measure.support_indices
    indices = np.broadcast_to(np.arange(measure.support.size) if indices is None else indices, probs.shape)
    is_present = indices >= 0
    row_indices, _ = np.nonzero(is_present.reshape(-1, probs.shape[-1]))
    return row_indices, indices[is_present], probs[is_present]


def create_tidy_frame(
    measure: Measure, row_indices: np.ndarray, values: pd.DataFrame, numbers: pd.Series
) -> pd.DataFrame:
    """Join the columns of the batch's rows at `row_indices` to `values` and `numbers`, by position."""
    frames = [_create_unique_row_frame(measure).iloc[row_indices]] if measure.batch_shape else []
    frames = _rename_clashing_columns(*frames, values, numbers.to_frame())
    return pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)


def convert_finite_to_frame(measure: FiniteMeasure) -> pd.DataFrame:
    check_concrete_measure(measure)
    row_indices, value_indices, probs = compute_sparse_probs(measure)
    values = create_value_frame(measure.support.copy_values()).iloc[value_indices]
    return create_tidy_frame(measure, row_indices, values, pd.Series(probs, name="probability"))


def convert_finite_to_xarray(measure: FiniteMeasure) -> xr.DataArray:
    import xarray as xr

    check_concrete_measure(measure)
    values, batch_ndim = create_value_frame(measure.support.copy_values()), len(measure.batch_shape)
    batch_dims = [*(f"dim_{dim}" for dim in range(batch_ndim - 1)), "row"][:batch_ndim]
    coords: dict[Hashable, tuple[Hashable, np.ndarray]] = {}
    if batch_ndim == 1:
        rows, values = _rename_clashing_columns(_create_unique_row_frame(measure), values)
        coords = {name: ("row", column.to_numpy()) for name, column in rows.items()}
    indices, sizes = [], []
    for name, column in values.items():
        codes, levels = factorize_cells(column)
        coords[name] = (name, create_label_series(levels).to_numpy())
        indices.append(codes)
        sizes.append(len(levels))
    probs = np.zeros((*measure.batch_shape, *sizes))
    np.add.at(probs, (..., *indices), np.asarray(measure.compute_probs()))
    return xr.DataArray(probs, coords, [*batch_dims, *values], name="probability")
