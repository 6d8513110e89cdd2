"""Means and quantiles of one row of a piecewise measure, computed from its components."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np

from ..distributions.expectations import check_numeric_value, convert_to_number, make_non_scalar_error
from ..distributions.table import stack_log_weights
from ..ir.graph import get_current_graph
from ..ir.indexing import flatten_axes, reshape, unflatten_axes
from ..ir.node import Node
from ..sum_product.log_weights import (
    LOG_ZERO,
    NUMBER_TYPES,
    LogWeight,
    invert_weight,
    multiply_weights,
    sum_weights,
    to_node,
)
from ..sum_product.reductions import compute_weighted_mean
from .branches import enumerate_branches
from .components import ClosedComponent, OpenComponent
from .integrals import integrate_with_mean
from .root_finding import find_quantile


def compute_mean(function: Callable[[object], object], components: Sequence[ClosedComponent]) -> Node:
    def evaluate_function(component: OpenComponent) -> LogWeight:
        return convert_to_number(function(component.value))

    open_components = [
        component.instantiate_component() for component in components if not _is_log_zero(component.log_prob)
    ]
    integrands = [
        (component.add_log_factors(*conditions), result)
        for component in open_components
        for result, conditions in enumerate_branches(partial(evaluate_function, component))
    ]
    shape = np.broadcast_shapes(*[np.shape(result) for _, result in integrands])
    axes = tuple(get_current_graph().create_unique_axis("element", size) for size in shape)
    log_masses: list[LogWeight] = [LOG_ZERO]
    means: list[LogWeight] = [0.0]
    for component, result in integrands:
        if shape:
            vector = reshape(to_node(jnp.broadcast_to(result, shape)), (math.prod(shape),))
            result = unflatten_axes(vector, axes)
        variables = component.integration_variables
        log_mass, mean = integrate_with_mean(component.log_factors, variables, to_node(result))
        log_masses.append(log_mass)
        means.append(mean)
    log_probs = multiply_weights([stack_log_weights(log_masses), invert_weight(sum_weights(log_masses))])
    mean = to_node(compute_weighted_mean(to_node(log_probs), stack_log_weights(means)))
    return reshape(flatten_axes(mean, axes), shape) if shape else mean


def _is_log_zero(log_weight: LogWeight) -> bool:
    return isinstance(log_weight, float) and log_weight == LOG_ZERO


def compute_variance(components: Sequence[ClosedComponent]) -> Node:
    mean = compute_mean(check_numeric_value, components)
    return compute_mean(lambda value: (convert_to_number(check_numeric_value(value)) - mean) ** 2, components)


def compute_cdf(components: Sequence[ClosedComponent], bound: Node) -> Node:
    def is_below(value: object) -> object:
        if not isinstance(value, (*NUMBER_TYPES, Node)) or np.shape(value):
            raise make_non_scalar_error()
        return value <= bound

    return to_node(jnp.where(jnp.isnan(bound), np.nan, compute_mean(is_below, components)))


def compute_icdf(components: Sequence[ClosedComponent], level: Node) -> Node:
    target = to_node(jnp.clip(level, np.finfo(level.dtype).tiny, 1))
    quantile = find_quantile(partial(compute_cdf, components), target)
    kinds = {spec.aval.dtype.kind for component in components for spec in component.leaf_specs.values()}
    if "f" not in kinds and all(component.leaf_specs for component in components):
        quantile = jnp.round(quantile) + 0.0  # The sum turns -0.0 into 0.0.
    # The search does not check the errors of its integrals, so the CDF is recomputed at `quantile`.
    is_valid = (level >= 0) & (level <= 1) & (compute_cdf(components, to_node(quantile)) >= 0)
    return to_node(jnp.where(is_valid, quantile, np.nan))
