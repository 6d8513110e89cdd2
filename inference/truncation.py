"""Iterative deepening, for models with an unbounded loop or recursion.

Executions are truncated at a maximum depth, and the outermost call is repeated with greater depths until the
truncated mass is negligible. The remaining factors of a truncated execution are unknown, so the
results at two successive depths must also agree.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from .diagnostics.errors import SAMPLING_ADVICE, LimitError, limits
from .distributions.choice import Choice, wrap_measure
from .distributions.finite_measure import FiniteMeasure
from .distributions.measure import Measure
from .enumeration.calls import ModelCall
from .enumeration.context import InferenceContext, get_or_create_context
from .enumeration.enumerator import Enumerator, ExecutionPolicy
from .enumeration.observers import Observer
from .enumeration.protocols import MeasureFactory
from .ir.graph import is_recording
from .memoization.snapshots import use_snapshots
from .sum_product.log_weights import LOG_ZERO, to_node

_INITIAL_DEPTH = 8
_CHOICE_BUDGET_FACTOR = 400
"""The maximum total number of choices at one depth, as a multiple of `limits.choices`."""
_ESTIMATE_MARGIN = 10
_MAX_TRACED_CHOICES = 6_000
_MAX_TRACED_DEPTH = 100


class IterativeDeepening(Observer):
    """An `InferenceAlgorithm` for the unbounded calls of one context, and the `Refiner` of its result."""

    def __init__(self, context: InferenceContext) -> None:
        self.context = context
        context.observers.add_observer(self)
        self.max_depth = _INITIAL_DEPTH
        """The maximum number of choice points in an execution, and of enumerated values of a count."""
        self._is_budget_exhausted = False
        """Whether the number of choices predicted for the next depth exceeds the budget."""

    def infer_measure(self, call: ModelCall, context: InferenceContext) -> Measure:
        return Enumerator(call, context, ExecutionPolicy(max_depth=self.max_depth)).compute_measure()

    def refine_until_converged(self, measure: Measure, compute: MeasureFactory) -> Measure:
        context = self.context
        errors, counter = context.errors, context.execution_counter
        tolerance, choice_count = context.graph.options.tolerance, counter.choice_count
        while errors.truncated_site_name:
            self.max_depth = self.max_depth * 3 // 2
            errors.truncated_site_name, counter.choice_count = "", 0
            context.cache.clear_entries()
            previous_measure, measure = measure, compute(context)
            if not errors.truncated_site_name or measure.error_estimate is None:
                break
            error = to_node(measure.error_estimate.error + _compute_distance(previous_measure, measure))
            measure.error_estimate = replace(measure.error_estimate, error=error)
            predicted_choice_count = counter.choice_count**2.5 / max(choice_count, 1) ** 1.5
            choice_count = counter.choice_count
            self._is_budget_exhausted = predicted_choice_count > _CHOICE_BUDGET_FACTOR * limits.choices
            if error.is_traced:
                if self.max_depth > _MAX_TRACED_DEPTH or predicted_choice_count > _MAX_TRACED_CHOICES:
                    return _mask_inaccurate_rows(measure, error > tolerance)
            elif not (error.get_concrete_value() > tolerance / 10).any():
                break
            if self._is_budget_exhausted:
                raise self._make_convergence_error()
        return measure

    def create_continuation(
        self, compute: MeasureFactory, evaluate: Callable[[MeasureFactory], Choice]
    ) -> Callable[[], Choice]:
        snapshots, extensions = self.context.state.environment.snapshots, self.context.extensions
        depth, error = self.max_depth, self._make_convergence_error() if self._is_budget_exhausted else None

        def recompute_measure(context: InferenceContext) -> Measure:
            with use_snapshots(snapshots):
                return compute(context)

        def recompute_from_depth(context: InferenceContext) -> Measure:
            deepening = get_deepening(context)
            deepening.max_depth = max(deepening.max_depth, depth)
            return recompute_measure(context)

        evaluate_deeper_query = cache(lambda: evaluate(recompute_from_depth))

        def refine_choice() -> Choice:
            if is_recording():
                # Within another model, that model's depth applies.
                return wrap_measure(recompute_measure(get_or_create_context(extensions)))
            if error:
                raise error
            return evaluate_deeper_query()

        return refine_choice

    def on_size_estimate(self, execution_count: float, enumerator: Enumerator) -> None:
        choice_count = execution_count * len(enumerator.choice_points)
        is_truncating = enumerator.policy.max_depth and self.context.errors.truncated_site_name
        if is_truncating and choice_count > _ESTIMATE_MARGIN * _CHOICE_BUDGET_FACTOR * limits.choices:
            raise self._make_convergence_error()

    def _make_convergence_error(self) -> LimitError:
        return LimitError(
            f"Truncation at site {self.context.errors.truncated_site_name!r} did not converge: executions of "
            f"over {self.max_depth:,} choices still matter. Perhaps the value or the condition is "
            "impossible. Otherwise give the loop or recursion a maximum length, or sample a count, as from "
            "Geometric or Poisson, and use it only in arithmetic. "
            f"{SAMPLING_ADVICE} To continue anyway, increase gricean.inference.limits.choices."
        )


def get_deepening(context: InferenceContext) -> IterativeDeepening:
    return context.get_extension(IterativeDeepening)


def get_max_depth(call: ModelCall, context: InferenceContext) -> int | None:
    """Return the depth at which the executions of `call` are truncated, or None if they are bounded."""
    return get_deepening(context).max_depth if call.code in context.unbounded_models else None


def _compute_distance(previous: Measure, current: Measure) -> jax.Array:
    """Return the largest change in the log normalizer or in a probability."""
    log_normalizer = to_node(current.log_normalizer)
    change = abs(to_node(previous.log_normalizer) - log_normalizer)
    distance = jnp.where(log_normalizer == LOG_ZERO, 0.0, change)
    if isinstance(previous, FiniteMeasure) and isinstance(current, FiniteMeasure) and previous.support.size:
        previous_probs = jnp.exp(previous.reindex_like(current).compute_log_probs())
        distance = jnp.maximum(distance, abs(previous_probs - jnp.exp(current.compute_log_probs())).max(-1))
    return distance


def _mask_inaccurate_rows(measure: Measure, is_inaccurate: jax.Array) -> Measure:
    """Return `measure` with NaN in the rows where `is_inaccurate` is true."""
    mask = jnp.where(is_inaccurate, np.nan, 0.0)
    if isinstance(measure, FiniteMeasure):
        measure = measure.normalize_weights()
        measure = replace(measure, log_weights=to_node(to_node(measure.log_weights) + mask[..., None]))
    return replace(measure, log_normalizer=to_node(measure.log_normalizer + mask))
