"""Exact inference by running a function once for each combination of its choices.

Each execution replays the choices of the previous one, except that the last choice point with options left
takes its next option. A site over an array takes all its values in one execution, as a node with its own
axis, which is summed out when the execution ends. If Python needs a concrete value of such a node, the
enumerator backtracks to that site and enumerates it sequentially.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..diagnostics.errors import LimitError
from ..distributions.measure import Measure
from ..ir.graph import ConcretizationRequired
from ..memoization.function_caches import HiddenSiteCheck
from ..sum_product.log_weights import LogWeight, multiply_weights
from .calls import ModelCall
from .choice_points import ChoicePoint, EnumerationMode
from .execution import Execution
from .interception import SiteInterceptor
from .observers import ObserverGroup
from .protocols import SiteHandler
from .results import ExecutionResult, Failed, NeedsConcreteValues, Rejected, Returned, Truncated
from .runner import run_execution
from .sparse_results import aggregate_sparse_results

if TYPE_CHECKING:
    from .context import InferenceContext

type OptionSelector = Callable[[ChoicePoint, Execution], int]
"""Returns the index of the option that a new choice point takes first."""


class UnboundedRecursionError(LimitError):
    """The executions of a model have no maximum length, and the enumerator has no `max_depth`."""

    def __init__(self, call: ModelCall) -> None:
        super().__init__(f"The executions of {call.name}() are unbounded. Bound its loop or recursion.")


@dataclass(frozen=True, slots=True)
class ExecutionPolicy:
    """How one enumerator runs its own function. It does not apply to nested calls."""

    select_option: OptionSelector | None = None
    max_depth: int | None = None
    """Executions are truncated when they reach more choice points than this."""
    minimum_mode: EnumerationMode = EnumerationMode.PARALLEL
    prunes: bool = True
    """Whether an execution ends as soon as it has probability 0."""
    validates_weights: bool = True
    """Whether a log weight of NaN or +inf is an error."""
    allows_fallback: bool = True
    """If false, a request for concrete values is raised, and no site changes its mode."""
    site_handlers: Sequence[SiteHandler] = ()
    """They are offered each latent site, even a finite one, before the kernel and the context's handlers."""
    observers: ObserverGroup | None = None
    """If set, they replace the context's observers."""


_DEFAULT_POLICY = ExecutionPolicy()


