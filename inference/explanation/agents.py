"""Builds the tree of an explanation's agents, level by level."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from time import perf_counter
from types import MethodType
from typing import Self

import numpy as np

from ..compiler.evaluation import evaluate_tree
from ..diagnostics.errors import ModelError
from ..diagnostics.source_locations import shorten_source_line
from ..display.samples import describe_sampling_error, get_sample_approximation
from ..distributions.choice import Choice, get_measure, wrap_measure
from ..distributions.values import KeyPath, copy_value, map_leaves, split_varying_leaves
from ..enumeration.calls import ModelCode
from ..enumeration.context import InferenceContext
from ..enumeration.queries import describe_unknown_observation
from ..ir.graph import Graph, get_current_graph
from ..ir.node import Node
from ..ir.ops import ERROR_MASKED
from ..memoization.snapshots import use_snapshots
from ..sampling.algorithm import Sampler
from .breakdown import Breakdown, Column
from .breakdown_builder import build_breakdown
from .call_sampler import CallRecord, CallSampler
from .costs import CostRecorder
from .factor_recorder import FactorRecorder, record_factors
from .intervals import bin_executions, convert_to_intervals, needs_bins
from .sample_recorder import record_samples
from .value_text import abbreviate_repr, format_distinct_reprs

_MAX_AGENTS = 150
_MAX_LEVELS = 8
_MAX_AGENTS_PER_GROUP = 40
_MAX_CALLER_CHOICES = 4
_MAX_FOLDED_ELEMENTS = 2**22


@dataclass(eq=False, repr=False)
class Agent:
    """One model with one set of arguments."""

    model: str
    arguments: dict[str, object]
    level: int
    """The length of the shortest chain of calls from the outermost agent."""
    choice: Choice
    after: dict[str, object]
    """The callers' choices before this call, if `arguments` does not distinguish it from other agents."""
    breakdown: Breakdown = field(default_factory=Breakdown)
    consulted: list[Self] = field(default_factory=list)
    complete: bool = True
    """Whether `consulted` contains every agent that this agent calls."""
    notes: list[str] = field(default_factory=list)
    argument_texts: dict[str, str] = field(default_factory=dict)
    """The text of each argument, distinct among the agents of the same model and level."""


def select_spaced_items[T](items: Sequence[T], max_count: int) -> list[T]:
    positions = np.linspace(0, len(items) - 1, min(max_count, len(items)))
    return [items[index] for index in np.unique(positions.round().astype(int))]


class AgentTreeBuilder[A: Agent]:
    """A breadth-first search over calls, within limits on the number of agents and on time."""

    def __init__(self, context: InferenceContext, costs: CostRecorder, agent_type: type[A], deadline: float):
        self._context, self._costs, self._agent_type, self._deadline = context, costs, agent_type, deadline
        self._agents: dict[Hashable, A] = {}
        self._callees: dict[A, list[CallRecord]] = {}

    def build_tree(self, root: CallRecord) -> A:
        _fold_large_nodes(self._context.graph)
        records, level = [root], 0
        while records:
            groups: dict[ModelCode, dict[Hashable, CallRecord]] = defaultdict(dict)
            for record in records:
                if record.key not in self._agents:
                    groups[record.call.code].setdefault(record.key, record)
            records = []
            for group in groups.values():
                for agent in self._add_group([*group.values()], level):
                    records += self._callees.get(agent, [])
            level += 1
        for agent, callees in self._callees.items():
            keys = dict.fromkeys(record.key for record in callees)
            agent.consulted = [self._agents[key] for key in keys if key in self._agents]
            agent.complete &= len(agent.consulted) == len(keys)
        return self._agents[root.key]

    def _add_group(self, records: Sequence[CallRecord], level: int) -> list[A]:
        """Add agents for the calls of one model at one level."""
        max_count = _MAX_AGENTS_PER_GROUP // (2 if self._context.graph.has_variables or level > 2 else 1)
        recorders: dict[A, FactorRecorder] = {}
        for record in select_spaced_items(records, min(_MAX_AGENTS - len(self._agents), max_count)):
            if self._agents and perf_counter() > self._deadline:
                break
            with use_snapshots(record.call.snapshots):
                agent = self._agents[record.key] = _create_agent(self._agent_type, record, level)
                if isinstance(record.call.algorithm, Sampler):
                    recorder = recorders[agent] = record_samples(record.call, agent.choice, self._context)
                else:
                    recorder = recorders[agent] = record_factors(record.call, self._context)
                agent.complete = not recorder.has_nested_calls
                if recorder.has_nested_calls and level + 1 < _MAX_LEVELS and len(self._agents) < _MAX_AGENTS:
                    sampler = CallSampler(self._context, record, recorder, self._deadline)
                    self._callees[agent] = sampler.find_calls()
                    agent.complete = sampler.is_complete
            if self._costs.may_have_unobserved_calls(record.call):
                agent.complete = False
                agent.notes.append("Agents that it consults through a cache, jit or vmap are not shown.")
        _add_breakdowns([*recorders], [*recorders.values()])
        _add_distinguishing_texts([*recorders])
        return [*recorders]


