"""Solves `node == target` for a variable symbolically, by inverting one operation after another."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .graph import get_current_graph
from .indexing import REARRANGING_FUNCTIONS, TAKE
from .node import Node
from .ops import ERROR_MASKED, apply_identity
from .primitives import LAYOUT_PRIMITIVES, get_primitive_name, get_primitive_params
from .subgraph import substitute_nodes
from .variables import find_ancestors

type _Value = jax.Array | float

_REARRANGING_PRIMITIVES = {*LAYOUT_PRIMITIVES, "concatenate", "stack"}
_IDENTITY_PRIMITIVES = {"convert_element_type", "copy", "stop_gradient"}
_LINEAR_PRIMITIVES = _REARRANGING_PRIMITIVES | _IDENTITY_PRIMITIVES
_LINEAR_PRIMITIVES |= {"add", "sub", "neg", "reduce_sum", "cumsum"}
_STEP_OFFSETS = {"floor": (0, 1), "ceil": (-1, 0), "round": (-0.5, 0.5), "convert_element_type": (-1, 0, 1)}
"""For each rounding primitive, the offsets from an integer result at which its input may cause a step."""


class Root(NamedTuple):
    node: Node
    """The variable, or else the first node that could not be inverted."""
    value: _Value
    """The value of `node`, with NaN where there is no solution."""
    compute_derivative: Callable[[], _Value] | None
    """Returns the expression's derivative at `value`. None if that may be 0 or the root may be spurious."""


class _Inverse(NamedTuple):
    """The rules for `t = op(u, c)`, where only the operand `u` depends on the variable."""

    solve: Callable[[_Value, _Value], list[_Value]]
    """Maps `(t, c)` to the possible values of `u`."""
    differentiate: Callable[[_Value, _Value, _Value], _Value]
    """Maps `(t, c, u)` to dt/du, up to its sign."""


def _invert_abs(target: _Value) -> list[_Value]:
    magnitude = jnp.where(target >= 0, target, np.nan)
    return [magnitude, -magnitude]


def _invert_power(target: _Value, exponent: _Value) -> list[_Value]:
    if not isinstance(exponent, int):
        return [target ** (1 / exponent)]
    if exponent % 2:
        return [target * jnp.where(target == 0, 1, abs(target)) ** (1 / exponent - 1)]
    return _invert_abs(target ** (1 / exponent))


_INVERSES = {
    **dict.fromkeys([("add", 0), ("add", 1)], _Inverse(lambda t, c: [t - c], lambda t, c, u: 1.0)),
    **dict.fromkeys([("mul", 0), ("mul", 1)], _Inverse(lambda t, c: [t / c], lambda t, c, u: c)),
    ("sub", 0): _Inverse(lambda t, c: [t + c], lambda t, c, u: 1.0),
    ("sub", 1): _Inverse(lambda t, c: [c - t], lambda t, c, u: -1.0),
    ("div", 0): _Inverse(lambda t, c: [t * c], lambda t, c, u: 1 / c),
    ("div", 1): _Inverse(lambda t, c: [c / t], lambda t, c, u: -t / u),
    ("neg", 0): _Inverse(lambda t, c: [-t], lambda t, c, u: -1.0),
    ("abs", 0): _Inverse(lambda t, c: _invert_abs(t), lambda t, c, u: 1.0),
    ("exp", 0): _Inverse(lambda t, c: [jnp.log(t)], lambda t, c, u: t),
    ("expm1", 0): _Inverse(lambda t, c: [jnp.log1p(t)], lambda t, c, u: 1 + t),
    ("log", 0): _Inverse(lambda t, c: [jnp.exp(t)], lambda t, c, u: 1 / u),
    ("log1p", 0): _Inverse(lambda t, c: [jnp.expm1(t)], lambda t, c, u: 1 / (1 + u)),
    ("sqrt", 0): _Inverse(lambda t, c: [_invert_abs(t)[0] ** 2], lambda t, c, u: 0.5 / t),
    ("logistic", 0): _Inverse(lambda t, c: [jnp.log(t) - jnp.log1p(-t)], lambda t, c, u: t * (1 - t)),
    ("tanh", 0): _Inverse(lambda t, c: [(jnp.log1p(t) - jnp.log1p(-t)) / 2], lambda t, c, u: 1 - t * t),
    ("square", 0): _Inverse(lambda t, c: _invert_power(t, 2), lambda t, c, u: 2 * u),
    ("pow", 0): _Inverse(_invert_power, lambda t, c, u: c * u ** (c - 1)),
    ("pow", 1): _Inverse(lambda t, c: [jnp.log(t) / jnp.log(c)], lambda t, c, u: t * jnp.log(c)),
}
"""The inversion rules, by the name of the primitive and the index of the operand `u`."""


