"""Passes the error of an inexact nested call to its callers, and reports it on the outermost result.

The mass that a call truncates also counts as truncated in each execution that uses its result.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import log
from typing import NamedTuple

import jax.numpy as jnp

from ..distributions.finite_measure import ErrorEstimate
from ..distributions.measure import Measure
from ..ir.axes import Axes, has_row_axis
from ..ir.graph import Graph
from ..ir.indexing import flatten_axes, stack
from ..ir.node import Node
from ..sum_product.log_weights import (
    LOG_ZERO,
    LogWeight,
    invert_weight,
    multiply_weights,
    sum_weights,
    to_node,
)


class CallError(NamedTuple):
    numerical_error: Node | None
    """The largest error estimate that the call added to the graph."""
    truncated_log_prob: LogWeight | None
    """The log of the fraction of the call's mass that was truncated."""


NO_ERROR = CallError(None, None)


class ErrorTracker:
    def __init__(self, graph: Graph) -> None:
        self.truncated_site_name = ""
        """The site of the latest truncation."""
        self.has_truncated = False
        """Whether any execution was truncated. Unlike `truncated_site_name`, it is never reset."""
        self.precomputed_estimates: dict[Measure, ErrorEstimate] = {}
        """The estimates of the inexact results from outside this graph that any call has read."""
        self._graph = graph
        self._truncated_log_probs: dict[Measure, LogWeight] = {}

    def mark_truncated_site(self, site_name: str) -> None:
        self.truncated_site_name, self.has_truncated = site_name, True

    def record_truncation(self, measure: Measure, log_masses: Sequence[LogWeight]) -> None:
        log_mass = sum_weights(log_masses)
        log_total = sum_weights([log_mass, measure.log_normalizer])
        self._truncated_log_probs[measure] = multiply_weights([log_mass, invert_weight(log_total)])

    def collect_error(self, measure: Measure, start_index: int) -> CallError:
        """Return the error of a finished call, which added the graph's estimates from `start_index` on."""
        estimates = self._graph.error_estimates[start_index:]
        truncated_log_prob = self._truncated_log_probs.pop(measure, None) if self.has_truncated else None
        if not estimates:
            return NO_ERROR if truncated_log_prob is None else CallError(None, truncated_log_prob)
        del self._graph.error_estimates[start_index:]
        row_axes = {estimate.axes[0] for estimate in estimates if has_row_axis(estimate.axes)}
        return CallError(reduce_errors(estimates, tuple(row_axes)), truncated_log_prob)

    def attach_error_estimate(self, measure: Measure, error: CallError) -> Measure:
        """Return the result of an outermost call with its `error_estimate`."""
        numerical_error, truncated_log_prob = error
        tolerance = self._graph.options.tolerance
        log_prob = to_node(LOG_ZERO if truncated_log_prob is None else truncated_log_prob)
        min_log_prob = to_node(log_prob - log(tolerance)) if self.truncated_site_name else None
        total_error = to_node((0.0 if numerical_error is None else numerical_error) + jnp.exp(log_prob))
        estimate = measure.error_estimate or ErrorEstimate()
        estimate = replace(estimate, error=total_error, min_log_prob=min_log_prob, tolerance=tolerance)
        return replace(measure, error_estimate=estimate)

    def add_precomputed_errors(self, measure: Measure) -> Measure:
        """Add the largest error of the precomputed inputs, which no deeper truncation could reduce."""
        if not self.precomputed_estimates:
            return measure
        errors = [to_node(to_node(estimate.error).max()) for estimate in self.precomputed_estimates.values()]
        estimate = measure.error_estimate or ErrorEstimate(tolerance=self._graph.options.tolerance)
        error = to_node(estimate.error + reduce_errors(errors, ()))
        return replace(measure, error_estimate=replace(estimate, error=error))


def reduce_errors(errors: Sequence[Node], axes: Axes) -> Node:
    """Return the maximum of `errors` at each position along `axes`."""
    maxima = []
    for error in {error.id: error for error in errors}.values():
        inner_axes = tuple(axis for axis in error.axes if axis not in axes)
        maxima.append(to_node(flatten_axes(error, inner_axes).max()) if inner_axes else error)
    if len(maxima) > 1:
        return to_node(stack(maxima).max())
    return maxima[0] if maxima else to_node(0.0)
