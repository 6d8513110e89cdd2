"""The density of a piecewise measure, by a change of variables for each leaf of the query."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..diagnostics.errors import ModelError
from ..distributions.equality import compute_equality_key
from ..distributions.table import unwrap_series
from ..distributions.values import ARRAY_TYPES, LIST_TYPES, KeyPath, iterate_leaves
from ..ir.graph import get_current_graph
from ..ir.indexing import take
from ..ir.node import Node
from ..ir.solving import solve_for_variable
from ..ir.variables import check_not_continuous, format_variable_names, is_continuous, mark_validity_check
from ..sum_product.log_weights import (
    LOG_ZERO,
    LogWeight,
    multiply_weights,
    sum_weights,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from .branches import is_close
from .components import ClosedComponent, OpenComponent
from .variable import IntegrationVariable

_GENERIC_TARGET = 0.618
"""A target at which a non-constant function is unlikely to have a derivative of 0."""


class FlatValue(NamedTuple):
    """A value as labels and scalar numbers. The path of a number is its key path and its array index."""

    labels: dict[KeyPath, Hashable]
    numbers: dict[KeyPath, Node]


def flatten_query(components: Sequence[ClosedComponent], value: object) -> FlatValue:
    """Flatten `value`, which may be a batch of values, to match the leaves of `components`."""
    shapes = {
        path: spec.aval.shape for component in components for path, spec in component.leaf_specs.items()
    }
    value = unwrap_series(value)
    if isinstance(value, LIST_TYPES) and shapes.keys() == {()}:
        value = jnp.array(value)
    query = FlatValue({}, {})
    for path, leaf in iterate_leaves(value):
        leaf = np.asarray(leaf) if hasattr(leaf, "to_numpy") else leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biuf":
            leaf = _convert_to_floats(leaf)
        if isinstance(leaf, (Real, np.bool_, *ARRAY_TYPES)):
            query.numbers.update(
                _split_elements(path, get_current_graph().lift_value(leaf), shapes.get(path, ()))
            )
        else:
            query.labels[path] = compute_equality_key(leaf)
    return query


def _flatten_component(component: OpenComponent) -> FlatValue:
    value = FlatValue({}, {})
    for path, leaf in iterate_leaves(component.template):
        leaf = component.leaves.get(path, leaf)
        if isinstance(leaf, (Real, *ARRAY_TYPES)):
            node = get_current_graph().lift_value(leaf)
            value.numbers.update(_split_elements(path, node, node.shape))
        else:
            value.labels[path] = compute_equality_key(leaf)
    return value


def _convert_to_floats(cells: np.ndarray) -> np.ndarray:
    try:
        return cells.astype(float)
    except TypeError, ValueError:
        raise ModelError(
            "A distribution with infinitely many values scores arrays of numbers only. Score values with "
            "labels in them one at a time, or score a marginal()."
        ) from None


def _split_elements(path: KeyPath, leaf: Node, event_shape: tuple[int, ...]) -> dict[KeyPath, Node]:
    """Return the element of `leaf` at each index into `event_shape`, keeping any leading batch dimensions."""
    graph, rank = get_current_graph(), len(event_shape)
    if not rank or leaf.shape[-rank:] != event_shape:
        return {(path, ()): leaf}
    if leaf.ndim > rank:
        leaf = graph.lift_value(jnp.moveaxis(leaf, range(-rank, 0), range(rank)))
    return {(path, index): take(leaf, *map(graph.make_constant, index)) for index in np.ndindex(event_shape)}


def compute_log_density(query: FlatValue, components: Sequence[ClosedComponent], *numbers: Node) -> LogWeight:
    """Return one row's log density at `query`, with `numbers` in place of `query.numbers`.

    For a value without continuous leaves, the result is a log probability.
    """
    continuous_paths = {
        frozenset(path for path, spec in component.leaf_specs.items() if spec.is_continuous)
        for component in components
    }
    if len(continuous_paths) > 1:
        raise ModelError(
            "This distribution mixes densities with exact values, whose comparison depends on the unit. "
            "Use cdf() or expectation(), or add a little noise to the exact values."
        )
    targets, log_masses = dict(zip(query.numbers, numbers, strict=True)), [LOG_ZERO]
    for component in map(ClosedComponent.instantiate_component, components):
        value = _flatten_component(component)
        if value.labels == query.labels and value.numbers.keys() == targets.keys():
            solutions = _condition_on_targets(component._replace(leaves=value.numbers), targets)
            log_masses += [solution.compute_log_mass() for solution in solutions]
    return sum_weights(log_masses)


def _condition_on_targets(component: OpenComponent, targets: dict[KeyPath, Node]) -> list[OpenComponent]:
    """Return the solutions of `component` in which each leaf equals its target."""
    leaves = component.leaves
    continuous_paths = [path for path, leaf in leaves.items() if is_continuous(leaf, component.variable_ids)]
    for path in leaves:
        if path not in continuous_paths:
            component = _condition_discrete_leaf(component, component.leaves[path], targets[path])
    solutions = [component]
    for path in continuous_paths:
        first, target = solutions[0], targets[path]
        is_last_element = path is continuous_paths[-1] and path[1]
        if is_last_element and not is_continuous(first.leaves[path], first.variable_ids):
            # The last element of a simplex is determined by the other elements.
            return [_condition_determined_leaf(solution, path, target) for solution in solutions]
        solutions = [new for old in solutions for new in _condition_continuous_leaf(old, path, target)]
    return solutions


def _condition_determined_leaf(component: OpenComponent, path: KeyPath, target: Node) -> OpenComponent:
    is_equal = mark_validity_check(abs(component.leaves[path] - target) < 1e-6)
    return component.add_log_factors(to_log_indicator(is_equal))


def _condition_discrete_leaf(component: OpenComponent, leaf: Node, target: Node) -> OpenComponent:
    check_not_continuous([leaf, target], "looked up among exact values")
    for variable in component.integration_variables:
        if leaf is variable.node:
            integer = jnp.rint(target) if target.dtype.kind == "f" else target
            log_is_integer = to_log_indicator(is_close(integer, target))
            log_factors = log_is_integer, _make_bounds_indicator(variable, integer)
            return component.add_log_factors(*log_factors).substitute_variable(variable, integer)
    return component.add_log_factors(to_log_indicator(is_close(leaf, target)))


def _make_bounds_indicator(variable: IntegrationVariable, value: ArrayLike) -> LogWeight:
    return to_log_indicator((value >= variable.bounds.low) & (value <= variable.bounds.high))


def _condition_continuous_leaf(component: OpenComponent, path: KeyPath, target: Node) -> list[OpenComponent]:
    """Equate the leaf at `path` to `target`, and return a component for each root in the latest variable."""
    graph, variables, leaf = get_current_graph(), component.integration_variables, component.leaves[path]
    ids_in_bounds = {
        variable_id for variable in variables for bound in variable.bounds for variable_id in bound.variables
    }
    candidates = [
        variable for variable in reversed(variables) if is_continuous(leaf, variable.node.variables)
    ]
    for variable in candidates:
        if variable is not candidates[0] and variable.node.id in ids_in_bounds:
            continue
        roots = solve_for_variable(leaf, to_node(target), variable.node)
        derivatives = [to_node(root.compute_derivative()) for root in roots if root.compute_derivative]
        if not roots or len(derivatives) < len(roots):
            continue
        if any(derivative.data is not None and not derivative.data.any() for derivative in derivatives):
            continue
        solutions, probes = [], solve_for_variable(leaf, to_node(_GENERIC_TARGET), variable.node)
        for root, derivative, probe in zip(roots, derivatives, probes, strict=True):
            value, log_jacobian = root.value, to_log_weight(-jnp.log(abs(derivative)))
            log_factor = multiply_weights([_make_bounds_indicator(variable, value), log_jacobian])
            is_constant = graph.lift_value(probe.compute_derivative and probe.compute_derivative() == 0)
            if is_constant.data is None or is_constant.data.any():
                # Where the leaf does not depend on this variable, its point mass would be lost.
                log_factor = to_log_weight(jnp.where(mark_validity_check(is_constant), np.nan, log_factor))
                value = jnp.where(mark_validity_check(is_constant), variable.bounds.center, value)
            solutions.append(component.add_log_factors(log_factor).substitute_variable(variable, value))
        return solutions
    sources = format_variable_names([leaf]) or "others in the result"
    raise ModelError(
        f"The density of a value that is computed from {sources} in this way cannot be derived. Sums, "
        "products, powers, exp, log and abs are supported, if some choice occurs once and always affects the "
        "value. Use cdf() or expectation(), or add a little normal noise to the value."
    )
