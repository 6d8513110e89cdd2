"""Variable elimination over axes and integration variables, in an order that minimizes nested integrals."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import prod

import jax.numpy as jnp

from ..diagnostics.errors import limits, make_limit_error
from ..ir.axes import Axis, get_axis_sizes, merge_axes
from ..ir.graph import get_current_graph
from ..ir.node import Node, has_variables
from ..ir.subgraph import substitute_nodes
from ..sum_product.elimination import eliminate_variables
from ..sum_product.log_weights import LogWeight, multiply_weights, to_log_weight
from .budget import DIMENSIONALITY_ADVICE
from .builder import build_quadrature, find_inner_integrals
from .graph_queries import may_cancel_in_comparison
from .problem import ResultField
from .quadrature import get_result_field
from .rules import SummationRule
from .variable import IntegrationVariable, get_normalized_variable

MAX_CHEAP_VARIABLES = 3
"""An integral over more variables than this is likely to exceed `limits.points`."""
_TYPICAL_POINT_COUNT = 100

type _Latent = Axis | IntegrationVariable
type _LatentKey = Axis | int
"""An axis, or the id of a variable's node."""


class _CheckedComponents(set[frozenset[_LatentKey]]):
    """The connected components of variables whose cost was checked on a graph."""


def integrate_factors(
    log_factors: Sequence[LogWeight], axes: Collection[Axis], variables: Sequence[IntegrationVariable]
) -> list[LogWeight]:
    """Return the factors of a product after summing over `axes` and integrating over `variables`."""
    if not variables:
        return eliminate_variables(log_factors, axes)
    return _eliminate_latents(log_factors, axes, variables)[0]


def integrate_with_mean(
    log_factors: Sequence[LogWeight], variables: Sequence[IntegrationVariable], value: Node
) -> tuple[LogWeight, Node]:
    """Return the log of the integral of a product, and the mean of `value` under the normalized product."""
    log_factors, mean = _eliminate_latents(log_factors, (), variables, value)
    assert mean is not None
    return multiply_weights(log_factors), mean


def check_integration_cost(
    log_factors: Sequence[LogWeight], axes: Collection[Axis], variables: Sequence[IntegrationVariable]
) -> None:
    """Raise any `LimitError` that `integrate_factors` would raise, without computing the integral.

    Each set of more than `MAX_CHEAP_VARIABLES` interacting variables is checked only once on a graph.
    """
    components = {frozenset[_LatentKey]([variable.node.id]) for variable in variables}
    scopes = [_get_scope(log_factor) for log_factor in log_factors]
    scopes += [_get_scope(variable.node, *variable.bounds) for variable in variables]
    for scope in scopes:
        connected_components = {component for component in components if not component.isdisjoint(scope)}
        components = (components - connected_components) | {frozenset().union(*connected_components)}
    large_components = {component for component in components if len(component) > MAX_CHEAP_VARIABLES}
    checked_components = get_current_graph().get_state(_CheckedComponents)
    if not large_components <= checked_components:
        _eliminate_latents(log_factors, axes, variables, is_cost_check=True)
        checked_components |= large_components


