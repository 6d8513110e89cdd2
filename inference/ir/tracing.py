"""The JAX interpreter that records a model's operations in a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal, Primitive, Var, set_current_trace
from jax.extend.core.primitives import scan_p
from jax.extend.linear_util import WrappedFun

from .error_masks import attach_error_mask
from .expansion import expand_primitive
from .graph import Graph, get_current_graph
from .lazy_stacks import apply_to_lazy_stacks, is_lazy_stack
from .node import Node
from .ops import ALIAS, ERROR_MASKED
from .primitives import (
    COMPARISON_PRIMITIVES,
    Avals,
    BoundPrimitive,
    Params,
    specialize_primitive,
    trace_to_jaxpr,
)
from .rewrites import REWRITE_RULES
from .ties import perturb_ties
from .user_code import is_user_code


class NamedAxisTrace(Graph):
    """A graph that records each primitive as a node while it is JAX's current trace."""

    def stage_value(self, val: object) -> Node:
        with set_current_trace(self):
            return self.lift_value(val)

    def process_primitive(self, primitive: Primitive, tracers: Sequence[object], params: Params, /) -> object:
        with set_current_trace(self):
            results = [
                self.compress_axes(node)
                if self.exceeds_axis_limit(node) and node.dtype.kind == "i" and is_user_code()
                else node
                for node in _record_primitive(self, primitive, [*map(self.lift_value, tracers)], params)
            ]
        return results if primitive.multiple_results else results[0]

    def process_custom_jvp_call(self, primitive, fun, jvp, tracers, /, **params: object) -> list[Node]:
        return self._process_custom_call(primitive, (fun, jvp), tracers, params)

    def process_custom_vjp_call(self, primitive, fun, fwd, bwd, tracers, /, **params: object) -> list[Node]:
        return self._process_custom_call(primitive, (fun, fwd, bwd), tracers, params)

    def _process_custom_call(
        self, primitive: Primitive, subfuns: tuple[WrappedFun, ...], tracers: Sequence[object], params: Params
    ) -> list[Node]:
        """Record a call of `subfuns[0]`, whose derivative rules are the other `subfuns`."""
        with set_current_trace(self):
            function, inputs = subfuns[0], [*map(self.lift_value, tracers)]
            if not any(node.is_traced for node in inputs):
                return function.call_wrapped(*inputs)
            jaxpr = jax.make_jaxpr(lambda *args: primitive.bind(*args, subfuns=subfuns, **params))(*inputs)
            if not jaxpr.consts and getattr(function.f, "__module__", "").startswith("jax."):
                functions, avals = tuple(subfun.f for subfun in subfuns), tuple(node.aval for node in inputs)
                jaxpr = _intern_jaxpr(_CustomCall(functions, avals, function.transforms, jaxpr))
            return _inline_jaxpr(self, jaxpr, inputs)


@dataclass(frozen=True)
class _CustomCall:
    """A call of a JAX function with custom derivative rules, such as `xlogy`. JAX retraces it every time."""

    functions: tuple[Callable[..., object], ...]
    avals: Avals
    static_arguments: object = field(hash=False)
    jaxpr: Jaxpr = field(compare=False)


@lru_cache(maxsize=256)
def _intern_jaxpr(call: _CustomCall) -> Jaxpr:
    """Return the jaxpr of the first call equal to `call`, so that equal calls share and batch their nodes."""
    return call.jaxpr


def _record_primitive(graph: Graph, primitive: Primitive, inputs: list[Node], params: Params) -> list[Node]:
    name = primitive.name
    if graph.has_variables and any(node.variables for node in inputs):
        inline = partial(_inline_jaxpr, graph, mask_errors=False)
        results = expand_primitive(primitive, [node.unmasked for node in inputs], params, inline)
        if results is not None:
            return [attach_error_mask(graph, result, primitive, inputs, params) for result in results]
    has_lazy_input = graph.has_lazy_stacks and any(map(is_lazy_stack, inputs))
    if name == "jit":
        key = (params["jaxpr"], *[node.id for node in inputs])
        # Reducing a lazy stack adds sites, which each execution must add again.
        if key not in graph.inlined_calls or has_lazy_input:
            graph.inlined_calls[key] = _inline_jaxpr(graph, params["jaxpr"], inputs)
        return graph.inlined_calls[key]
    if name in ("custom_jvp_call", "custom_vjp_call") and not _may_differentiate(graph, inputs):
        return _inline_jaxpr(graph, params["call_jaxpr"], inputs)
    if name == "scan" and _can_unroll_scan(graph, inputs, params):
        return _unroll_scan(graph, inputs, params["jaxpr"], params["length"])
    calls = specialize_primitive(primitive, tuple(params.items()), tuple([node.aval for node in inputs]))
    if not calls:
        _run_side_effect(graph, primitive, inputs, params)
        return []
    aval = calls[0].aval
    operands = [node.unmasked for node in inputs] if graph.error_mask_message else inputs
    if graph.has_variables and name in COMPARISON_PRIMITIVES and not graph.is_eager:
        operands = perturb_ties(name, *operands)
    if has_lazy_input:
        record = partial(_record_primitive, graph, primitive, params=params)
        result = apply_to_lazy_stacks(record, primitive, inputs, params, aval.shape)
        if result is not None:
            return [result]
    replacement = REWRITE_RULES[name](operands, calls[0]) if name in REWRITE_RULES else None
    if replacement is None:
        results = [graph.apply_op(call.op, operands, call.aval) for call in calls]
    else:
        results = [replacement if replacement.aval == aval else graph.apply_op(ALIAS, [replacement], aval)]
    return [attach_error_mask(graph, result, primitive, inputs, params) for result in results]


