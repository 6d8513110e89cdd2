"""Records special functions and control flow of a variable in a form that integration can analyze.

A special function becomes one smooth operation. Its implementation selects among approximations and
manipulates bits, so inlining it would add many discontinuities. `lax` control flow is unrolled.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import jax.scipy.special as jax_special
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from scipy import special

from .gradients import JaxFunction, apply_with_finite_derivatives
from .graph import get_current_graph
from .indexing import stack, take
from .node import Node
from .numpy_rules import NumpyFunction
from .ops import Array, Backend, Op
from .primitives import Avals, Params, trace_to_jaxpr

type Inliner = Callable[[Jaxpr, list[Node]], list[Node]]

_CONTROL_FLOW_PRIMITIVES = ("cond", "scan", "while")
_MAX_EQUATIONS = 1_000
"""A loop with more equations is not unrolled, because compile time grows with the unrolled length."""


class _SpecialFunction(NamedTuple):
    jax_function: JaxFunction
    numpy_function: NumpyFunction
    argument_count: int = 1


_SPECIAL_FUNCTIONS = {
    "betaln": _SpecialFunction(jax_special.betaln, special.betaln, 2),
    "erfcx": _SpecialFunction(jax_special.erfcx, special.erfcx),
    "gamma_real": _SpecialFunction(jax_special.gamma, special.gamma),
    "log_ndtr": _SpecialFunction(jax_special.log_ndtr, special.log_ndtr),
    "logaddexp": _SpecialFunction(jnp.logaddexp, np.logaddexp, 2),
    "logit": _SpecialFunction(jax_special.logit, special.logit),
    "ndtr": _SpecialFunction(jax_special.ndtr, special.ndtr),
    "ndtri": _SpecialFunction(jax_special.ndtri, special.ndtri),
}


def expand_primitive(
    primitive: Primitive, inputs: list[Node], params: Params, inline: Inliner
) -> list[Node] | None:
    """Return the results of `primitive`, or None if it is not a special function and cannot be unrolled."""
    if primitive.name in _CONTROL_FLOW_PRIMITIVES:
        return _unroll_control_flow(primitive, inputs, params, inline)
    if primitive.name not in ("jit", "custom_jvp_call"):
        return None
    jaxpr = params["jaxpr" if primitive.name == "jit" else "call_jaxpr"]
    name = _get_function_name(jaxpr)
    if name not in _SPECIAL_FUNCTIONS or len(inputs) != _SPECIAL_FUNCTIONS[name].argument_count:
        return None
    if not _is_implementation(jaxpr, name, tuple([node.aval for node in inputs])):
        return None
    op = Op(_run_special_function, (name,), is_pointwise=True)
    return [get_current_graph().apply_op(op, inputs, jaxpr.out_avals[0])]


def _run_special_function(backend: Backend, *arguments: Array | str) -> Array:
    inputs, name = arguments[:-1], str(arguments[-1])
    function = _SPECIAL_FUNCTIONS[name]
    if backend.xp is np:
        return function.numpy_function(*inputs)
    arrays = backend.xp.broadcast_arrays(*inputs)
    return apply_with_finite_derivatives(name, function.jax_function, arrays, backend.has_tangent, True)


def get_special_name(op: Op | None) -> str | None:
    """Return the name of the special function that `op` applies, or None for any other operation."""
    return str(op.params[0]) if op and op.run is _run_special_function else None


@lru_cache(maxsize=256)
def _is_implementation(jaxpr: Jaxpr, name: str, avals: Avals) -> bool:
    return str(jaxpr) in _format_implementations(name, avals)


@lru_cache(maxsize=256)
def _format_implementations(name: str, avals: Avals) -> set[str]:
    reference = trace_to_jaxpr(_SPECIAL_FUNCTIONS[name].jax_function, avals, jnp.result_type(float))
    return {str(jaxpr) for jaxpr in _iterate_subjaxprs(reference) if _get_function_name(jaxpr) == name}


def _iterate_subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    for equation in jaxpr.eqns:
        for subjaxpr in jaxprs_in_params(equation.params):
            yield subjaxpr
            yield from _iterate_subjaxprs(subjaxpr)


def _get_function_name(jaxpr: Jaxpr) -> str:
    return jaxpr.debug_info.func_name.lstrip("_")


def _unroll_control_flow(
    primitive: Primitive, inputs: list[Node], params: Params, inline: Inliner
) -> list[Node] | None:
    if any(jaxpr.effects for jaxpr in jaxprs_in_params(params)):
        return None
    if primitive.name == "cond":
        outputs = zip(*[inline(branch, inputs[1:]) for branch in params["branches"]], strict=True)
        return [get_current_graph().lift_value(lax.select_n(inputs[0], *cases)) for cases in outputs]
    max_iterations = _MAX_EQUATIONS // max(_count_equations(params), 1)
    if primitive.name == "while":
        return _unroll_while(inputs, params, inline, max_iterations)
    return _unroll_scan(primitive, inputs, params, inline) if 0 < params["length"] <= max_iterations else None


def _count_equations(params: Params) -> int:
    return sum(
        1 + equation.params.get("length", 1) * _count_equations(equation.params)
        if equation.primitive.name in _CONTROL_FLOW_PRIMITIVES
        else 1
        for jaxpr in jaxprs_in_params(params)
        for equation in jaxpr.eqns
    )


def _unroll_scan(primitive: Primitive, inputs: list[Node], params: Params, inline: Inliner) -> list[Node]:
    graph, body, indices = get_current_graph(), params["jaxpr"], range(params["length"])
    avals, _ = primitive.abstract_eval(*[node.aval for node in inputs], **params)
    # Only the sequences and the stacked outputs have one dimension more than in the body.
    sequence_count = sum(node.ndim != aval.ndim for node, aval in zip(inputs, body.in_avals, strict=True))
    carry_count = sum(outer.ndim == inner.ndim for outer, inner in zip(avals, body.out_avals, strict=True))
    carry_end = len(inputs) - sequence_count
    carry_start = carry_end - carry_count
    constants, carry, sequences = inputs[:carry_start], inputs[carry_start:carry_end], inputs[carry_end:]
    outputs = {}
    for index in reversed(indices) if params["reverse"] else indices:
        elements = [take(sequence, graph.make_constant(index)) for sequence in sequences]
        results = inline(body, [*constants, *carry, *elements])
        carry, outputs[index] = results[:carry_count], results[carry_count:]
    columns = zip(*[outputs[index] for index in indices], strict=True)
    stacks = [graph.lift_value(jnp.stack(column)) if column[0].shape else stack(column) for column in columns]
    return carry + stacks


def _unroll_while(
    inputs: list[Node], params: Params, inline: Inliner, max_iterations: int
) -> list[Node] | None:
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    carry = inputs[carry_start:]
    for _ in range(max_iterations):
        (predicate,) = inline(params["cond_jaxpr"], inputs[:body_start] + carry)
        if predicate.data is None or predicate.data.ndim:
            return None
        if not predicate.data:
            return carry
        carry = inline(params["body_jaxpr"], inputs[body_start:carry_start] + carry)
    return None
