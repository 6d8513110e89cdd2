"""Extracts the integral of a product of factors from the graph, as a `Quadrature` and its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import jax.numpy as jnp
import numpy as np

from ..enumeration.error_propagation import reduce_errors
from ..ir.axes import Axes, merge_axes
from ..ir.graph import get_current_graph
from ..ir.indexing import reshape, unflatten_axes
from ..ir.node import Node
from ..ir.ops import Op
from ..ir.primitives import get_primitive_name
from ..ir.solving import compute_degree
from ..ir.subgraph import Subgraph, SubgraphInstruction, substitute_nodes
from ..ir.variables import find_ancestors
from ..sum_product.log_weights import LogWeight, multiply_weights, to_node
from .breakpoints import IntegrandAnalyzer
from .factorization import factorize_integrand
from .graph_queries import (
    find_value_ancestors,
    flatten_inner_axes,
    is_integer_power,
    is_quadratic_product,
    solve_equation,
)
from .operands import Operand, export_operand, may_have_kink
from .problem import Factorization, QuadratureProblem, ResultField, get_problem
from .quadrature import Quadrature, get_result_field
from .resolution import Feature, MonitoringOptions, OperandKind
from .rules import LobattoRule
from .variable import IntegrationVariable, get_normalized_variable

_MAX_PROBES = 8
"""The maximum number of breakpoints at which the operands are evaluated."""
_MAX_VERTICES = 64


def build_quadrature(
    log_factors: Sequence[LogWeight], variable: IntegrationVariable, value: Node | None = None
) -> tuple[Quadrature, list[Node]]:
    """Return the operation for the integral of `log_factors` and the mean of `value`, and its inputs."""
    outputs = [to_node(multiply_weights(log_factors))] + ([] if value is None else [value])
    axes = merge_axes([node.axes for node in outputs])
    inner_integrals = find_inner_integrals(outputs, variable.node)
    analysis = IntegrandAnalyzer(outputs, variable).analyze_integrand()
    inner_errors = [get_result_field(node, ResultField.ERROR) for node, _ in inner_integrals]
    error = reduce_errors([*inner_errors, *analysis.errors], axes)
    operands = [Operand(_flatten_to_vector(node, axes), kind) for node, kind in analysis.operands.values()]
    monitored_operands = [operand for operand in operands if variable.node.id in operand.node.variables]
    monitored_nodes = [operand.node for operand in monitored_operands]
    outputs = [outputs[0], error, *outputs[1:]]
    if monitored_operands:
        outputs.append(_compute_envelope(log_factors, variable.node, analysis.recurrent_ids))
        outputs.append(_compute_envelope(log_factors, variable.node, analysis.monitored_ids))
    integrand, arguments = Subgraph.from_outputs([*outputs, *monitored_nodes], [variable.node])
    inner_depth = max([problem.depth for _, problem in inner_integrals], default=0)
    instructions = tuple(
        _mark_nested_integral(instruction, inner_depth) for instruction in integrand.instructions
    )
    inner_names = [name for _, problem in inner_integrals for name in problem.site_names]
    kinds = tuple(operand.kind for operand in monitored_operands)
    quadrature = Quadrature(
        integrand=replace(integrand, instructions=instructions),
        rule=variable.rule,
        breakpoint_count=len(analysis.breakpoints),
        has_mean=value is not None,
        tolerance=get_current_graph().options.tolerance,
        discontinuity_status=analysis.status,
        site_names=tuple(dict.fromkeys([variable.name, *inner_names])),
        monitoring=MonitoringOptions(kinds, has_end_probes=may_have_kink(monitored_nodes, variable.node)),
    )
    inputs = [*variable.bounds, *analysis.breakpoints, *arguments]
    if any(node.variables for node in inputs):
        if not inner_integrals:
            factorization, factorization_inputs = _build_factorization(outputs[0], variable, value)
            quadrature = replace(quadrature, factorization=factorization)
            inputs += factorization_inputs
        inputs += map(export_operand, _project_operands(operands, variable, analysis.breakpoints, axes))
    return quadrature, inputs


def _build_factorization(
    log_weight: Node, variable: IntegrationVariable, value: Node | None
) -> tuple[Factorization | None, list[Node]]:
    """Return the factorization of an inner integral and its inputs, if a cumulative table can be used."""
    graph = get_current_graph()
    # Only NumPy uses tables, and in single precision their rounding errors would exceed the tolerance.
    if not (graph.is_eager and graph.float_dtype == np.float64 and isinstance(variable.rule, LobattoRule)):
        return None, []
    shared_nodes = [*variable.bounds, *([] if value is None else [value])]
    is_shared = all(node.variables <= variable.node.variables for node in shared_nodes)
    factors = factorize_integrand(log_weight, variable.node) if is_shared else None
    if factors is None:
        return None, []
    log_steps, log_factors = factors
    steps, step_arguments = Subgraph.from_outputs([log_steps], [variable.node])
    # The default inset would be a table's main error, and a NaN must invalidate the table even in a tail.
    table_variable = variable._replace(rule=replace(variable.rule, min_inset=0, tail_scales=inf))
    smooth_factor, smooth_inputs = build_quadrature(log_factors, table_variable, value)
    return Factorization(steps, smooth_factor), [*step_arguments, *smooth_inputs]


def find_inner_integrals(outputs: Sequence[Node], variable: Node) -> list[tuple[Node, QuadratureProblem]]:
    """Return the integrals between `variable` and `outputs`, except integrals that only compute operands."""

    def get_inputs(node: Node) -> Sequence[Node]:
        problem = get_problem(node.op)
        return node.inputs[: problem.input_count] if problem else node.inputs

    pairs = [(node, get_problem(node.op)) for node in find_ancestors(outputs, variable.variables, get_inputs)]
    return [(node, problem) for node, problem in pairs if problem]


def _compute_envelope(log_factors: Sequence[LogWeight], variable: Node, excluded_ids: set[int]) -> Node:
    """Return the product of the priors and of the factors that depend on no node in `excluded_ids`."""

    def is_included(log_factor: LogWeight) -> bool:
        nodes = find_ancestors([to_node(log_factor)], variable.variables, lambda node: node.inputs)
        is_prior = get_normalized_variable(log_factor) is not None
        return is_prior or excluded_ids.isdisjoint(node.id for node in nodes)

    return to_node(multiply_weights(filter(is_included, log_factors)))


def _mark_nested_integral(instruction: SubgraphInstruction, max_depth: int) -> SubgraphInstruction:
    quadrature = instruction.op.run
    if not isinstance(quadrature, Quadrature):
        return instruction
    nested_quadrature = replace(quadrature, is_nested=True, has_deeper_sibling=quadrature.depth < max_depth)
    return instruction._replace(op=Op(nested_quadrature))


def _flatten_to_vector(node: Node, outer_axes: Axes) -> Node:
    node = flatten_inner_axes(node, outer_axes)
    return reshape(node, (node.size,))


def _project_operands(
    operands: Sequence[Operand], variable: IntegrationVariable, breakpoints: Sequence[Node], outer_axes: Axes
) -> list[Operand]:
    """Return the breakpoints' offsets from the prior's center, and `operands` at fixed values of `variable`.

    The fixed values are the center, the breakpoints and the operands' vertices. Enclosing integrals monitor
    the results, because an outer integrand has a narrow feature where two features of this one coincide.
    """
    graph, center, scale = get_current_graph(), variable.bounds.center, variable.bounds.scale
    vectors = [reshape(array, (array.size,)) for array in breakpoints]
    projected_operands = [
        Operand(to_node((vector - center) / scale), OperandKind(Feature.RAMP)) for vector in vectors
    ]
    operands = [operand for operand in operands if operand.kind.feature is not Feature.LOOKUP]
    if operands:
        probes = [reshape(center, (1,))]
        probes += [vector for vector in vectors if vector.variables and vector.size <= _MAX_PROBES]
        vertices = {vertex.id: vertex for operand in operands for vertex in _find_vertices(operand, variable)}
        vertex_vectors = [_flatten_to_vector(vertex, outer_axes) for vertex in vertices.values()]
        positions = jnp.concatenate(probes)[:_MAX_PROBES]
        positions = jnp.concatenate([positions, *vertex_vectors])[: _MAX_PROBES + _MAX_VERTICES]
        # Exactly at a step, rounding would select an arbitrary side.
        eps = float(jnp.finfo(graph.float_dtype).eps)
        positions = positions * (1 + 16 * eps) + eps**0.45 * scale
        positions = jnp.where(jnp.isfinite(positions), positions, center)
        positions = graph.lift_value(positions.astype(variable.node.dtype)).unmasked
        position = unflatten_axes(positions, (graph.create_unique_axis("a breakpoint", positions.size),))
        values = substitute_nodes([operand.node for operand in operands], [variable.node], [position])
        for operand, value in zip(operands, values, strict=True):
            projected_operands.append(Operand(_flatten_to_vector(value, outer_axes), operand.kind))
    return [operand for operand in projected_operands if operand.node.variables]


def _find_vertices(operand: Operand, variable: IntegrationVariable) -> list[Node]:
    """Return the values of `variable` at which `operand` may have an extremum that other variables shift.

    A distance operand detects a small region around a point only if it is evaluated on a line through it.
    """
    if len(operand.node.variables) < 2:
        return []
    nodes = find_value_ancestors([operand.node], variable.node)
    products = [node for node in nodes if is_quadratic_product(node, variable.node)]
    factors = [factor for product in products for factor in product.inputs]
    is_threshold, is_continuous = operand.kind.feature is Feature.ZERO, variable.node.dtype.kind == "f"
    if (is_threshold or factors) and is_continuous and compute_degree(operand.node, variable.node) == 2:
        return [_compute_parabola_vertex(operand.node, variable)]
    if not (is_threshold or may_have_kink([operand.node], variable.node)):
        return []
    magnitudes = [node for node in nodes if is_integer_power(node) or get_primitive_name(node.op) == "abs"]
    bases = [node.inputs[0] for node in magnitudes]
    float_nodes = [node for node in [*bases, *factors] if node.dtype.kind == "f"]
    roots = [root for node in float_nodes for root in solve_equation(variable.node, node)]
    return [to_node(root.value) for root in roots if root.node is variable.node]


def _compute_parabola_vertex(parabola: Node, variable: IntegrationVariable) -> Node:
    node, bounds, lift = variable.node, variable.bounds, get_current_graph().lift_value
    center = jnp.where(jnp.isfinite(bounds.center), bounds.center, 0)
    step = jnp.where(jnp.isfinite(bounds.scale), bounds.scale, 1)
    positions = [lift((center + offset * step).astype(node.dtype)) for offset in (-1, 0, 1)]
    left, middle, right = (substitute_nodes([parabola], [node], [position])[0] for position in positions)
    vertex = center - step * jnp.divide(right - left, 2 * (left - 2 * middle + right))
    return to_node(jnp.clip(vertex, bounds.low, bounds.high))
