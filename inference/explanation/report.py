"""`Explanation`, and the observed run of a model that produces it."""

from collections.abc import Hashable
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..compiler.evaluation import evaluate_tree, open_graph
from ..diagnostics.errors import ModelError
from ..display.frames import create_label_series
from ..distributions.choice import wrap_measure
from ..distributions.equality import compute_equality_key
from ..enumeration.context import InferenceContext
from ..enumeration.queries import Query, evaluate_query
from ..ir.graph import is_recording
from ..truncation import get_deepening
from .agents import Agent, AgentTreeBuilder
from .call_sampler import create_call_record
from .costs import CostRecorder, SlowSiteRecorder
from .heatmaps import plot_agents
from .text import format_call, render_html, render_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMEOUT_SECONDS = 20.0
_TIMEOUT_FACTOR = 5
"""No agent is added after `_TIMEOUT_SECONDS` plus this many times the model's own running time."""
_MAX_SUGGESTED_AGENTS = 4
_FRAME_COLUMNS = ["agent", "level", "model", "call", "value", "site", "kind", "number", "label", "line"]


class Explanation(Agent):
    """The causes of one agent's result. An agent is one model with one set of arguments.

    `Model.explain` returns the outermost agent, which alone has `costs` and `slow_sites`. Each agent that it
    calls is an `Explanation` too.

    Attributes:
        model: The name of the agent's model.
        arguments: The agent's arguments, by parameter name.
        choice: The agent's result.
        level: The length of the shortest chain of calls from the outermost agent.
        consulted: The agents that this agent calls.
        complete: Whether `consulted` contains all of those agents. The report of a large model omits some.
    """

    costs: pd.DataFrame | None = None
    """For each model: its computed and shared calls, executions, largest array and seconds."""
    slow_sites: pd.DataFrame | None = None
    """The sites that were enumerated sequentially, with the responsible line and a suggested change."""

    @property
    def table(self) -> pd.DataFrame:
        """A row for each value, with its prior, the log weight from each factor, and its probability."""
        return self.breakdown.to_frame()

    def marginal(self, field: Hashable) -> pd.DataFrame:
        """Return `table` for one field of the values.

        Args:
            field: A key, attribute name or index of the model's return value.
        """
        return self.breakdown.compute_marginal(field).to_frame()

    @property
    def agents(self) -> list[Explanation]:
        """This agent and its direct and indirect callees, in breadth-first order."""
        agents: list[Explanation] = [self]
        for agent in agents:
            agents += [callee for callee in agent.consulted if callee not in agents]
        return agents

    def find(self, model: object, /, **arguments: object) -> Explanation:
        """Return the nearest agent of `model` that has these arguments.

        Args:
            model: A model, or its name.
            **arguments: The values of some of its parameters.
        """
        candidates = [agent for agent in self.agents if agent.model == getattr(model, "__name__", model)]
        expected_keys = {name: compute_equality_key(value) for name, value in arguments.items()}
        for agent in candidates:
            names = expected_keys.keys() & agent.arguments
            if expected_keys == {name: compute_equality_key(agent.arguments[name]) for name in names}:
                return agent
        available_agents = [*map(format_call, candidates[:_MAX_SUGGESTED_AGENTS])]
        available_agents += ["…"] if len(candidates) > _MAX_SUGGESTED_AGENTS else []
        available_agents = available_agents or [*dict.fromkeys(agent.model for agent in self.agents)]
        raise ModelError(
            f"The report has no such agent. It has {', '.join(available_agents)}. "
            "For an omitted agent, call explain() on its model."
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a tidy table, with a row for each agent, value and site."""
        frames = []
        for index, agent in enumerate(self.agents):
            shared = {"agent": index, "level": agent.level, "model": agent.model, "call": format_call(agent)}
            shared["value"] = create_label_series(agent.breakdown.values)
            for column, cells in agent.breakdown.columns.items():
                site_columns = {"site": column.name, "kind": column.kind, "line": column.line}
                cell_name = "number" if cells.dtype.kind == "f" else "label"
                frames.append(pd.DataFrame(shared | site_columns | {cell_name: cells}))
        return pd.concat(frames, ignore_index=True).reindex(columns=_FRAME_COLUMNS)

    def plot(self) -> "Axes":
        """Draw a heat map for each level, with a row for each agent, and return the first panel's axes."""
        return plot_agents(self.agents)

    def __repr__(self) -> str:
        return render_text(self, self.costs, self.slow_sites)

    def _repr_html_(self) -> str:
        return render_html(self, self.costs, self.slow_sites)


def explain_query(query: Query) -> Explanation:
    is_nested, start_time = is_recording(), perf_counter()
    with open_graph(query.options) as graph:
        if is_nested or not graph.is_eager:
            raise ModelError("explain() needs concrete values. Call it outside any model, jit, grad or fit.")
        context = InferenceContext(graph, query.extensions)
        cost_recorder, slow_site_recorder = CostRecorder(context), SlowSiteRecorder()
        with context.observers.attach_observers(cost_recorder, slow_site_recorder):
            measure = replace(evaluate_tree(query.compute(context), graph), compute_full_support=None)
        costs = cost_recorder.create_frame()
        if measure.log_normalizer < np.inf:
            deadline = perf_counter() + _TIMEOUT_SECONDS + _TIMEOUT_FACTOR * (perf_counter() - start_time)
            context.progress.close_bar()
            context.execution_counter.execution_count = 0
            root = create_call_record(context, query.get_row_call(context, 0).call, wrap_measure(measure), {})
            report = AgentTreeBuilder(context, cost_recorder, Explanation, deadline).build_tree(root)
            report.costs, report.slow_sites = costs, slow_site_recorder.create_frame()
            if context.errors.truncated_site_name:
                max_depth = get_deepening(context).max_depth
                report.notes.append(f"Executions of over {max_depth:,} choices are left out.")
            return report
    evaluate_query(query)
    raise AssertionError("evaluate_query raises for a model whose normalizer is NaN or +inf.")
