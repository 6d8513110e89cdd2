"""An outermost call: it opens a graph, evaluates the result, and explains a normalizer of 0, NaN or +inf."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpyro.primitives import apply_stack

from ..compiler.evaluation import evaluate_tree, open_graph
from ..diagnostics.errors import ModelError, abbreviate_value, limits
from ..diagnostics.source_locations import get_current_line
from ..distributions.choice import Choice, get_finite_measure, is_plain_choice, wrap_measure
from ..distributions.deduplication import deduplicate_entries
from ..distributions.likelihoods import convert_observations, unwrap_distribution
from ..distributions.values import split_varying_leaves
from ..options import Options
from ..sum_product.log_weights import LOG_ZERO
from .calls import ModelCall
from .context import InferenceContext
from .execution import Execution, Site
from .observers import Observer
from .protocols import Extensions, MeasureFactory

_INTEGRAND_ADVICE = (
    "Over some range of a continuous or unbounded site, look for 0 * -inf (see temper()), "
    "the log of a negative number, or a distribution's parameter that is out of range."
)
_MAX_INSPECTED_SITES = 100


class RowCall(NamedTuple):
    """The call that computes one row of a result, with the prefix of its error messages."""

    call: ModelCall
    error_prefix: str = ""


@dataclass(frozen=True)
class Query:
    compute: MeasureFactory
    get_row_call: Callable[[InferenceContext, int], RowCall]
    options: Options
    extensions: Extensions


def evaluate_query(query: Query, max_folded_elements: int | None = None) -> Choice:
    """Return the result of `query` with arrays in place of nodes."""
    with open_graph(query.options, max_folded_elements) as graph:
        context, refine = InferenceContext(graph, query.extensions), None
        symbolic_measure = query.compute(context)
        measure = evaluate_tree(symbolic_measure, graph)
        measure = replace(measure, compute_full_support=symbolic_measure.compute_full_support)
        if context.errors.truncated_site_name:
            refine = query.extensions.load_refiner(context).create_continuation(
                query.compute,
                lambda compute: evaluate_query(replace(query, compute=compute), max_folded_elements),
            )
        log_normalizers = np.ravel(measure.log_normalizer) if graph.is_eager else np.zeros(0)
        impossible_rows = np.flatnonzero(log_normalizers == LOG_ZERO)
        if impossible_rows.size:
            call, prefix = query.get_row_call(context, impossible_rows.item(0))
            raise _make_impossibility_error(call, context, prefix)
        invalid_rows = np.flatnonzero(~(log_normalizers < np.inf))
        if invalid_rows.size and (max_folded_elements or graph.has_variables):
            call, prefix = query.get_row_call(context, invalid_rows.item(0))
            problem = f"{prefix}{call.format_call()} has a total weight of NaN or +inf."
            advice = _INTEGRAND_ADVICE if graph.has_variables else "Check its arguments."
            raise context.deferred_error or ModelError(f"{problem} {advice}")
    if invalid_rows.size:
        # XLA computed the large arrays unchecked. If NumPy computes all of them, the error names the site.
        return evaluate_query(query, limits.elements)
    choice = wrap_measure(measure, refine)
    if not graph.is_eager:
        # The normalizer is traced, so an enclosing analysis must check it.
        apply_stack({"type": "unchecked", "value": choice})
    return choice


class _Rejection(NamedTuple):
    site_count: int
    name: str
    source_line: str
    observed_site: Site | None


class _RejectionRecorder(Observer):
    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self.records: list[_Rejection] = []

    def on_rejection(self, name: str, execution: Execution) -> None:
        if execution.enumerator.call is self._call:
            site_count = len(execution.site_counts)
            self.records.append(_Rejection(site_count, name, get_current_line(), execution.observed_site))


def _make_impossibility_error(call: ModelCall, context: InferenceContext, prefix: str) -> ModelError:
    """Run `call` again, and return an error that names the site at which its longest execution ended."""
    recorder = _RejectionRecorder(call)
    with context.observers.attach_observers(recorder):
        call.algorithm.infer_measure(call, context)
    problem = f"{prefix}{call.format_call()} is impossible: every execution is ruled out."
    advice = "Look for a require() that never holds, or an observed value that has probability 0."
    if not recorder.records:
        return ModelError(f"{problem} {advice}")
    longest = max(recorder.records, key=lambda record: record.site_count)
    sites = [record.observed_site for record in recorder.records if record.name == longest.name]
    advice = describe_unknown_observation([site for site in sites if site]) or advice
    location = f"The longest execution ended at {longest.name!r}:\n    {longest.source_line}"
    return ModelError(f"{problem} {location}\n{advice}")


def describe_unknown_observation(sites: Sequence[Site]) -> str:
    """Return a sentence about an observed value that is in the support of none of `sites`, or else ""."""
    entries: list[object] = []
    observations: list[object] = []
    for site in sites[:_MAX_INSPECTED_SITES]:
        choice = unwrap_distribution(site.distribution)
        if not is_plain_choice(choice):
            return ""
        measure, value = get_finite_measure(choice), convert_observations(choice, site.observed_value)
        if measure.support.is_traced or measure.support.event_dim:
            return ""
        if split_varying_leaves(value)[1]:
            return ""
        is_array = hasattr(value, "shape")
        observations += np.ravel(np.asarray(value)).tolist() if is_array else [split_varying_leaves(value)[0]]
        full_measure = measure.compute_full_support() if measure.compute_full_support else measure
        entries += full_measure.support.entries
    support, _ = deduplicate_entries(entries)
    for value in observations:
        if support.find_index(value) < 0:
            problem = f"The observed {abbreviate_value(value)} is not among the values"
            return f"{problem}, {abbreviate_value(support.values)}. {support.suggest_value(value)}".strip()
    return ""
