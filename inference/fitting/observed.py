"""A site's data: aligned with its rows, validated, and converted to numbers."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import cast

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.typing import ArrayLike

from ..compiler.evaluation import call_in_graph
from ..diagnostics.errors import ModelError, abbreviate_value
from ..distributions.alignment import align_to_index, align_to_measure, check_row_order, convert_to_pandas
from ..distributions.choice import Choice, get_finite_measure, get_measure, has_finite_support, wrap_measure
from ..distributions.columns import (
    check_no_missing_values,
    convert_to_array,
    describe_invalid_cell,
    get_pandas_index,
    is_scalar,
    widen_dtype,
)
from ..distributions.counts import Counts, stack_counts
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.support import Support
from ..distributions.table import RowMetadata
from ..distributions.values import is_varying
from ..ir.ops import Array
from .sites import (
    Component,
    Mask,
    Site,
    find_components,
    find_row_indexes,
    is_component,
    is_discrete,
    merge_supports,
    split_mask,
)

_LAPSE_ADVICE = (
    "To allow for errors, add a lapse rate with choice.with_lapse(rate). It covers each row's own options."
)
IMPOSSIBLE_ROW_MESSAGE = (
    "the model is impossible: every execution is ruled out. Call the agent with the same values and plain "
    "numbers to see why."
)


def align_data(
    description: str, fn: dist.Distribution, data: object, reorder: bool, tables: Sequence[RowMetadata]
) -> object:
    """Return `data` in the order of the rows of `fn`, on which the components of a mixture must agree.

    If `fn` has no index, `data` is checked against `tables`, the rows given to `over` so far.
    """
    data, indexes = convert_to_pandas(data), find_row_indexes(fn)
    for index in indexes[1:]:
        mixture_description = f"{description} is scored by a mixture, one part of which"
        align_to_index(mixture_description, index.to_series(), indexes[0], {}, reorder=False)
    for component in find_components(fn):
        measure = get_measure(component)
        is_row_vector = len(component.batch_shape) == 1 and not component.event_shape
        if isinstance(component, Counts) and isinstance(data, dict):
            data = dict(component.align_counts(data, reorder))
        elif isinstance(data, pd.DataFrame) and len(data.columns) > 1 and is_row_vector and measure.rows:
            # A wide table has a column for each row.
            data = align_to_index(description, data.T, None, measure.rows.columns, reorder).T
        elif not isinstance(component, Counts) or isinstance(data, pd.DataFrame):
            data = align_to_measure(description, data, measure, reorder)
        reorder = False
    if not indexes:
        for column in data.values() if isinstance(data, dict) else [data]:
            check_row_order(description, column, tables)
    return data


def convert_columns(site: Site, tables: Sequence[RowMetadata]) -> None:
    """Replace each pandas Series in an observed site's distribution, masks and scale with an array.

    The index of each Series must match the indexes of the rows and of the data.
    """
    fn, data, tree = site["fn"], site["value"], (site["fn"], site["scale"])
    leaves = [] if data is None else jax.tree.leaves(tree, is_leaf=is_component)
    if not any(isinstance(leaf, pd.Series) for leaf in leaves):
        return
    components, data_index = find_components(fn), get_pandas_index(convert_to_pandas(data))

    def convert_column(column: object) -> object:
        if not isinstance(column, pd.Series):
            return column
        label = "A column" if column.name is None else f"The column {column.name!r}"
        description = f"{label} in the mask, scale or parameters of site {site['name']!r}"
        if not components and (fn.event_dim or np.ndim(cast(ArrayLike, data)) > 1):
            raise ModelError(
                f"{description} could label more than one axis. Order it, and pass column.to_numpy()."
            )
        check_no_missing_values(description, column, convert_to_array(column))
        for component in components:
            align_to_measure(description, column, get_measure(component), reorder=False)
        if not find_row_indexes(fn):
            align_to_index(description, column, data_index, {}, reorder=False)
            check_row_order(description, column, tables)
        return np.array(column.tolist())

    site["fn"], site["scale"] = jax.tree.map(convert_column, tree, is_leaf=is_component)


def check_shape(
    description: str, fn: dist.Distribution, shape: Sequence[int], required_shape: Sequence[int]
) -> None:
    """Raise an error if NumPyro would broadcast data of `shape`, and so score each value several times."""
    pairs = zip_longest(reversed(shape), reversed(required_shape), fillvalue=1)
    if not all(required_size in (1, size) for size, required_size in pairs):
        raise ModelError(
            f"{description} has shape {shape}, but the model predicts {fn.shape()}. Give one value for each "
            'row: for one column, trials["said"] and not trials[["said"]].'
        )


def encode_data(description: str, fn: dist.Distribution, data: object, mask: Mask) -> object:
    """Return `data` as numbers or codes. Cells where `mask` is False are not validated."""
    support, components = merge_supports(fn), find_components(fn)
    if components and isinstance(components[0], Counts):
        is_traced = is_varying(data) or components[0].measure.support.is_traced
        return data if is_traced else _encode_counts(description, components, data)
    cells = _convert_to_cells(data, support)
    if is_varying(cells):
        if support and not (support.is_numeric or any(map(is_scalar, support.values))):
            raise ModelError(
                f"{description} is traced, so it cannot hold labels such as "
                f"{abbreviate_value(support.values[0])}. Within scan, observe numbers, or return each step's "
                "parameters and observe all the labels afterwards."
            )
        return cells
    if support and (support.is_traced or support.event_dim):
        return cells if cells.ndim else data
    if not cells.size:
        raise ModelError(f"{description} is empty. Check the filter or the file that it came from.")
    check_shape(description, fn, cells.shape, fn.shape())
    check_shape(description, fn, cells.shape, np.shape(mask) + fn.event_shape)
    mask = np.reshape(mask, np.shape(mask) + (1,) * fn.event_dim)
    check_no_missing_values(description, data, cells, mask)
    if support is None:
        return _encode_numbers(description, fn, data, cells, mask)
    measure = get_finite_measure(fn) if isinstance(fn, Choice) else FiniteMeasure(support, [])
    return _encode_support_values(description, measure, data, cells, mask)


def _convert_to_cells(data: object, support: Support | None) -> Array:
    if is_varying(data):
        return convert_to_array(data)
    is_sequence = support.is_batch(data) if support else isinstance(data, (list, tuple))
    if not is_sequence and not getattr(data, "ndim", 0):
        return convert_to_array([data]).reshape(())
    is_concrete_list = not support and isinstance(data, (list, tuple)) and not any(map(is_varying, data))
    return convert_to_array(np.array(data) if is_concrete_list else data)


def _encode_support_values(
    description: str, measure: FiniteMeasure, data: object, cells: Array, mask: np.ndarray
) -> Array:
    support, row_options = measure.support, measure.support_indices
    _, codes = support.find_indices(cells)
    is_invalid = codes < 0
    if row_options is not None:
        is_invalid = is_invalid | (row_options != codes[..., None]).all(-1)
        is_impossible = mask & is_invalid & (row_options < 0).all(-1)
        if is_impossible.any():
            cell = describe_invalid_cell(data, cells, is_impossible)
            raise ModelError(f"{description} has {cell}, where {IMPOSSIBLE_ROW_MESSAGE}")
    is_invalid = is_invalid & mask
    if is_invalid.any():
        value = np.broadcast_to(cells, is_invalid.shape)[is_invalid][0]
        problem = f"{description} has {describe_invalid_cell(data, cells, is_invalid)}"
        raise _create_unknown_value_error(problem, measure, value)
    codes = np.maximum(codes, 0)
    return codes if support.array is None else support.array[codes]


def _encode_counts(description: str, components: Sequence[Component], data: object) -> Array:
    measure, *other_measures = map(get_finite_measure, components)
    if any(other.support != measure.support for other in other_measures):
        raise ModelError(f"{description} is counted by choices with different values. Give all one list.")
    columns, unknown_columns = cast(Counts, components[0]).split_counts(data)
    for value, column in unknown_columns.items():
        if np.any(column):
            cell = describe_invalid_cell(cast(dict[object, object], data)[value], column, column > 0)
            problem = f"{description} has a count of {cell} for {value!r}"
            raise _create_unknown_value_error(problem, measure, value)
    return stack_counts(columns)


def _encode_numbers(
    description: str, fn: dist.Distribution, data: object, cells: Array, mask: np.ndarray
) -> Array:
    """Convert data for NumPyro's own distributions, some of which use them as indices."""

    def check_cells(is_valid: Array, requirement: str) -> None:
        if (~is_valid & mask).any():
            cell = describe_invalid_cell(data, cells, ~is_valid & mask)
            raise ModelError(f"{description} has {cell}, but {type(fn).__name__} needs {requirement}.")

    if cells.dtype == object:
        is_number = np.reshape([*map(is_scalar, cells.ravel())], cells.shape)
        check_cells(is_number, "numbers")
        cells = np.where(is_number, cells, np.nan).astype(float)
    if not is_discrete(fn) or (isinstance(fn, Choice) and not has_finite_support(fn)):
        return widen_dtype(cells)
    floats = np.asarray(cells, float)
    is_integer = np.isfinite(floats) & (floats == np.floor(floats))
    check_cells(is_integer, "whole numbers")
    return np.where(is_integer, cells, 0).astype(int)


