"""Enumerates a call again, and records the prior and each factor of every execution separately."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from numpyro.distributions import Distribution, ExpandedDistribution, MaskedDistribution, Unit

from ..diagnostics.source_locations import get_current_line
from ..distributions.choice import Choice
from ..distributions.labels import VectorizedLabel, concretize_label
from ..distributions.values import copy_value, iterate_leaves, substitute_leaves
from ..enumeration.calls import ModelCall
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import Enumerator, ExecutionPolicy, UnboundedRecursionError
from ..enumeration.execution import Execution, Site
from ..enumeration.observers import Observer, ObserverGroup
from ..enumeration.results import ExecutionResult, LatentVariable, Returned
from ..ir.axes import Axes
from ..sum_product.log_weights import LOG_ZERO, LogWeight
from ..truncation import get_max_depth
from .breakdown import Column

_MAX_RECORDED_LATENT_SITES = 12
_MAX_REJECTED_EXECUTIONS = 5_000
_REJECTIONS_PER_ACCEPTED = 20
"""The amount by which each accepted execution increases the budget of rejected executions."""


@dataclass(eq=False)
class RecordedExecution:
    value: object = None
    prior: list[LogWeight] = field(default_factory=list)
    factors: list[tuple[Column, list[LogWeight]]] = field(default_factory=list)
    deterministic_values: dict[str, object] = field(default_factory=dict)
    latent_values: dict[str, object] = field(default_factory=dict)
    """The values of the first `_MAX_RECORDED_LATENT_SITES` latent sites."""
    axes: Axes = ()
    latent_variables: Sequence[LatentVariable] = ()
    has_continuous_draws: bool = False
    """Whether the floats in `value` are samples of a continuous distribution."""
    latest_prior_name: str = ""
    rejecting_site: Column | None = None

    def list_log_factors(self) -> list[LogWeight]:
        return [*self.prior, *[factor for _, log_factors in self.factors for factor in log_factors]]


class TooManyRejections(BaseException):
    """The number of rejected executions exceeds the budget."""


class FactorRecorder(Observer):
    """Records each execution. Unless `prunes` is true, rejected executions continue until they return."""

    def __init__(self, call: ModelCall, context: InferenceContext, prunes: bool) -> None:
        self.rejecting_sites: dict[Column, None] = {}
        """The sites that rejected executions which then returned no value."""
        self.failed_observations: list[Site] = []
        """The observations that rejected an execution."""
        self.has_nested_calls = False
        """Whether an accepted execution calls another model."""
        self.has_factors = True
        """Whether `executions` separate the prior from the factors."""
        self.execution_count = 0
        self.record = RecordedExecution()
        self._returned: list[tuple[Returned, RecordedExecution]] = []
        self._rejection_budget = _MAX_REJECTED_EXECUTIONS
        policy = ExecutionPolicy(
            max_depth=get_max_depth(call, context),
            prunes=prunes,
            validates_weights=False,
            observers=ObserverGroup([self, context.execution_counter]),
        )
        self.executions = self.record_executions(call, context, policy)

    def record_executions(
        self, call: ModelCall, context: InferenceContext, policy: ExecutionPolicy
    ) -> list[RecordedExecution]:
        enumerator = Enumerator(call, context, policy)
        # A fallback discards some results.
        kept_ids = {id(result) for result in enumerator.enumerate_executions()}
        self.execution_count = enumerator.execution_count
        return [record for result, record in self._returned if id(result) in kept_ids]

    def on_execution_start(self, enumerator: Enumerator) -> None:
        self.record = RecordedExecution()

    def on_call_result(self, call: ModelCall, choice: Choice) -> None:
        self.has_nested_calls |= not self.record.rejecting_site

    def on_site(self, site: Site, value: object, execution: Execution) -> None:
        if len(self.record.latent_values) < _MAX_RECORDED_LATENT_SITES:
            self.record.latent_values[site.name] = copy_value(value)

    def on_deterministic(self, name: str, value: object, execution: Execution) -> None:
        for _, leaf in iterate_leaves(value):
            if type(leaf) is VectorizedLabel:
                concretize_label(leaf)  # The table lists each label with its probability.
        self.record.deterministic_values[name] = copy_value(value)

    def on_factor(self, name: str, log_factors: Sequence[LogWeight], execution: Execution) -> None:
        record, observed_site = self.record, execution.observed_site
        if observed_site and observed_site.name == name:
            kind = "factor" if _is_factor(observed_site.distribution) else "observation"
        elif name == "require":
            kind = "require"
        else:
            record.prior += log_factors
            record.latest_prior_name = name
            return
        record.factors.append((Column(name, kind, get_current_line()), list(log_factors)))

    def on_rejection(self, name: str, execution: Execution) -> None:
        record = self.record
        if record.rejecting_site or name == record.latest_prior_name:
            return
        if record.factors and record.factors[-1][0].name == name:
            record.rejecting_site = record.factors[-1][0]
        elif name != "if":
            record.rejecting_site = Column(name, "sample", get_current_line())
        if record.rejecting_site and execution.observed_site:
            self.failed_observations.append(execution.observed_site)

    def on_execution_end(self, result: ExecutionResult, enumerator: Enumerator) -> None:
        execution, record = enumerator.execution, self.record
        if type(result) is Returned:
            leaves = result.varying_leaves
            record.value = substitute_leaves(result.template, leaves) if leaves else result.template
            record.axes, record.latent_variables = execution.axes, execution.latent_variables
            self._returned.append((result, record))
        elif record.rejecting_site:
            self.rejecting_sites[record.rejecting_site] = None
        self._rejection_budget += -1 if execution.log_weight == LOG_ZERO else _REJECTIONS_PER_ACCEPTED
        if self._rejection_budget < 0 and not enumerator.prunes:
            raise TooManyRejections


def _is_factor(distribution: Distribution) -> bool:
    """Return whether `distribution` comes from `numpyro.factor`. `plate` and `mask` wrap it."""
    while isinstance(distribution, (ExpandedDistribution, MaskedDistribution)):
        distribution = distribution.base_dist
    return isinstance(distribution, Unit)


def record_factors(call: ModelCall, context: InferenceContext) -> FactorRecorder:
    """Record `call` with its rejected executions if they can be completed, and otherwise without them."""
    unbounded_models = set(context.unbounded_models)
    try:
        recorder = FactorRecorder(call, context, prunes=False)
        if context.unbounded_models == unbounded_models:
            return recorder
    except TooManyRejections, Exception:
        # The model itself returned a result, so the cause is in the rejected executions.
        context.fallback.discard_requests()
    if context.unbounded_models != unbounded_models:
        context.unbounded_models = unbounded_models
        context.cache.clear_entries()
    try:
        return FactorRecorder(call, context, prunes=True)
    except UnboundedRecursionError:
        context.unbounded_models.add(call.code)
        return FactorRecorder(call, context, prunes=True)
