"""Differentiates an integral as the sum over its final mesh, whose edges move with the breakpoints."""

from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..diagnostics.errors import ModelError
from ..ir.ops import Array
from .panels import Mesh, combine_panels
from .problem import DiscontinuityStatus, QuadratureProblem, ResultField
from .refinement import Refinement, refine_with_jax
from .rules import LobattoRule

refine_mesh_with_jvp = jax.custom_jvp(refine_with_jax, nondiff_argnums=(0,))
type IndexedArrays = dict[int, jax.Array]
"""Arrays keyed by the index of the corresponding input."""

_NULL_RULE_MARGIN = 100
"""The null rule overestimates the error for a smooth integrand by more than this factor."""


class _MeshSum:
    """The quadrature sum over a fixed mesh, as a function of the inputs that have tangents."""

    def __init__(self, problem: QuadratureProblem, flat_inputs: list[Array], refinement: Refinement) -> None:
        self.problem, self.flat_inputs, result = problem, flat_inputs, refinement.result
        self.edges, self.mesh = lax.stop_gradient((refinement.edges, refinement.mesh))
        self.batch_indices = jnp.arange(len(result))
        self.is_accurate = result[:, ResultField.ERROR] <= problem.tolerance
        finite_result = jnp.where(jnp.isfinite(result), result, 0)
        self.log_mass, self.mean = finite_result[:, ResultField.LOG_MASS], finite_result[:, ResultField.MEAN]
        is_used, panels = self.mesh.end > self.mesh.start, self.mesh.estimates
        self.panel_counts = jnp.sum(is_used, 0)
        self.panel_order = jnp.argsort(jnp.where(is_used, jnp.nan_to_num(-panels.log_mass), inf), 0)
        masses = jnp.exp(panels.log_mass - lax.stop_gradient(self.log_mass))
        residuals = abs(panels.mean - lax.stop_gradient(self.mean))
        deviation = jnp.nansum(masses * (panels.deviation + residuals), 0)
        self.deviation = jnp.where(deviation > 0, deviation, inf)

    def sum_interval(self, primals: IndexedArrays, rank: Array, fractions: Array) -> tuple[Array, Array]:
        """Sum the mass and any residual between two `fractions` of the panel whose mass has this `rank`.

        Return the totals over the batch followed by the total of a null rule, and the inherited errors.
        """
        problem, rule, edges = self.problem, self.problem.rule, self.edges
        inputs = problem.prepare_inputs(jnp, [primals.get(*item) for item in enumerate(self.flat_inputs)])
        moved_edges = rule.compute_edges(jnp, inputs.breakpoints, inputs.bounds)
        edge_shifts = moved_edges - lax.stop_gradient(moved_edges)

        def attach_tangent(position: jax.Array) -> jax.Array:
            is_edge = edges == position
            return position + jnp.where(is_edge.any(0), edge_shifts[is_edge.argmax(0), self.batch_indices], 0)

        index = self.panel_order[rank, self.batch_indices], self.batch_indices
        start, end = self.mesh.start[index], self.mesh.end[index]
        is_used = end > start
        start = attach_tangent(jnp.where(is_used, start, edges[0]))
        end = attach_tangent(jnp.where(is_used, end, edges[1]))
        start, end = start * (1 - fractions) + end * fractions
        log_weights, errors, values, *_ = problem.evaluate_panel(jnp, inputs, start, end, has_tangent=True)
        has_mass = is_used & (log_weights - self.log_mass > -100) & (log_weights < inf)
        heights = jnp.where(has_mass, jnp.exp(jnp.where(has_mass, log_weights - self.log_mass, 0)), 0)
        masses = rule.get_weights(heights.dtype) * heights
        sums, residuals = [masses.sum()], 0
        if values is not None:
            residuals = jnp.where(has_mass & jnp.isfinite(values), values - self.mean, 0)
            sums.append((masses * residuals).sum())
        null_weights = rule.get_null_weights(heights.dtype) if isinstance(rule, LobattoRule) else 0
        # In a tiny interval, or where the integral itself is inaccurate, the null rule measures only noise.
        is_checked = (end - start > float(np.finfo(start.dtype).eps) ** 0.55) & self.is_accurate
        sums.append((is_checked * null_weights * heights * (1 + residuals / self.deviation)).sum())
        return jnp.stack(sums), jnp.where(has_mass, masses * errors, 0).sum(0)


