"""The standard error of a sampled result, and the queries that such a result refuses.

The result is recomputed with its replicates reweighted by each row of a Hadamard matrix, which is Fay's
balanced repeated replication. The spread of those results estimates the error of any function of the samples.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax.core import eval_context

from ..compiler.evaluation import call_in_graph
from ..diagnostics.errors import ModelError
from ..distributions.choice import wrap_measure
from ..distributions.finite_measure import Approximation, FiniteMeasure
from ..distributions.introspection import find_captured_nodes
from ..distributions.measure import Measure, build_measure
from ..distributions.values import KeyPath, iterate_leaves
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.node import Node, get_axes
from ..sum_product.log_weights import LOG_ZERO, LogWeight, to_log_weight, to_node
from .draws import REPLICATE_COUNT
from .gradients import check_continuity, make_gradient_error

_PERTURBATION = 0.9
"""It is below 1, so that no value loses all its weight."""
_STUDENT_FACTOR = ((REPLICATE_COUNT - 1) / (REPLICATE_COUNT - 3)) ** 0.5
"""The standard deviation of Student's t, which allows for the noise in a spread of few replicates."""
_INDICES = np.arange(REPLICATE_COUNT)
REPLICATE_WEIGHTS = 1 + _PERTURBATION * (-1.0) ** np.bitwise_count(_INDICES[1:, None] & _INDICES)
MISSING_VALUE_MESSAGE = (
    "A sampled result has no probability for a value that was never drawn, since it may be merely rare. "
    "Increase samples, make that model exact, or list all values in with_lapse(rate, options=[...])."
)


