"""Sums a product of weights in log space, without storing the product.

Nearly all the time of a large model is spent here. XLA's CPU backend fuses a sum with the arithmetic before
it only if that contains no comparison and has no other consumer. So zeros and NaNs are handled on the small
factors first: NaN becomes a large sentinel, which −inf absorbs, and which becomes NaN again if it survives
the sum. Each pass over the product uses constants of its own (see `get_cse_salt`).

A factor 1 / (a + b) remains a quotient, with a and b as divisors. It normalizes a speaker whose utterances
depend on different latents, and is often a model's largest array. Dividing saves a logarithm for each
element, which makes such a model ten times as fast.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import inf, prod
from operator import add
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ..compiler.fusion import apply_without_fusion, get_cse_salt, make_kernel_parameter, make_opaque_constant
from ..ir.ops import Array, Backend
from ..options import get_tuning

type Dims = tuple[int, ...]


class _ScaledTerms(NamedTuple):
    terms: Array
    """Each term of the sum, times `salt` and divided by the largest term."""
    divisors: list[Array]
    """The summands of the reciprocal of `terms`, without the salt."""
    salt: float


class _Reduction(NamedTuple):
    """The static description of a sum. Its first `divisor_count` inputs are divisors, the rest factors."""

    xp: ModuleType
    dims: Dims
    divisor_count: int
    term_count: int
    sentinel: np.floating
    salt_index: int | None
    """The instruction's index if each pass recomputes the terms, and None if they may be stored."""
    is_fallback: bool

    def get_threshold(self, array: Array, pass_index: int) -> np.floating | Array:
        """Return the magnitude from which an element of `array` counts as not finite."""
        if array.size == self.term_count or self.salt_index is None:
            return self.sentinel
        threshold = self.sentinel * get_cse_salt(self.salt_index, pass_index)
        return make_kernel_parameter(threshold, self.sentinel.dtype) if self.xp is jnp else threshold

    def sanitize_inputs(self, inputs: Sequence[Array], pass_index: int) -> tuple[list[Array], list[Array]]:
        """Return the divisors and the factors, smallest first, without NaN or +inf."""
        where, sentinel = self.xp.where, self.sentinel
        divisors = [
            where(abs(divisor) < self.get_threshold(divisor, pass_index), divisor, -sentinel)
            for divisor in inputs[: self.divisor_count]
        ]
        # Without dimensions of size 1, a factor of several sums is identical in each, and is stored once.
        squeezed_factors = [(factor.squeeze(), factor.shape) for factor in inputs[self.divisor_count :]]
        factors = [
            where(factor < self.get_threshold(factor, pass_index), factor, sentinel).reshape(shape)
            for factor, shape in squeezed_factors
        ]
        return divisors, sorted(factors, key=lambda factor: factor.size)

    def compute_log_max(self, inputs: Sequence[Array]) -> Array:
        """Return the logarithm of the largest term, to within a factor of `divisor_count`."""
        divisors, factors = self.sanitize_inputs(inputs, 0)
        for divisor in inputs[: self.divisor_count]:
            factors.append(self.xp.where(divisor < self.get_threshold(divisor, 0), 0, 2 * self.sentinel))
        log_terms = reduce(add, factors)
        if divisors:
            log_terms = log_terms - reduce(self.xp.maximum, divisors)
        return log_terms.max(self.dims, keepdims=True)

    def scale_terms(self, log_max: Array, inputs: Sequence[Array], pass_index: int) -> _ScaledTerms:
        xp, is_recomputed = self.xp, self.salt_index is not None
        exp = xp.exp if is_recomputed or self.is_fallback else partial(apply_without_fusion, xp.exp)
        divisors, factors = self.sanitize_inputs(inputs, pass_index)
        salt = get_cse_salt(self.salt_index, pass_index)
        # Terms this far from the largest are negligible, and must not overflow.
        max_exponent = salt * np.log(self.sentinel) / 2.5
        numerator, min_denominator = salt, np.exp(-max_exponent)
        if xp is jnp and is_recomputed:
            make_opaque = partial(make_opaque_constant, dependency=log_max)
            numerator, min_denominator, max_exponent = map(make_opaque, (salt, min_denominator, max_exponent))
        log_product = reduce(add, factors, xp.minimum(-log_max, self.get_threshold(log_max, pass_index)))
        if not divisors:
            return _ScaledTerms(exp(xp.minimum(log_product, max_exponent)), [], 1.0)
        divisors = [exp(xp.minimum(divisor - log_product, max_exponent)) for divisor in divisors]
        return _ScaledTerms(numerator / xp.maximum(reduce(add, divisors), min_denominator), divisors, salt)


def compute_logsumexp(
    backend: Backend, *arguments: *tuple[*tuple[Array, ...], Dims, int], is_fallback: bool = False
) -> Array:
    """Return log Σ (Π exp(factors) / Σ exp(divisors)), summed over `dims`.

    The arguments are `*divisors, *factors, dims, divisor_count`. With `is_fallback`, the sum rarely runs,
    so it compiles to fewer kernels.
    """
    *inputs, dims, divisor_count = arguments
    xp, term_count = backend.xp, prod(np.broadcast_shapes(*[array.shape for array in inputs]))
    sentinel = np.finfo(xp.result_type(*inputs)).max / 4096
    is_recomputed = term_count > get_tuning().max_stored_terms
    salt_index = backend.step_index if is_recomputed else None
    reduction = _Reduction(xp, dims, divisor_count, term_count, sentinel, salt_index, is_fallback)
    sum_terms = _sum_recomputed_terms if is_recomputed and any(backend.has_tangent) else _sum_scaled_terms
    log = xp.log if is_fallback else partial(apply_without_fusion, xp.log)
    with backend.inline_jit_calls():
        log_max = reduction.compute_log_max([*map(backend.stop_gradient, inputs)])
        scaled_sum = sum_terms(reduction, log_max, inputs)
        log_max = log_max.squeeze(dims)
        is_finite = abs(log_max) < sentinel / 4
        log_sum = log(xp.where(is_finite, scaled_sum, 1)) + log_max
        return xp.where(is_finite, log_sum, xp.where(log_max < 0, -inf, np.nan))


def _sum_scaled_terms(reduction: _Reduction, log_max: Array, inputs: list[Array]) -> Array:
    scaled_terms = reduction.scale_terms(log_max, inputs, 1)
    return scaled_terms.terms.sum(reduction.dims) / scaled_terms.salt


_sum_recomputed_terms = jax.custom_jvp(_sum_scaled_terms, nondiff_argnums=(0,))


@partial(_sum_recomputed_terms.defjvp, symbolic_zeros=True)
def _compute_sum_jvp(
    reduction: _Reduction, primals: tuple[Array, list[Array]], tangents: tuple[Array, list[Array]]
) -> tuple[Array, Array]:
    """Make one pass for each input. Recomputing the terms is up to three times as fast as storing them."""
    log_max, inputs = primals
    result = _sum_recomputed_terms(reduction, log_max, inputs)
    result_tangent = jnp.zeros_like(result)
    for index, tangent in enumerate(tangents[1]):
        if type(tangent) is not SymbolicZero:
            derivatives, divisors, scale = reduction.scale_terms(log_max, inputs, 2 + index)
            if index < reduction.divisor_count:
                derivatives, scale = derivatives * (derivatives * divisors[index]), -(scale**2)
            salt = get_cse_salt(reduction.salt_index, 2 + index)
            result_tangent += (derivatives * (tangent / salt)).sum(reduction.dims) * (salt / scale)
    return result, result_tangent
