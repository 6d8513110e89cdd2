"""Runs a model for each row of a table, and returns one batched measure.

Rows with the same labels form a group, and the model is called once for each group. Within a group, numeric
columns vary along a row axis, as the values of an array site do. A column whose concrete values are needed
becomes a label column. The computation is repeated for each value of a discrete parameter.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ..diagnostics.errors import LimitError, ModelError
from ..diagnostics.source_locations import get_model_traceback
from ..distributions.choice import get_measure
from ..distributions.columnar import ColumnarValues, find_unique_rows
from ..distributions.domain import is_encoded
from ..distributions.labels import LabelTable, VectorizedLabel
from ..distributions.measure import Measure
from ..distributions.scalars import wrap_scalar
from ..distributions.values import is_varying
from ..enumeration.calls import ModelCall
from ..enumeration.choice_points import EnumerationMode, fits_jax_dtypes
from ..enumeration.context import InferenceContext, get_or_create_context
from ..enumeration.queries import RowCall
from ..ir.axes import ROW_LEVEL, Axis
from ..ir.graph import ConcretizationRequired
from ..ir.indexing import take
from .groups import RowGroups, merge_group_measures, select_by_latent_columns
from .rows import check_shared_arguments, encode_cells, read_rows, repeat_value

if TYPE_CHECKING:
    import pandas as pd

_MAX_INTEGER_LABELS = 100


class Batch:
    def __init__(self, call: ModelCall, rows: "pd.DataFrame | Mapping[str, object]") -> None:
        self._call, self._table = call, read_rows(call, rows)
        self._cell_codes: dict[str, np.ndarray] = {}
        self._uses_python_scalars = False
        """Whether a column that is not vectorized yields Python numbers instead of `wrap_scalar` results."""
        self._has_passed_numpy_scalars = False

    def run_query(self, context: InferenceContext, roots: Sequence[object]) -> Measure:
        object_columns = [cells for cells in self._table.columns.values() if cells.dtype == object]
        measure = context.run_query(roots, self._compute_measure, object_columns)
        if measure.compute_full_support:
            snapshots = context.state.environment.find_snapshots([*roots, *object_columns])
            measure.compute_full_support = context.defer_without_pruning(
                self._compute_measure, roots, snapshots, object_columns
            )
        return measure

    def get_row_call(self, context: InferenceContext, row: int) -> RowCall:
        arguments = {name: self._get_cell(context, name, row) for name in self._table.columns}
        call = replace(self._call, kwargs={**arguments, **self._call.kwargs})
        return RowCall(call, f"Row {self._table.get_row_label(row)}: ")

    def _compute_measure(self, context: InferenceContext) -> Measure:
        table = self._table
        if not self._cell_codes:
            by_identity = context.state.environment.summary.may_test_identity
            codes = {name: encode_cells(cells, by_identity) for name, cells in table.columns.items()}
            self._cell_codes = codes
        if table.latent_columns:
            assignments = product(*[column.values for column in table.latent_columns.values()])
            measures = [batch._compute_measure(context) for batch in map(self._assign_latents, assignments)]
            compute_full_support = self._defer_full_support(context)
            return select_by_latent_columns(measures, table, context.prunes, compute_full_support)
        # Only the outermost call has a row axis. The compiler still batches the rows of a nested call.
        is_outermost = not context.call_stack and not context.graph.level
        if is_outermost:
            check_shared_arguments(self._call.kwargs, table, partial(self._accepts_arguments, context))
        return self._compute_with_fallback(context, is_outermost)

    def _defer_full_support(self, context: InferenceContext) -> Callable[[], Measure]:
        extensions = context.extensions
        return lambda: get_or_create_context(extensions).compute_without_pruning(self._compute_measure)

    def _assign_latents(self, values: Sequence[object]) -> Batch:
        batch, table = copy(self), self._table
        pairs = zip(table.latent_columns, values, strict=True)
        assigned_columns = {name: repeat_value(value, table.row_count) for name, value in pairs}
        batch._table = replace(table, columns=table.columns | assigned_columns, latent_columns={})
        return batch

    def _accepts_arguments(self, context: InferenceContext, shared_arguments: Mapping[str, object]) -> bool:
        batch = copy(self)
        batch._call = replace(self._call, kwargs=shared_arguments)
        try:
            with context.fallback.preserve_modes():
                batch._compute_with_fallback(context, is_outermost=True)
        except ConcretizationRequired, Exception:
            context.fallback.discard_requests()
            return False
        return True

    def _compute_with_fallback(self, context: InferenceContext, is_outermost: bool) -> Measure:
        """Vectorize all columns that the model accepts. Columns with the fewest values fall back first."""
        columns = self._table.columns
        vectorized_columns = [name for name in columns if is_outermost and self._can_vectorize(context, name)]
        vectorized_columns.sort(key=lambda name: (is_varying(columns[name]), self._cell_codes[name].max()))
        while vectorized_columns:
            try:
                return self._compute_groups(context, vectorized_columns)
            except ConcretizationRequired:
                pass
            except Exception as error:
                if is_varying(columns[vectorized_columns[0]]) or isinstance(error, LimitError):
                    raise
            context.fallback.discard_requests()
            vectorized_columns = vectorized_columns[1:]
        try:
            return self._compute_groups(context, [])
        except Exception as error:
            can_fall_back = self._has_passed_numpy_scalars and not self._uses_python_scalars
            if isinstance(error, ModelError) or not can_fall_back:
                raise
        # A library may accept only Python numbers. An unrelated error is raised again by the retry.
        context.fallback.discard_requests()
        self._uses_python_scalars = True
        return self._compute_groups(context, [])

    def _can_vectorize(self, context: InferenceContext, name: str) -> bool:
        """Whether column `name` can be vectorized. As at a site, a list of few unique integers cannot."""
        cells = self._table.columns[name]
        if is_varying(cells):
            return True
        if cells.dtype == object:
            return is_encoded(self._table.source_columns[name]) and context.allows_labels
        if context.fallback.minimum_mode is not EnumerationMode.PARALLEL or cells.dtype.kind not in "iuf":
            return False
        is_integer_list = cells.dtype.kind != "f" and self._table.is_list_column(name)
        if is_integer_list and self._cell_codes[name].max() < _MAX_INTEGER_LABELS:
            return False
        return fits_jax_dtypes(ColumnarValues.from_columns(None, {(): cells}))

    def _compute_groups(self, context: InferenceContext, vectorized_columns: list[str]) -> Measure:
        groups, measures = RowGroups(self._cell_codes, vectorized_columns), []
        for rows in groups.row_indices:
            if not context.call_stack:
                context.progress.start_step(len(measures), len(groups.row_indices))
            measures.append(self._compute_group(context, rows, vectorized_columns))
        is_truncated = bool(context.errors.truncated_site_name)
        measure = merge_group_measures(measures, groups, self._table, is_truncated)
        if any(group_measure.compute_full_support for group_measure in measures):
            measure.compute_full_support = self._defer_full_support(context)
        return measure

    def _compute_group(
        self, context: InferenceContext, rows: np.ndarray, vectorized_columns: list[str]
    ) -> Measure:
        graph, axes = context.graph, (Axis(ROW_LEVEL, len(rows)),)
        graph.display_names[axes[0]] = "the rows"
        arguments = {name: context.lift_tracer(value) for name, value in self._call.kwargs.items()}
        for name, cells in self._table.columns.items():
            if name not in vectorized_columns:
                arguments[name] = self._get_cell(context, name, rows[0])
            elif is_varying(cells):
                arguments[name] = take(graph.lift_value(cells), graph.make_constant(rows, axes))
            elif cells.dtype == object:
                first_rows, indices = find_unique_rows([self._cell_codes[name][rows]])
                table = LabelTable(tuple(cells[rows[first_rows]]))
                arguments[name] = VectorizedLabel(table, graph.make_constant(indices, axes))
            else:
                arguments[name] = graph.make_constant(cells[rows], axes)
        try:
            return get_measure(context.call_model(replace(self._call, kwargs=arguments)))
        except Exception as error:
            get_model_traceback(error).append(f"  for row {self._table.get_row_label(rows[0])}")
            raise

    def _get_cell(self, context: InferenceContext, name: str, row: int) -> object:
        """Return a cell, typed as at a sequential site. A list's `int` and `bool` cells keep their types."""
        table = self._table
        latent_column = table.latent_columns.get(name)
        if latent_column is not None:
            return latent_column.values[np.broadcast_to(latent_column.indices, table.row_count)[row]]
        cell = table.columns[name][row]
        if not isinstance(cell, np.generic):
            return cell
        if table.is_list_column(name) and cell.dtype.kind != "f":
            return cell.item()
        if not self._uses_python_scalars and context.fallback.minimum_mode < EnumerationMode.PYTHON_SCALARS:
            self._has_passed_numpy_scalars = True
            return wrap_scalar(cell)
        context.fallback.prepare_python_scalars()
        return cell.item()