@dataclass(frozen=True)
class SampleApproximation:
    """The `Approximation` of a result that is sampled, or that depends on a sampled result."""

    may_lack_values: bool = False
    max_discrete_count: float = np.inf
    """If the values may hold continuous draws: a field with more distinct floats than this is continuous."""
    has_evidence: bool = True
    compute_perturbed_measures: Callable[[], Sequence[Measure]] | None = None
    """Returns the result for each row of `REPLICATE_WEIGHTS`. None where the error is unknown."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        compute = self.compute_perturbed_measures
        return SampleApproximation, (
            self.may_lack_values,
            self.max_discrete_count,
            self.has_evidence,
            compute and partial(list, compute()),
        )

    def is_continuous(self, measure: Measure | FiniteMeasure) -> bool:
        if self.max_discrete_count == np.inf or not isinstance(measure, FiniteMeasure):
            return False
        if measure.support.is_traced:
            return True
        return any(
            grid.dtype.kind == "f" and len(grid) > self.max_discrete_count
            for grid in measure.support.leaf_grids.values()
        )

    def check_query(self, measure: Measure, query_name: str) -> None:
        if query_name == "log_evidence":
            if not self.has_evidence:
                raise ModelError('method="mcmc" does not estimate log_evidence. Use method="importance".')
        elif self.is_continuous(measure):
            raise ModelError(
                f"{query_name} needs a density, which continuous samples do not give. Use cdf(), icdf() or "
                "expectation(), select a discrete field with marginal(), or round the value."
            )

    def check_log_prob(self, measure: Measure, log_prob: LogWeight) -> LogWeight:
        self.check_query(measure, "log_prob")
        if not self.may_lack_values or (isinstance(log_prob, float) and log_prob > LOG_ZERO):
            return log_prob
        is_missing = to_node(log_prob == LOG_ZERO) * jnp.isfinite(to_node(_get_effective_size(measure)))
        if to_node(is_missing).is_traced and not isinstance(log_prob, float):
            return to_log_weight(jnp.where(is_missing, np.nan, log_prob))
        if to_node(is_missing).is_traced or to_node(is_missing).get_concrete_value().any():
            if get_axes(is_missing):
                # The value may belong to a position that the caller has rejected.
                raise ConcretizationRequired(get_axes(is_missing))
            raise ModelError(MISSING_VALUE_MESSAGE)
        return log_prob

    def check_gradient(self, measure: FiniteMeasure, outputs: object, is_vectorized: bool) -> None:
        if get_current_graph().is_eager or not self.is_continuous(measure):
            return
        check_continuity(find_captured_nodes(outputs), is_vectorized)
        if not is_vectorized and measure.support.is_traced:
            raise make_gradient_error("passes to Python code")  # A branch on a value leaves no node.

    def transform_approximation(self, transform: Callable[[Measure], Measure]) -> SampleApproximation:
        compute = self.compute_perturbed_measures
        if compute is None:
            return self
        transform_all = cache(lambda: [build_measure(partial(transform, measure)) for measure in compute()])
        return replace(self, compute_perturbed_measures=transform_all)

    def merge_approximation(self, other: Approximation) -> SampleApproximation:
        assert isinstance(other, SampleApproximation)
        max_count = min(self.max_discrete_count, other.max_discrete_count)
        return SampleApproximation(
            self.may_lack_values or other.may_lack_values, max_count, self.has_evidence and other.has_evidence
        )

    def compute_error(self, measure: Measure) -> float | np.ndarray:
        if self.compute_perturbed_measures is None:
            return np.nan
        with eval_context():
            others = self.compute_perturbed_measures()
            if isinstance(measure, FiniteMeasure) and not self.is_continuous(measure):
                errors = [_compute_spread(partial(_compute_aligned_probs, measure), measure, others)]
            else:
                leaves = (
                    item for template in measure.iterate_templates() for item in iterate_leaves(template)
                )
                paths = {
                    path for path, leaf in leaves if leaf is None or isinstance(leaf, (float, np.ndarray))
                }
                errors = [_compute_mean_error(path, measure, others) for path in paths]
            # The replicates may all miss an event whose probability is that of one effective sample.
            floor = np.broadcast_to(1 / np.asarray(_get_effective_size(measure)), measure.batch_shape)
        return np.max([floor, *[error.reshape(*measure.batch_shape, -1).max(-1) for error in errors]], 0)


def _get_effective_size(measure: Measure) -> object:
    return measure.error_estimate and measure.error_estimate.effective_sample_size


def _compute_spread(
    compute: Callable[[Measure], np.ndarray], measure: Measure, others: Sequence[Measure]
) -> np.ndarray:
    statistic = compute(measure)
    variance = sum((compute(other) - statistic) ** 2 for other in others) / len(others)
    return np.sqrt(variance) * _STUDENT_FACTOR / _PERTURBATION


def _compute_aligned_probs(reference: FiniteMeasure, measure: Measure) -> np.ndarray:
    table = measure.to_finite()
    aligned = (
        table if table.support is reference.support else build_measure(partial(table.reindex_like, reference))
    )
    return np.exp(np.asarray(call_in_graph(aligned.compute_column_log_probs)))


def _compute_mean_error(path: KeyPath, measure: Measure, others: Sequence[Measure]) -> np.ndarray:
    """Return the standard error of the mean of the leaf at `path`, in standard deviations."""

    def compute_moment(order: int, origin: np.ndarray | float, measure: Measure) -> np.ndarray:
        def get_power(value: object) -> object:
            leaf = dict(iterate_leaves(value)).get(path)
            number = 1.0 * leaf if isinstance(leaf, (int, float, np.ndarray, Node)) else 0.0
            return (number - origin) ** order

        return np.asarray(wrap_measure(measure).expectation(get_power))

    # Moments about 0 would cancel for values far from 0, such as timestamps.
    means = np.nan_to_num(compute_moment(1, 0.0, measure), posinf=0.0, neginf=0.0)
    origin = means.mean(tuple(range(len(measure.batch_shape))))
    second_moment = compute_moment(2, origin, measure)
    variance = second_moment - compute_moment(1, origin, measure) ** 2
    spread = _compute_spread(partial(compute_moment, 1, origin), measure, others)
    is_constant = variance <= 1e-14 * second_moment
    return np.where(is_constant, 0.0, spread / np.sqrt(np.where(is_constant, 1.0, variance)))