def _fold_large_nodes(graph: Graph) -> None:
    """Constant-fold the large nodes of `graph`, or XLA would recompute all inner agents for each table."""
    graph.max_folded_elements, graph.folding_budget = _MAX_FOLDED_ELEMENTS, 16 * _MAX_FOLDED_ELEMENTS
    for node in graph.nodes.values():
        is_pending = type(node) is Node and node.op and node.data is None and not node.is_traced
        if not is_pending or node.op is ERROR_MASKED:
            continue
        node.data = node.canonical_node.data
        is_affordable = node.work_size <= min(graph.max_folded_elements, graph.folding_budget)
        if node.data is None and is_affordable and all(operand.data is not None for operand in node.inputs):
            node.data = node.constant_fold()
            graph.folding_budget -= node.element_count


def _create_agent[A: Agent](agent_type: type[A], record: CallRecord, level: int) -> A:
    def evaluate_values(values: dict[str, object]) -> dict[str, object]:
        copies = {name: copy_value(split_varying_leaves(value)[0]) for name, value in values.items()}
        return {name: map_leaves(evaluate_leaf, value) for name, value in copies.items()}

    def evaluate_leaf(_: KeyPath, leaf: object) -> object:
        return _evaluate_choice(leaf) if isinstance(leaf, Choice) else leaf

    call, choice = record.call, _evaluate_choice(record.result)
    instance = {"self": call.function.__self__} if isinstance(call.function, MethodType) else {}
    arguments = evaluate_values({**instance, **call.bind_arguments()})
    return agent_type(call.name, arguments, level, choice, evaluate_values(record.caller_choices))


def _evaluate_choice(choice: Choice) -> Choice:
    measure = evaluate_tree(get_measure(choice), get_current_graph())
    return wrap_measure(replace(measure, compute_full_support=None))


def _add_distinguishing_texts(agents: Sequence[Agent]) -> None:
    """Set `argument_texts`, and reduce `after` to the choices needed to distinguish `agents`."""
    names = dict.fromkeys(name for agent in agents for name in agent.arguments)
    columns = [format_distinct_reprs([agent.arguments.get(name) for agent in agents]) for name in names]
    kept_choices = []
    if len({*zip(*columns, strict=True)}) < len(agents):
        for name in dict.fromkeys(name for agent in agents for name in agent.after):
            column = [abbreviate_repr(agent.after.get(name)) for agent in agents]
            if len(set(column)) > 1 and column not in columns and len(kept_choices) < _MAX_CALLER_CHOICES:
                kept_choices.append(name)
    for index, agent in enumerate(agents):
        agent.argument_texts = {name: column[index] for name, column in zip(names, columns, strict=True)}
        agent.after = {name: agent.after[name] for name in kept_choices if name in agent.after}


def _add_breakdowns(agents: Sequence[Agent], recorders: Sequence[FactorRecorder]) -> None:
    executions_by_agent = [recorder.executions for recorder in recorders]
    has_bins = any(map(needs_bins, chain(*executions_by_agent)))
    try:
        executions_by_agent = bin_executions(executions_by_agent) if has_bins else executions_by_agent
        for agent, recorder, executions in zip(agents, recorders, executions_by_agent, strict=True):
            breakdown = build_breakdown(executions)
            if has_bins:
                breakdown.values = [*map(convert_to_intervals, breakdown.values)]
                breakdown = breakdown.select_rows(np.flatnonzero(breakdown.log_weights[0] != -np.inf))
            if not recorder.has_factors:
                log_weights = np.array([np.nan * breakdown.log_weights[0], breakdown.log_weights[0]])
                breakdown = Breakdown(breakdown.values, log_weights, [Column("factors", "factor")])
                agent.notes.append("MCMC does not estimate the prior or the effect of each factor.")
            agent.breakdown = breakdown
            agent.notes += _generate_notes(agent, recorder)
    except ModelError as error:
        for agent in agents:
            if not agent.breakdown.values:
                agent.notes.append(f"Computing its table failed. {error.args[0]}")


def _generate_notes(agent: Agent, recorder: FactorRecorder) -> Iterator[str]:
    if not get_measure(agent.choice).log_normalizer > -np.inf:
        detail = describe_unknown_observation(recorder.failed_observations)
        yield f"It is impossible: every execution is ruled out. {detail}".strip()
    if get_sample_approximation(agent.choice):
        yield describe_sampling_error(agent.choice)
    missing_prior = 1 - agent.breakdown.prior.sum()
    if missing_prior > 10 * get_current_graph().options.tolerance:
        lines = [*dict.fromkeys(shorten_source_line(site.line) for site in recorder.rejecting_sites)]
        yield f"Executions with a prior of {missing_prior:.4g} in all gave no value, and have no row."
        yield from [f"Such executions were ruled out at {line}" for line in lines[:3]]
