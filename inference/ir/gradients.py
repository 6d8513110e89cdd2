"""Derivatives that remain finite where the primal result is not finite.

A rejected position has a cotangent of exactly 0, but 0 × inf is NaN, which propagates to every parameter that
is shared with other positions, even if the result is masked. Therefore a pointwise operation replaces
each non-finite partial derivative by 0, and any other operation stops the gradient of a non-finite result.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from operator import add

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from .ops import Array, ArrayFunction, Backend

type JaxFunction = Callable[..., jax.Array]
type PartialsRule = Callable[..., Sequence[ArrayLike]]
"""Maps `(result, *inputs)` to the partial derivative with respect to each input."""

_LINEAR_PRIMITIVES = {
    *("add", "sub", "neg", "select_n", "convert_element_type", "stop_gradient", "copy", "broadcast_in_dim"),
    *("concatenate", "stack", "transpose", "slice", "dynamic_slice", "gather", "reduce_sum", "cumsum", "pad"),
}


def define_partial_derivatives(compute_partials: PartialsRule) -> Callable[[ArrayFunction], ArrayFunction]:
    """Return a decorator that turns a pointwise `function(xp, *inputs)` into the `run` of an `Op`."""

    def decorate_function(function: ArrayFunction) -> ArrayFunction:
        jvp_function = _attach_jvp(partial(function, jnp), compute_partials)

        @wraps(function)
        def run_op(backend: Backend, *inputs: Array) -> Array:
            with backend.inline_jit_calls():
                return jvp_function(*inputs) if any(backend.has_tangent) else function(backend.xp, *inputs)

        return run_op

    return decorate_function


def _attach_jvp[A: Array](function: Callable[..., A], compute_partials: PartialsRule) -> Callable[..., A]:
    jvp_function: jax.custom_jvp = jax.custom_jvp(function)

    @partial(jvp_function.defjvp, symbolic_zeros=True)
    def compute_jvp(inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[Array, Array]:
        result = jvp_function(*inputs)
        pairs = zip(compute_partials(result, *inputs), tangents, strict=True)
        terms = [derivative * tangent for derivative, tangent in pairs if type(tangent) is not SymbolicZero]
        return result, jnp.broadcast_to(reduce(add, terms), result.shape).astype(result.dtype)

    return jvp_function


def apply_with_finite_derivatives(
    name: str, function: JaxFunction, inputs: Sequence[Array], has_tangent: Sequence[bool], is_pointwise: bool
) -> jax.Array:
    """Return `function(*inputs)`, where `function` implements the primitive `name`."""
    has_tangent = [flag and _is_floating(array) for flag, array in zip(has_tangent, inputs, strict=True)]
    result = function(*inputs)
    if name in _LINEAR_PRIMITIVES or not any(has_tangent) or not _is_floating(result):
        return result
    if is_pointwise:
        return _mask_nonfinite_partials(function, has_tangent)(*inputs)
    is_finite = lax.is_finite(result)
    if name == "dot_general":
        finite_result = function(*[jnp.where(jnp.isfinite(array), array, 0) for array in inputs])
        return lax.select(is_finite, finite_result, lax.stop_gradient(result))
    return _mask_gradient(is_finite, function(*[_mask_gradient(is_finite.any(), array) for array in inputs]))


def _mask_nonfinite_partials(function: JaxFunction, has_tangent: Sequence[bool]) -> JaxFunction:
    def compute_partial(index: int, *inputs: jax.Array) -> jax.Array:
        before, primal, after = inputs[:index], inputs[index], inputs[index + 1 :]
        tangent = jnp.ones_like(primal)
        _, derivative = jax.jvp(lambda value: function(*before, value, *after), [primal], [tangent])
        return jnp.where(jnp.isfinite(derivative), derivative, 0)

    def compute_partials(result: jax.Array, *inputs: jax.Array) -> list[ArrayLike]:
        # The recursion also masks the non-finite derivatives of higher orders.
        return [
            _mask_nonfinite_partials(partial(compute_partial, index), has_tangent)(*inputs) if flag else 0
            for index, flag in enumerate(has_tangent)
        ]

    return _attach_jvp(lambda *inputs: function(*inputs), compute_partials)


def _mask_gradient[A: Array](mask: jax.Array, array: A) -> A | jax.Array:
    return lax.select(mask, array, lax.stop_gradient(array)) if _is_floating(array) else array


def _is_floating(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
