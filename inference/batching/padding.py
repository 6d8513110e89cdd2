"""Pads the log weights of a group of rows to the width of its batch.

Sequential enumeration records `alpha * utility` once for each option. If `alpha` varies by row, stacking the
products gathers each element of a rows × options array, and the gradient scatters each. So the utilities are
stacked and padded first, and multiplied as one array, which halves the time of a large gradient (compare
Larsen and Amarasinghe, 2000, "Exploiting superword level parallelism with multimedia instruction sets").
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..distributions.finite_measure import FiniteMeasure
from ..distributions.table import stack_log_weights
from ..ir.axes import Axis
from ..ir.graph import get_current_graph
from ..ir.indexing import flatten_axes, stack, unflatten_axes
from ..ir.node import Node, get_axes
from ..sum_product.log_weights import (
    LOG_ZERO,
    LogWeight,
    multiply_weights,
    split_factors,
    sum_weights,
    to_node,
)
from ..sum_product.reductions import sum_last_dimension


def pad_measure(measure: FiniteMeasure, width: int) -> FiniteMeasure:
    """Return `measure` with `width` columns. Those beyond its support have probability 0."""
    log_weights, padding = measure.log_weights, width - measure.support.size
    if not isinstance(log_weights, list):
        columns = np.r_[: measure.support.size, [-1] * padding]
        log_probs = measure.gather_log_probs(columns) if padding else measure.compute_log_probs()
        return replace(measure, log_weights=log_probs, log_scale=0.0)
    vector = _vectorize_log_weights(log_weights, padding)
    if vector is None:
        return replace(measure, log_weights=log_weights + [LOG_ZERO] * padding)
    # The two totals are equal, but the first would keep the operations of each option in the program.
    old_total, new_total = sum_weights(log_weights), to_node(sum_last_dimension(vector))

    def replace_total(node: LogWeight) -> LogWeight:
        if node is old_total:
            return new_total
        if not (isinstance(node, Node) and node.op and node.op.is_pointwise):
            return node
        inputs = [new_total if operand is old_total else operand for operand in node.inputs]
        return node.graph.apply_op(node.op, inputs, node.aval, node.axes)

    log_scale, log_normalizer = map(replace_total, (measure.log_scale, measure.log_normalizer))
    return replace(measure, log_weights=vector, log_scale=log_scale, log_normalizer=log_normalizer)


def _is_traced_by_row(log_weight: LogWeight) -> bool:
    # The result of an outermost call has no axis other than the row axis.
    return isinstance(log_weight, Node) and log_weight.is_traced and bool(log_weight.axes)


def _vectorize_log_weights(log_weights: Sequence[LogWeight], padding: int) -> Node | None:
    """Return `log_weights` and `padding` zero weights as a vector, or None if a plain stack is as fast."""
    if not any(map(_is_traced_by_row, log_weights)):
        return None
    shared_weights, row_weights = [], []
    # Options differ in their number of shared factors, because a prior weight of 1 is omitted.
    for factors in map(split_factors, log_weights):
        shared_weights.append(multiply_weights(factor for factor in factors if not get_axes(factor)))
        row_weights.append(to_node(multiply_weights(filter(get_axes, factors))))
    axis = get_current_graph().create_unique_axis("the options", len(log_weights) + padding)
    vectorized = _vectorize_nodes(row_weights + row_weights[:1] * padding, axis)
    if vectorized is None:
        return None
    shared_vector = stack_log_weights(shared_weights + [LOG_ZERO] * padding)
    return to_node(multiply_weights([flatten_axes(vectorized, (axis,)), shared_vector]))


def _vectorize_nodes(nodes: Sequence[Node], axis: Axis, max_depth: int = 8) -> Node | None:
    """Return the scalar `nodes` along `axis`, or None if that requires a stack of traced rows."""
    first = nodes[0]
    if all(node is first for node in nodes):
        return first
    if not any(map(_is_traced_by_row, nodes)):
        return unflatten_axes(stack(nodes), (axis,))
    signatures = {(node.op, node.aval, *[operand.aval for operand in node.inputs]) for node in nodes}
    if len(signatures) > 1 or not (first.op and first.op.is_pointwise and max_depth):
        return None
    inputs = []
    for operands in zip(*[node.inputs for node in nodes], strict=True):
        inputs.append(_vectorize_nodes(operands, axis, max_depth - 1))
        if inputs[-1] is None:
            return None
    return first.graph.apply_op(first.op, inputs, first.aval)
