"""Finds the nested calls of a call, each with concrete arguments.

Inference may make many calls in one vectorized request, or infinitely many. So the function runs again
sequentially: all its executions if there are few, and otherwise a sample of probable executions.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from math import floor, log10, prod
from time import perf_counter
from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution
from scipy.special import softmax

from ..distributions.choice import Choice, get_finite_measure, get_measure, is_plain_choice
from ..distributions.values import copy_value, iterate_leaves, split_varying_leaves, substitute_leaves
from ..enumeration.aggregation import split_into_nodes
from ..enumeration.calls import ModelCall
from ..enumeration.choice_points import ChoicePoint, EnumerationMode
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import Enumerator, ExecutionPolicy
from ..enumeration.execution import Execution, ExecutionRejected, Site
from ..enumeration.observers import Observer, ObserverGroup
from ..enumeration.results import ExecutionResult, Returned
from ..integration.eliminator import get_integration_variables
from ..integration.site_handler import IntegrationSiteHandler
from ..ir.graph import ConcretizationRequired
from ..ir.node import Node, has_variables
from ..ir.subgraph import substitute_nodes
from ..sum_product.log_weights import LOG_ZERO, to_log_weight, to_node
from ..truncation import get_max_depth
from .breakdown_builder import compute_site_posterior
from .factor_recorder import FactorRecorder

_MAX_ENUMERATED_EXECUTIONS = 128
_MAX_DEPTH = 200
_MAX_SAMPLED_EXECUTIONS = 60
_MIN_SAMPLED_CALLS = 8


class CallRecord(NamedTuple):
    """A call, whose snapshots hold the whole state in which it was made."""

    call: ModelCall
    result: Choice
    key: Hashable
    """The cache key, which is equal for calls that differ only in the array library of their numbers."""
    caller_choices: dict[str, object]
    """The values of the callers' latent sites at the first occurrence of `call`."""


def create_call_record(
    context: InferenceContext, call: ModelCall, result: Choice, caller_choices: dict[str, object]
) -> CallRecord:
    state = context.state
    args = tuple(split_varying_leaves(value)[0] for value in call.args)
    kwargs = {name: split_varying_leaves(value)[0] for name, value in call.kwargs.items()}
    key = state.key_builder.build_call_key(call.function, args, kwargs).canonical_key
    new_roots = state.key_builder.build_call_key(call.function, call.args, call.kwargs).new_state_roots
    snapshots = state.capture_state(state.environment.find_snapshots(new_roots)).current
    return CallRecord(replace(call, snapshots=snapshots), result, key, caller_choices)


class _SamplingRequired(BaseException):
    """The call has too many executions to enumerate."""


