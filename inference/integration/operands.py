"""Selects the operands that an integral monitors for features too narrow to detect in its integrand."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..ir.graph import get_current_graph
from ..ir.node import Node
from ..ir.ops import Op, apply_identity
from ..ir.primitives import get_primitive_name, get_primitive_params
from ..ir.solving import is_linear
from ..ir.variables import find_continuous_ids
from ..sum_product.log_sum_exp import compute_logsumexp
from ..sum_product.log_weights import multiply_weights, to_node
from .graph_queries import (
    CONTROL_FLOW,
    CUSTOM_CALLS,
    KINK_PRIMITIVES,
    find_value_ancestors,
    get_operation_name,
    is_log_sum,
)
from .resolution import Feature, OperandKind

_SATURATING_PRIMITIVES = {
    "exp",
    "exp2",
    "expm1",
    "logistic",
    "tanh",
    "erf",
    "erfc",
    "atan",
    "ndtr",
    "log_ndtr",
    "cosh",
}
_SINGULAR_PRIMITIVES = {"log", "rsqrt", "logit", "ndtri"}
_ANGULAR_FREQUENCIES = {"sin": 1.0, "cos": 1.0, "tan": 2.0, "sinpi": np.pi, "cospi": np.pi}
PERIODIC_OPERATIONS = {*_ANGULAR_FREQUENCIES, "rem", "floor", "ceil", "round"}
_NONSMOOTH_PRIMITIVES = {*KINK_PRIMITIVES, *CUSTOM_CALLS, *CONTROL_FLOW, *PERIODIC_OPERATIONS}
_NONSMOOTH_PRIMITIVES |= {"sqrt", "pow", "log", "log1p"}


class Operand(NamedTuple):
    node: Node
    kind: OperandKind


def find_operands(node: Node, variable: Node) -> Iterator[Operand]:
    """Yield the operands of the smooth operation `node` that may have a narrow feature in `variable`."""
    for operand, feature in _list_candidates(node):
        if variable.id not in operand.variables or operand.dtype.kind != "f":
            continue
        if feature is Feature.PEAK and is_log_sum(operand):
            continue  # The terms of the inner sum are monitored instead.
        if feature not in (Feature.ZERO, Feature.PEAK) or not is_linear(operand, variable):
            yield Operand(operand, OperandKind(feature))


def _list_candidates(node: Node) -> list[tuple[Node, Feature]]:
    assert node.op is not None
    name, params = get_operation_name(node), get_primitive_params(node.op)
    lift, argument = get_current_graph().lift_value, node.inputs[0]
    if name in _SATURATING_PRIMITIVES:
        return [(argument, Feature.RAMP)]
    if name in _ANGULAR_FREQUENCIES:
        return [(lift(argument * _ANGULAR_FREQUENCIES[name]), Feature.PHASE)]
    if name in _SINGULAR_PRIMITIVES or (name == "integer_pow" and params["y"] < 0):
        return [(argument, Feature.ZERO)]
    if name == "log1p":
        return [(lift(1 + argument), Feature.ZERO)]
    if name == "div":
        return [(node.inputs[1], Feature.ZERO)]
    if name == "pow":
        exponent = node.inputs[1]
        log_powers = [(lift(exponent * jnp.log(argument)), Feature.RAMP)] if exponent.variables else []
        return [(argument, Feature.ZERO), *log_powers]
    if name in ("reduce_max", "reduce_min"):
        return [(lift(argument - jnp.expand_dims(node, params["axes"])), Feature.ZERO)]
    if node.op.run is compute_logsumexp and not node.op.is_variadic:
        divisor_count = node.op.params[1]
        summand = to_node(multiply_weights(node.inputs[divisor_count:]))
        return [(term, Feature.PEAK) for term in [*node.inputs[:divisor_count], summand]]
    return [(term, Feature.PEAK) for term in node.inputs] if is_log_sum(node) else []


def may_have_kink(operands: Sequence[Node], variable: Node) -> bool:
    """Return whether any of `operands` may have unbounded curvature in `variable`."""
    nodes = find_value_ancestors(operands, variable)
    continuous_ids = find_continuous_ids(nodes, variable.variables)
    continuous_nodes = (node for node in nodes if node.id in continuous_ids)
    return any(
        is_log_sum(node) or get_primitive_name(node.op) in _NONSMOOTH_PRIMITIVES for node in continuous_nodes
    )


def export_operand(operand: Operand) -> Node:
    """Return a node that marks `operand` of an inner integral for monitoring by the enclosing integrals."""
    marker = Op(apply_identity, (operand.kind,), is_pointwise=True)
    return get_current_graph().apply_op(marker, [operand.node], operand.node.aval)


def find_exported_operands(nodes: Sequence[Node]) -> Iterator[Operand]:
    """Yield the operands that `export_operand` marked among `nodes`."""
    for node in nodes:
        params = node.op.params if node.op and node.op.run is apply_identity else ()
        if params and type(params[0]) is OperandKind:
            yield Operand(node.inputs[0], params[0])
