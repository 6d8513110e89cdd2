"""Adaptive refinement of a mesh, in NumPy and in JAX."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.ops import Array
from .budget import PointBudget, active_budget
from .chunking import get_batch_size, select_batch
from .panels import Mesh, combine_panels, create_mesh, create_pending_estimate, estimate_panel
from .problem import BatchInputs, QuadratureProblem, ResultField
from .rules import LobattoRule

_MAX_NUMPY_BISECTIONS = 2048
_PILOT_PANEL_COUNT = 3
_UNBOUNDED_PANEL_COUNT = 6
"""The number of panels that an integral over an unbounded interval typically evaluates."""
_MAX_JAX_BISECTIONS = 256
_TYPICAL_BISECTIONS = 6


class RefinementRound(NamedTuple):
    batch_indices: np.ndarray
    """The indices of the integrals that were active in this round."""
    mesh: Mesh
    results: Array
    is_finished: Array


def integrate_with_numpy(problem: QuadratureProblem, flat_inputs: Sequence[Array]) -> np.ndarray:
    """Return the result of each integral, or zeros in a pilot run."""
    # An inner integral that depends on only some of the enclosing variables has many duplicates in its batch.
    varying_inputs = [array.reshape(len(array), -1) for array in flat_inputs if len(array) > 1]
    inverse_indices = slice(None)
    if varying_inputs:
        rows = np.ascontiguousarray(np.concatenate(varying_inputs, 1), float)
        row_bytes = rows.view(f"V{rows[0].nbytes}").ravel()
        _, unique_indices, inverse_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
        flat_inputs = select_batch(flat_inputs, unique_indices)
    results = np.zeros((get_batch_size(flat_inputs), len(ResultField)))
    inputs, budget = problem.prepare_inputs(np, flat_inputs), active_budget.get()
    if budget and budget.pilot_weight is not None:
        _estimate_point_count(problem, inputs, budget, budget.pilot_weight)
    else:
        for refinement in iterate_refinement(problem, inputs):
            results[refinement.batch_indices] = refinement.results
    return results[inverse_indices]


def iterate_refinement(
    problem: QuadratureProblem, inputs: BatchInputs, mesh: Mesh | None = None
) -> Iterator[RefinementRound]:
    """Refine in NumPy, where each round bisects all panels whose error is too large."""
    mesh, budget = mesh or _create_initial_mesh(problem, inputs), active_budget.get()
    batch_indices = np.arange(inputs.breakpoints.shape[1])
    max_panels = len(mesh.start) + problem.get_max_bisections(len(batch_indices), _MAX_NUMPY_BISECTIONS)
    while True:
        pending_indices = np.nonzero(mesh.estimates.log_error == inf)
        for offset in range(0, len(pending_indices[0]), problem.chunk_size):
            chunk = tuple(indices[offset : offset + problem.chunk_size] for indices in pending_indices)
            if budget:
                budget.add_points(len(chunk[0]) * problem.panel_cost)
            chunk_inputs = inputs.select_integrals(batch_indices[chunk[1]])
            estimate = estimate_panel(np, problem, chunk_inputs, mesh.start[chunk], mesh.end[chunk])
            for mesh_field, chunk_field in zip(mesh.estimates, estimate, strict=True):
                mesh_field[chunk] = chunk_field
        results, log_errors, is_finished = combine_panels(np, problem, mesh.estimates)
        panel_counts = (mesh.end > mesh.start).sum(0)
        midpoints = problem.rule.compute_midpoint(np, mesh.start, mesh.end)
        is_bisected = log_errors > np.log(problem.local_tolerance / np.maximum(panel_counts, 1))
        is_bisected &= (log_errors >= log_errors.max(0) - 8) & ~is_finished & (panel_counts < max_panels)
        is_bisected &= (mesh.start < midpoints) & (midpoints < mesh.end)
        is_active = is_bisected.any(0)
        yield RefinementRound(batch_indices, mesh, results, ~is_active)
        if not is_active.any():
            return
        mesh, batch_indices = select_meshes(mesh, is_active), batch_indices[is_active]
        mesh = _bisect_panels(mesh, midpoints[:, is_active], is_bisected[:, is_active])


def select_meshes(mesh: Mesh, batch_mask: Array) -> Mesh:
    return jax.tree.map(lambda array: array[:, batch_mask], mesh)


def _create_initial_mesh(problem: QuadratureProblem, inputs: BatchInputs) -> Mesh:
    edges = np.sort(problem.rule.compute_edges(np, inputs.breakpoints, inputs.bounds), 0)
    return create_mesh(np, edges[:-1], edges[1:])


def _bisect_panels(mesh: Mesh, midpoints: Array, is_bisected: Array) -> Mesh:
    """Return `mesh` with each left half at the index of its panel, and the right halves appended."""
    order = np.argsort(~is_bisected, 0, kind="stable")[: is_bisected.sum(0).max()]
    start, end = np.take_along_axis(midpoints, order, 0), np.take_along_axis(mesh.end, order, 0)
    mesh.estimates.log_error[is_bisected] = inf
    left_halves = mesh._replace(end=np.where(is_bisected, midpoints, mesh.end))
    right_halves = create_mesh(np, start, np.where(np.take_along_axis(is_bisected, order, 0), end, start))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), left_halves, right_halves)


def _estimate_point_count(
    problem: QuadratureProblem, inputs: BatchInputs, budget: PointBudget, weight: float
) -> None:
    """Count the expected points, extrapolating those of inner integrals from a few initial panels."""
    mesh = _create_initial_mesh(problem, inputs)
    is_used, widths = mesh.end > mesh.start, np.asarray(inputs.bounds.high - inputs.bounds.low)
    is_unbounded = isinstance(problem.rule, LobattoRule) & ~np.isfinite(widths)
    panel_count = np.maximum(is_used.sum(0), _UNBOUNDED_PANEL_COUNT * is_unbounded).sum()
    budget.add_points(panel_count * problem.panel_cost)
    if problem.depth > 1 and is_used.any():
        positions = np.unique(np.linspace(0, is_used.sum(), 2 * _PILOT_PANEL_COUNT + 1)[1::2].astype(int))
        sample = tuple(indices[positions] for indices in np.nonzero(is_used))
        budget.pilot_weight = weight * panel_count / len(positions)
        problem.evaluate_panel(np, inputs.select_integrals(sample[1]), mesh.start[sample], mesh.end[sample])
        budget.pilot_weight = weight


class Refinement(NamedTuple):
    result: jax.Array
    edges: Array
    """The initial edges, from `compute_edges`."""
    mesh: Mesh


class _Status(NamedTuple):
    result: Array
    worst_index: Array
    """The index of the panel with the largest error. Pending panels have priority."""
    is_evaluated: Array
    """Whether no panel is pending."""
    is_finished: Array


class _LoopState(NamedTuple):
    stacked_mesh: jax.Array
    """The leaves of the `Mesh` along axis 0, so that a single scatter updates them all."""
    panel_counts: jax.Array
    status: _Status


@partial(jax.jit, static_argnums=0)
def refine_with_jax(problem: QuadratureProblem, flat_inputs: list[Array]) -> Refinement:
    """Refine with static shapes, so that each iteration evaluates one panel of each integral."""
    inputs = problem.prepare_inputs(jnp, flat_inputs)
    edges = problem.rule.compute_edges(jnp, inputs.breakpoints, inputs.bounds)
    initial_count, batch_size = len(edges) - 1, edges.shape[1]
    max_bisections = problem.get_max_bisections(batch_size, _MAX_JAX_BISECTIONS)
    typical_count, capacity = initial_count + _TYPICAL_BISECTIONS, initial_count + max_bisections
    padding = jnp.broadcast_to(edges[1], (max_bisections, batch_size))
    padded_edges = jnp.sort(jnp.concatenate([edges, padding]), 0)
    mesh = create_mesh(jnp, padded_edges[:-1], padded_edges[1:])
    mesh_leaves, treedef = jax.tree.flatten(mesh)
    batch_indices = jnp.arange(batch_size)

    def compute_status(panel_count: int, stacked_mesh: jax.Array) -> _Status:
        estimates = treedef.unflatten(stacked_mesh[:, :panel_count]).estimates
        result, log_errors, is_finished = combine_panels(jnp, problem, estimates)
        return _Status(result, log_errors.argmax(0), log_errors.max(0) < inf, is_finished)

    def refine_worst_panel(state: _LoopState) -> _LoopState:
        """Evaluate a pending panel. If there is none, bisect the worst panel and evaluate its left half."""
        stacked_mesh, panel_counts, status = state
        start, end = stacked_mesh[:2, status.worst_index, batch_indices]
        is_bisected = status.is_evaluated & ~status.is_finished
        midpoint = jnp.where(is_bisected, problem.rule.compute_midpoint(jnp, start, end), end)
        left = jnp.stack([start, midpoint, *estimate_panel(jnp, problem, inputs, start, midpoint)])
        right = jnp.stack([midpoint, end, *create_pending_estimate(jnp, is_bisected)])
        # The index `capacity` is out of bounds, which drops the update.
        left_index = jnp.where(status.is_finished, capacity, status.worst_index)
        indices = jnp.stack([left_index, jnp.where(is_bisected, panel_counts, capacity)])
        halves = jnp.stack([left, right], 1)
        stacked_mesh = stacked_mesh.at[:, indices, batch_indices].set(halves, mode="drop")
        panel_counts = panel_counts + is_bisected
        # Most integrals need few panels, and combining all of `capacity` would cost more than the integrand.
        # Outside the innermost loops, that shortcut would only add to the compile time.
        if problem.depth > 1 or problem.has_deeper_sibling:
            status = compute_status(capacity, stacked_mesh)
        else:
            branches = partial(compute_status, typical_count), partial(compute_status, capacity)
            status = lax.cond(panel_counts.max() <= typical_count, *branches, stacked_mesh)
        is_finished = status.is_finished | (status.is_evaluated & (panel_counts == capacity))
        return _LoopState(stacked_mesh, panel_counts, status._replace(is_finished=is_finished))

    is_used = mesh.end > mesh.start
    empty_result = jnp.broadcast_to(jnp.array([-inf, 0, 0], edges.dtype), (batch_size, len(ResultField)))
    status = _Status(empty_result, is_used.argmax(0), jnp.zeros(batch_size, bool), ~is_used.any(0))
    state = _LoopState(jnp.stack(mesh_leaves), jnp.full_like(batch_indices, initial_count), status)
    state = lax.while_loop(lambda state: ~state.status.is_finished.all(), refine_worst_panel, state)
    return Refinement(jnp.asarray(state.status.result), edges, treedef.unflatten(state.stacked_mesh))
