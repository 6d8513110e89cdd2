"""The state that all model calls under one outermost call share."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from jax.core import Tracer
from numpyro.primitives import Messenger

from .._compat import (
    patch_array_indexing,
    patch_masked_observe,
    use_direct_dispatch,
    use_lightweight_constructors,
)
from ..compiler.evaluation import ErrorPolicy
from ..diagnostics.errors import LimitError
from ..diagnostics.source_locations import get_model_traceback
from ..distributions.choice import Choice, get_measure
from ..distributions.measure import Measure
from ..distributions.queries import PrecomputedInputs
from ..ir.graph import Graph, get_current_graph, use_axis_compressor, use_value_resolver
from ..ir.node import Node
from ..ir.operators import wrap_getitem
from ..ir.user_code import running_code
from ..memoization.snapshots import Snapshot
from .aggregation import aggregate_executions
from .call_cache import CallCache
from .calls import ModelCall, ModelCode
from .choice_points import EnumerationMode, FallbackState
from .counters import CallCounter, ExecutionCounter
from .enumerator import Enumerator
from .error_propagation import ErrorTracker
from .interception import SiteInterceptor, sample_with_obs_mask
from .observers import ObserverGroup
from .progress import ProgressDisplay
from .protocols import Eliminator, Extensions, MeasureFactory
from .results import Failed, Rejected, Returned
from .rollback import StateTracker
from .sites import introduce_auxiliary_variable
from .size_estimates import SizeEstimator

_MIN_GC_THRESHOLD = 100_000
_PYTHON_SCALAR_ERRORS = (ArithmeticError, AttributeError, TypeError, DeprecationWarning)
"""The exceptions that array code raises when it receives Python numbers."""
_current_context: ContextVar[InferenceContext | None] = ContextVar("inference_context", default=None)


class InferenceContext:
    """The shared state of one outermost call, with the lifetime of its graph."""

    def __init__(self, graph: Graph, extensions: Extensions) -> None:
        self.graph, self.extensions = graph, extensions
        self.call_stack: list[Enumerator] = []
        self.cache = CallCache(self)
        self.state = StateTracker(self.call_stack, self.cache.clear_entries)
        self.fallback = FallbackState(graph)
        self.errors = ErrorTracker(graph)
        self.postprocess_measure: Callable[[Measure, MeasureFactory], Measure] | None = None
        """If set by an algorithm, it receives the outermost result and the function that recomputes it."""
        self.prunes = True
        """False while the full support of a result is computed."""
        self.unbounded_models: set[ModelCode] = set()
        """The models for which exhaustive enumeration does not terminate."""
        self.deferred_error: Exception | None = None
        """The error of the latest `Failed` execution."""
        self.inner_context_count = 0
        """The number of contexts that models opened by calling others within a JAX transformation."""
        self.progress = ProgressDisplay(self.call_stack, self.state)
        self.execution_counter = ExecutionCounter(self.call_stack, self.progress)
        size_estimator = SizeEstimator(self.call_stack, self.execution_counter)
        self.observers = ObserverGroup([CallCounter(self.call_stack), size_estimator, self.execution_counter])
        self._extension_states: dict[object, object] = {}
        graph.get_state(PrecomputedInputs).resolve_measure = self._resolve_precomputed_measure
        graph.exit_stack.enter_context(self._install_hooks())

    @contextmanager
    def _install_hooks(self) -> Iterator[None]:
        outer_context, thresholds = _current_context.get(), gc.get_threshold()
        if outer_context:
            outer_context.inner_context_count += 1
        self.graph.get_state(ErrorPolicy).defer_errors = True
        token = _current_context.set(self)
        # Cached results accumulate, and scanning them for garbage would take a third of the time.
        gc.set_threshold(thresholds[0] and max(thresholds[0], _MIN_GC_THRESHOLD))
        try:
            with (
                Messenger(),  # On exit it removes any handler that an interrupt left on NumPyro's stack.
                use_value_resolver(self),
                use_axis_compressor(self),
                use_lightweight_constructors(),
                use_direct_dispatch(SiteInterceptor),
                patch_array_indexing(wrap_getitem),
                patch_masked_observe(sample_with_obs_mask),
            ):
                yield
        finally:
            # The context is in reference cycles, so release the large parts without a garbage collection.
            self.cache.clear_entries()
            self._extension_states.clear()
            self.observers = ObserverGroup()
            self.progress.close_bar()
            gc.set_threshold(*thresholds)
            _current_context.reset(token)

    def get_extension[T](self, create: Callable[[InferenceContext], T]) -> T:
        """Return `create(self)`, which is called only on first use."""
        if create not in self._extension_states:
            self._extension_states[create] = create(self)
        return cast(T, self._extension_states[create])

    def _resolve_precomputed_measure(self, measure: Measure) -> Measure:
        """Record the error of the input `measure`, and return the version that the model must use."""
        estimate = measure.error_estimate
        if not (self.call_stack and estimate):
            return measure
        self.errors.precomputed_estimates[measure] = estimate
        return self.extensions.resolve_sampled_measure(measure, self) if estimate.approximation else measure

    @cached_property
    def eliminator(self) -> Eliminator:
        return self.extensions.load_eliminator()

    @property
    def allows_labels(self) -> bool:
        """Whether no code that the model can reach could distinguish a vectorized label from its value."""
        return not (self.fallback.minimum_mode or self.state.environment.search.summary.label_tests)

    def call_model(self, call: ModelCall) -> Choice:
        """Return the distribution of the call's return value."""
        was_user, running_code.is_user = running_code.is_user, False
        try:
            choice = self.cache.infer_choice(call)
            observers = self.call_stack[-1].observers if self.call_stack else self.observers
            for notify in observers.on_call_result:
                notify(call, choice)
            return choice
        finally:
            running_code.is_user = was_user

    def run_query(
        self, roots: Sequence[object], compute: MeasureFactory, transient_roots: Sequence[object] = ()
    ) -> Measure:
        """Return `compute(self)`, with rollback of all that `roots` can reach, and truncation refined.

        Of the `transient_roots`, which belong to one call each, only the code is inspected.
        """
        if self.call_stack:
            return compute(self)
        self.state.add_roots(roots, transient_roots)
        type_test = self.state.environment.summary.type_test
        if type_test and type_test.needs_python_values:
            self.fallback.minimum_mode = EnumerationMode.PYTHON_SCALARS
        elif type_test:
            self.fallback.minimum_mode = EnumerationMode.NUMPY_SCALARS
        try:
            return self.state.compute_until_consistent(lambda: self._compute_refined_measure(compute))
        except Exception as error:
            is_scalar_error = isinstance(error.__cause__ or error, _PYTHON_SCALAR_ERRORS)
            if type_test and (
                isinstance(error, LimitError) or (type_test.needs_python_values and is_scalar_error)
            ):
                note = f"Arrays give one plain value at a time, for the type test at {type_test.location}"
                get_model_traceback(error).append(note)
            raise

    def _compute_refined_measure(self, compute: MeasureFactory) -> Measure:
        measure = compute(self)
        if self.errors.truncated_site_name:
            measure = self.extensions.load_refiner(self).refine_until_converged(measure, compute)
        if self.postprocess_measure:
            measure = self.postprocess_measure(measure, compute)
        return self.errors.add_precomputed_errors(measure)

    def aggregate_executions(self, results: Sequence[Returned | Rejected | Failed]) -> Measure:
        """Return the normalized measure of `results`. If all of them failed, raise the first error."""
        returned = [result for result in results if type(result) is Returned]
        failure_log_weights = []
        if len(returned) < len(results):
            others = [result for result in results if not isinstance(result, Returned)]
            errors = [result.error for result in others if isinstance(result, Failed)]
            if errors and not returned:
                raise errors[0]
            failure_log_weights = [result.log_weight for result in others if result.log_weight is not None]
        aggregate = self.eliminator.aggregate_executions if self.graph.has_variables else aggregate_executions
        return aggregate(returned, failure_log_weights, not self.state.environment.may_use_lapses)

    def defer_full_support(self, call: ModelCall) -> Callable[[], Measure]:
        """Return a function that repeats `call` in the current state, without pruning."""
        return self.defer_without_pruning(
            lambda context: get_measure(context.cache.infer_choice(replace(call, snapshots=()))),
            [call.function],
            call.snapshots,
        )

    def defer_without_pruning(
        self,
        compute: MeasureFactory,
        roots: Sequence[object],
        snapshots: Sequence[Snapshot],
        transient_roots: Sequence[object] = (),
    ) -> Callable[[], Measure]:
        """Return a function that runs the query later, on any graph, from the current state."""
        saved_state, extensions = self.state.capture_state(snapshots), self.extensions

        def compute_full_support() -> Measure:
            context = get_or_create_context(extensions)
            with context.state.use_saved_state(saved_state):
                return context.run_query(
                    roots, lambda _: context.compute_without_pruning(compute), transient_roots
                )

        return compute_full_support

    def compute_without_pruning(self, compute: MeasureFactory) -> Measure:
        """Return `compute(self)`, including the values that rejected executions would return."""
        pruned_before, self.prunes = self.prunes, False
        try:
            return compute(self)
        finally:
            self.prunes = pruned_before

    def lift_tracer(self, value: object) -> object:
        """Return a node for an outer transformation's tracer, because arithmetic on nodes is faster."""
        return self.graph.lift_value(value) if isinstance(value, Tracer) else value

    def resolve_value[T](self, node: Node, convert: Callable[[Any], T], /) -> T:
        execution = self.call_stack[-1].execution if self.call_stack else None
        return self.eliminator.resolve_value(node, convert, execution)

    def compress_axes(self, node: Node, /) -> Node:
        return introduce_auxiliary_variable(node, self.call_stack[-1].execution) if self.call_stack else node


def find_current_context() -> InferenceContext | None:
    """Return the context of the graph that is recording, if it has one."""
    context = _current_context.get()
    return context if context and context.graph is get_current_graph() else None


def get_or_create_context(extensions: Extensions) -> InferenceContext:
    return find_current_context() or InferenceContext(get_current_graph(), extensions)
