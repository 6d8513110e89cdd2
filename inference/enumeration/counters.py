"""Enforces `limits.paths` and `limits.calls`."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from ..diagnostics.errors import LimitError, abbreviate_value, format_largest_sites, limits, make_limit_error
from ..distributions.introspection import find_captured_nodes
from ..ir.graph import get_current_graph
from ..ir.node import Node
from .calls import ModelCall, ModelCode
from .choice_points import estimate_completed_fraction
from .observers import Observer
from .progress import ProgressDisplay
from .results import ExecutionResult

if TYPE_CHECKING:
    from .enumerator import Enumerator

_EXECUTION_CHECK_INTERVAL = 64
_CALL_CHECK_INTERVAL = 8_000
_ESTIMATE_MARGIN = 30
"""An extrapolated count raises only if it is this many times the limit."""


class ExecutionCounter(Observer):
    def __init__(self, call_stack: Sequence["Enumerator"], progress: ProgressDisplay) -> None:
        self._call_stack, self._progress = call_stack, progress
        self.execution_count = 0
        self.choice_count = 0
        """The total number of choice points in those executions."""

    def on_execution_end(self, result: ExecutionResult, enumerator: "Enumerator") -> None:
        self.execution_count += 1
        self.choice_count += len(enumerator.choice_points)
        if self.execution_count % _EXECUTION_CHECK_INTERVAL == 0:
            self.check_limit()
            self._progress.update_bar()

    def check_limit(self, estimate: float = 0.0, next_site_name: str = "") -> None:
        """Raise if the executions so far, or the `estimate` for the innermost call, exceed the limit."""
        if max(self.execution_count, estimate) <= limits.paths:
            return
        points = [point for enumerator in self._call_stack for point in enumerator.choice_points]
        sizes = [(point.name, len(point.options)) for point in points]
        sites = format_largest_sites([*sizes, (next_site_name, int(estimate))] if next_site_name else sizes)
        is_estimated = estimate > self.execution_count
        count = f"about {estimate:.2g}" if is_estimated else f"over {self.execution_count:,}"
        raise make_limit_error(
            "paths",
            f"The model has {count} executions to enumerate sequentially, through the sites {sites}",
            "Give the largest sites an array in place of a list, and use their values only in arithmetic and "
            "JAX functions (jnp.where for `if`, a jnp array as a table), so that they are vectorized. "
            "For labels, use a Domain and @tabulate functions.",
        )


class CallCounter(Observer):
    """Raises early if the completed levels of a recursion predict that the limit will be exceeded."""

    def __init__(self, call_stack: Sequence["Enumerator"]) -> None:
        self._call_stack = call_stack
        self._call_count = 0
        self._counts_by_depth: dict[ModelCode, Counter[int]] = defaultdict(Counter)
        self._recent_calls: dict[ModelCode, deque[ModelCall]] = defaultdict(lambda: deque(maxlen=200))

    def on_call_start(self, call: ModelCall) -> None:
        code = call.code
        self._call_count += 1
        self._counts_by_depth[code][len(self._call_stack)] += 1
        self._recent_calls[code].append(call)
        if self._call_count % _CALL_CHECK_INTERVAL == 0 or self._call_count > limits.calls:
            self._check_limit()

    def _check_limit(self) -> None:
        # A maximizing agent has no choice point yet while it evaluates its options.
        unfinished_levels = Counter(
            caller.code
            for depth, caller in enumerate(self._call_stack)
            if (estimate_completed_fraction(caller.choice_points) < 1 or not caller.choice_points)
            and self._counts_by_depth[caller.code][depth] == 1
        )
        forecasts = {
            code: _forecast_calls(counts, unfinished_levels[code])
            for code, counts in self._counts_by_depth.items()
        }
        worst_code = max(forecasts, key=lambda code: max(forecasts[code]))
        lower_bound, estimate = forecasts[worst_code]
        if max(self._call_count, lower_bound / 2, estimate / _ESTIMATE_MARGIN) > limits.calls:
            is_extrapolated = estimate > max(lower_bound, self._call_count)
            frequency = f"about {estimate:.0e} times" if is_extrapolated else "ever more often"
            cause = _describe_cache_misses(self._recent_calls[worst_code])
            raise make_limit_error(
                "calls",
                f"{cause}, so it would be called {frequency}",
                "Pass each agent only what it needs, such as counts in place of a whole history, so that "
                "calls are shared, or give the sites arrays.",
            )


def _forecast_calls(counts_by_depth: Counter[int], unfinished_level_count: int) -> tuple[int, float]:
    """Return a lower bound and an estimate of the call count, from the levels that are complete.

    If the growth per level is falling, as it does when calls are shared, assume only that the unfinished
    levels are no narrower.
    """
    widths, total = [counts_by_depth[depth] for depth in sorted(counts_by_depth)], counts_by_depth.total()
    outer_widths = [width for width in widths[: widths.index(max(widths)) + 1] if width >= 8]
    lower_bound = total + unfinished_level_count * outer_widths[-1] if len(set(outer_widths)) > 4 else total
    if len(outer_widths) < 3:
        return lower_bound, total
    first_ratio, last_ratio = outer_widths[1] / outer_widths[0], outer_widths[-1] / outer_widths[-2]
    if last_ratio < 1.5 or last_ratio < 0.85 * first_ratio:
        return lower_bound, total
    return lower_bound, total * math.exp(min(unfinished_level_count * math.log(last_ratio), 700))


def _describe_cache_misses(calls: Sequence[ModelCall]) -> str:
    """Return a clause that names the argument with the most distinct values in `calls`."""
    distinct_values: dict[str, set[Hashable]] = defaultdict(set)
    with get_current_graph().use_symbolic_repr():
        for call in calls:
            for name, value in call.bind_arguments().items():
                format_value = repr if isinstance(value, (tuple, list)) else abbreviate_value
                distinct_values[name].add(value.id if type(value) is Node else format_value(value))
    name = max(distinct_values, key=lambda name: len(distinct_values[name]), default="")
    if not name or len(distinct_values[name]) < 2:
        return f"What {calls[-1].name}() can reach keeps changing"
    return f"The argument {name!r} of {calls[-1].name}() keeps changing"


def name_accumulating_argument(error: LimitError, call_stack: Sequence["Enumerator"]) -> None:
    """Prefix a new error for `limits.elements` with any argument that has the axes of many callers."""
    if error.model_traceback or "limits.elements" not in error.args[0]:
        return
    call = call_stack[-1].call
    for name, value in call.bind_arguments().items():
        axes = {axis for node in find_captured_nodes(value) for axis in node.axes}
        if sum(not axes.isdisjoint(caller.execution.axes) for caller in call_stack[-64:-1]) > 3:
            cause = f"The argument {name!r} of {call.name}() keeps changing, with the sites of each caller."
            error.args = (f"{cause} {error.args[0]}",)
            return
