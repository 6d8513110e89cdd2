"""Passes the error of a sampled result to the models that use it."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax.core import eval_context

from ..compiler.evaluation import evaluate_tree
from ..distributions.choice import Choice, get_arguments, get_measure
from ..distributions.finite_measure import ErrorEstimate, FiniteMeasure
from ..distributions.introspection import find_captured_nodes
from ..distributions.likelihoods import unwrap_distribution
from ..distributions.measure import Measure
from ..enumeration.calls import ModelCall
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import Enumerator
from ..enumeration.execution import Execution, Site
from ..enumeration.observers import Observer, ObserverGroup
from ..enumeration.protocols import MeasureFactory
from ..enumeration.results import ExecutionResult, Returned
from ..sum_product.log_weights import to_node
from .draws import SampleSet
from .estimates import REPLICATE_WEIGHTS, SampleApproximation


class SamplingTracker(Observer):
    """Marks the results that depend on sampled ones, and recomputes the outermost one to find its error."""

    def __init__(self, context: InferenceContext) -> None:
        self.context, context.postprocess_measure = context, self.attach_perturbed_measures
        context.observers.add_observer(self)
        self.dependencies: dict[ModelCall, ErrorEstimate] = {}
        """For each running call, the combined estimates of the sampled results that it has used."""
        self.reusable_samples: dict[Hashable, SampleSet] = {}
        """By call, the samples that depend on no others."""
        self.perturbation_index: int | None = None
        """While the outermost result is recomputed, the row of `REPLICATE_WEIGHTS` that applies."""
        self._perturbed_inputs: dict[Measure, list[Measure]] = {}
        """Each precomputed result that was read, with its perturbed versions if those are known."""
        self._sampled_sites: dict[Enumerator, list[tuple[Measure, bool]]] = {}
        """For each running execution, the sampled results that it chose from, and whether along an axis."""

    def resolve_precomputed_measure(self, measure: Measure) -> Measure:
        """Treat `measure` as the result of a nested call, and return it under the current perturbation."""
        self._record_use(measure)
        if measure not in self._perturbed_inputs:
            self._perturbed_inputs[measure] = _list_perturbed_measures(measure)
        index = self.perturbation_index
        return measure if index is None else self._perturbed_inputs[measure][index]

    def on_call_result(self, call: ModelCall, choice: Choice) -> None:
        self._record_use(get_measure(choice))

    def _record_use(self, measure: Measure) -> None:
        estimate = measure.error_estimate
        if estimate and estimate.approximation and self.context.call_stack:
            self._add_dependency(
                self.context.call_stack[-1].call, replace(estimate, approximation=SampleApproximation())
            )

    def on_site(self, site: Site, value: object, execution: Execution) -> None:
        choice = unwrap_distribution(site.distribution) if self.dependencies else None
        measure = get_measure(choice) if isinstance(choice, Choice) and not get_arguments(choice) else None
        estimate = measure.error_estimate if measure else None
        if measure and estimate and isinstance(estimate.approximation, SampleApproximation):
            is_vectorized = any(node.axes for node in find_captured_nodes(value))
            self._sampled_sites.setdefault(execution.enumerator, []).append((measure, is_vectorized))
            # The caller's values may now be incomplete or continuous too.
            approximation = replace(estimate.approximation, has_evidence=True)
            self._add_dependency(execution.enumerator.call, replace(estimate, approximation=approximation))

    def on_execution_start(self, enumerator: Enumerator) -> None:
        self._sampled_sites.pop(enumerator, None)

    def on_execution_end(self, result: ExecutionResult, enumerator: Enumerator) -> None:
        for measure, is_vectorized in self._sampled_sites.pop(enumerator, ()):
            if type(result) is Returned and isinstance(measure, FiniteMeasure):
                measure.check_gradient([result.varying_leaves, result.log_factors], is_vectorized)

    def _add_dependency(self, call: ModelCall, estimate: ErrorEstimate) -> None:
        previous = self.dependencies.get(call, estimate)
        assert previous.approximation and estimate.approximation
        sizes = [previous.effective_sample_size, estimate.effective_sample_size]
        plain_sizes = [size for size in sizes if isinstance(size, float)]
        size = (
            min(plain_sizes)
            if len(plain_sizes) == 2
            else jnp.minimum(*[to_node(size).min() for size in sizes])
        )
        approximation = previous.approximation.merge_approximation(estimate.approximation)
        self.dependencies[call] = ErrorEstimate(effective_sample_size=size, approximation=approximation)

    def on_call_end(self, call: ModelCall, measure: Measure | None) -> None:
        if call in self.dependencies and measure and measure.error_estimate:
            self._add_dependency(call, measure.error_estimate)
        estimate = self.dependencies.pop(call, None)
        if measure and estimate:
            measure.error_estimate = estimate

    def attach_perturbed_measures(self, measure: Measure, compute: MeasureFactory) -> Measure:
        context, estimate = self.context, measure.error_estimate
        approximation = estimate and estimate.approximation
        if not (estimate and isinstance(approximation, SampleApproximation) and context.graph.is_eager):
            return measure
        if approximation.compute_perturbed_measures or not all(self._perturbed_inputs.values()):
            return measure
        # The first computation has shown that the limits are met, and the reports describe only that one.
        observers, context.observers, measures = context.observers, ObserverGroup([self]), []
        try:
            for self.perturbation_index in range(len(REPLICATE_WEIGHTS)):
                context.cache.clear_entries()
                perturbed_measure = replace(compute(context), error_estimate=None, compute_full_support=None)
                measures.append(evaluate_tree(perturbed_measure, context.graph))
        finally:
            context.observers, self.perturbation_index = observers, None
            context.cache.clear_entries()
        approximation = replace(approximation, compute_perturbed_measures=partial(list, measures))
        return replace(measure, error_estimate=replace(estimate, approximation=approximation))


def _list_perturbed_measures(measure: Measure) -> list[Measure]:
    """Return `measure` under each row of `REPLICATE_WEIGHTS`, or an empty list if its error is unknown."""
    estimate = measure.error_estimate
    assert estimate and isinstance(estimate.approximation, SampleApproximation)
    compute, compute_full = estimate.approximation.compute_perturbed_measures, measure.compute_full_support
    with eval_context():
        others = compute() if compute else []
    return [replace(other, error_estimate=estimate, compute_full_support=compute_full) for other in others]