class CallSampler(Observer):
    """Records nested calls. As a `SiteHandler`, it replaces each integration variable by a number."""

    def __init__(
        self, context: InferenceContext, start: CallRecord, recorder: FactorRecorder, deadline: float
    ) -> None:
        self.is_complete = True
        self._context, self._start, self._deadline = context, start, deadline
        # Enumeration may always use a small multiple of the executions that inference needed.
        is_large = recorder.execution_count > _MAX_ENUMERATED_EXECUTIONS
        self._max_executions = _MAX_ENUMERATED_EXECUTIONS + (4 * recorder.execution_count if is_large else 0)
        self._get_posterior = cache(lambda name: compute_site_posterior(recorder.executions, name))
        self._records: dict[Choice, CallRecord] = {}
        self._accepted_results: dict[Choice, None] = {}
        """The results of the calls that accepted executions made."""
        self._execution_results: dict[Choice, None] = {}
        self._latent_values: dict[str, object] = {}
        self._sample_index = 0
        """The 1-based index of the sampled execution, or 0 during enumeration."""
        policy = ExecutionPolicy(
            select_option=self._select_option,
            max_depth=get_max_depth(start.call, context),
            minimum_mode=EnumerationMode.NUMPY_SCALARS,
            validates_weights=False,
            site_handlers=[self],
            observers=ObserverGroup([self, context.execution_counter]),
        )
        self._enumerator = Enumerator(start.call, context, policy)

    def find_calls(self) -> list[CallRecord]:
        try:
            try:
                self._enumerator.enumerate_executions()
            except _SamplingRequired:
                self._sample_executions()
        except ConcretizationRequired, Exception:
            # A sampled execution may have probability 0, and the model need not support it.
            self.is_complete = False
            self._context.fallback.discard_requests()
        results = (self._sample_index and self._accepted_results) or self._records
        return [self._records[result] for result in results]

    def _sample_executions(self) -> None:
        self.is_complete, self._accepted_results = False, {}
        for self._sample_index in range(1, _MAX_SAMPLED_EXECUTIONS):
            if len(self._accepted_results) >= _MIN_SAMPLED_CALLS or perf_counter() > self._deadline:
                return
            self._enumerator.sample_execution()

    def on_execution_start(self, enumerator: Enumerator) -> None:
        self._execution_results, self._latent_values = {}, {}

    def on_call_result(self, call: ModelCall, choice: Choice) -> None:
        if choice not in self._records:
            # Within a query such as `expectation`, one call may still represent many.
            leaves = [leaf for _, leaf in iterate_leaves((call.args, dict(call.kwargs)))]
            leaves += jax.tree.leaves(get_measure(choice))
            if any(map(has_variables, leaves)):
                self.is_complete = False
                return
            for leaf in leaves:
                if type(leaf) is Node and leaf.axes:
                    leaf.concretize_value(repr)
            caller_choices = self._start.caller_choices | self._latent_values
            self._records[choice] = create_call_record(self._context, call, choice, caller_choices)
        self._execution_results[choice] = None

    def on_site(self, site: Site, value: object, execution: Execution) -> None:
        self._latent_values[site.name] = copy_value(split_varying_leaves(value)[0])

    def on_execution_end(self, result: ExecutionResult, enumerator: Enumerator) -> None:
        if type(result) is Returned:
            self._accepted_results |= self._execution_results
        if perf_counter() > self._deadline and not self._sample_index:
            raise TimeoutError

    def _create_generator(self, execution: Execution) -> np.random.Generator:
        """Return a generator that is the same when the execution is repeated after a fallback."""
        if not self._sample_index:
            raise _SamplingRequired
        return np.random.default_rng([self._sample_index, execution.depth, len(execution.site_counts)])

    def _select_option(self, point: ChoicePoint, execution: Execution) -> int:
        if execution.depth >= _MAX_DEPTH or perf_counter() > self._deadline:
            self.is_complete = False
            self._accepted_results |= self._execution_results
            raise ExecutionRejected
        # One evaluation gives the log weights of all options.
        get_finite_measure(point.choice).get_log_weight_array().get_concrete_value()
        possible_options = [option for option in point.options if float(option[1]) > LOG_ZERO]
        point.options = possible_options or point.options[:1]
        execution_count = prod(
            len(other.options) for other in [*execution.get_visited_choice_points(), point]
        )
        if not self._sample_index and execution_count <= self._max_executions:
            return 0
        generator = self._create_generator(execution)
        return int(generator.choice(len(point.options), p=self._compute_option_probs(point)))

    def _compute_option_probs(self, point: ChoicePoint) -> np.ndarray:
        """Return the posterior probabilities of `point.options` if known, and otherwise their priors."""
        posterior = self._get_posterior(point.name)
        if is_plain_choice(posterior):
            support = get_finite_measure(posterior).support
            values = [point.get_option_value(option) for option in point.options]
            indices = [support.find_index(split_varying_leaves(value)[0]) for value in values]
            probs = np.append(posterior.probs, 0.0)[indices]
            if probs.sum() > 0:
                return probs / probs.sum()
        return softmax(np.nan_to_num([float(log_weight) for _, log_weight in point.options]))

    def supports_distribution(self, distribution: Distribution) -> bool:
        return IntegrationSiteHandler().supports_distribution(distribution)

    def sample_site(self, site: Site, execution: Execution) -> object:
        factor_count = len(execution.log_factors)
        value = IntegrationSiteHandler().sample_site(site, execution)
        variables = get_integration_variables(execution.latent_variables)
        if not variables:
            return value
        generator, nodes, numbers = self._create_generator(execution), [], []
        for variable in variables:
            posterior = self._get_posterior(site.name) if value is variable.node else None
            low, high = _find_probable_range(substitute_nodes(variable.bounds, nodes, numbers), posterior)
            number = _draw_round_number(low, high, variable.node.dtype.kind != "f", generator)
            nodes.append(variable.node)
            numbers.append(execution.graph.make_constant(number, (), variable.node.aval))
        log_factors = substitute_nodes([*map(to_node, execution.log_factors[factor_count:])], nodes, numbers)
        execution.latent_variables, execution.log_factors = (), execution.log_factors[:factor_count]
        for log_factor in log_factors:
            execution.add_log_factor(site.name, to_log_weight(log_factor))
        template, leaves = split_into_nodes(value)
        leaves = dict(zip(leaves, substitute_nodes([*leaves.values()], nodes, numbers), strict=True))
        return split_varying_leaves(substitute_leaves(template, leaves))[0]


def _find_probable_range(bounds: Sequence[Node], posterior: Choice | None) -> tuple[float, float]:
    """Return the central interval of `posterior` within `bounds`, or else that of the prior."""
    low, high, center, scale = map(float, bounds)
    if posterior is not None:
        lower_quantile, upper_quantile = np.asarray(posterior.icdf(np.array([0.05, 0.95]))).tolist()
        if lower_quantile < high and upper_quantile > low:
            return max(low, lower_quantile), min(high, upper_quantile)
    center = float(np.clip(center if np.isfinite(center) else 0.0, low, high))
    radius = 2 * (scale if 0 < scale < np.inf else 1.0)
    return max(low, center - radius), min(high, center + radius)


def _draw_round_number(low: float, high: float, is_integer: bool, generator: np.random.Generator) -> float:
    number = generator.uniform(low, high)
    if is_integer:
        return round(number)
    rounded = round(number, 1 - floor(log10(high - low))) if high > low else number
    return rounded + 0.0 if low < rounded < high else number
