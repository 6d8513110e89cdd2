"""Computes large sums of products of small factors on the linear scale.

In log space, each term of a sum costs an exponential. Here each factor is divided by its maximum and
exponentiated separately, a constant factor only once, so the sum is a matrix product. Scaling loses terms
small relative to those maxima, so the program checks that they are negligible, and otherwise repeats the sum
in log space. This algorithm is 3 to 30 times as fast as log space alone.

Let exp(−R) be the smallest normal float, where R is `log_range`. Each of k factors is clipped to at least
exp(−R / k), so that no product underflows, and a sum is 0 only if it is exactly 0. The error of a term is
then at most that floor, so a sum of n terms is accurate if it exceeds n × floor / ε. Divisors are clipped to
at least exp(−R / 2), and their sum is accurate if it never comes within a factor 1 / ε of that floor.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import exp, inf, log, prod
from operator import add, and_, mul
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from ..compiler.fusion import apply_without_fusion, get_cse_salt, make_opaque_constant
from ..ir.axes import Axes, get_reduced_dims
from ..ir.gradients import define_partial_derivatives
from ..ir.graph import get_current_graph
from ..ir.node import Node
from ..ir.ops import Array, Backend, Op
from ..options import get_tuning
from .log_sum_exp import Dims, compute_logsumexp

type _Arrays = Sequence[jax.Array]


class _Contraction(NamedTuple):
    """The static description of a contraction.

    Its node's inputs are the log weights, the scaled weights and the log scales, each with divisors first.
    """

    dims: Dims
    divisor_count: int
    factor_count: int
    log_range: float


def contract_factors(divisors: Sequence[Node], factors: Sequence[Node], axes: Axes, kept_axes: Axes) -> Node:
    """Return Σ (Π factors / Σ divisors), over the `axes` not in `kept_axes`. Divisors allow one factor."""
    graph, aval = get_current_graph(), (divisors or factors)[0].aval
    log_range = -log(np.finfo(aval.dtype).tiny) - 1

    def find_log_scale(nodes: Sequence[Node], max_spread: float) -> Node:
        used_axes = tuple(axis for axis in axes if any(axis in node.axes for node in nodes))
        shared_axes = set(kept_axes).intersection(*[node.axes for node in nodes])
        scale_axes = tuple(axis for axis in used_axes if axis in shared_axes)
        op = Op(_compute_log_scale, (get_reduced_dims(used_axes, scale_axes), max_spread))
        return graph.apply_op(op, nodes, aval, used_axes, scale_axes)

    def scale_node(node: Node, log_scale: Node, log_floor: float, zero_value: float) -> Node:
        op = Op(_compute_scaled_weights, (log_floor, zero_value), is_pointwise=True)
        return graph.apply_op(op, [node, log_scale], aval, node.axes)

    log_scales = [find_log_scale([factor], inf) for factor in factors]
    scaled_weights = [
        scale_node(factor, log_scale, -log_range / len(factors), 0.0)
        for factor, log_scale in zip(factors, log_scales, strict=True)
    ]
    if divisors:
        log_floor = -log_range / 2
        log_scales.insert(0, find_log_scale(divisors, log(np.finfo(aval.dtype).eps) - log_floor))
        scaled_weights[:0] = [
            scale_node(divisor, log_scales[0], log_floor, exp(log_floor)) for divisor in divisors
        ]
    contraction = _Contraction(get_reduced_dims(axes, kept_axes), len(divisors), len(factors), log_range)
    inputs = [*divisors, *factors, *scaled_weights, *log_scales]
    return graph.apply_op(Op(_compute_contraction, (contraction,)), inputs, aval, axes, kept_axes)


def get_contracted_factors(node: Node) -> Sequence[Node]:
    """Return the factors of `node` if it is a contraction without divisors, and otherwise `()`."""
    match node.op:
        case Op(params=(_Contraction(divisor_count=0, factor_count=factor_count),)):
            return node.inputs[:factor_count]
    return ()


def _compute_log_scale(backend: Backend, *arguments: *tuple[*tuple[Array, ...], Dims, float]) -> Array:
    """Return the inputs' maximum, or NaN if a nonzero sum of them can be more than `max_spread` below it."""
    *inputs, dims, max_spread = arguments
    xp, inputs = backend.xp, [*map(backend.stop_gradient, inputs)]
    log_max = reduce(xp.maximum, [xp.where(array < inf, array, inf).max(dims) for array in inputs])
    if max_spread == inf:
        return log_max
    lower_bound = reduce(xp.maximum, [array.min(dims) for array in inputs])
    nonzero_min = reduce(xp.minimum, [xp.where(array > -inf, array, inf).min(dims) for array in inputs])
    return xp.where(xp.maximum(lower_bound, nonzero_min) < log_max - max_spread, np.nan, log_max)


def _compute_scaled_weights(
    backend: Backend, log_weights: Array, log_scale: Array, log_floor: float, zero_value: float
) -> Array:
    @define_partial_derivatives(
        lambda result, log_weights, log_scale: [jnp.where(log_weights - log_scale > log_floor, result, 0), 0]
    )
    def compute_ratio(xp: ModuleType, log_weights: Array, log_scale: Array) -> Array:
        log_ratio = log_weights - log_scale
        return xp.where(
            log_ratio > -inf, apply_without_fusion(xp.exp, xp.clip(log_ratio, log_floor, 0)), zero_value
        )

    return compute_ratio(backend, log_weights, log_scale)