def _create_unknown_value_error(problem: str, measure: FiniteMeasure, value: object) -> ModelError:
    support, compute_full_support = measure.support, measure.compute_full_support
    if compute_full_support:
        support = call_in_graph(lambda: compute_full_support().support)
    if support.find_index(value) >= 0:
        return ModelError(f"{problem}, which the model rules out or does not offer there. {_LAPSE_ADVICE}")
    advice = support.suggest_value(value) or "Correct the data, or add it to the model's choices."
    values = abbreviate_value(support.values)
    return ModelError(f"{problem}, which is not among the model's values, {values}. {advice}")


def create_nonfinite_site_error(site: Site, log_prob: np.ndarray) -> ModelError:
    """Return the error for a site whose `log_prob` was not finite at any of the parameter values tried."""
    name, fn, encoding = site["name"], split_mask(site["fn"])[0], site.get("encoding")
    data, is_invalid = encoding and encoding.data, ~np.isfinite(log_prob)
    has_vector_values = fn.event_shape and not isinstance(fn, Counts)
    if not encoding or data is None or np.isnan(log_prob).any() or has_vector_values:
        cell = describe_invalid_cell(data, log_prob, is_invalid)
        return ModelError(f"Site {name!r} has the log-probability {cell}. Check its arguments and data.")
    if isinstance(fn, Counts):
        log_probs = np.asarray(wrap_measure(fn.measure).logits)
        is_impossible = (np.asarray(site["value"]) > 0) & (log_probs == -np.inf)
        if not is_impossible.any():
            return ModelError(f"The counts at site {name!r} do not add up to the total given to counts().")
        values = np.fromiter(fn.measure.support.values, object, fn.event_shape[0])
        cell = f"a count for {describe_invalid_cell(data, values[is_impossible.argmax(-1)], is_invalid)}"
    else:
        cells = _convert_to_cells(data, encoding.labels or merge_supports(fn))
        cell = describe_invalid_cell(data, cells, is_invalid)
    return ModelError(f"The data at site {name!r} has {cell}, which the model rules out. {_LAPSE_ADVICE}")
