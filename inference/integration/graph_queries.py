"""Structural queries on the nodes between an integration variable and its integrand."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from ..ir.axes import Axes
from ..ir.expansion import get_special_name
from ..ir.graph import get_current_graph
from ..ir.indexing import flatten_axes
from ..ir.node import Node
from ..ir.primitives import COMPARISON_PRIMITIVES, get_primitive_name
from ..ir.solving import Root, solve_for_variable
from ..ir.variables import VALIDITY_CHECK, find_ancestors
from ..sum_product.log_sum_exp import compute_logsumexp
from ..sum_product.log_weights import LOG_ADD, LOG_MIXTURE, to_node
from .problem import get_problem

CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
CONTROL_FLOW = {"cond", "while", "scan"}
ORDER_STATISTICS = {"reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k"}
"""Primitives with kinks whose positions cannot be solved for."""
KINK_PRIMITIVES = {*ORDER_STATISTICS, "abs", "max", "min", "clamp"}


def get_operation_name(node: Node) -> str | None:
    """Return the name of the primitive or special function that computes `node`."""
    return get_primitive_name(node.op) or get_special_name(node.op)


def get_value_inputs(node: Node) -> Sequence[Node]:
    """Return the inputs that determine the value of `node`. An integral's other inputs affect its mesh."""
    problem = get_problem(node.op)
    if problem is None:
        return () if node.op is VALIDITY_CHECK else node.inputs
    groups = problem.split_inputs(node.inputs)
    return [groups.bounds.low, groups.bounds.high, *groups.arguments]


def find_value_ancestors(outputs: Iterable[Node], variable: Node) -> list[Node]:
    return find_ancestors(outputs, variable.variables, get_value_inputs)


def flatten_inner_axes(node: Node, outer_axes: Axes) -> Node:
    """Return `node` with the axes that are not in `outer_axes` as its first dimension."""
    inner_axes = tuple(axis for axis in node.axes if axis not in outer_axes)
    return flatten_axes(node, inner_axes) if inner_axes else node


def solve_equation(variable: Node, left: Node, right: Node | None = None) -> list[Root]:
    """Solve `left == right` for `variable`. The default of `right` is 0."""
    right = to_node(0.0) if right is None else right
    if variable.id not in left.variables:
        left, right = right, left
    if right.data is not None and not np.isfinite(right.data).any():
        return []
    if variable.id in right.variables:
        left, right = get_current_graph().lift_value(left - right), to_node(0.0)
    return solve_for_variable(left, to_node(right), variable)


def is_log_sum(node: Node) -> bool:
    """Return whether `node` adds weights on the log scale."""
    is_kernel = node.op is not None and node.op.run in (LOG_ADD.run, LOG_MIXTURE.run, compute_logsumexp)
    return is_kernel or get_special_name(node.op) == "logaddexp"


def is_integer_power(node: Node) -> bool:
    name = get_primitive_name(node.op)
    return name in ("square", "integer_pow") or (name == "mul" and node.inputs[0] is node.inputs[1])


def is_square(node: Node) -> bool:
    """Return whether `node` is an integer power, or a power with the float exponent 2."""
    exponent = node.inputs[1].data if get_primitive_name(node.op) == "pow" else None
    return is_integer_power(node) or (exponent is not None and bool((exponent == 2).all()))


def is_quadratic_product(node: Node, variable: Node) -> bool:
    is_product = get_primitive_name(node.op) in ("mul", "dot_general")
    return is_product and all(variable.id in factor.variables for factor in node.inputs)


def may_be_norm(power: Node, variable: Node) -> bool:
    """Return whether `power` may be a root of a sum of squares, which has a kink where that sum is 0."""
    base, *exponents = power.inputs
    if any(exponent.data is not None and (exponent.data > 0.5).all() for exponent in exponents):
        return False
    pending_nodes = [base]
    while pending_nodes:
        node = pending_nodes.pop()
        if variable.id not in node.variables:
            continue
        name = get_primitive_name(node.op)
        if is_integer_power(node) or is_quadratic_product(node, variable) or name == "pow":
            return True
        constants = [term.data for term in node.inputs if term.data is not None]
        is_offset = name == "add" and any((constant > 0).all() for constant in constants)
        if name in ("add", "sub", "mul", "div", "reduce_sum", "convert_element_type") and not is_offset:
            pending_nodes += node.inputs
    return False


def depends_on_parameter(output: Node, variable: Node) -> bool:
    """Return whether `output` has a derivative in a traced parameter or in another variable."""
    ancestors = find_value_ancestors([output], variable)
    inputs = [source for node in ancestors for source in get_value_inputs(node)]
    pending_nodes, visited_ids = [node for node in inputs if variable.id not in node.variables], set()
    while pending_nodes:
        node = pending_nodes.pop()
        is_traced_float = node.is_traced and node.dtype.kind == "f"
        if is_traced_float and node.id not in visited_ids and get_primitive_name(node.op) != "stop_gradient":
            if node.op is None:
                return True
            visited_ids.add(node.id)
            pending_nodes += get_value_inputs(node)
    return False


def may_cancel_in_comparison(outputs: Sequence[Node], variable: Node) -> bool:
    """Return whether a comparison multiplies `variable` by a parameter, so that it cancels at 0."""
    if get_current_graph().is_eager:
        return False
    nodes = find_value_ancestors(outputs, variable)
    comparisons = [node for node in nodes if get_primitive_name(node.op) in COMPARISON_PRIMITIVES]
    return any(
        factor.is_traced and not factor.variables
        for node in find_value_ancestors(comparisons, variable)
        if get_primitive_name(node.op) in ("mul", "dot_general")
        for factor in node.inputs
    )


def find_float_primitives(jaxprs: Iterable[Jaxpr]) -> set[str]:
    """Return the names of the primitives in `jaxprs` that take floats, except conversions to a float."""
    names = set()
    for equation in [equation for jaxpr in jaxprs for equation in jaxpr.eqns]:
        names |= find_float_primitives(jaxprs_in_params(equation.params))
        is_conversion = equation.primitive.name == "convert_element_type"
        if is_conversion and jnp.issubdtype(equation.params["new_dtype"], jnp.floating):
            continue
        if any(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating) for atom in equation.invars):
            names.add(equation.primitive.name)
    return names
