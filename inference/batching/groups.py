"""Merges the measures for groups of rows, and for the values of discrete parameters, into one batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from ..diagnostics.errors import ModelError
from ..distributions.columnar import find_unique_rows
from ..distributions.finite_measure import ErrorEstimate, FiniteMeasure
from ..distributions.measure import Measure
from ..distributions.table import RowMetadata, have_equal_unique_rows
from ..ir.axes import has_row_axis
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate_rows, stack, take
from ..ir.node import Node
from ..sum_product.log_weights import LOG_ZERO, to_node
from .padding import pad_measure
from .rows import RowTable
from .unions import align_row_supports, concatenate_row_supports, has_full_rows, merge_supports, varies_by_row


class RowGroups:
    """A partition of a table's unique rows into groups. Repeated rows are computed once.

    The unique rows are sorted by group, so that the groups' results can be concatenated without a gather.
    """

    def __init__(self, cell_codes: Mapping[str, np.ndarray], vectorized_columns: Collection[str]) -> None:
        self.has_row_axis = bool(vectorized_columns)
        unique_rows, inverse_indices = find_unique_rows(cell_codes.values())
        label_codes = [
            codes[unique_rows] for name, codes in cell_codes.items() if name not in vectorized_columns
        ]
        _, group_indices = find_unique_rows([np.zeros_like(unique_rows), *label_codes])
        order, self.sizes = np.argsort(group_indices, kind="stable"), np.bincount(group_indices)
        self.group_indices, self.inverse_indices = group_indices[order], np.argsort(order)[inverse_indices]
        ends = np.cumsum(self.sizes)
        self.row_indices = np.split(unique_rows[order], ends[:-1])
        """For each group, the table's indices of its rows."""
        self.offsets = np.arange(len(order)) - (ends - self.sizes)[self.group_indices]
        """For each unique row, its index within its group."""

    def gather_rows(self, group_values: Sequence[Node], repeats_rows: bool = True) -> Node:
        """Return the value of each row, or of each unique row. Without a row axis, a group has one value."""
        is_varying = np.array([self.has_row_axis and has_row_axis(value.axes) for value in group_values])
        starts = np.cumulative_sum(np.where(is_varying, self.sizes, 1), include_initial=True)
        indices = starts[self.group_indices] + self.offsets * is_varying[self.group_indices]
        values = concatenate_rows(group_values) if self.has_row_axis else stack(group_values)
        indices = indices[self.inverse_indices] if repeats_rows else indices
        return take(values, get_current_graph().make_constant(indices))


def merge_group_measures(
    measures: Sequence[Measure], groups: RowGroups, table: RowTable, is_truncated: bool
) -> Measure:
    error_estimate = _merge_error_estimates(measures, groups, is_truncated)
    rows = RowMetadata(None, table.display_columns, table.index)
    finite_measures = [measure for measure in measures if isinstance(measure, FiniteMeasure)]
    if len(finite_measures) == len(measures):
        merged_measure = _merge_finite_measures(finite_measures, groups, rows)
        return replace(merged_measure, error_estimate=error_estimate)

    from ..integration.piecewise import PiecewiseMeasure, convert_to_components

    component_groups = [[part.join_rows() for part in convert_to_components(measure)] for measure in measures]
    row_locations = np.stack([groups.group_indices, groups.offsets], -1)[groups.inverse_indices]
    log_normalizer = groups.gather_rows([to_node(measure.log_normalizer) for measure in measures])
    tolerance = get_current_graph().options.tolerance
    return PiecewiseMeasure(
        component_groups, log_normalizer, tolerance, row_locations, rows=rows, error_estimate=error_estimate
    )


def _merge_error_estimates(
    measures: Sequence[Measure], groups: RowGroups, is_truncated: bool
) -> ErrorEstimate | None:
    if not any(measure.error_estimate for measure in measures):
        return None
    estimates = [measure.error_estimate or ErrorEstimate() for measure in measures]
    min_log_probs = [estimate.min_log_prob for estimate in estimates]
    bounds = [to_node(LOG_ZERO if bound is None else bound) for bound in min_log_probs]
    min_log_prob = groups.gather_rows(bounds) if is_truncated else None
    error = groups.gather_rows([to_node(estimate.error) for estimate in estimates])
    merged = ErrorEstimate(error, min_log_prob, get_current_graph().options.tolerance)
    approximations = [estimate.approximation for estimate in estimates if estimate.approximation]
    if not approximations:
        return merged
    sizes = [estimate.effective_sample_size if estimate.approximation else np.inf for estimate in estimates]
    approximation = reduce(lambda a, b: a.merge_approximation(b), approximations, approximations[0])
    size = groups.gather_rows([*map(to_node, sizes)])
    return replace(merged, effective_sample_size=size, approximation=approximation)


