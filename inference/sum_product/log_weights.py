"""Arithmetic on weights in log space. A log weight is a Python float if possible, and otherwise a node.

Function names refer to the linear scale: `multiply_weights` adds log weights. Zero (−inf) times anything is
zero, even times NaN, so that the values of a rejected execution cannot affect a result.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from operator import add, or_
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..compiler.evaluation import run_in_graph
from ..diagnostics.errors import ModelError
from ..ir.axes import Axes, drop_row_axis
from ..ir.gradients import define_partial_derivatives
from ..ir.graph import get_current_graph
from ..ir.indexing import apply_variadic, reshape
from ..ir.lazy_stacks import is_lazy_stack, map_elements
from ..ir.node import Node, make_aval
from ..ir.ops import ALIAS, Array, Backend, Op, Shape
from ..ir.primitives import get_primitive_name
from ..ir.tracing import inline_function
from .log_sum_exp import compute_logsumexp

type LogWeight = float | Node

LOG_ZERO = -math.inf
NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)
PLAIN_NUMBER_TYPES = frozenset([float, int, np.float64])
"""The commonest of `NUMBER_TYPES`, for exact and faster type tests."""
_MAX_ALPHA = 1e9
"""`alpha` multiplies the rounding error of a log-probability, about 1e-16. At 1e16, no digit is correct."""
_NONFINITE_PRESERVING_PRIMITIVES = ("add", "sub", "mul", "neg", "convert_element_type")


def to_node(value: object) -> Node:
    """Convert a number or an array to a floating-point node of the current graph."""
    graph = get_current_graph()
    if not isinstance(value, jax.Array):
        return graph.make_constant(np.asarray(value, float))
    node = graph.lift_value(value)
    return node if node.aval.dtype == graph.float_dtype else graph.lift_value(node.astype(graph.float_dtype))


def to_log_weight(log_weight: object) -> LogWeight:
    """Convert a value that is already in log space to a float if it is a concrete scalar, or to a node."""
    if isinstance(log_weight, NUMBER_TYPES):
        return float(log_weight)
    node = to_node(log_weight)
    return float(node.data) if node.data is not None and not node.data.ndim else node


def compute_log_weight(weight: object) -> LogWeight:
    """Return the logarithm of `weight`, in double precision if it is concrete."""
    if isinstance(weight, NUMBER_TYPES):
        if weight > 0:
            return math.log(weight)
        return LOG_ZERO if weight == 0 else math.nan
    if isinstance(weight, jax.Array):
        return to_log_weight(inline_function(jnp.log, to_node(weight)))
    return to_log_weight(np.log(np.asarray(weight, float)))


def to_log_indicator(condition: ArrayLike) -> LogWeight:
    """Return weight 1 where `condition` holds, and weight 0 elsewhere."""
    graph = get_current_graph()
    mask = graph.lift_value(condition)
    if is_lazy_stack(mask):
        return map_elements(lambda elements: to_node(to_log_indicator(*elements)), [mask], mask.shape)
    return to_log_weight(graph.apply_op(LOG_INDICATOR, [mask], make_aval(mask.shape, graph.float_dtype)))


@run_in_graph
def temper(log_prob: ArrayLike, alpha: ArrayLike) -> ArrayLike:
    """Return `alpha * log_prob`, except that −inf maps to −inf for every `alpha`, with a finite gradient.

    Args:
        log_prob: A log-probability, or an array of them.
        alpha: The inverse temperature, which broadcasts against `log_prob`. A plain number above 1e9 is an
            error, because rounding errors would distort the probabilities.

    >>> print(temper(jnp.array([-2.0, -jnp.inf]), 0.0))
    [ -0. -inf]
    """
    if isinstance(alpha, NUMBER_TYPES) and abs(float(alpha)) > _MAX_ALPHA:
        raise ModelError(
            f"A log-probability was multiplied by alpha={alpha:g}. Above {_MAX_ALPHA:g}, rounding errors "
            "distort the probabilities. Use a smaller alpha, or Choice.best for an agent that maximizes."
        )
    if isinstance(log_prob, NUMBER_TYPES) and log_prob == LOG_ZERO and not getattr(alpha, "shape", ()):
        return LOG_ZERO
    if isinstance(log_prob, NUMBER_TYPES) and isinstance(alpha, NUMBER_TYPES):
        return float(alpha) * float(log_prob)
    return _apply_pointwise(TEMPER, log_prob, alpha)


def raise_to_power(log_weight: LogWeight, count: ArrayLike) -> LogWeight:
    """Return the weight of `count` repetitions, which is 1 for `count=0`, even if the weight is 0."""
    return _apply_pointwise(_LOG_POWER, log_weight, count)


def invert_weight(log_weight: LogWeight) -> LogWeight:
    """Return the reciprocal weight, or 0 for 0, so that an impossible total normalizes all weights to 0."""
    if isinstance(log_weight, float):
        return LOG_ZERO if log_weight == LOG_ZERO else -log_weight
    return _apply_pointwise(LOG_RECIPROCAL, log_weight)


def mix_weights(first: LogWeight, second: LogWeight, rate: ArrayLike) -> LogWeight:
    """Return `(1 - rate) * first + rate * second`. `rate` is linear, so it has a derivative at 0 and 1."""
    return _apply_pointwise(LOG_MIXTURE, first, second, rate)


def multiply_weights(log_weights: Iterable[LogWeight]) -> LogWeight:
    log_constant = 0.0
    nodes = []
    for log_weight in log_weights:
        if not isinstance(log_weight, float):
            nodes.append(log_weight)
        elif log_weight == LOG_ZERO:
            return LOG_ZERO
        else:
            log_constant += log_weight
    if not nodes:
        return log_constant
    if log_constant != 0:
        nodes.insert(0, to_node(log_constant))
    return _reduce_nodes(nodes, LOG_MULTIPLY, VARIADIC_PRODUCT)


def sum_weights(log_weights: Sequence[LogWeight]) -> LogWeight:
    if len(log_weights) == 1:
        return log_weights[0]
    floats = [log_weight for log_weight in log_weights if isinstance(log_weight, float)]
    log_constant = max(floats, default=LOG_ZERO)
    if math.isfinite(log_constant):
        # An exact sum keeps rounding errors from accumulating over millions of executions.
        log_constant += math.log1p(math.fsum([-1.0, *[math.exp(term - log_constant) for term in floats]]))
    elif any(map(math.isnan, floats)):
        log_constant = math.nan
    if len(floats) == len(log_weights):
        return float(log_constant)
    nodes = [log_weight for log_weight in log_weights if isinstance(log_weight, Node)]
    if log_constant != LOG_ZERO:
        nodes.insert(0, to_node(log_constant))
    return _reduce_nodes(nodes, LOG_ADD, VARIADIC_SUM)


def normalize_log_weights(log_weights: list[LogWeight]) -> tuple[list[LogWeight], LogWeight, LogWeight]:
    """Return log weights, the log scale that normalizes them, and the log total. Floats need no scale."""
    log_total = sum_weights(log_weights)
    if isinstance(log_total, float) and math.isfinite(log_total):
        return [float(log_weight) - log_total for log_weight in log_weights], 0.0, log_total
    return log_weights, invert_weight(log_total), log_total


def reduce_last_dimension(op: Op, *inputs: Node) -> LogWeight:
    """Apply `op`, which removes the last dimension of `inputs`. Their other dimensions broadcast."""
    graph = get_current_graph()
    shape = np.broadcast_shapes(*[node.aval.shape[:-1] for node in inputs])
    aligned_inputs = [reshape(node, (1,) * (len(shape) + 1 - node.ndim) + node.shape) for node in inputs]
    return to_log_weight(graph.apply_op(op, aligned_inputs, make_aval(shape, graph.float_dtype)))


def multiply_last_dimension(log_weights: Node) -> LogWeight:
    return reduce_last_dimension(PRODUCT_LAST_DIMENSION, log_weights)


def multiply_elements(log_weights: LogWeight) -> LogWeight:
    if isinstance(log_weights, Node) and log_weights.aval.shape:
        return multiply_last_dimension(reshape(log_weights, (log_weights.size,)))
    return log_weights


def split_factors(product: LogWeight, is_nested: bool = False) -> list[LogWeight]:
    """Undo `multiply_weights`, so that each factor can be summed over its own axes alone.

    A nested product is split only if each factor has fewer latents, so nesting does not grow the list.
    """
    if not isinstance(product, Node):
        return [product]
    inputs = product.inputs
    if product.op is ALIAS and inputs[0].axes == product.axes and inputs[0].shape == product.shape:
        return split_factors(inputs[0], is_nested)
    if product.op is not LOG_MULTIPLY:
        return [product]
    if is_nested and max(map(_count_latents, inputs)) >= _count_latents(product):
        return [product]
    return [factor for node in inputs for factor in split_factors(to_log_weight(node), is_nested=True)]


def _count_latents(node: Node) -> int:
    return len(node.axes) + len(node.variables)


def is_never_finite(node: Node, max_depth: int = 8) -> bool:
    """Whether a traced log weight, such as `alpha * -inf`, can be proved to be infinite or NaN."""
    if node.data is not None:
        return not np.isfinite(node.data).any()
    preserves_nonfinite = node.op is ALIAS or get_primitive_name(node.op) in _NONFINITE_PRESERVING_PRIMITIVES
    inputs = node.inputs if preserves_nonfinite and max_depth > 0 else ()
    return any(is_never_finite(operand, max_depth - 1) for operand in inputs)


def _apply_pointwise(op: Op, *inputs: object) -> LogWeight:
    graph, nodes = get_current_graph(), [*map(to_node, inputs)]
    shapes = [node.aval.shape for node in nodes]
    shape = np.broadcast_shapes(*shapes) if any(shapes) else ()
    if graph.has_lazy_stacks and any(map(is_lazy_stack, nodes)):
        return map_elements(lambda elements: to_node(_apply_pointwise(op, *elements)), nodes, shape)
    return to_log_weight(graph.apply_op(op, nodes, make_aval(shape, graph.float_dtype)))


def _reduce_nodes(nodes: list[Node], pointwise_op: Op, variadic_op: Op) -> LogWeight:
    """Reduce the nodes of each layout, and then the layouts, from the smallest to the largest."""
    groups: dict[tuple[Axes, Shape, frozenset[int]], list[Node]] = {}
    for node in nodes:
        groups.setdefault((drop_row_axis(node.axes), node.aval.shape, node.variables), []).append(node)
    partial_results: list[LogWeight] = []
    for (axes, shape, variables), group in groups.items():
        # Scalars become variadic sooner: contexts differ in size, and variadic nodes of any arity can batch.
        max_terms, max_factors = 2 if axes else 1, 12 if axes or variables else 3
        if len(group) == 1:
            partial_results.append(group[0])
        elif shape or len(group) <= (max_terms if pointwise_op is LOG_ADD else max_factors):
            partial_results.append(_apply_pointwise(pointwise_op, *group))
        else:
            partial_results.append(apply_variadic(variadic_op, group))
    partial_results.sort(
        key=lambda result: (len(result.variables), result.element_count) if type(result) is Node else (0, 0)
    )
    return to_log_weight(reduce(partial(_apply_pointwise, pointwise_op), partial_results))


# Array operations, with derivatives that are finite at weight 0.


def _compute_log_indicator(backend: Backend, condition: Array) -> Array:
    return backend.xp.where(condition, 0.0, LOG_ZERO)


def _differentiate_product(result: jax.Array, left: jax.Array, right: jax.Array) -> list[jax.Array]:
    return [jnp.where(jnp.isfinite(operand), operand, 0) for operand in (right, left)]


@define_partial_derivatives(_differentiate_product)
def _compute_tempered_weight(xp: ModuleType, log_prob: Array, alpha: Array) -> Array:
    return xp.where(log_prob == LOG_ZERO, LOG_ZERO, alpha * log_prob)


@define_partial_derivatives(_differentiate_product)
def _compute_log_power(xp: ModuleType, log_weight: Array, count: Array) -> Array:
    return xp.where(log_weight == LOG_ZERO, xp.where(count == 0, 0, log_weight), count * log_weight)


@define_partial_derivatives(lambda result, log_weight: [-1])
def _compute_log_reciprocal(xp: ModuleType, log_weight: Array) -> Array:
    return xp.where(log_weight == LOG_ZERO, log_weight, -log_weight)


@define_partial_derivatives(lambda result, *log_factors: [1] * len(log_factors))
def _compute_log_product(xp: ModuleType, *log_factors: Array) -> Array:
    result = reduce(add, log_factors)
    # Only a NaN can hide a zero factor, and on a large array a NaN test costs less than the mask.
    if xp is np and result.size > 256 and not math.isnan(result.max()):
        return result
    return xp.where(reduce(or_, [log_factor == LOG_ZERO for log_factor in log_factors]), LOG_ZERO, result)


def _reduce_log_product(backend: Backend, log_factors: Array) -> Array:
    return backend.xp.where((log_factors == LOG_ZERO).any(-1), LOG_ZERO, log_factors.sum(-1))


def _compute_ratio(log_term: jax.Array, log_total: jax.Array, max_log_ratio: float) -> jax.Array:
    """Return `exp(log_term - log_total)`, or 0 where that exponent is NaN or reaches `max_log_ratio`."""
    log_ratio = log_term - log_total
    return jnp.exp(jnp.where(log_ratio < max_log_ratio, log_ratio, LOG_ZERO))


@define_partial_derivatives(lambda total, *log_terms: [_compute_ratio(term, total, 1) for term in log_terms])
def _compute_log_sum(xp: ModuleType, *log_terms: Array) -> Array:
    return reduce(xp.logaddexp, log_terms)


def _differentiate_mixture(
    result: jax.Array, first: jax.Array, second: jax.Array, rate: jax.Array
) -> list[jax.Array]:
    max_log_ratio = math.log(jnp.finfo(result.dtype).max)
    first_ratio, second_ratio = (_compute_ratio(term, result, max_log_ratio) for term in (first, second))
    rate = jnp.where(jnp.isfinite(rate), rate, 0)
    return [(1 - rate) * first_ratio, rate * second_ratio, second_ratio - first_ratio]


@define_partial_derivatives(_differentiate_mixture)
def _compute_log_mixture(xp: ModuleType, first: Array, second: Array, rate: Array) -> Array:
    return xp.logaddexp(xp.log1p(-rate) + first, xp.log(rate) + second)


def _reduce_weighted_mean(backend: Backend, log_probs: Array, values: Array) -> Array:
    xp = backend.xp
    if xp is np:
        mean = (np.exp(log_probs) * values).sum(-1)
        if np.isfinite(mean).all():
            return mean
    probs = xp.exp(xp.where(xp.isfinite(log_probs), log_probs, LOG_ZERO))
    finite_terms = probs * xp.where(xp.isfinite(values), values, 0)
    # An infinite value contributes to the mean at any nonzero probability.
    nonfinite_terms = xp.where(log_probs == LOG_ZERO, 0, backend.stop_gradient(values + log_probs))
    return xp.where(xp.isfinite(values) & xp.isfinite(log_probs), finite_terms, nonfinite_terms).sum(-1)


LOG_INDICATOR = Op(_compute_log_indicator, is_pointwise=True)
LOG_RECIPROCAL = Op(_compute_log_reciprocal, is_pointwise=True)
LOG_MULTIPLY = Op(_compute_log_product, is_pointwise=True)
LOG_ADD = Op(_compute_log_sum, is_pointwise=True)
LOG_MIXTURE = Op(_compute_log_mixture, is_pointwise=True)
_LOG_POWER = Op(_compute_log_power, is_pointwise=True)
TEMPER = Op(_compute_tempered_weight, is_pointwise=True)
MEAN_LAST_DIMENSION = Op(_reduce_weighted_mean)
PRODUCT_LAST_DIMENSION = Op(_reduce_log_product)
SUM_LAST_DIMENSION = Op(compute_logsumexp, ((-1,), 0))
VARIADIC_PRODUCT = PRODUCT_LAST_DIMENSION._replace(is_variadic=True, padding_value=0.0)
VARIADIC_SUM = SUM_LAST_DIMENSION._replace(is_variadic=True, padding_value=LOG_ZERO)
