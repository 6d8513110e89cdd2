"""Random draws from the components of a piecewise measure, by inverse transform sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..diagnostics.errors import ModelError
from ..distributions.table import stack_log_weights
from ..distributions.values import copy_value, is_varying, substitute_leaves
from ..ir.axes import Axis
from ..ir.graph import get_current_graph
from ..ir.indexing import flatten_axes, reshape, stack, take, unflatten_axes
from ..ir.node import Node
from ..ir.ops import Array, Backend, Op
from ..sum_product.log_weights import LogWeight, to_node
from .budget import open_budget
from .builder import build_quadrature
from .chunking import get_batch_shape, get_batch_size, map_chunks
from .components import ClosedComponent, OpenComponent
from .integrals import integrate_factors
from .panels import Mesh
from .problem import BatchInputs, QuadratureProblem
from .refinement import iterate_refinement, refine_with_jax, select_meshes
from .variable import IntegrationVariable


def sample_components(components: Sequence[ClosedComponent], uniforms: Node, width: int) -> Node:
    """Return a draw for each column of `uniforms`: a component's index, then `width` elements of its leaves.

    The first row of `uniforms` selects the component, and each further row samples one variable.
    """
    graph = get_current_graph()
    axis = graph.create_unique_axis("the draws", uniforms.shape[1])
    selector, *rows = [take(uniforms, graph.make_constant(index)) for index in range(len(uniforms))]
    log_probs = stack_log_weights([component.log_prob for component in components])
    cumulative_probs = jnp.cumsum(jnp.exp(log_probs))
    selected_index = (cumulative_probs[:-1] <= unflatten_axes(selector, (axis,)) * cumulative_probs[-1]).sum()
    draws = []
    for index, component in enumerate(map(ClosedComponent.instantiate_component, components)):
        for row in rows:
            component = _sample_next_variable(component, row, axis)
        elements = [jnp.ravel(to_node(leaf)) for leaf in [index, *component.leaves.values()]]
        draws.append(to_node(jnp.concatenate([*elements, np.zeros(width)])[: 1 + width]))
    return flatten_axes(take(stack(draws), graph.lift_value(selected_index)), (axis,))


def _sample_next_variable(component: OpenComponent, uniforms: Node, axis: Axis) -> OpenComponent:
    """Substitute draws along `axis` for the first variable on which the value depends."""
    variables = component.integration_variables
    required_ids = {variable_id for leaf in component.leaves.values() for variable_id in leaf.variables}
    for variable in reversed(variables):
        if variable.node.id in required_ids:
            required_ids.update(*[bound.variables for bound in variable.bounds])
    variable = next((variable for variable in variables if variable.node.id in required_ids), None)
    if variable is None:
        return component
    other_variables = [other for other in variables if other is not variable]
    marginal = integrate_factors(component.log_factors, (), other_variables)
    log_factors = [node for node in marginal if type(node) is Node and variable.node.id in node.variables]
    if any(axis in node.axes for node in (*log_factors, *variable.bounds)):
        # Each draw has its own conditional distribution.
        draws = _sample_variable(log_factors, variable, reshape(unflatten_axes(uniforms, (axis,)), (1,)))
        return component.substitute_variable(variable, reshape(draws, ()))
    draws = _sample_variable(log_factors, variable, uniforms)
    return component.substitute_variable(variable, unflatten_axes(draws, (axis,)))


def decode_numeric_draws(
    components: Sequence[ClosedComponent], indices: jax.Array, elements: jax.Array
) -> jax.Array:
    """Return an array of draws, from each draw's component index in `indices` and its leaf `elements`."""
    avals = [component.leaf_specs[()].aval for component in components if component.leaf_specs]
    constants = [0 if component.leaf_specs else cast(float, component.template) for component in components]
    values = elements.reshape(indices.shape + avals[0].shape)
    if any(constants):
        values = values + jnp.array(constants)[indices]
    return values.astype(jnp.result_type(*[aval.dtype for aval in avals], *constants))


def decode_structured_draws(
    components: Sequence[ClosedComponent], indices: jax.Array, elements: jax.Array
) -> object:
    """Return the draws as Python values, in an object array if there are several."""
    if is_varying(elements):
        raise ModelError("JAX cannot hold values with fields while it traces. Sample from a marginal().")
    values = np.empty(indices.shape, object)
    host_elements = np.asarray(elements)
    for position, index in np.ndenumerate(np.asarray(indices)):
        leaves, start = {}, 0
        for path, (_, _, aval) in components[index].leaf_specs.items():
            leaf = host_elements[position][start : start + aval.size].reshape(aval.shape).astype(aval.dtype)
            leaves[path] = leaf if leaf.ndim else leaf.item()
            start += aval.size
        values[position] = substitute_leaves(copy_value(components[index].template), leaves)
    return values[()]