def solve_for_variable(node: Node, target: _Value, variable: Node) -> list[Root]:
    """Return roots that include every value of `variable` at which `node` crosses `target`.

    `target` must not depend on `variable`. If `node` is an array, each root is an array too.
    """
    if node is variable:
        return [Root(node, target, lambda: 1.0)]
    name, inputs = get_primitive_name(node.op) or "", node.inputs
    if node.op is None or variable.id not in node.variables:
        return []
    if node.op.run is ERROR_MASKED.run or (node.op.run is apply_identity and not node.op.is_variadic):
        return solve_for_variable(inputs[0], target, variable)
    is_float_copy = name in _IDENTITY_PRIMITIVES and node.dtype.kind == "f"
    if len(inputs) == 1 and (is_float_copy or (name in _REARRANGING_PRIMITIVES and not inputs[0].shape)):
        return [] if inputs[0].dtype == bool else solve_for_variable(inputs[0], target, variable)
    if inputs[0].dtype.kind == "f" and name in _STEP_OFFSETS and node.dtype != bool:
        steps = (jnp.round(target) + offset for offset in _STEP_OFFSETS[name])
        return [root for step in steps for root in _find_candidate_roots(inputs[0], step, variable)]
    roots = _invert_primitive(node, name, target, variable)
    if roots is not None:
        return roots
    if is_linear(node, variable):
        points = (get_current_graph().lift_value(variable.dtype.type(point)) for point in (0, 1))
        at_zero, at_one = (substitute_nodes([node], [variable], [point])[0] for point in points)
        return [Root(variable, (target - at_zero) / (at_one - at_zero), lambda: at_one - at_zero)]
    if name in ("max", "min", "select_n", "clamp"):
        cases = inputs[1:] if name == "select_n" else inputs
        return [root for case in cases for root in _find_candidate_roots(case, target, variable)]
    return [Root(node, target, None)]


def _find_candidate_roots(node: Node, target: _Value, variable: Node) -> list[Root]:
    return [root._replace(compute_derivative=None) for root in solve_for_variable(node, target, variable)]


def _invert_primitive(node: Node, name: str, target: _Value, variable: Node) -> list[Root] | None:
    """Return the roots by the rule in `_INVERSES`, or None if no rule applies."""
    inputs = node.inputs
    index, *other_indices = [index for index, source in enumerate(inputs) if variable.id in source.variables]
    other = inputs[index - 1]
    if name == "mul" and inputs[0] is inputs[1]:
        name, other_indices = "square", []
    elif name == "integer_pow":
        name, other = "pow", get_primitive_params(node.op)["y"]
    elif (name, index) == ("pow", 0) and other.data is not None and not other.data.ndim:
        other = int(other.data) if other.data % 1 == 0 else other
    if other_indices or (name, index) not in _INVERSES or (name == "div" and node.dtype.kind != "f"):
        return None
    if type(other) is int and other == 0:
        return None

    def apply_chain_rule(compute_inner_derivative: Callable[[], _Value], operand: _Value) -> _Value:
        return compute_inner_derivative() * _INVERSES[name, index].differentiate(target, other, operand)

    return [
        Root(solved_node, value, differentiate and partial(apply_chain_rule, differentiate, operand))
        for operand in _INVERSES[name, index].solve(target, other)
        for solved_node, value, differentiate in solve_for_variable(inputs[index], operand, variable)
    ]


def is_linear(node: Node, variable: Node) -> bool:
    """Return whether `node` is an affine function of `variable`."""
    return compute_degree(node, variable) <= 1


def compute_degree(output: Node, variable: Node) -> float:
    """Return a bound on the degree of `output` in `variable`, or inf if `output` may not be a polynomial."""
    degrees: dict[int, float] = {}
    for node in find_ancestors([output], variable.variables):
        name = get_primitive_name(node.op)
        input_degrees = [degrees.get(source.id, 0) for source in node.inputs]
        if node.op is None or node.op.run is ERROR_MASKED.run:
            degrees[node.id] = max(input_degrees, default=1)
            continue
        degree, is_polynomial = max(input_degrees), True
        if name in ("mul", "dot_general"):
            degree = sum(input_degrees)
        elif name == "square" or (name == "integer_pow" and get_primitive_params(node.op)["y"] == 2):
            degree *= 2
        elif name in ("select_n", "triangular_solve"):
            is_polynomial = not input_degrees[0]
        elif name in ("div", "gather", "dynamic_slice") or node.op is TAKE:
            is_polynomial = not any(input_degrees[1:]) and (name != "div" or node.dtype.kind == "f")
        else:
            is_polynomial = name in _LINEAR_PRIMITIVES or node.op.run in REARRANGING_FUNCTIONS
        if not is_polynomial or node.dtype == bool or (node.dtype.kind != "f" and variable.dtype.kind == "f"):
            return np.inf
        degrees[node.id] = degree
    return max(degrees.values(), default=0)