def _eliminate_latents(
    log_factors: Sequence[LogWeight],
    axes: Collection[Axis],
    variables: Sequence[IntegrationVariable],
    value: Node | None = None,
    is_cost_check: bool = False,
) -> tuple[list[LogWeight], Node | None]:
    """Return the remaining factors, and the mean of `value`."""
    coupled_keys = _get_scope(*filter(has_variables, log_factors)) | _get_bounds_scope(variables)
    log_factors = eliminate_variables(log_factors, [axis for axis in axes if axis not in coupled_keys])
    remaining_latents: dict[_LatentKey, _Latent] = {axis: axis for axis in axes if axis in coupled_keys}
    remaining_latents |= {variable.node.id: variable for variable in variables}
    while remaining_latents:
        key, dependents = _select_next_latent(remaining_latents, [*log_factors, value])
        latent = remaining_latents.pop(key)
        involved_factors = [log_factor for log_factor in log_factors if key in _get_scope(log_factor)]
        log_factors = [log_factor for log_factor in log_factors if key not in _get_scope(log_factor)]
        if isinstance(latent, Axis):
            log_factors += eliminate_variables(involved_factors, [latent])
        elif _is_unused_latent(latent, dependents):
            log_factors.append(_integrate_normalized_prior(dependents[0], latent))
        else:
            averaged_value = value if key in _get_scope(value) else None
            quadrature, inputs = build_quadrature(involved_factors, latent, averaged_value)
            if quadrature.depth > limits.integrals:
                names = dict.fromkeys([*[variable.name for variable in variables], *quadrature.site_names])
                reason = f"The sites {', '.join(map(repr, names))} need {quadrature.depth} nested integrals"
                raise make_limit_error("integrals", reason, DIMENSIONALITY_ADVICE)
            if is_cost_check and not any(node.variables for node in inputs):
                quadrature = replace(quadrature, is_cost_check=True)
            result = quadrature.add_to_graph(inputs)
            log_factors.append(to_log_weight(get_result_field(result, ResultField.LOG_MASS)))
            value = get_result_field(result, ResultField.MEAN) if quadrature.has_mean else value
    return log_factors, value


def _get_scope(*values: object) -> set[_LatentKey]:
    return {key for value in values if type(value) is Node for key in (*value.axes, *value.variables)}


def _get_bounds_scope(latents: Iterable[_Latent]) -> set[_LatentKey]:
    variables = [latent for latent in latents if isinstance(latent, IntegrationVariable)]
    return _get_scope(*[node for variable in variables for node in variable.bounds])


def _select_next_latent(
    latents: dict[_LatentKey, _Latent], values: Sequence[object]
) -> tuple[_LatentKey, list[Node]]:
    """Return the key of the latent to eliminate next, and the nodes among `values` that depend on it."""
    dependents: dict[_LatentKey, list[Node]] = {key: [] for key in latents}
    for node in [value for value in values if type(value) is Node]:
        for key in _get_scope(node) & dependents.keys():
            dependents[key].append(node)
    blocked_keys = _get_bounds_scope(latents.values())
    # In a tie, the later latent is selected, because its prior may depend on the earlier latent.
    candidates = [key for key in reversed(latents) if key not in blocked_keys]
    best_key = min(candidates, key=lambda key: _estimate_cost(latents[key], dependents[key], latents))
    return best_key, dependents[best_key]


def _estimate_cost(latent: _Latent, dependents: list[Node], remaining_keys: Collection[_LatentKey]) -> float:
    if _is_unused_latent(latent, dependents):
        return 0
    variable_count = len({key for node in dependents for key in node.variables if key in remaining_keys})
    cost = prod(get_axis_sizes(merge_axes([node.axes for node in dependents])))
    cost *= float(_TYPICAL_POINT_COUNT) ** min(variable_count, 50)
    if isinstance(latent, Axis):
        return cost
    depth = max([problem.depth for _, problem in find_inner_integrals(dependents, latent.node)], default=0)
    cost *= _TYPICAL_POINT_COUNT**depth
    if isinstance(latent.rule, SummationRule):
        return 3 * cost  # A comparison with a count is one step inside the sum, but many outside it.
    return 2 * cost if may_cancel_in_comparison(dependents, latent.node) else cost


def _is_unused_latent(latent: _Latent, dependents: Sequence[Node]) -> bool:
    """Return whether the only node that depends on `latent` is its normalized prior."""
    is_variable = isinstance(latent, IntegrationVariable)
    return is_variable and len(dependents) == 1 and get_normalized_variable(dependents[0]) is latent.node


def _integrate_normalized_prior(log_prior: Node, variable: IntegrationVariable) -> LogWeight:
    """Return 0, or NaN if the prior has invalid parameters."""
    center = jnp.where(jnp.isfinite(variable.bounds.center), variable.bounds.center, 0)
    point = get_current_graph().lift_value(center.astype(variable.node.dtype))
    (log_prob,) = substitute_nodes([log_prior], [variable.node], [point])
    return to_log_weight(jnp.where(jnp.isnan(log_prob), jnp.nan, 0.0))
