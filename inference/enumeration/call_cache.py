"""Memoizes model calls, so that inference runs once for each distinct set of arguments."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..diagnostics.errors import ModelError, limits, make_limit_error
from ..distributions.choice import Choice, get_measure, wrap_measure
from ..distributions.lazy_choices import map_choice_nodes
from ..distributions.measure import Measure
from ..ir.axes import Axes, has_row_axis
from ..ir.graph import ConcretizationRequired
from ..ir.node import Node
from ..memoization.snapshots import restore_snapshots
from ..memoization.unique_values import (
    MergeState,
    Widening,
    call_on_unique_arguments,
    can_substitute_axes,
    find_accumulated_axes,
    rename_result_axes,
)
from .calls import ModelCall, ModelCode
from .error_propagation import NO_ERROR, CallError
from .sparse_results import wrap_sparse_result
from .trampoline import CALLS_PER_STACK, run_on_trampoline

if TYPE_CHECKING:
    from .context import InferenceContext

_RECURSION_WINDOW = 8
"""A call is recursive if its model is among this many innermost callers."""
_ACCUMULATION_WINDOW = 64
"""The number of innermost callers whose axes are searched for in an argument."""


class _CacheEntry(NamedTuple):
    choice: Choice
    error: CallError = NO_ERROR


class CallCache:
    def __init__(self, context: "InferenceContext") -> None:
        self._context = context
        self._entries: dict[Hashable, _CacheEntry] = {}
        self._running_keys: set[Hashable] = set()
        self._first_axes: dict[Hashable, Axes] = {}
        """By canonical key, the axes of the first such call. The result is reused on other axes."""
        self._is_widened = False
        """Whether a running call has received argument values that may be unreachable."""
        self._widening_failures: Counter[ModelCode] = Counter()
        """After one error, a model gets no whole lookup table, and after two no values of earlier calls."""

    def clear_entries(self) -> None:
        self._entries.clear()

    def infer_choice(self, call: ModelCall) -> Choice:
        """Return the result of `call`, from the cache if possible."""
        context = self._context
        call_key = context.state.key_builder.build_call_key(call.function, call.args, call.kwargs)
        if context.state.environment.function_caches:
            context.state.update_function_caches(call_key.changed_snapshots, bool(context.call_stack))
        canonical_key, axes = (call_key.canonical_key, call.algorithm, context.prunes), call_key.axes
        key = canonical_key, axes
        entry = self._entries.get(key)
        if entry is not None:
            return entry.choice if entry.error is NO_ERROR and context.call_stack else self._use_entry(entry)
        first_axes = axes
        if axes and call_key.has_complete_axes:
            first_axes = self._first_axes.setdefault(canonical_key, axes)
        # A result on other axes would not carry its truncation error.
        if axes and context.call_stack and not context.errors.has_truncated:
            entry = self._entries.get((canonical_key, first_axes))
            if entry is not None and can_substitute_axes(entry.choice):
                entry = self._entries[key] = _CacheEntry(rename_result_axes(entry.choice, first_axes, axes))
                return entry.choice
        if call_key.computed_nodes:
            if context.call_stack and not (context.errors.has_truncated or context.graph.has_variables):
                choice = self._infer_on_unique_arguments(call)
                if choice is not None:
                    return self._separate_row_supports(choice, call, call_key.computed_nodes)
            # An argument with few values but the axes of many callers is cheaper to enumerate sequentially.
            caller_axes = [caller.execution.axes for caller in context.call_stack[-_ACCUMULATION_WINDOW:]]
            accumulated_axes = find_accumulated_axes(call_key.computed_nodes, caller_axes)
            if accumulated_axes:
                raise ConcretizationRequired(accumulated_axes)
        if key in self._running_keys or (axes and (canonical_key, first_axes) in self._running_keys):
            raise ModelError(
                f"{call.format_call()} calls itself with the same arguments, so it would never finish. "
                "Give the agents a depth that counts down to a base case."
            )
        if call_key.new_state_roots:
            call.snapshots = context.state.environment.find_snapshots(call_key.new_state_roots)
        error_count = len(context.graph.error_estimates)
        measure = self._run_algorithm(call, key)
        if call.snapshots and restore_snapshots(call.snapshots):
            context.state.environment.invalidate_analysis()
            return self.infer_choice(call)
        error = context.errors.collect_error(measure, error_count)
        choice = wrap_sparse_result(measure) if context.graph.level else wrap_measure(measure)
        entry = self._entries[key] = _CacheEntry(choice, error)
        return self._use_entry(entry)

    def _run_algorithm(self, call: ModelCall, key: Hashable) -> Measure:
        context, measure = self._context, None
        depth = len(context.call_stack)
        if depth >= limits.depth:
            raise make_limit_error("depth", "Model calls are nested too deeply", "Check for a base case.")
        for notify in context.observers.on_call_start:
            notify(call)
        self._running_keys.add(key)
        try:
            if depth % CALLS_PER_STACK == CALLS_PER_STACK - 1:
                measure = run_on_trampoline(lambda: call.algorithm.infer_measure(call, context))
            else:
                measure = call.algorithm.infer_measure(call, context)
            return measure
        finally:
            self._running_keys.discard(key)
            for notify in context.observers.on_call_end:
                notify(call, measure)

    def _use_entry(self, entry: _CacheEntry) -> Choice:
        context = self._context
        if context.call_stack:
            numerical_error, truncated_log_prob = entry.error
            if numerical_error is not None:
                context.graph.error_estimates.append(numerical_error)
            if truncated_log_prob is not None:
                context.call_stack[-1].record_truncation(truncated_log_prob)
        elif context.graph.has_variables or context.errors.truncated_site_name:
            return wrap_measure(context.errors.attach_error_estimate(get_measure(entry.choice), entry.error))
        return entry.choice

    def _separate_row_supports(self, choice: Choice, call: ModelCall, nodes: Sequence[Node]) -> Choice:
        """Keep the values that one row of `over` reaches out of the full support of another row."""
        context = self._context
        row_axes = tuple({node.axes[0] for node in nodes if has_row_axis(node.axes)})
        if not (row_axes and context.graph.get_state(MergeState).has_merged_values):
            return choice
        if not context.prunes:
            raise ConcretizationRequired(row_axes)
        return map_choice_nodes(choice, lambda node: node, context.defer_full_support(call))

    def _infer_on_unique_arguments(self, call: ModelCall) -> Choice | None:
        """Return the result through one call on the unique argument values, or None if few values repeat."""
        context = self._context
        execution = context.call_stack[-1].execution
        log_factors = execution.log_factors if execution.prunes else ()

        def infer_choice(args: tuple[object, ...], kwargs: Mapping[str, object]) -> Choice:
            return self.infer_choice(replace(call, args=args, kwargs=kwargs))

        def build_key(args: tuple[object, ...], kwargs: Mapping[str, object]) -> Hashable:
            return context.state.key_builder.build_call_key(call.function, args, kwargs).canonical_key

        is_recursive = any(caller.code == call.code for caller in context.call_stack[-_RECURSION_WINDOW:])
        may_widen = is_recursive and context.prunes and not context.state.environment.may_use_lapses
        infer_unique = partial(call_on_unique_arguments, infer_choice, call.args, call.kwargs, log_factors)
        while may_widen and self._widening_failures[call.code] < 2:
            was_widened, self._is_widened = self._is_widened, True
            try:
                use_whole_table = not self._widening_failures[call.code]
                return infer_unique(Widening(build_key, use_whole_table, context.defer_full_support(call)))
            except ConcretizationRequired, Exception:
                if was_widened:
                    raise
                # The cause may be an unreachable or a rejected value. Otherwise the error is raised again.
                self._widening_failures[call.code] += 1
                context.fallback.discard_requests()
            finally:
                self._is_widened = was_widened
        return infer_unique(widening=None)
