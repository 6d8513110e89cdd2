"""Renders a report as text or HTML. Both show the same outline."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import groupby

import numpy as np
import pandas as pd

from ..display.text import (
    MATHJAX_IGNORE_CLASSES,
    Summary,
    escape_mathjax,
    format_frame,
    format_label,
    format_summary_html,
    format_summary_text,
)
from .agents import Agent, select_spaced_items
from .breakdown import Breakdown
from .costs import COMPILED_ROW_LABEL
from .value_text import Verbatim, abbreviate_repr, format_top_values

_LEGEND = "A value's probability is proportional to its prior times exp() of its factors and observations."
_CONTAINER_TAG = f'<div class="{" ".join(MATHJAX_IGNORE_CLASSES)}">'
_SUMMARY_TAG = '<summary style="display: list-item; cursor: pointer">'
_MAX_LISTED_SITES = 6
_MAX_LISTED_MODELS = 12
_MIN_COSTLY_EXECUTIONS = 1000
_ROUND_TO_ONE_THRESHOLD = 0.9995
"""A probability above this threshold is printed as 1."""


def render_text(root: Agent, costs: pd.DataFrame | None, slow_sites: pd.DataFrame | None) -> str:
    outline = _build_outline(root, max_expanded=9, max_children=4, repeats_agents=False)
    tree = "\n".join(line.rstrip() for line in _render_lines(outline, max_rows=12))
    if costs is None or slow_sites is None:
        return tree
    timing = format_summary_text(_summarize_costs(costs))
    lines = ["Why", _LEGEND, "", tree, "", "Where the time went", timing]
    return "\n".join([*lines, "", *_describe_slow_sites(costs, slow_sites)] if len(slow_sites) else lines)


def _render_lines(node: _OutlineNode, max_rows: int) -> Iterator[str]:
    agent = node.agent
    yield format_call(agent) if node.is_expanded and agent.breakdown.values else _format_call_result(agent)
    if not node.is_expanded:
        return
    tables = [format_summary_text(summary) for summary in _summarize_breakdown(agent.breakdown, max_rows)]
    for line in [*[line for table in tables for line in table.split("\n")], *_iterate_notes(agent)]:
        yield ("│ " if node.children else "  ") + line
    for child in node.children:
        is_last = child is node.children[-1] and not node.omission_note
        first_prefix, other_prefix = ("└ ", "  ") if is_last else ("├ ", "│ ")
        for index, line in enumerate(_render_lines(child, max_rows=4)):
            yield (other_prefix if index else first_prefix) + line
    if node.omission_note:
        yield f"└ {node.omission_note}"


def render_html(root: Agent, costs: pd.DataFrame | None, slow_sites: pd.DataFrame | None) -> str:
    outline = _build_outline(root, max_expanded=60, max_children=10, repeats_agents=True)
    tree = f"{_CONTAINER_TAG}{_render_details(outline, is_root=True)}</div>"
    if costs is None or slow_sites is None:
        return tree
    timing = format_summary_html(_summarize_costs(costs)) or ""
    if len(slow_sites):
        timing += _render_element("pre", "\n".join(_describe_slow_sites(costs, slow_sites)))
    return (
        f"{_CONTAINER_TAG}<p><b>Why.</b> {escape(_LEGEND)}</p>{tree}"
        f"<details>{_SUMMARY_TAG}<b>Where the time went</b></summary>{timing}</details></div>"
    )


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape_mathjax(escape(text))}</{tag}>"


def _render_details(node: _OutlineNode, is_root: bool = False) -> str:
    title = _render_element("code", _format_call_result(node.agent))
    if not node.is_expanded:
        return f'<div style="margin-left: 1em">{title}</div>'
    summaries = _summarize_breakdown(node.agent.breakdown, 20 if is_root else 12)
    parts = [format_summary_html(summary) or "" for summary in summaries]
    parts += [f"<div>{_render_element('small', note)}</div>" for note in _iterate_notes(node.agent)]
    parts += map(_render_details, node.children)
    if node.omission_note:
        parts.append(_render_element("div", node.omission_note))
    return (
        f"<details{' open' if is_root else ''}>{_SUMMARY_TAG}{title}</summary>"
        f'<div style="margin: 0.3em 0 0.6em 1.5em">{"".join(parts)}</div></details>'
    )


def format_call(agent: Agent) -> str:
    arguments = ", ".join(f"{format_label(name)}={agent.argument_texts[name]}" for name in agent.arguments)
    choices = [f"{format_label(name)}={abbreviate_repr(value)}" for name, value in agent.after.items()]
    return f"{agent.model}({arguments})" + (f" after {', '.join(choices)}" if choices else "")


def _format_call_result(agent: Agent) -> str:
    values = agent.breakdown.values
    if not values and agent.choice.log_evidence > -np.inf:
        return format_call(agent)
    return f"{format_call(agent)} → {format_top_values(values, agent.breakdown.probs, 3)}"


def _summarize_breakdown(breakdown: Breakdown, max_rows: int) -> list[Summary]:
    """Return one table or, for many values with several fields, a table for each field."""
    if len(breakdown.values) <= max_rows or breakdown.fields.shape[1] == 1:
        return [_summarize_top_rows(breakdown, max_rows)] if breakdown.values else []
    names = [*breakdown.fields][:3]
    marginals = [_summarize_top_rows(breakdown.compute_marginal(name), max_rows) for name in names]
    return [_summarize_top_rows(breakdown, 4), *marginals] if breakdown.deterministic_values else marginals


def _summarize_top_rows(breakdown: Breakdown, max_rows: int) -> Summary:
    """Return a summary of the `max_rows` most probable values, in their original order."""
    log_prior, log_posterior = breakdown.log_weights[[0, -1]]
    rows = np.sort(np.lexsort([-log_prior, -log_posterior.round(9)])[:max_rows])
    deterministic_columns = [column for column in breakdown.columns if column.kind == "deterministic"]
    hidden_columns = deterministic_columns[_MAX_LISTED_SITES:]
    texts = {
        format_label(column.name): [_format_cell(column.kind, cell) for cell in cells[rows]]
        for column, cells in breakdown.columns.items()
        if column not in hidden_columns
    }
    notes, rejected_count = [], np.isneginf(log_posterior).sum()
    if len(breakdown.values) > max_rows:
        suffix = f" ({rejected_count:,} ruled out)" if rejected_count else ""
        notes.append(f"the {max_rows} likeliest of {len(breakdown.values):,} values{suffix}")
    if hidden_columns:
        notes.append(f"{len(hidden_columns)} more columns in the table")
    return Summary(format_frame(breakdown.fields.iloc[rows]), pd.DataFrame(texts), ", ".join(notes))


def _format_cell(kind: str, cell: object) -> str:
    if not isinstance(cell, float):
        if isinstance(cell, dict) and all(type(prob) is float for prob in cell.values()):
            return format_top_values([*map(Verbatim, cell)], np.array([*cell.values()]), 2)
        return "" if cell is None else format_label(cell)
    if np.isnan(cell):
        return ""
    if kind == "deterministic":
        return f"{cell:.4g}"
    if kind in ("prior", "probability"):
        return f"{cell:.4f}" if cell >= 1e-3 else f"{cell:.2g}"
    if cell == -np.inf:
        return "ruled out"
    return f"{round(cell, 3) + 0.0:.3f}" if abs(cell) < 1e6 else f"{cell:.3g}"


def _iterate_notes(agent: Agent) -> Iterator[str]:
    """Yield the source lines of the factors that reject a value or share a name, and the agent's notes."""
    names = [column.name for column in agent.breakdown.factors]
    factor_columns = [(column, cells) for column, cells in agent.breakdown.columns.items() if column.line]
    for name, (column, cells) in zip(names, factor_columns, strict=False):
        if np.isneginf(cells).any() or names.count(name) > 1:
            yield f"{format_label(column.name)} is at {column.line}"
    yield from agent.notes


