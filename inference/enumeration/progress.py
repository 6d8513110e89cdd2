"""The progress bar of a long enumeration, with advice on its most expensive site."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..diagnostics.errors import abbreviate_value
from ..diagnostics.progress import create_progress_bar, is_interactive
from ..distributions.choice import get_finite_measure
from .choice_points import estimate_completed_fraction
from .rollback import StateTracker

if TYPE_CHECKING:
    from tqdm import tqdm

    from .enumerator import Enumerator

_DELAY_SECONDS = 2.0
_MIN_EXECUTIONS_PER_CALL = 4
"""Below this count, the number of calls dominates the cost, and vectorization would not help."""
_BAR_FORMAT = "{desc} {percentage:.0f}%{postfix} |{bar}| {elapsed}"
"""The completed fraction assumes a balanced tree, which is too inaccurate for a remaining time."""


class ProgressDisplay:
    def __init__(self, call_stack: Sequence["Enumerator"], state: StateTracker) -> None:
        self._call_stack, self._state = call_stack, state
        self._start_time = time.monotonic()
        self._bar: tqdm | None = None
        self._step_index, self._step_count = 0, 1
        self.call_fraction: float | None = None
        """The completed fraction of the outermost call, if its algorithm does not use choice points."""

    def start_step(self, index: int, count: int) -> None:
        """Report that the query consists of `count` outermost calls, of which `index` are complete."""
        self._step_index, self._step_count = index, count

    def close_bar(self) -> None:
        """Close the progress bar, and disable later ones."""
        self._start_time = math.inf
        if self._bar is not None:
            self._bar.close()

    def update_bar(self) -> None:
        if time.monotonic() - self._start_time <= _DELAY_SECONDS or not is_interactive():
            return
        stacks = [enumerator.choice_points for enumerator in self._call_stack]
        branching = next((points for points in stacks if any(len(point.options) > 1 for point in points)), [])
        fraction = (
            estimate_completed_fraction(branching) if self.call_fraction is None else self.call_fraction
        )
        fraction = (self._step_index + min(fraction, 1.0)) / self._step_count
        advice = self._compose_advice()
        if self._bar is None:
            self._bar = create_progress_bar(self._call_stack[0].call.name, 1.0, bar_format=_BAR_FORMAT)
            self._bar.set_postfix_str(advice)
        self._bar.set_postfix_str(advice, refresh=False)
        self._bar.update(max(fraction - self._bar.n, 0))

    def _compose_advice(self) -> str:
        """Name the state that causes cache misses, or else the largest site, preferably a numeric one."""
        changed_state = self._state.key_builder.get_changed_state()
        if changed_state is not None:
            return f"changes to {abbreviate_value(changed_state)} keep calls from being shared"
        stack = self._call_stack
        models = {point: caller.call.name for caller in stack for point in caller.choice_points}
        points = [point for point in models if len(point.options) > 1]
        execution_count = sum(caller.execution_count for caller in stack)
        if execution_count < len(stack) * _MIN_EXECUTIONS_PER_CALL or not points:
            return "explain() shows where the time goes"
        supports = {point: get_finite_measure(point.choice).support for point in points}
        point = max(points, key=lambda point: (supports[point].is_numeric, len(point.options)))
        support, description = supports[point], f"{point.name!r} in {models[point]}()"
        if support.columnar_entries or support.vectorized_entries:
            return f"Python takes the values of {description} one at a time"
        remedy = "an array" if support.is_numeric else "a Domain, with @tabulate functions"
        return f"turn the list at {description} into {remedy}"