def _may_differentiate(graph: Graph, inputs: list[Node]) -> bool:
    return any(node.is_traced and not (graph.is_eager and node.variables) for node in inputs)


def _can_unroll_scan(graph: Graph, inputs: list[Node], params: Params) -> bool:
    """Whether a scan is a short loop over constants without stacked arrays, such as `searchsorted`'s."""
    body = params["jaxpr"]
    if body.effects or params["length"] > graph.tuning.max_unrolled_iterations:
        return False
    if any(node.data is None or node.op is ERROR_MASKED for node in inputs):
        return False
    outputs, _ = scan_p.abstract_eval(*[node.aval for node in inputs], **params)
    return [array.shape for array in (*inputs, *outputs)] == [
        aval.shape for aval in body.in_avals + body.out_avals
    ]


def _unroll_scan(graph: Graph, inputs: list[Node], body: Jaxpr, length: int) -> list[Node]:
    """Record each iteration, which NumPy can fold. As in the compiled loop, an index is never an error."""
    constant_count, error_mask_message = len(inputs) - len(body.outvars), graph.error_mask_message
    carry = inputs[constant_count:]
    for _ in range(length):
        carry = _inline_jaxpr(graph, body, inputs[:constant_count] + carry, mask_errors=False)
    graph.error_mask_message = error_mask_message or graph.error_mask_message
    return carry


def _run_side_effect(graph: Graph, primitive: Primitive, inputs: list[Node], params: Params) -> None:
    """Run a primitive without results, such as `jax.debug.print`, once for each execution."""
    values = [node.concretize_value(jnp.asarray) if node.is_traced else np.asarray(node) for node in inputs]
    with set_current_trace(graph.outer_trace):
        primitive.bind(*values, **primitive.get_bind_params(params))


def _inline_jaxpr(graph: Graph, jaxpr: Jaxpr, inputs: Sequence[Node], mask_errors: bool = True) -> list[Node]:
    values = dict(
        zip(jaxpr.constvars + jaxpr.invars, map(graph.lift_value, [*jaxpr.consts, *inputs]), strict=True)
    )

    def read_atom(atom: Var | Literal) -> Node:
        if isinstance(atom, Literal):
            assert isinstance(atom.aval, ShapedArray)
            return graph.make_constant(np.asarray(atom.val, atom.aval.dtype), (), atom.aval)
        return values[atom]

    for equation in jaxpr.eqns:
        operands = [*map(read_atom, equation.invars)]
        results = _record_primitive(graph, equation.primitive, operands, equation.params)
        results = results if mask_errors else [result.unmasked for result in results]
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read_atom, jaxpr.outvars)]


def inline_function(function: Callable[..., object], *arguments: object) -> Node:
    """Apply a JAX function with one result to arrays, in a third of the time of JAX's dispatch."""
    graph = get_current_graph()
    inputs = [*map(graph.lift_value, arguments)]
    jaxpr = trace_to_jaxpr(function, tuple([node.aval for node in inputs]), graph.float_dtype)
    return _inline_jaxpr(graph, jaxpr, inputs)[0]


def inline_custom_call(node: Node) -> Node:
    """Return the value of a call with custom derivative rules, computed by the function's own operations."""
    assert node.op is not None and isinstance(node.op.run, BoundPrimitive)
    graph, call, key = get_current_graph(), node.op.run, (inline_custom_call, node.id)
    if key not in graph.nodes:
        results = _inline_jaxpr(graph, call.params["call_jaxpr"], node.inputs, mask_errors=False)
        graph.nodes[key] = results[call.result_index]
    return graph.nodes[key]