def _compute_contraction(backend: Backend, *arguments: *tuple[*tuple[jax.Array, ...], _Contraction]) -> Array:
    *inputs, (dims, divisor_count, factor_count, log_range) = arguments
    xp, weight_count = backend.xp, divisor_count + factor_count
    log_weights, scaled_weights = inputs[:weight_count], inputs[weight_count : 2 * weight_count]
    log_scales = [log_scale.squeeze(dims) for log_scale in inputs[2 * weight_count :]]
    term_count = prod(np.broadcast_shapes(*[array.shape for array in log_weights]))
    if divisor_count:
        # Centered on 1, the divisors' powers remain finite in higher derivatives.
        divisors = [divisor * exp(log_range / 4) for divisor in scaled_weights[:divisor_count]]
        salt_index = backend.step_index if term_count > get_tuning().max_stored_quotients else None
        sum_quotients = (
            partial(_sum_quotients, dims, salt_index) if xp is jnp else partial(_run_quotient_pass, dims, 1)
        )
        total = sum_quotients(divisors, scaled_weights[divisor_count:])
        log_divisor_scale = xp.where(log_scales[0] == -inf, 0, log_scales[0])
        log_scale, min_total = reduce(add, log_scales[1:], log_range / 4 - log_divisor_scale), 0.0
    else:
        total, log_scale = _sum_products(xp, dims, scaled_weights), reduce(add, log_scales)
        max_error = term_count / total.size * exp(-log_range / factor_count)
        min_total = max_error / float(np.finfo(total.dtype).eps)
    is_above_floor = total > min_total
    is_accurate = reduce(and_, [scale < inf for scale in log_scales], is_above_floor | (total == 0))
    log_total = apply_without_fusion(xp.log, xp.where(is_above_floor, total, 1)) + log_scale
    log_total = xp.where(is_above_floor, log_total, -inf)
    if xp is np:
        return (
            log_total if is_accurate.all() else compute_logsumexp(backend, *log_weights, dims, divisor_count)
        )
    fallback = jax.checkpoint(
        lambda *arrays: compute_logsumexp(backend, *arrays, dims, divisor_count, is_fallback=True)
    )
    return lax.cond(_is_all_true(is_accurate), lambda *_: log_total, fallback, *log_weights)


def _sum_products(xp: ModuleType, dims: Dims, factors: _Arrays) -> jax.Array:
    shape = np.broadcast_shapes(*[factor.shape for factor in factors])
    if prod(shape) < 4 * max(factor.size for factor in factors):
        return reduce(mul, factors).sum(dims)  # With a vector, this is faster than XLA's matrix product.
    kept_dims = [dim for dim in range(len(shape)) if dim - len(shape) not in dims]
    einsum_arguments = []
    for factor in factors:
        einsum_arguments += [factor.squeeze(), [dim for dim, size in enumerate(factor.shape) if size > 1]]
    options = {"precision": "highest"} if xp is jnp else {"optimize": True}
    total = xp.einsum(*einsum_arguments, [dim for dim in kept_dims if shape[dim] > 1], **options)
    return total.reshape([shape[dim] for dim in kept_dims])


def _run_quotient_pass(
    dims: Dims, salt: float, divisors: _Arrays, factors: _Arrays, power: int = 1
) -> jax.Array:
    """Return Σ (Π factors / (Σ divisors) ** power), summed over `dims`."""
    numerator = salt if salt == 1 else make_opaque_constant(salt, divisors[0])
    # `power` is applied last: a quotient's derivative squares the denominator, which could underflow.
    reciprocal = numerator / reduce(add, [divisor * salt for divisor in divisors])
    return reduce(mul, [*factors, reciprocal if power == 1 else reciprocal**power]).sum(dims)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_quotients(dims: Dims, salt_index: int | None, divisors: _Arrays, factors: _Arrays) -> jax.Array:
    return _run_quotient_pass(dims, get_cse_salt(salt_index, 0), divisors, factors)


@partial(_sum_quotients.defjvp, symbolic_zeros=True)
def _compute_quotients_jvp(
    dims: Dims, salt_index: int | None, primals: tuple[_Arrays, _Arrays], tangents: tuple[_Arrays, _Arrays]
) -> tuple[jax.Array, jax.Array]:
    """Make one pass for each input, so that no array with an element for each term is stored."""
    divisors, factors = primals
    contributions = []
    for index, tangent in enumerate([*tangents[0], *tangents[1]]):
        if type(tangent) is SymbolicZero:
            continue
        salt = get_cse_salt(salt_index, 1 + index)
        if index < len(divisors):
            salted_sum = -_run_quotient_pass(dims, salt, divisors, [*factors, tangent / salt], 2)
        else:
            salted_sum = _run_quotient_pass(dims, salt, divisors, [tangent / salt])
        contributions.append(salted_sum * salt)
    return _sum_quotients(dims, salt_index, divisors, factors), reduce(add, contributions)


@custom_vmap
def _is_all_true(mask: jax.Array) -> jax.Array:
    """Reduce over `vmap` dimensions too, because `lax.cond` runs both branches for a batched predicate."""
    return mask.all()


@_is_all_true.def_vmap
def _reduce_batched_mask(axis_size: int, in_batched: list[bool], mask: jax.Array) -> tuple[jax.Array, bool]:
    return _is_all_true(mask), False
