"""Conversion between the user's association matrix and an array with two axes of labels."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
import pandas as pd

from .arrays import Array, Scalar, compute_log, is_traced, mask_invalid
from .lookup import Axis, PositionalAxis, make_labelled_axis
from .validation import to_float_array

if TYPE_CHECKING:
    import xarray as xr

type LabelledMatrix = pd.DataFrame | xr.DataArray
type MatrixLike = LabelledMatrix | Array | Sequence[Sequence[Scalar]]


class Matrix(NamedTuple):
    values: Array
    words: Axis
    objects: Axis


def validate_matrix(m: object) -> Matrix:
    """Return the finite entries and the axes of a DataFrame, DataArray or plain array."""
    indexes = [None, None]
    if isinstance(m, pd.DataFrame):
        m, indexes = m.to_numpy(), [m.index, m.columns]
    elif is_data_array(m) and m.ndim == 2:
        m, indexes = m.data, [m.indexes.get(dimension) for dimension in m.dims]
    values = to_float_array(m, "m")
    if values.ndim != 2 or not values.size:
        raise ValueError(
            f"m has shape {values.shape}, but needs a row for each word and a column for each object."
        )
    words, objects = (
        PositionalAxis(size) if index is None else make_labelled_axis(index)
        for index, size in zip(indexes, values.shape, strict=True)
    )
    if not isinstance(values, np.ndarray):
        values = mask_invalid(values, jnp.isfinite(values).all())
    elif not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(
            f"m has {values[row, column]} for word {words.labels[row]!r} and object "
            f"{objects.labels[column]!r}. Every entry must be a finite number; use 0 for no association."
        )
    return Matrix(values, words, objects)


def attach_labels(values: Array, words: pd.Index, objects: pd.Index) -> LabelledMatrix:
    """Return a DataFrame or, because a DataFrame cannot hold traced `values`, a DataArray."""
    if isinstance(values, np.ndarray):
        return pd.DataFrame(values, index=words, columns=objects)
    import xarray as xr

    return xr.DataArray(values, coords=[words, objects], dims=["word", "object"])


def is_data_array(m: object) -> TypeGuard["xr.DataArray"]:
    # Importing xarray is slow, and no DataArray can exist before that import.
    return "xarray" in sys.modules and isinstance(m, sys.modules["xarray"].DataArray)


def compute_log_associations(values: Array, threshold: Scalar | None, other_arguments: object) -> Array:
    """Return the logarithm of `values`, after negative entries become 0 and `threshold` is applied.

    If only `other_arguments` of the listener are traced, it may run in single precision. Each row is then
    scaled to a maximum of 1, which changes no prediction and reduces rounding errors.
    """
    if threshold is not None:
        # The comparison alone would lose the NaN that marks an invalid traced input.
        values = ((threshold <= values) | (threshold <= 0)) + 0.0 * threshold * values
    log_values = compute_log(values)
    if isinstance(log_values, np.ndarray) and is_traced(other_arguments):
        return log_values - np.nan_to_num(log_values.max(axis=1, keepdims=True), neginf=0.0)
    return log_values