@partial(refine_mesh_with_jvp.defjvp, symbolic_zeros=True)
def _compute_jvp(
    problem: QuadratureProblem, primals: tuple[list[Array]], tangents: tuple[list[Array | SymbolicZero]]
) -> tuple[Refinement, Refinement]:
    (flat_inputs,), site_name = primals, problem.site_names[0]
    if problem.discontinuity_status is DiscontinuityStatus.UNLOCATED_STEPS:
        raise ModelError(
            f"There is no gradient, because the steps in {site_name!r} cannot be located. Such steps come "
            "from round, floor, %, argmax, searchsorted, a comparison with a count, or a comparison inside "
            "a long lax loop or a custom derivative. Write each step as a comparison, as in x > threshold."
        )
    if problem.may_miss_breakpoints or problem.monitoring.kinds:
        problem = replace(problem, monitoring=problem.monitoring._replace(is_strict=True))
    refinement = refine_mesh_with_jvp(problem, flat_inputs)
    result, mesh_sum = refinement.result, _MeshSum(problem, flat_inputs, refinement)
    input_tangents = {
        index: tangent
        for index, tangent in enumerate(tangents[0])
        if not isinstance(tangent, SymbolicZero) and flat_inputs[index].dtype.kind == "f"
    }
    # Each integral has a separate copy of the inputs, so that one backward pass computes all Jacobians.
    copies = {
        index: jnp.broadcast_to(flat_inputs[index], (len(result), *flat_inputs[index].shape[1:]))
        for index in input_tangents
    }
    units = jnp.stack([jnp.ones_like(mesh_sum.deviation), mesh_sum.deviation][: 1 + problem.has_mean])
    jacobians, error = _sum_jacobians(mesh_sum, copies, units)
    if problem.may_miss_breakpoints:
        error += _estimate_breakpoint_error(problem, mesh_sum.mesh)
        jacobians = _forbid_differentiation(site_name, jacobians)
    is_finite, multiplier = jnp.isfinite(result[:, ResultField.LOG_MASS]), 1
    if problem.is_nested:
        result = result.at[:, ResultField.ERROR].max(jnp.minimum(error, 1))
    else:
        multiplier = jnp.where(error > 10 * problem.tolerance, np.nan, 1)
    result_tangent = jnp.zeros(units.shape, result.dtype)
    for index, jacobian in jacobians.items():
        mask_shape = (-1, *[1] * (jacobian.ndim - 2))
        jacobian = jnp.where(is_finite.reshape(mask_shape), jacobian * jnp.reshape(multiplier, mask_shape), 0)
        result_tangent += (jacobian * input_tangents[index]).reshape(*units.shape, -1).sum(-1)
    result_tangent = jnp.pad(result_tangent.T, [(0, 0), (0, len(ResultField) - len(units))])
    zero_tangent = jax.tree.map(jnp.zeros_like, refinement)
    return refinement._replace(result=result), zero_tangent._replace(result=result_tangent)


