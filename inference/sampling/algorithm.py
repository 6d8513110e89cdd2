"""The `InferenceAlgorithm` of `@infer(samples=...)`."""

from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import NoReturn

import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError
from ..distributions.finite_measure import ErrorEstimate
from ..distributions.measure import Measure
from ..enumeration.calls import ModelCall
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import Enumerator, ExecutionPolicy
from ..ir.node import Node, has_variables
from ..sum_product.log_weights import to_node
from .estimates import MISSING_VALUE_MESSAGE, REPLICATE_WEIGHTS, SampleApproximation
from .importance import sample_by_importance
from .mcmc import sample_by_mcmc
from .propagation import SamplingTracker
from .runner import ParticleRunner

_METHODS = {"importance": sample_by_importance, "mcmc": sample_by_mcmc}
_MAX_DISCRETE_COUNT = 100
_MAX_SAMPLES = 10**8


@dataclass(frozen=True)
class Sampler:
    sample_count: int
    method: str
    seed: int

    def __post_init__(self) -> None:
        for name, value, minimum, maximum in [
            ("samples", self.sample_count, 1, _MAX_SAMPLES),
            ("seed", self.seed, 0, 2**63 - 1),
        ]:
            if (
                not isinstance(value, Integral)
                or isinstance(value, bool)
                or not minimum <= int(value) <= maximum
            ):
                raise ModelError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}.")
        if self.method not in tuple(_METHODS):
            raise ModelError(f'method must be "importance" or "mcmc", not {self.method!r}.')

    def infer_measure(self, call: ModelCall, context: InferenceContext) -> Measure:
        if not context.prunes:
            return Enumerator(call, context).compute_measure()  # Samples cannot list all rejected values.
        tracker = context.get_extension(SamplingTracker)
        key = (
            context.state.key_builder.build_call_key(call.function, call.args, call.kwargs).canonical_key,
            self,
        )
        weights = (
            None if tracker.perturbation_index is None else REPLICATE_WEIGHTS[tracker.perturbation_index]
        )
        samples = None if weights is None else tracker.reusable_samples.get(key)
        if samples is None:
            runner = ParticleRunner(call, context, ExecutionPolicy())
            samples = _METHODS[self.method](runner, int(self.sample_count), int(self.seed))
            if call not in tracker.dependencies:
                tracker.reusable_samples[key] = samples
        draws, size = samples.draws, samples.effective_size
        if draws is None:
            return context.aggregate_executions([])
        measure = draws.compute_measure(weights)
        if size is None:
            return replace(measure, compute_full_support=context.defer_full_support(call))
        if has_variables(size):
            raise ModelError(
                f"{call.format_call()} is sampled, so a caller cannot integrate it over a continuous or "
                "unbounded site. Give the caller samples= too, or put that site on a grid."
            )
        if isinstance(samples.is_reliable, Node):
            mask = jnp.where(samples.is_reliable, 0.0, np.nan)
            measure.log_scale, measure.log_normalizer = (
                to_node(term + mask) for term in (measure.log_scale, measure.log_normalizer)
            )
        elif not samples.is_reliable and weights is None:
            raise ModelError(f"{call.format_call()}: {samples.error_message}")
        max_count = (
            min(len(draws.counts) / 4, _MAX_DISCRETE_COUNT) if samples.has_continuous_draws else np.inf
        )
        is_concrete = not (isinstance(size, Node) or draws.support.is_traced)
        perturb = cache(lambda: [*map(draws.compute_measure, REPLICATE_WEIGHTS)]) if is_concrete else None
        approximation = SampleApproximation(True, max_count, samples.has_evidence, perturb)
        measure.error_estimate = ErrorEstimate(effective_sample_size=size, approximation=approximation)
        measure.compute_full_support = _raise_missing_values
        return measure


def _raise_missing_values() -> NoReturn:
    raise ModelError(MISSING_VALUE_MESSAGE)
