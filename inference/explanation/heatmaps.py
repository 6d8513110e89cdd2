"""Plots agents as adjacent heat maps, the innermost first."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from ..diagnostics.errors import ModelError
from ..display.frames import create_label_series, create_value_frame, find_top_indices
from ..display.plots import (
    compute_labels_height,
    create_index,
    draw_heatmap,
    format_plot_labels,
    is_numeric_grid,
    join_columns,
    sort_numeric_index,
)
from ..distributions.columns import factorize_cells
from .agents import Agent
from .value_text import abbreviate_repr, format_repr

_MAX_PANELS = 6
_MAX_COLUMNS = 20
_MAX_WIDTH_INCHES = 14
_PADDING_INCHES = 0.1


def plot_agents(agents: Sequence[Agent]) -> Axes:
    groups: dict[tuple[int, str], list[Agent]] = defaultdict(list)
    for agent in agents:
        if agent.breakdown.values:
            groups[agent.level, agent.model].append(agent)
    models = [model for _, model in groups]
    sampled_levels = {agent.level + 1 for agent in agents if not agent.complete}
    panels_by_group = []
    for (level, model), group in groups.items():
        title = [model, f"level {level}"] if models.count(model) > 1 else [model]
        title += ["a sample"] if level in sampled_levels else []
        frames = _create_frames(group)
        panels_by_group.append([(", ".join([*title, *notes]), frame) for notes, frame in frames])
    panels = [*chain(*reversed(panels_by_group[:_MAX_PANELS]))][-_MAX_PANELS:]
    if not panels:
        raise ModelError("No agent has a table of values to draw. Print the report to see why.")
    # Until the panels are arranged, the figure is one square inch, so that its coordinates are inches.
    figure = plt.figure(figsize=(1, 1), layout="none")
    _arrange_panels(figure, [_draw_panel(figure, title, frame) for title, frame in panels])
    return figure.axes[0]


def _draw_panel(figure: Figure, title: str, frame: pd.DataFrame) -> Axes:
    """Draw a heat map with the size that its labels and numbers need."""
    (row_count, column_count), max_prob = frame.shape, frame.to_numpy().max()
    is_annotated = row_count <= 12 and column_count <= 7
    column_width = 0.45 if is_annotated else 0.2
    width = 2.8 if is_numeric_grid(frame.columns) else max(2.8, column_count * column_width)
    height = max(compute_labels_height(frame.index), 0.4 * min(row_count, 5), 0.6)
    ax = figure.add_axes((0, 0, width, height))
    image = draw_heatmap(frame, ax, 1.0 if is_annotated or not max_prob else max_prob)
    ax.yaxis.set_inverted(True)
    ax.set_title(format_plot_labels([title], 34, 100)[0], fontsize="medium")
    if not is_annotated:
        figure.colorbar(image, ax.inset_axes((1.03, 0, 0.05, 1)), label="probability" if height > 1 else "")
        return ax
    for (row, column), prob in np.ndenumerate(frame.to_numpy()):
        text = f"{prob:.0f}" if prob in (0, 1) else f"{prob:.2f}"
        ax.text(column, row, text, ha="center", va="center", color="black" if prob > 0.6 else "white")
    return ax


def _arrange_panels(figure: Figure, panels: Sequence[Axes]) -> None:
    """Lay out the panels with their labels in wrapped rows, and resize the figure to fit them."""
    left, top, positions, extents = 0.0, 0.0, [], []
    for ax in panels:
        boxes = [artist.get_tightbbox() for artist in (ax, ax.xaxis.label, ax.yaxis.label, ax.title)]
        extent = Bbox.union([box for box in boxes if box is not None])
        extent = extent.transformed(figure.transFigure.inverted()).padded(_PADDING_INCHES)
        if extents and left + extent.width > _MAX_WIDTH_INCHES:
            left, top = 0.0, Bbox.union(extents).y0
        offset = left - extent.x0, top - extent.y1
        positions.append(ax.get_position().translated(*offset))
        extents.append(extent.translated(*offset))
        left += extent.width
    _, bottom, width, height = Bbox.union(extents).bounds
    figure.set_size_inches(width, height)
    for ax, position in zip(panels, positions, strict=True):
        ax.set_position(Bbox(position.translated(0, -bottom).get_points() / (width, height)))


def _create_frames(agents: Sequence[Agent]) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """Yield title notes and the joint table or, if it has too many values, a marginal table per field."""
    agents = [agents[index] for index in _argsort_rows(_create_argument_frame(agents))]
    rows = np.repeat(np.arange(len(agents)), [len(agent.breakdown.values) for agent in agents])
    probs = np.concatenate([agent.breakdown.probs for agent in agents])
    fields = create_value_frame([value for agent in agents for value in agent.breakdown.values])
    fields = fields.rename(columns={"value": agents[0].breakdown.value_name})
    index = join_columns(_create_argument_frame(agents))
    needs_marginals = fields.shape[1] > 1 and len(set(join_columns(fields))) > _MAX_COLUMNS // 2
    for names in [[name] for name in fields][:3] if needs_marginals else [[*fields]]:
        labels = join_columns(fields.loc[:, names])
        codes, values = factorize_cells(labels)
        cells = np.zeros((len(agents), len(values)))
        np.add.at(cells, (rows, codes), probs)
        frame = sort_numeric_index(pd.DataFrame(cells.T, create_index(values, labels.name), index)).T
        if len(values) <= _MAX_COLUMNS or is_numeric_grid(frame.columns):
            yield [], frame
        else:
            top_columns = find_top_indices(frame.to_numpy().sum(0), _MAX_COLUMNS)
            yield [f"the {_MAX_COLUMNS} likeliest of {len(values):,} values"], frame.iloc[:, top_columns]


def _create_argument_frame(agents: Sequence[Agent]) -> pd.DataFrame:
    """Return the arguments that distinguish the agents or, for a single agent, its first argument."""
    rows = []
    for agent in agents:
        arguments = agent.arguments
        if agent.after:
            arguments = {name: value for name, value in arguments.items() if len(abbreviate_repr(value)) < 30}
        rows.append(arguments | agent.after)
    columns: dict[Hashable, list[object]] = {}
    for name in dict.fromkeys(chain(*rows)):
        cells = [row.get(name, "") for row in rows]
        fields = create_value_frame(cells) if len(agents) > 1 else {"value": create_label_series(cells)}
        for field in fields:
            columns[name if field == "value" else f"{name}.{field}"] = fields[field].tolist()
    names = [name for name, cells in columns.items() if len({*map(format_repr, cells)}) > 1]
    names = [*columns][:1] if len(agents) == 1 else names
    if not names:
        return pd.DataFrame({"call": range(1, len(agents) + 1)})
    return pd.DataFrame({name: create_label_series([*map(_simplify_cell, columns[name])]) for name in names})


def _simplify_cell(cell: object) -> object:
    if type(cell) is float:
        return float(f"{cell:.4g}")
    return cell if isinstance(cell, (str, int)) else format_repr(cell)


def _argsort_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return the lexicographic row order of `frame`: numbers by value, and labels by first appearance."""
    keys = [
        column if column.dtype.kind in "iuf" else factorize_cells(column)[0] for _, column in frame.items()
    ]
    return np.lexsort(keys[::-1])