def _estimate_breakpoint_error(problem: QuadratureProblem, mesh: Mesh) -> jax.Array:
    """Return the error of the derivative that is due to kinks and steps inside panels."""
    panels, widths = mesh.estimates, mesh.end - mesh.start
    error = jnp.exp(combine_panels(jnp, problem, panels).log_panel_errors).sum(0)
    if problem.discontinuity_status is not DiscontinuityStatus.SEARCHED_STEPS:
        return error
    # A narrow and inaccurate panel of significant height contains a step that was not located.
    log_heights = jnp.where(widths > 0, panels.log_mass - jnp.log(widths), -inf)
    is_inaccurate = panels.log_error - panels.log_mass > -7
    is_inaccurate |= panels.mean_error > 1e-3 * panels.deviation.max(0) + 1e-12 * abs(panels.mean)
    return error + (is_inaccurate & (widths < 1e-3) & (log_heights > log_heights.max(0) - 7)).any(0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forbid_differentiation(site_name: str, jacobians: IndexedArrays) -> IndexedArrays:
    return jacobians


@_forbid_differentiation.defjvp
def _raise_second_derivative_error(site_name: str, *_: object) -> NoReturn:
    raise ModelError(
        f"There is no second derivative, because a parameter moves a kink or step in {site_name!r} whose "
        "position cannot be solved for. Use finite differences of the gradient, or a smooth function such "
        "as softplus in place of abs, max or a comparison."
    )


class _LoopState(NamedTuple):
    step_count: jax.Array
    panel_index: jax.Array
    position: jax.Array
    step_size: jax.Array
    jacobians: jax.Array
    """Indexed by sum, by integral, and by element of the concatenated inputs."""
    magnitudes: jax.Array
    """The sums of the absolute values of the terms of `jacobians`."""
    inherited_error: jax.Array


def _sum_jacobians(
    mesh_sum: _MeshSum, inputs: IndexedArrays, units: jax.Array
) -> tuple[IndexedArrays, jax.Array]:
    """Return the Jacobian for each input, and each integral's inherited error, plus 1 if it did not converge.

    Panels are subdivided where the Jacobian is not resolved. `units` scales each sum of each integral.
    """
    problem, panel_counts = mesh_sum.problem, mesh_sum.panel_counts
    differentiate_interval = jax.jacrev(mesh_sum.sum_interval, has_aux=True)

    # With a separate array for each input, XLA would duplicate the whole acceptance test in each update.
    def concatenate_inputs(arrays: IndexedArrays, *leading_shape: int) -> jax.Array:
        empty = jnp.zeros((*leading_shape, 0), units.dtype)
        return jnp.concatenate([empty, *[arrays[key].reshape(*leading_shape, -1) for key in inputs]], -1)

    sum_count, batch_size = units.shape
    tolerance, max_extra_steps = problem.tolerance, 100 if problem.is_nested else 1_000
    # A derivative that vanishes identically consists of rounding noise, so it needs an absolute tolerance.
    input_scales = abs(jnp.nan_to_num(concatenate_inputs(inputs, batch_size), posinf=0, neginf=0))
    absolute_tolerance = tolerance / jnp.maximum(input_scales, 1)

    def take_step(state: _LoopState) -> _LoopState:
        end = jnp.minimum(state.position + state.step_size, 1)
        fractions = jnp.stack([state.position, end])
        terms, inherited_error = differentiate_interval(inputs, state.panel_index, fractions)
        terms = concatenate_inputs(terms, sum_count + 1, batch_size)
        absolute_terms = abs(lax.stop_gradient(terms))
        magnitudes = state.magnitudes + (absolute_terms[:-1] / units[..., None]).sum(0)
        max_error = _NULL_RULE_MARGIN * tolerance * magnitudes + absolute_tolerance
        is_active = state.panel_index < panel_counts
        is_accepted = is_active & ~(absolute_terms[-1] > max_error).any(-1)
        is_complete = is_accepted & (end == 1)
        step_size = jnp.where(is_accepted, 2 * state.step_size, (end - state.position) / 2)
        return _LoopState(
            state.step_count + 1,
            state.panel_index + is_complete,
            jnp.where(is_complete, 0, jnp.where(is_accepted, end, state.position)),
            jnp.where(is_complete | ~is_active, 1, step_size),
            state.jacobians + jnp.where(is_accepted[:, None], terms[:-1], 0),
            jnp.where(is_accepted[:, None], magnitudes, state.magnitudes),
            state.inherited_error + jnp.where(is_accepted, inherited_error, 0),
        )

    def is_running(state: _LoopState) -> jax.Array:
        has_steps_left = state.step_count < panel_counts.max() + max_extra_steps
        return (state.panel_index < panel_counts).any() & has_steps_left

    zeros, magnitudes = jnp.zeros_like(units[0]), jnp.zeros_like(absolute_tolerance)
    totals = jnp.zeros((sum_count, *magnitudes.shape), magnitudes.dtype)
    panel_index = jnp.zeros_like(panel_counts)
    state = _LoopState(jnp.array(0), panel_index, zeros, zeros + 1, totals, magnitudes, zeros)
    state = lax.while_loop(is_running, take_step, state)
    offsets = np.cumsum([array.size // batch_size for array in inputs.values()], dtype=int)
    blocks = dict(zip(inputs, jnp.split(state.jacobians, offsets, -1), strict=False))
    jacobians = {
        key: blocks[key].reshape(sum_count, *array.shape).astype(array.dtype) for key, array in inputs.items()
    }
    return jacobians, state.inherited_error + (state.panel_index < panel_counts)