def _merge_finite_measures(
    measures: Sequence[FiniteMeasure], groups: RowGroups, rows: RowMetadata
) -> FiniteMeasure:
    supports = [measure.support for measure in measures]
    has_row_values = groups.has_row_axis and any(map(varies_by_row, supports))
    if has_row_values:
        support, indices = concatenate_row_supports(supports, groups.sizes)
        rows = replace(rows, support_indices=indices[groups.inverse_indices])
    else:
        support, indices = merge_supports(supports)
        if not has_full_rows(indices, support):
            rows = replace(rows, support_indices=indices[groups.group_indices[groups.inverse_indices]])
    if not np.array_equal(groups.inverse_indices, np.arange(len(groups.inverse_indices))):
        rows = replace(rows, inverse_indices=groups.inverse_indices)
    measures = [pad_measure(measure, indices.shape[1]) for measure in measures]
    log_probs = groups.gather_rows([measure.compute_log_probs() for measure in measures], repeats_rows=False)
    log_normalizer = groups.gather_rows([to_node(measure.log_normalizer) for measure in measures])
    measure = FiniteMeasure(support, log_probs, log_normalizer=log_normalizer, rows=rows)
    # The identity pushforward merges the equal values of different rows.
    return measure.pushforward(lambda entry: entry) if has_row_values else measure


def select_by_latent_columns(
    measures: Sequence[Measure], table: RowTable, prunes: bool, compute_full_support: Callable[[], Measure]
) -> Measure:
    """Select each row's result for its own values of the discrete parameters, which may be traced.

    `measures` has one batch for each combination of the latent columns' values, in row-major order.
    """
    graph = get_current_graph()
    selection = graph.make_constant(0)
    for column in table.latent_columns.values():
        selection = graph.lift_value(selection * len(column.values) + column.indices)
    log_normalizers = stack([to_node(measure.log_normalizer) for measure in measures])
    log_normalizer = take(log_normalizers, selection, graph.make_constant(np.arange(table.row_count)))
    finite_measures = [measure for measure in measures if isinstance(measure, FiniteMeasure)]
    if len(finite_measures) < len(measures):
        from ..integration.piecewise import select_measure_by_row

        return select_measure_by_row(measures, selection, log_normalizer)
    if not have_equal_unique_rows(finite_measures):
        finite_measures = [measure.normalize_weights() for measure in finite_measures]
    unique_measures = [measure.select_unique_rows() for measure in finite_measures]
    support, support_indices, columns = align_row_supports(unique_measures)
    have_different_options = any(((indices < 0) != (support_indices < 0)).any() for indices in columns)
    if have_different_options and not prunes:
        raise ModelError(
            f"The values of {', '.join(map(repr, table.latent_columns))} give a row different options, so a "
            "lapse has none of its own to pick from. List them, as in with_lapse(rate, options=[...])."
        )
    pairs = zip(unique_measures, columns, strict=True)
    log_probs = stack([measure.gather_log_probs(indices) for measure, indices in pairs])
    inverse_indices = finite_measures[0].inverse_indices
    unique_row_indices = np.arange(table.row_count) if inverse_indices is None else inverse_indices
    if selection.shape:
        log_probs, inverse_indices = take(log_probs, selection, graph.make_constant(unique_row_indices)), None
    else:
        # All rows have one value, as when the parameter is summed out, so repeated rows remain equal.
        log_probs = take(log_probs, selection)
    row_supports = None if has_full_rows(support_indices, support) else support_indices[unique_row_indices]
    is_pruned = have_different_options or any(measure.compute_full_support for measure in measures)
    measure: Measure = FiniteMeasure(
        support,
        log_probs,
        log_normalizer=log_normalizer,
        rows=RowMetadata(row_supports, table.display_columns, table.index, inverse_indices),
        error_estimate=next((measure.error_estimate for measure in measures if measure.error_estimate), None),
    )
    return replace(measure, compute_full_support=compute_full_support) if is_pruned else measure
