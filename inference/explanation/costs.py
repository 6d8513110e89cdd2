"""Measures the cost of each model, and finds which sites are enumerated sequentially and why."""

import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from traceback import walk_tb
from typing import NamedTuple

import pandas as pd

from ..diagnostics.source_locations import (
    format_source_line,
    get_current_line,
    is_user_frame,
    shorten_source_line,
)
from ..distributions.choice import Choice, get_arguments, get_finite_measure
from ..distributions.domain import Domain
from ..distributions.measure import Measure
from ..enumeration.calls import ModelCall, ModelCode
from ..enumeration.choice_points import ChoicePoint
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import Enumerator
from ..enumeration.execution import Execution
from ..enumeration.observers import Observer
from ..enumeration.results import ExecutionResult, NeedsConcreteValues
from ..ir.graph import ConcretizationRequired
from ..ir.node import Node

COMPILED_ROW_LABEL = "(compiled arithmetic)"
_MIN_COMPILED_SECONDS = 0.01
_JNP_ADVICE = "Use jnp functions for those of math and NumPy, and make a table that it indexes a jnp array."
_TEXT_ADVICE = "Keep it a number, and make its text afterwards."
_RESULT_ADVICE = "Return finite numbers, in a dict, tuple or dataclass and not in a function or object."
_ADVICE_BY_FUNCTION = {
    "__bool__": "Write jnp.where for `if`, & and | for `and` and `or`, and jnp.maximum for max().",
    "__index__": "Make a table that it indexes a jnp array. In place of range(), mask a full-length array.",
    "__hash__": "Look it up in a jnp array, not in a dict or set.",
    "concretize_label": "Move this use of a Domain's value into a function marked with @tabulate.",
    "_check_undefined_results": "The @tabulate function raises or returns None. Reject those values first.",
    "__int__": "Write x.astype(int) for int(x).",
    "__format__": _TEXT_ADVICE,
    "__repr__": _TEXT_ADVICE,
    "__float__": _JNP_ADVICE,
    "__array__": _JNP_ADVICE,
    "_check_accumulated_axes": "No change is needed: its few values give more cache hits sequentially.",
    "summarize_result": _RESULT_ADVICE,
}
"""Advice, keyed by the name of the engine function that requested the concrete value."""
_TYPE_TEST_ADVICE = (
    "This line may test the type of a number. Compare values with == or <, or move the test out of the model."
)
_LABEL_TEST_ADVICE = "This line may test a type or an identity. Use ==, or move it into a @tabulate function."
_DEFAULT_ADVICE = "Use it only in arithmetic and jnp functions, with a mask in place of a slice or a loop."
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


@dataclass
class ModelCost:
    """The totals over all calls of one model. All fields but the last are columns of `Explanation.costs`."""

    model: str
    calls: int = 0
    shared: int = 0
    paths: int = 0
    largest_array: int = 0
    seconds: float = 0.0
    has_transformed_calls: bool = False
    """Whether the model called other models within a JAX transformation."""


class CostRecorder(Observer):
    def __init__(self, context: InferenceContext) -> None:
        self._context = context
        self._costs: dict[object, ModelCost] = {}
        self._running_costs: list[ModelCost] = []
        self._finished_cost: ModelCost | None = None
        """The cost record of the call just computed, whose result must not count as a cache hit."""
        self._time, self._node_count, self._inner_context_count = perf_counter(), 0, 0

    def on_call_start(self, call: ModelCall) -> None:
        self._update_cost(self._running_costs[-1] if self._running_costs else ModelCost(""))
        self._running_costs.append(self._get_cost(call))

    def on_call_end(self, call: ModelCall, measure: Measure | None) -> None:
        cost = self._running_costs.pop()
        self._update_cost(cost)
        cost.calls += 1
        self._finished_cost = None if measure is None else cost

    def on_call_result(self, call: ModelCall, choice: Choice) -> None:
        cost = self._get_cost(call)
        cost.shared += cost is not self._finished_cost
        self._finished_cost = None

    def on_execution_end(self, result: ExecutionResult, enumerator: Enumerator) -> None:
        self._running_costs[-1].paths += 1

    def _get_cost(self, call: ModelCall) -> ModelCost:
        return self._costs.setdefault(call.code, ModelCost(call.name))

    def _update_cost(self, cost: ModelCost) -> None:
        """Add the time, the nodes and the inner contexts since the previous update to `cost`."""
        nodes, context_count = self._context.graph.nodes, self._context.inner_context_count
        cost.has_transformed_calls |= context_count > self._inner_context_count
        new_nodes = islice(reversed(nodes.values()), max(len(nodes) - self._node_count, 0))
        for node in new_nodes:
            if type(node) is Node and not (node.op and node.op.is_lazy):
                cost.largest_array = max(cost.largest_array, node.work_size)
        cost.seconds += perf_counter() - self._time
        self._time, self._node_count, self._inner_context_count = perf_counter(), len(nodes), context_count

    def may_have_unobserved_calls(self, call: ModelCall) -> bool:
        """Return whether `call` may make nested calls within a transformation or through a function cache."""
        state = self._context.state
        keys = {key for key, cache in state.function_caches.items() if cache.may_reach_site}
        if keys and keys & state.environment.search_roots([call.function]).function_caches.keys():
            return True
        return self._get_cost(call).has_transformed_calls

    def create_frame(self) -> pd.DataFrame:
        """Return the costs. The time since the outermost call ended counts as compiled arithmetic."""
        compiled_cost, costs = ModelCost(COMPILED_ROW_LABEL), list(self._costs.values())
        self._update_cost(compiled_cost)
        costs += [compiled_cost] if compiled_cost.seconds > _MIN_COMPILED_SECONDS else []
        return pd.DataFrame(costs).drop(columns="has_transformed_calls")


