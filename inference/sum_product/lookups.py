"""Replaces an axis by a lookup of the few positions at which a factor is nonzero.

A transition matrix has an entry for each pair of states, but each state has few successors.
"""

from typing import NamedTuple

import numpy as np

from ..ir.axes import Axes, Axis
from ..ir.graph import get_current_graph
from ..ir.indexing import flatten_axes, take
from ..ir.node import Node
from ..ir.ops import ALIAS
from .log_weights import LOG_INDICATOR, LOG_ZERO, LogWeight, to_log_weight

_MAX_REORDERED_DEPTH = 32
_MAX_DENSITY = 1 / 8


class AxisLookup(NamedTuple):
    """Selects the positions `indices` along `source_axis`."""

    source_axis: Axis
    indices: Node
    axes: Axes = ()
    """The new axis of `indices`, if several positions are selected."""

    def apply_to_weight(self, log_weight: LogWeight) -> LogWeight:
        return to_log_weight(self.apply_to_node(log_weight)) if type(log_weight) is Node else log_weight

    def apply_to_node(self, node: Node) -> Node:
        return self._take_positions(node, {}, 0)

    def _take_positions(self, node: Node, results: dict[int, Node], depth: int) -> Node:
        """Apply a pending pointwise operation after the lookup, so that it computes no other position."""
        if self.source_axis not in node.axes or node.id in results:
            return results.get(node.id, node)
        op, inputs = node.op, node.inputs
        is_pending = node.canonical_node.data is None and not set(self.indices.axes).isdisjoint(node.axes)
        is_pointwise = op and (inputs[0].axes == node.axes if op is ALIAS else op.is_pointwise)
        if op and is_pending and is_pointwise and not op.is_lazy and depth < _MAX_REORDERED_DEPTH:
            operands = [self._take_positions(operand, results, depth + 1) for operand in inputs]
            results[node.id] = get_current_graph().apply_op(op, operands, node.aval)
        else:
            results[node.id] = take(flatten_axes(node, (self.source_axis,)), self.indices)
        return results[node.id]


class _NonzeroIndices(dict[tuple[int, int], np.ndarray | None]):
    """The results of `_find_nonzero_indices`, by the id of a canonical node and the index of an axis."""


def find_sparse_lookup(log_factor: Node, axis: Axis) -> AxisLookup | None:
    """Return a lookup of all positions on `axis` where `log_factor` is nonzero, or None if they are many.

    The lookup varies with the factor's other axes. Where fewer positions are nonzero, it adds zero ones.
    """
    graph, is_indicator = get_current_graph(), log_factor.op is LOG_INDICATOR
    if log_factor.is_traced or (log_factor.op and log_factor.op.is_lazy) or axis not in log_factor.axes:
        return None
    size, tuning = log_factor.element_count, graph.tuning
    if size < tuning.min_sparse_elements or (size > tuning.max_sparse_elements and not is_indicator):
        return None
    dim = log_factor.axes.index(axis)
    cache, key = graph.get_state(_NonzeroIndices), (log_factor.canonical_node.id, dim)
    if key not in cache:
        # A mask needs an eighth of the memory of its log weights.
        data = (log_factor.inputs[0] if is_indicator else log_factor).canonical_node.get_concrete_value()
        cache[key] = _find_nonzero_indices(np.moveaxis(data == (0 if is_indicator else LOG_ZERO), dim, -1))
    indices, other_axes = cache[key], log_factor.axes[:dim] + log_factor.axes[dim + 1 :]
    if indices is None:
        return None
    if indices.shape[-1] == 1:
        return AxisLookup(axis, graph.make_constant(indices[..., 0], other_axes))
    new_axis = Axis(axis.level, indices.shape[-1])
    graph.display_names[new_axis] = graph.display_names[axis]
    return AxisLookup(axis, graph.make_constant(indices, (*other_axes, new_axis)), (new_axis,))


def _find_nonzero_indices(is_zero: np.ndarray) -> np.ndarray | None:
    max_count = max(is_zero.shape[-1] - np.count_nonzero(is_zero, -1).min(), 1)
    if max_count > max(_MAX_DENSITY * is_zero.shape[-1], 1):
        return None
    if max_count == 1:
        return is_zero.argmin(-1, keepdims=True)
    return np.argsort(is_zero, -1, kind="stable")[..., :max_count].copy()
