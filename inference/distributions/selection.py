"""Selects rows of a batch, for `batch[index]`."""

from dataclasses import replace
from math import prod
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError, abbreviate_value
from ..ir.ops import Array
from ..sum_product.log_weights import to_node
from .alignment import align_column
from .columns import is_scalar
from .measure import Measure, raise_missing_support
from .table import RowMetadata, unwrap_series
from .values import is_varying


def index_measure(measure: Measure, index: object) -> Measure:
    """Return the rows that `index` selects from an array of shape `measure.batch_shape`."""
    shape = measure.batch_shape
    if not shape or isinstance(index, str):
        raise ModelError(
            f"A Choice with batch_shape={shape} has no row {abbreviate_value(index)}. For a field of the "
            "values, use marginal(). For a value, sample it with numpyro.sample."
        )
    if getattr(index, "dtype", None) == np.dtype(bool):
        index = align_column(measure, index, "The mask")
    # As in a list, True is the index 1.
    index = cast(int, index) + 0 if is_scalar(index) else unwrap_series(index)
    xp = jnp if any(map(is_varying, jax.tree.leaves(index))) else np
    return _select_rows(measure, xp.asarray(np.arange(prod(shape)).reshape(shape))[cast(np.ndarray, index)])


def _select_rows(measure: Measure, indices: Array) -> Measure:
    """Return the rows at `indices` in the flattened batch."""
    shape, compute_full = measure.batch_shape, measure.compute_full_support
    selection, rows = measure.select_rows(indices), measure.rows or RowMetadata()
    is_ragged, is_vector = rows.support_indices is not None, indices.ndim == 1 and not is_varying(indices)

    def select_numbers(numbers: object) -> Array:
        return jnp.broadcast_to(to_node(numbers), shape).ravel()[indices]

    def compute_full_support() -> Measure:
        if is_ragged and indices.ndim > 1:
            raise_missing_support()
        # A lapse needs the options of each row, so a vectorized index falls back to its concrete values.
        return _select_rows(
            compute_full() if compute_full else measure, np.asarray(indices) if is_ragged else indices
        )

    selected_rows = None
    if is_vector:
        positions = np.asarray(indices) % shape[-1]
        selected_rows = RowMetadata(
            selection.rows.support_indices if is_ragged and selection.rows else None,
            {name: cells[positions] for name, cells in rows.columns.items() if len(cells) == shape[-1]},
            rows.index[positions] if rows.index is not None and len(rows.index) == shape[-1] else None,
        )
    has_other_options = compute_full or (is_ragged and (is_varying(indices) or indices.ndim > 1))
    return replace(
        selection,
        rows=selected_rows,
        log_normalizer=select_numbers(measure.log_normalizer),
        error_estimate=jax.tree.map(select_numbers, measure.error_estimate),
        compute_full_support=compute_full_support if has_other_options else None,
    )