class _FallbackCause(NamedTuple):
    source_line: str
    advice: str


@dataclass
class _SlowSite:
    """The sites of one source line whose names differ only in their digits."""

    model_name: str
    cause: _FallbackCause
    kind: str
    option_count: int = 0
    site_names: dict[str, None] = field(default_factory=dict)


class SlowSiteRecorder(Observer):
    def __init__(self) -> None:
        self._causes: dict[tuple[ModelCode, str], _FallbackCause] = {}
        self._option_counts: Counter[tuple[ModelCode, str, str]] = Counter()
        self._sites: dict[tuple[ModelCode, str, _FallbackCause], _SlowSite] = {}

    def on_fallback(
        self, points: Sequence[ChoicePoint], request: NeedsConcreteValues, call: ModelCall
    ) -> None:
        new_keys = {(call.code, point.name) for point in points} - self._causes.keys()
        if new_keys:
            self._causes |= dict.fromkeys(new_keys, _find_cause(request.cause))

    def on_choice_point(self, choice_point: ChoicePoint, execution: Execution) -> None:
        enumerator, name, option_count = execution.enumerator, choice_point.name, len(choice_point.options)
        cause = self._causes.get((enumerator.code, name))
        summary = enumerator.context.state.environment.summary
        locations = [summary.type_test.location] if summary.type_test else sorted(summary.label_tests)
        if summary.type_test and choice_point.has_array_values:
            cause = _FallbackCause(locations[0], _TYPE_TEST_ADVICE)
        elif locations and _has_domain_values(choice_point.choice):
            cause = _FallbackCause(locations[0], _LABEL_TEST_ADVICE)
        source_line = cause.source_line if cause else ""
        count_key = enumerator.code, name, source_line
        if option_count <= max(self._option_counts[count_key], 1) or (name.startswith("(") and not cause):
            return
        self._option_counts[count_key] = option_count
        advice, kind = (cause.advice, "array") if cause else (_get_list_advice(choice_point.choice), "list")
        cause = _FallbackCause(shorten_source_line(source_line or get_current_line()), advice)
        site_key = enumerator.code, re.sub(r"\d+", "", name), cause
        site = self._sites.setdefault(site_key, _SlowSite(enumerator.call.name, cause, kind))
        site.option_count = max(site.option_count, option_count)
        site.site_names[name.strip("()")] = None

    def create_frame(self) -> pd.DataFrame:
        rows = [
            (site.model_name, format_name_range(site.site_names), site.option_count, *site.cause, site.kind)
            for site in self._sites.values()
        ]
        frame = pd.DataFrame(rows, columns=["model", "site", "values", "line", "advice", "kind"])
        return frame.sort_values("values", ascending=False, kind="stable", ignore_index=True)


def format_name_range(names: Iterable[str]) -> str:
    first_name, *other_names = names
    return f"{first_name} … {other_names[-1]}" if other_names else first_name


def _has_domain_values(choice: Choice) -> bool:
    arguments = get_arguments(choice)
    return (
        type(arguments.values) is Domain
        if arguments
        else bool(get_finite_measure(choice).support.vectorized_entries)
    )


def _get_list_advice(choice: Choice) -> str:
    if get_finite_measure(choice).support.is_numeric:
        return "Give its values as an array, as in Choice(np.array(values)), to take them all at once."
    return "Give its values as a Domain, and mark the functions that inspect them with @tabulate."


def _find_cause(error: BaseException | None) -> _FallbackCause:
    """Return the user's line that needed the concrete values, from the first exception of the fallback."""
    while isinstance(error, ConcretizationRequired):
        earlier_error = error.__cause__ or error.__context__
        is_model_error = isinstance(earlier_error, Exception) and not error.axes
        if not (is_model_error or isinstance(earlier_error, ConcretizationRequired)):
            break
        error = earlier_error
    frames = list(walk_tb(error.__traceback__)) if error else []
    codes = {index: frame.f_code for index, (frame, _) in enumerate(frames) if is_user_frame(frame)}
    indices = [index for index in codes if not codes[index].co_filename.startswith(_LIBRARY_DIRECTORIES)]
    user_index = max(indices or codes, default=-1)
    source_line = format_source_line(*frames[user_index]) if user_index >= 0 else ""
    if isinstance(error, Exception):
        return _FallbackCause(source_line, f"On an array this gave a {type(error).__name__}. {_JNP_ADVICE}")
    for depth, (frame, _) in enumerate(frames[user_index + 1 :]):
        advice = _ADVICE_BY_FUNCTION.get(frame.f_code.co_name)
        # If the user's code did not request the text, a library formatted the value for an error message.
        if advice and not (depth and advice is _TEXT_ADVICE):
            return _FallbackCause(source_line, advice)
    return _FallbackCause(source_line, _DEFAULT_ADVICE)
