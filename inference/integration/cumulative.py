"""Computes many integrals of a step function times one smooth factor, from the factor's antiderivative.

The antiderivative is tabulated once, as a polynomial on each panel of a fine mesh. The errors of those panels
are charged to each integral, and an integral that exceeds its tolerance is left to adaptive refinement.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from ..ir.ops import Array
from ..options import get_tuning
from .budget import active_budget
from .chunking import get_batch_size, select_batch
from .panels import PanelEstimate, combine_panels, create_mesh, summarize_panel
from .problem import BatchInputs, Factorization, QuadratureProblem, ResultField
from .refinement import integrate_with_numpy, iterate_refinement
from .rules import TO_LEGENDRE, LobattoRule

_MIN_PANEL_COUNT = 128
"""The size of a uniform mesh that resolves tails whose mass would not cause refinement."""
_TABLE_TOLERANCE = 1e-9
_MIN_ERROR = 1e-300
"""A bound on the mass that underflows in one panel, relative to the largest panel."""
_MAX_CACHED_TABLES = 16


class _Integrals(NamedTuple):
    """The integrals of the smooth factor over some segments, divided by a table's scale."""

    mass: Array
    moment: Array
    """The first moment of the value about the table's `center`."""
    min_deviation: Array
    """A lower bound on the absolute moment about the segment's own mean."""
    mass_error: Array
    moment_error: Array


class CumulativeTable:
    """The antiderivative of the one integrand in `inputs`.

    Panels below the median are accumulated from the lower bound, and the others from the upper bound, which
    preserves relative accuracy in both tails.
    """

    def __init__(self, problem: QuadratureProblem, inputs: BatchInputs) -> None:
        edges = problem.rule.compute_edges(np, inputs.breakpoints, inputs.bounds)[:, 0]
        edges = np.union1d(edges, np.linspace(edges[0], edges[1], _MIN_PANEL_COUNT + 1))[:, None]
        initial_mesh = create_mesh(np, edges[:-1], edges[1:])
        rounds = iterate_refinement(replace(problem, tolerance=_TABLE_TOLERANCE), inputs, initial_mesh)
        mesh = next(refinement.mesh for refinement in rounds if refinement.is_finished.all())
        self.edges = np.union1d(mesh.start, mesh.end)
        start, end = self.edges[:-1], self.edges[1:]
        panel = problem.evaluate_panel(np, inputs, start, end)
        estimate = summarize_panel(np, problem.rule, panel, start, end)
        self.log_scale = estimate.log_mass.max()
        masses = np.exp(estimate.log_mass - self.log_scale)
        self.center = masses @ estimate.mean / masses.sum()

        heights = np.exp(panel.log_weights - self.log_scale)
        integrands = [heights]
        if panel.values is not None:
            integrands.append(np.where(heights > 0, heights * (panel.values - self.center), 0))
        # The Legendre coefficients decay, so only this order of the two products avoids cancellation.
        self.coefficients = _compute_antiderivative_matrix() @ (TO_LEGENDRE @ np.stack(integrands))
        """Indexed by mass or moment, by the power of a position from −1 to 1, and by panel."""

        residuals = estimate.mean - self.center
        mass_errors = np.exp(np.maximum(estimate.log_error, estimate.log_unresolved_mass) - self.log_scale)
        rounding_error = 2 * len(masses) * np.finfo(float).eps
        mass_errors += masses * (estimate.inherited_error + rounding_error) + _MIN_ERROR
        moment_errors = masses * estimate.mean_error + mass_errors * (abs(residuals) + estimate.deviation)
        panels = _Integrals(
            masses, masses * residuals, masses * estimate.deviation, mass_errors, moment_errors
        )
        # Empty panels at both ends represent the bounds.
        columns = np.pad(np.stack(panels), [(0, 0), (1, 1)])
        self.totals = columns.sum(1)
        self.median_index = 1 + np.searchsorted(masses.cumsum(), masses.sum() / 2)
        is_lower = np.arange(columns.shape[1]) < self.median_index
        through_panel = np.where(is_lower, columns.cumsum(1), columns[:, ::-1].cumsum(1)[:, ::-1])
        before = _Integrals(*np.where(is_lower, np.roll(through_panel, 1, 1), -through_panel))
        after = _Integrals(*np.where(is_lower, through_panel, -np.roll(through_panel, -1, 1)))
        errors = through_panel[-2:]
        # Only whole panels count toward the deviation, and the errors at both ends of a segment add up.
        self.start_offsets = np.stack([before.mass, before.moment, after.min_deviation, *-errors])
        self.end_offsets = np.stack([before.mass, before.moment, before.min_deviation, *errors])

    def integrate_segments(self, edges: np.ndarray) -> np.ndarray:
        """Return the stacked `_Integrals` between adjacent `edges`, which start and end at the bounds."""
        indices = np.searchsorted(self.edges[1:-1], edges[1:-1], "right")
        start, end = self.edges[indices], self.edges[indices + 1]
        positions = 2 * (edges[1:-1] - start) / (end - start) - 1
        partial_integrals = np.zeros((len(self.coefficients), *indices.shape))
        for coefficients in self.coefficients.swapaxes(0, 1)[::-1]:
            partial_integrals *= positions
            partial_integrals += coefficients.take(indices, 1)
        bound_indices = np.zeros((1, edges.shape[1]), int)
        indices = np.concatenate([bound_indices, indices + 1, bound_indices + len(self.edges)])
        integrals = self.end_offsets.take(indices[1:], 1) - self.start_offsets.take(indices[:-1], 1)
        has_median = (indices[:-1] < self.median_index) & (indices[1:] >= self.median_index)
        integrals += np.where(has_median, self.totals[:, None, None], 0)
        integrals[: len(partial_integrals), :-1] += partial_integrals
        integrals[: len(partial_integrals), 1:] -= partial_integrals
        return integrals


