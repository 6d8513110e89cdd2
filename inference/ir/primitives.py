"""JAX primitives as operations over named axes."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, eval_context
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params, primitives

from .gradients import apply_with_finite_derivatives
from .numpy_rules import POINTWISE_PRIMITIVES, find_numpy_rule
from .ops import Array, Backend, Op, vmap_leading_dims

type Params = Mapping[str, Any]
"""The parameters of a primitive. Their names and types depend on the primitive."""
type Avals = tuple[ShapedArray, ...]

COMPARISON_PRIMITIVES = {"lt", "le", "gt", "ge"}
STEP_PRIMITIVES = {"floor", "ceil", "round", "sign"}
LAYOUT_PRIMITIVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}
"""Primitives that rearrange or select elements of their only input."""


class BoundPrimitive:
    """One result of a primitive with fixed parameters and input types. It is the `run` of its `op`."""

    def __init__(
        self, primitive: Primitive, params: Params, input_avals: Avals, aval: ShapedArray, result_index: int
    ) -> None:
        self.primitive, self.params, self.result_index = primitive, params, result_index
        self.input_avals, self.aval = input_avals, aval
        self.requires_reverse_mode = _has_custom_vjp(primitive, params)
        self.op = Op(self, is_pointwise=primitive.name in POINTWISE_PRIMITIVES)
        self._dtypes = [input_aval.dtype for input_aval in input_avals]
        self._numpy_rule = find_numpy_rule(primitive.name, params, input_avals, aval, result_index)
        self._run_compiled = jax.jit(self._run_in_jax, static_argnums=(0, 1))

    def __reduce__(self) -> tuple[Callable[..., BoundPrimitive], tuple[object, ...]]:
        arguments = self.primitive.name, self.params, self.input_avals, self.aval, self.result_index
        return _unpickle_primitive, arguments

    def __call__(self, backend: Backend, *inputs: Array) -> Array:
        if backend.xp is jnp:
            return self._run_in_jax(backend.rank, backend.has_tangent, *inputs)
        arrays = [np.asarray(array, dtype) for array, dtype in zip(inputs, self._dtypes, strict=True)]
        if self._numpy_rule:
            return np.asarray(self._numpy_rule(backend.rank, *arrays), self.aval.dtype)
        with eval_context():
            return self._run_compiled(backend.rank, (False,) * len(arrays), *arrays)

    def _run_in_jax(self, rank: int, has_tangent: tuple[bool, ...], *inputs: Array) -> Array:
        name = self.primitive.name
        run_primitive = partial(apply_with_finite_derivatives, name, self._bind_inputs)
        if self.op.is_pointwise:
            shape = np.broadcast_shapes(*[array.shape for array in inputs])
            arrays = [
                array if array.shape == shape else jax.lax.broadcast_in_dim(array, shape, range(array.ndim))
                for array in inputs
            ]
            return run_primitive(arrays, has_tangent, is_pointwise=True)
        is_scalar = not any(aval.shape for aval in (self.aval, *self.input_avals))
        is_pointwise = is_scalar and name == "custom_jvp_call"
        return vmap_leading_dims(lambda *args: run_primitive(args, has_tangent, is_pointwise), rank, *inputs)

    def _bind_inputs(self, *inputs: Array) -> jax.Array:
        result = self.primitive.bind(*inputs, **self.primitive.get_bind_params(self.params))
        return result[self.result_index] if self.primitive.multiple_results else result


@lru_cache(maxsize=4096)
def specialize_primitive(
    primitive: Primitive, param_items: tuple[tuple[str, object], ...], input_avals: Avals
) -> list[BoundPrimitive]:
    """Return a `BoundPrimitive` for each result. The cache makes equal operations identical."""
    params: Params = dict(param_items)
    if "call_jaxpr" in params:
        avals = params["call_jaxpr"].out_avals
    else:
        result, _ = primitive.abstract_eval(*input_avals, **params)
        avals = result if primitive.multiple_results else [result]
    return [BoundPrimitive(primitive, params, input_avals, aval, index) for index, aval in enumerate(avals)]


def _unpickle_primitive(
    name: str, params: Params, input_avals: Avals, aval: ShapedArray, index: int
) -> BoundPrimitive:
    members = [*vars(jax.lax).values(), *vars(primitives).values()]
    primitive = next(member for member in members if isinstance(member, Primitive) and member.name == name)
    return BoundPrimitive(primitive, params, input_avals, aval, index)


def get_primitive_name(op: Op | None) -> str | None:
    return op.run.primitive.name if op and isinstance(op.run, BoundPrimitive) else None


def get_primitive_params(op: Op | None) -> Params:
    return op.run.params if op and isinstance(op.run, BoundPrimitive) else {}


@lru_cache(maxsize=4096)
def trace_to_jaxpr(function: Callable[..., object], avals: Avals, float_dtype: np.dtype) -> Jaxpr:
    """Return the jaxpr of `function`. `float_dtype` is only a cache key: the jaxpr depends on precision."""
    arguments = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
    return jax.make_jaxpr(function)(*arguments)


def _has_custom_vjp(primitive: Primitive, params: Params) -> bool:
    equations = (equation for jaxpr in jaxprs_in_params(params) for equation in jaxpr.eqns)
    inner_results = (_has_custom_vjp(equation.primitive, equation.params) for equation in equations)
    return primitive.name == "custom_vjp_call" or any(inner_results)
