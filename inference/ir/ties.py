"""Perturbs comparisons so that no two discontinuities of an integrand coincide.

Coincident discontinuities could not be differentiated independently.
"""

from functools import reduce
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .axes import drop_row_axis, get_axis_sizes
from .graph import get_current_graph
from .node import Node
from .solving import solve_for_variable
from .variables import find_ancestors, is_continuous

_MIN_EPSILON = 1e-11
_MAX_PERTURBATION = 1e-6
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
"""The increment of a low-discrepancy sequence, whose multiples modulo 1 never repeat."""


class VariableScales(dict[int, Node]):
    """A typical distance for each variable, by its id."""


def perturb_ties(comparison: str, left: Node, right: Node) -> list[Node]:
    """Return the operands of `comparison`, with one shifted such that a tie's result is unchanged."""
    if not (is_continuous(left) or is_continuous(right)):
        return [left, right]
    threshold, other = sorted([left, right], key=lambda node: (len(node.variables), node.id))
    ancestors = find_ancestors([other], other.variables)
    sources = (source for node in ancestors for source in node.inputs)
    if not threshold.is_traced and not any(source.is_traced and not source.variables for source in sources):
        return [left, right]
    graph, key = get_current_graph(), (perturb_ties, threshold.id, other.id)
    if key not in graph.nodes:
        axes = drop_row_axis(threshold.axes)
        shape = get_axis_sizes(axes) + threshold.shape
        epsilon = max(_MIN_EPSILON, 4 * float(np.finfo(threshold.dtype).eps))
        jitter = (len(graph.nodes) + np.arange(prod(shape))) * _GOLDEN_RATIO_CONJUGATE % 1
        offsets = graph.make_constant(epsilon * (1 + jitter).reshape(shape), axes)
        unit = _compute_unit(threshold, other, [node for node in ancestors if node.op is None], epsilon)
        graph.nodes[key] = graph.lift_value((offsets * unit).astype(threshold.dtype))
    is_increased = (comparison in ("gt", "le")) == (threshold is right)
    shifted_node = graph.lift_value(
        threshold + graph.nodes[key] if is_increased else threshold - graph.nodes[key]
    )
    return [left, shifted_node] if threshold is right else [shifted_node, right]


def _compute_unit(threshold: Node, other: Node, variables: list[Node], epsilon: float) -> jax.Array:
    """Return the typical spread of `other` near `threshold`, at most 1 unless rounding requires more.

    The perturbation never exceeds `_MAX_PERTURBATION` times that spread, however large `threshold` is.
    """
    graph, spreads = get_current_graph(), []
    for variable in variables:
        scale = graph.get_state(VariableScales).get(variable.id, variable)
        roots = [] if threshold.variables else solve_for_variable(other, threshold, variable)
        slopes = [
            graph.lift_value(root.compute_derivative()) for root in roots[:1] if root.compute_derivative
        ]
        slope = slopes[0] if slopes and not slopes[0].variables else 1.0
        if not scale.variables:
            spreads.append(abs(slope * scale))
    spread = lax.stop_gradient(reduce(jnp.fmax, spreads or [1.0]))
    spread = jnp.where(spread > 0, spread, 1.0)
    unit = jnp.minimum(spread, 1.0)
    if threshold.variables:
        return unit
    rounding_unit = lax.stop_gradient(jnp.nan_to_num(abs(threshold), posinf=0)) / 100
    return jnp.maximum(unit, jnp.minimum(rounding_unit, spread * _MAX_PERTURBATION / epsilon))