def _sample_variable(log_factors: Sequence[LogWeight], variable: IntegrationVariable, uniforms: Node) -> Node:
    """Map the vector `uniforms` to samples of `variable` from the normalized product of `log_factors`."""
    problem, inputs = build_quadrature(log_factors, variable)
    return get_current_graph().apply_op(Op(_InverseSampler(problem)), [uniforms, *inputs], uniforms.aval)


@dataclass(frozen=True)
class _InverseSampler:
    """Selects a panel by its mass, and then a point by the integral of the panel's interpolant."""

    problem: QuadratureProblem

    def __call__(self, backend: Backend, *inputs: Array) -> Array:
        inputs = inputs[: 1 + self.problem.input_count]
        chunk_size = max(self.problem.chunk_size // inputs[0].shape[-1], 1)
        sample_chunk = partial(self._sample_chunk, backend.xp)
        if backend.xp is not np:
            return map_chunks(backend, sample_chunk, lax.stop_gradient(inputs), chunk_size)
        with open_budget(self.problem.site_names, prod(get_batch_shape(backend, inputs))):
            return map_chunks(backend, sample_chunk, inputs, 4 * chunk_size)

    def _sample_chunk(self, xp: ModuleType, flat_inputs: list[Array]) -> Array:
        # Broadcasting the lower bound creates a separate integral for each row of `uniforms`.
        batch_size = get_batch_size(flat_inputs)
        uniforms, low = (xp.broadcast_to(array, (batch_size, *array.shape[1:])) for array in flat_inputs[:2])
        flat_inputs = [low, *flat_inputs[2:]]
        inputs = self.problem.prepare_inputs(xp, flat_inputs)
        if xp is not np:
            return self._invert_cdf(jnp, inputs, refine_with_jax(self.problem, flat_inputs).mesh, uniforms)
        samples = np.empty(uniforms.shape)
        for refinement in iterate_refinement(self.problem, inputs):
            indices = refinement.batch_indices[refinement.is_finished]
            if indices.size:
                mesh = select_meshes(refinement.mesh, refinement.is_finished)
                finished_inputs = inputs.select_integrals(indices)
                samples[indices] = self._invert_cdf(np, finished_inputs, mesh, uniforms[indices])
        return samples

    def _invert_cdf(self, xp: ModuleType, inputs: BatchInputs, mesh: Mesh, uniforms: Array) -> Array:
        rule, (batch_size, sample_count) = self.problem.rule, uniforms.shape
        batch_indices = np.repeat(np.arange(batch_size), sample_count)
        masses = xp.exp(mesh.estimates.log_mass - mesh.estimates.log_mass.max(0))
        cumulative_masses = xp.cumsum(masses, 0)
        targets = uniforms.ravel() * cumulative_masses[-1, batch_indices]
        preceding_masses = cumulative_masses - masses
        panels = _search_sorted_values(
            xp, lambda index: preceding_masses[index, batch_indices], targets, len(masses)
        )
        fractions = 1 - (cumulative_masses[panels, batch_indices] - targets) / masses[panels, batch_indices]
        flat_panels, inverse_indices = panels * batch_size + batch_indices, slice(None)
        if xp is np:  # Many samples share a panel, which then needs only one evaluation.
            flat_panels, inverse_indices = np.unique(flat_panels, return_inverse=True)
        start, end = mesh.start.ravel()[flat_panels], mesh.end.ravel()[flat_panels]
        panel_inputs = inputs.select_integrals(flat_panels % batch_size)
        log_weights = self.problem.evaluate_panel(xp, panel_inputs, start, end).log_weights
        heights = xp.exp(log_weights - log_weights.max(0)).T[inverse_indices]
        weights = xp.asarray(rule.get_cumulative_weights(), heights.dtype)

        def compute_cdf(slice_indices: Array) -> Array:
            return (weights[slice_indices] * heights).sum(-1) / (heights @ weights[-1])

        slices = _search_sorted_values(xp, compute_cdf, fractions, len(weights) - 1)
        low_cdf, high_cdf = compute_cdf(slices), compute_cdf(slices + 1)
        slices = slices + xp.clip((fractions - low_cdf) / (high_cdf - low_cdf), 0, 0.999)
        bounds = inputs.select_integrals(batch_indices).bounds
        samples = rule.locate_slice(xp, start[inverse_indices], end[inverse_indices], slices, bounds)
        return samples.reshape(uniforms.shape)


def _search_sorted_values(
    xp: ModuleType, get_value: Callable[[Array], Array], targets: Array, length: int
) -> Array:
    """Return, for each target, the last index below `length` with `get_value(index) <= target`."""
    indices = xp.zeros(targets.shape, int)
    for bit in reversed(range(length.bit_length())):
        candidates = xp.minimum(indices + 2**bit, length - 1)
        indices = xp.where(get_value(candidates) <= targets, candidates, indices)
    return indices