@cache
def _compute_antiderivative_matrix() -> np.ndarray:
    """Return the map from a panel's Legendre coefficients to the power coefficients of its antiderivative."""
    size = len(TO_LEGENDRE)
    columns = [legendre.leg2poly(column) for column in legendre.legint(np.eye(size), lbnd=-1, scl=0.5).T]
    return np.stack([np.pad(column, (0, size + 1 - len(column))) for column in columns], 1)


def integrate_factorized(problem: QuadratureProblem, flat_inputs: Sequence[Array]) -> np.ndarray:
    """Return the same results as `integrate_with_numpy`, from tables where possible."""
    budget = active_budget.get()
    if budget and budget.pilot_weight is not None:
        return integrate_with_numpy(problem, flat_inputs)
    results = integrate_with_tables(problem, flat_inputs)
    pending_indices = np.flatnonzero(np.isnan(results[:, ResultField.LOG_MASS]))
    if len(pending_indices):
        results[pending_indices] = integrate_with_numpy(problem, select_batch(flat_inputs, pending_indices))
    return results


def integrate_with_tables(problem: QuadratureProblem, flat_inputs: Sequence[Array]) -> np.ndarray:
    """Return the result of each integral, or NaN if no table gives it within the tolerance."""
    rule, factorization, groups = problem.rule, problem.factorization, problem.split_inputs(flat_inputs)
    results = np.full((get_batch_size(flat_inputs), len(ResultField)), np.nan)
    assert factorization is not None and isinstance(rule, LobattoRule)
    tables = [*_find_tables(factorization, groups.smooth_inputs, len(results))]
    if not tables:
        return results
    inputs = problem.prepare_inputs(np, flat_inputs)
    low, high = rule.map_to_panel(np, np.stack(np.broadcast_arrays(*inputs.bounds[:2])), inputs.bounds)
    inner_edges = np.sort(np.clip(rule.map_to_panel(np, inputs.breakpoints, inputs.bounds), low, high), 0)
    edges = np.stack(np.broadcast_arrays(low, *inner_edges, high))
    start, end = edges[:-1], edges[1:]
    stacked_integrals = np.full((len(_Integrals._fields), *start.shape), np.nan)
    log_scale, center = np.zeros((2, len(results)))
    for table, indices in tables:
        stacked_integrals[..., indices] = table.integrate_segments(edges.take(indices, 1))
        log_scale[indices], center[indices] = table.log_scale, table.center
    integrals = _Integrals(*stacked_integrals)

    # The step function is evaluated at both ends of each segment, which verifies the breakpoints.
    inset = np.minimum(
        np.maximum(rule.min_inset * (end - start), 512 * np.finfo(float).eps), (end - start) / 4
    )
    points = rule.map_to_variable(np, np.concatenate([start + inset, end - inset]), inputs.bounds)
    if budget := active_budget.get():
        budget.add_points(points.size * problem.panel_cost / rule.size)
    arguments = [array[None] for array in groups.step_arguments]
    (log_steps,) = factorization.steps.evaluate_arrays(np, [points, *arguments])
    log_steps = np.broadcast_to(log_steps, points.shape).reshape(2, *start.shape)
    log_left, log_right = np.where(end > start, log_steps, -inf)
    log_heights = np.maximum(log_left, log_right) + log_scale

    # A mass that was lost to rounding or underflow must have a relative error of 1, rather than count as 0.
    mass = np.maximum(integrals.mass, integrals.mass_error)
    mass_error = np.where(log_left == log_right, integrals.mass_error, mass)
    residual = integrals.moment / mass
    estimates = PanelEstimate(
        log_mass=np.log(mass) + log_heights,
        log_error=np.log(mass_error) + log_heights,
        mean=center + residual,
        deviation=np.maximum(integrals.min_deviation, 0) / mass,
        mean_error=(integrals.moment_error + abs(residual) * mass_error) / mass,
        inherited_error=np.zeros_like(mass),
        log_unresolved_mass=np.full_like(mass, -inf),
    )
    results = np.asarray(combine_panels(np, problem, estimates).result)
    is_accurate = results[:, ResultField.ERROR] <= problem.local_tolerance
    return np.where((is_accurate & (results[:, ResultField.LOG_MASS] < inf))[:, None], results, np.nan)


def _find_tables(
    factorization: Factorization, smooth_inputs: Sequence[Array], batch_size: int
) -> Iterator[tuple[CumulativeTable, np.ndarray]]:
    """Yield the table and the batch indices of each large or cached group with equal `smooth_inputs`."""
    problem, tables = factorization.smooth_factor, factorization.tables
    min_size = get_tuning().min_tabulated_integrals
    varying_inputs = [array.reshape(batch_size, -1) for array in smooth_inputs if len(array) > 1]
    is_pending = np.ones(batch_size, bool)
    for _ in range(batch_size // min_size + len(tables)):
        if not is_pending.any():
            return
        index, is_equal = is_pending.argmax(), is_pending.copy()
        for array in varying_inputs:
            is_equal &= (array == array[index]).all(1)
        is_pending &= ~is_equal
        inputs = select_batch(smooth_inputs, np.array([index]))
        key = tuple(array.tobytes() for array in inputs)
        table = tables.get(key)
        if table is None and is_equal.sum() >= min_size:
            if len(tables) >= _MAX_CACHED_TABLES:
                tables.clear()
            table = tables[key] = CumulativeTable(problem, problem.prepare_inputs(np, inputs))
        if table is not None:
            yield table, np.flatnonzero(is_equal)