class Enumerator:
    """Depth-first search over the executions of one call. While it runs, it is on `context.call_stack`."""

    execution: Execution
    """The current or latest execution."""

    def __init__(
        self, call: ModelCall, context: "InferenceContext", policy: ExecutionPolicy = _DEFAULT_POLICY
    ) -> None:
        self.call, self.context, self.policy, self.graph = call, context, policy, context.graph
        self.code = call.code
        self.observers = policy.observers or context.observers
        self.prunes = policy.prunes and context.prunes
        self.level = context.graph.level
        """The number of axes that callers have open."""
        environment, caches = context.state.environment, context.state.function_caches
        current_snapshots = [snapshot.refresh_state() for snapshot in environment.mutable_snapshots]
        self.snapshots = current_snapshots + environment.select_mutable_snapshots(call.snapshots)
        """The state from which every execution starts."""
        self.hidden_site_check = HiddenSiteCheck(list(caches.values())) if caches else None
        self.choice_points: list[ChoicePoint] = []
        self.results: list[Returned | Rejected | Failed] = []
        """The results that contribute to the normalizer."""
        self.truncated_log_masses: list[LogWeight] = []
        self.execution_count = 0
        self.has_pruned = False
        """Whether values of rejected or truncated executions may be missing from `results`."""

    def compute_measure(self) -> Measure:
        """Enumerate all executions, and return the distribution of their return values."""
        with SiteInterceptor(self):
            self._enumerate_executions()
            aggregate = self.context.aggregate_executions
            measure = aggregate_sparse_results(self) if self.level else aggregate(self.results)
        del self.execution  # The reference cycle would keep `results` until a garbage collection.
        if self.has_pruned:
            measure.compute_full_support = self.context.defer_full_support(self.call)
        if self.truncated_log_masses:
            self.context.errors.record_truncation(measure, self.truncated_log_masses)
        return measure

    def enumerate_executions(self) -> list[Returned | Rejected | Failed]:
        with SiteInterceptor(self):
            self._enumerate_executions()
        return self.results

    def sample_execution(self) -> ExecutionResult:
        """Run one new execution, whose options come from `policy.select_option`."""
        self.choice_points, self.results = [], []
        with SiteInterceptor(self):
            return self._complete_execution()

    def run_probe(self, policy: ExecutionPolicy) -> list[ChoicePoint]:
        """Between two executions, run one that no observer sees, and return its choice points."""
        self.graph.level = self.level
        probe = Enumerator(self.call, self.context, replace(policy, observers=ObserverGroup()))
        self.context.call_stack.pop()
        try:
            probe.sample_execution()
        finally:
            self.context.call_stack.append(self)
        return probe.choice_points

    def record_truncation(self, log_fraction: LogWeight = 0.0) -> None:
        """Count a fraction of the current execution's mass as missing from the result."""
        execution = self.execution
        log_mass = multiply_weights([execution.log_weight, execution.compute_log_mass(log_fraction)])
        self.truncated_log_masses.append(log_mass)

    def _enumerate_executions(self) -> None:
        self._complete_execution()
        while self._select_next_execution():
            self._complete_execution()

    def _complete_execution(self) -> ExecutionResult:
        """Run the execution that `choice_points` select, and repeat it after each fallback."""
        while True:
            for notify in self.observers.on_execution_start:
                notify(self)
            self.graph.level, self.execution = self.level, Execution(self)
            result = run_execution(self.execution)
            if type(result) is NeedsConcreteValues:
                result = self._fall_back_to_sequential(result)
                if result is None:
                    continue
            elif type(result) is Truncated and not self.policy.max_depth:
                raise UnboundedRecursionError(self.call)
            if type(result) is Truncated or (type(result) is Rejected and self.prunes):
                self.has_pruned = True
            if type(result) is Truncated:
                self.context.errors.mark_truncated_site(result.site_name)
                self.record_truncation()
            elif result.log_weight is not None:
                self.results.append(result)
            self.execution_count += 1
            for notify in self.observers.on_execution_end:
                notify(result, self)
            return result

    def _select_next_execution(self) -> bool:
        """Select the next execution, and return whether there is one."""
        points = self.choice_points
        while points and points[-1].option_index == len(points[-1].options) - 1:
            points.pop()
        if not points:
            return False
        last_point = points[-1]
        last_point.option_index += 1
        last_point.vectorized_option = last_point.axis = None
        return True

    def _fall_back_to_sequential(self, request: NeedsConcreteValues) -> Truncated | None:
        """Backtrack to the first choice point that `request` concerns, and demote the mode of all of them.

        Axes of callers are raised to their enumerators. An infinite option is truncated instead.
        """
        if not self.policy.allows_fallback:
            raise ConcretizationRequired(request.axes)
        fallback, graph = self.context.fallback, self.graph
        points = [
            point
            for point in self.execution.get_visited_choice_points()
            if point in fallback.non_vectorizable_points or point.axis in request.axes
        ]
        infinite_point = next((point for point in points if point.is_infinite_option), None)
        if infinite_point:
            graph.required_axes = ()
            return Truncated(infinite_point.name[1:-1])
        fallback.demote_choice_points(self.code, points)
        for notify in self.observers.on_fallback:
            notify(points, request, self.call)
        graph.required_axes = tuple(set(request.axes) - {point.axis for point in points})
        if graph.required_axes or fallback.non_vectorizable_points:
            raise ConcretizationRequired(graph.required_axes) from request.cause
        del self.choice_points[self.choice_points.index(points[0]) :]
        del self.results[points[0].result_count :]
        return None