@dataclass
class _OutlineNode:
    agent: Agent
    is_expanded: bool = False
    children: list[_OutlineNode] = field(default_factory=list)

    @property
    def omission_note(self) -> str:
        if not self.agent.complete:
            return "… and other agents" if self.children else "… consults other agents"
        omitted_count = len(self.agent.consulted) - len(self.children)
        return f"… and {omitted_count} more" if omitted_count else ""


def _build_outline(root: Agent, max_expanded: int, max_children: int, repeats_agents: bool) -> _OutlineNode:
    """Return an outline expanded breadth-first, with a limit per level so that deep agents are included."""
    outline, expanded_agents, counts_by_level = _OutlineNode(root), set(), [0] * (max_expanded + 1)
    queue = deque([(outline, 0)])
    while queue and sum(counts_by_level) < max_expanded:
        node, level = queue.popleft()
        is_level_full = counts_by_level[level] >= max(max_children, max_expanded // 3)
        if (repeats_agents or node.agent not in expanded_agents) and not is_level_full:
            expanded_agents.add(node.agent)
            counts_by_level[level] += 1
            node.is_expanded = True
            node.children = [*map(_OutlineNode, _select_agents(node.agent.consulted, max_children))]
            queue += [(child, level + 1) for child in node.children]
    return outline


def _select_agents(agents: Sequence[Agent], max_count: int) -> list[Agent]:
    """Return up to `max_count` agents, in order of priority."""
    selected_agents = []
    for _, group in groupby(sorted(agents, key=_compute_priority), _compute_priority):
        selected_agents += select_spaced_items([*group], max_count - len(selected_agents))
    return selected_agents


def _compute_priority(agent: Agent) -> tuple[bool, bool, bool]:
    """Return a sort key: uncertain, impossible, then certain agents, and in each group leaf agents last."""
    max_prob = agent.breakdown.probs.max(initial=0)
    return max_prob > _ROUND_TO_ONE_THRESHOLD, max_prob == 0, not agent.consulted


def _summarize_costs(costs: pd.DataFrame) -> Summary:
    slowest = costs.loc[sorted(costs.nlargest(_MAX_LISTED_MODELS, "seconds").index)]
    counts = slowest.iloc[:, 1:-1].map("{:,}".format).mask(slowest["model"] == COMPILED_ROW_LABEL, "", axis=0)
    numbers = counts.assign(seconds=slowest["seconds"].map("{:.3f}".format))
    numbers = numbers.rename(columns={"largest_array": "largest array"})
    note = f"The {len(slowest)} slowest of {len(costs)} models" if len(slowest) < len(costs) else ""
    return Summary(slowest.loc[:, ["model"]], numbers, note)


def _describe_slow_sites(costs: pd.DataFrame, sites: pd.DataFrame) -> Iterator[str]:
    """Yield lines of advice. Sites over lists are only named, unless there were many executions."""
    is_minor = (sites["kind"] == "list").to_numpy() & (costs["paths"].sum() < _MIN_COSTLY_EXECUTIONS)
    for model, site, value_count, line, advice, _ in sites[~is_minor].head(_MAX_LISTED_SITES).to_numpy():
        yield f"{site!r} in {model}() went one value at a time ({value_count:,} values), at"
        yield from (f"    {line}", f"  {advice}")
    if is_minor.any():
        rows = sites[is_minor].head(_MAX_LISTED_SITES).to_numpy()
        names = [f"{site!r} in {model}()" for model, site, *_ in rows]
        yield f"These lists went one value at a time, at little cost: {', '.join(names)}."
    if max(is_minor.sum(), (~is_minor).sum()) > _MAX_LISTED_SITES:
        yield "There are more in slow_sites."
