"""Queries of a `Measure` that take its error estimate into account."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.evaluation import run_in_graph
from ..ir.graph import get_current_graph, is_recording
from ..sum_product.log_weights import LogWeight, to_log_weight
from .alignment import align_column, align_to_measure
from .finite_measure import ErrorEstimate, FiniteMeasure
from .measure import Measure, build_measure
from .values import is_varying


@dataclass
class PrecomputedInputs:
    """Per-graph state, through which the running model learns of the inexact results that it reads."""

    resolve_measure: Callable[[Measure], Measure] | None = None


def read_precomputed_measure(measure: Measure) -> Measure:
    """Report an inexact `measure` from outside the running model, and return the version that it must use."""
    resolve = get_current_graph().get_state(PrecomputedInputs).resolve_measure if is_recording() else None
    return resolve(measure) if resolve else measure


def check_query(measure: Measure, query_name: str) -> None:
    """Raise a `ModelError` if `measure` has no sound estimate of the `Choice` member `query_name`."""
    estimate = measure.error_estimate
    if estimate and estimate.approximation:
        estimate.approximation.check_query(measure, query_name)


def compute_error(measure: Measure) -> jax.Array:
    estimate = measure.error_estimate or ErrorEstimate()
    extra_error = estimate.approximation.compute_error(measure) if estimate.approximation else 0.0
    return jnp.broadcast_to(estimate.error + extra_error, measure.batch_shape)


def compute_log_prob(measure: Measure, value: object) -> LogWeight:
    """Return the log probability of aligned data, unless an approximation may have missed `value`."""
    log_prob, estimate = measure.log_prob(value), measure.error_estimate
    if estimate is None:
        return log_prob
    if estimate.approximation:
        log_prob = estimate.approximation.check_log_prob(measure, log_prob)
    return _mask_inaccurate_log_prob(log_prob, estimate)


def compute_prob(measure: Measure, value: object) -> float | jax.Array:
    """Return the probability of `value`. Unlike its log, 0 is a sound estimate for a missed value."""
    log_prob = measure.log_prob(align_column(measure, value))
    log_prob = _mask_inaccurate_log_prob(log_prob, measure.error_estimate)
    return math.exp(log_prob) if isinstance(log_prob, float) else jnp.exp(log_prob)


def _mask_inaccurate_log_prob(log_prob: LogWeight, estimate: ErrorEstimate | None) -> LogWeight:
    """Return `log_prob`, with NaN where truncation may have made it inaccurate."""
    if estimate is None or estimate.min_log_prob is None:
        return log_prob
    return to_log_weight(jnp.where(log_prob < estimate.min_log_prob, jnp.nan, log_prob))


@run_in_graph
def compute_kl_divergence(first: FiniteMeasure, second: FiniteMeasure) -> LogWeight:
    if second.rows and second.rows.index is not None:
        align_to_measure("The second Choice", second.rows.index.to_series(), first, reorder=False)
    divergence, estimate = first.compute_kl_divergence(second), second.error_estimate
    if estimate and estimate.approximation:
        return to_log_weight(-estimate.approximation.check_log_prob(second, to_log_weight(-divergence)))
    return divergence


def transform_measure(measure: Measure, transform: Callable[[Measure], Measure]) -> Measure:
    """Return `transform(measure)`, with the error estimate that follows from that of `measure`."""
    result = build_measure(lambda: transform(measure))
    estimate = result.error_estimate or measure.error_estimate
    if estimate and estimate.approximation:
        estimate = replace(estimate, approximation=estimate.approximation.transform_approximation(transform))
    return replace(result, error_estimate=estimate) if estimate else result


def find_converged_answer(answers: Iterator[tuple[jax.Array, ErrorEstimate | None]]) -> jax.Array:
    """Return the first of the `answers` at increasing depths that agrees with its predecessor."""
    answer, _ = next(answers)
    for new_answer, estimate in answers:
        has_converged = jnp.isclose(answer, new_answer, estimate.tolerance / 10 if estimate else np.inf, 0)
        answer = new_answer
        if is_varying(answer):
            return jnp.where(has_converged, answer, np.nan)
        if has_converged.all():
            break
    return answer
