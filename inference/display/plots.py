"""Plots a finite measure as bars, lines or heatmaps, in a colorblind-safe palette."""

import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import ceil
from typing import cast

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from ..diagnostics.errors import ModelError
from ..distributions.columns import factorize_cells
from ..distributions.finite_measure import FiniteMeasure
from .frames import (
    check_concrete_measure,
    create_label_series,
    create_row_frame,
    create_value_frame,
    find_top_indices,
)
from .text import format_labels, format_value

# Okabe and Ito's palette, without its black.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
LINE_STYLES = ("-", "--", "-.", ":")
_HATCHES = ("", "//", "..", "xx")
_MAX_X_TICKS = 30
_MAX_Y_TICKS = 40
_MAX_LINE_LENGTH = 32
_MAX_PANELS = 24


def plot_finite_measure(measure: FiniteMeasure, field_name: Hashable, ax: Axes | None = None) -> Axes:
    """Select a type of plot, and draw it. `field_name` labels values that have no fields."""
    check_concrete_measure(measure)
    values = create_value_frame(measure.support.copy_values()).rename(columns={"value": field_name})
    rows = join_columns(create_row_frame(measure)) if measure.batch_shape else pd.Index(["probability"])
    probs = np.asarray(measure.compute_probs()).reshape(len(rows), -1)
    has_few_rows = len(rows) <= len(COLORS)
    if has_few_rows and values.shape[1] == 2 and (len(rows) == 1 or ax is None or ax.get_subplotspec()):
        return _draw_panels([_create_joint_frame(values, row_probs) for row_probs in probs], rows, ax)
    frame = sort_numeric_index(pd.DataFrame(probs.T, join_columns(values), rows))
    owns_figure, ax = ax is None, ax or create_axes()
    if len(frame) > _MAX_X_TICKS and not is_numeric_grid(frame.index):
        ax.set_title(f"The {_MAX_X_TICKS} most probable of {len(frame):,} values")
        frame = frame.iloc[find_top_indices(frame.to_numpy().sum(1), _MAX_X_TICKS)]
    if not has_few_rows:
        if owns_figure:
            _resize_figure(ax, 6, 1.4 + compute_labels_height(frame.columns))
        image = draw_heatmap(sort_numeric_index(frame.T), ax, probs.max())
        ax.figure.colorbar(image, ax=ax, label="probability")
        return ax
    if is_numeric_grid(frame.index):
        return _draw_lines(frame, ax)
    if _wrap_horizontal_labels(ax, format_plot_labels(frame.index)):
        ax.set_ylabel("probability")
        return grouped_bars(frame, ax)
    if owns_figure:
        _resize_figure(ax, 6, 0.8 + max(compute_labels_height(frame.index), 0.1 * frame.size))
    ax.set_xlabel("probability")
    ax.yaxis.set_inverted(True)
    return _draw_bars(frame, ax, ax.barh, ax.yaxis)


def grouped_bars(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw a bar chart of a DataFrame, in the style of `Choice.plot`.

    Args:
        table: The heights of the bars. Each row is a group, labelled by the index. Each column has a color,
            and an entry in the legend.
        ax: The Matplotlib axes to draw on. By default, the axes of a new figure.

    Returns:
        The axes, for further styling, as in `grouped_bars(table).set(ylabel="P(target)")`.

    >>> len(grouped_bars(pd.DataFrame({"model": [0.2, 0.8], "people": [0.3, 0.7]})).containers)
    2
    """
    ax = ax or create_axes()
    return _draw_bars(table, ax, ax.bar, ax.xaxis)


def _draw_bars(frame: pd.DataFrame, ax: Axes, draw: Callable[..., BarContainer], label_axis: Axis) -> Axes:
    width, bars = 0.8 / frame.shape[1], []
    for index, (_, column) in enumerate(frame.items()):
        positions = np.arange(len(frame)) - 0.4 + (index + 0.5) * width
        color, hatch = COLORS[index % len(COLORS)], _HATCHES[index // len(COLORS) % len(_HATCHES)]
        bars.append(draw(positions, column, width, color=color, hatch=hatch))
    style_axes(ax, frame.columns, bars)
    _set_ticks(label_axis, frame.index, _MAX_X_TICKS)
    return ax


def _draw_lines(frame: pd.DataFrame, ax: Axes) -> Axes:
    lines = [draw_line(ax, frame.index, probs, is_discrete=True) for probs in frame.to_numpy().T]
    if frame.index.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.set(xlabel=format_plot_labels([frame.index.name])[0], ylabel="probability")
    ax.set_ylim(bottom=0, auto=None)
    return style_axes(ax, frame.columns, lines)


def draw_line(ax: Axes, points: pd.Index | pd.Series, heights: np.ndarray, is_discrete: bool) -> Artist:
    """Draw a line in the next color and style that `ax` has not used."""
    index, marker = len(ax.lines), "." if is_discrete and len(heights) < 60 else ""
    color, style = COLORS[index % len(COLORS)], LINE_STYLES[index % len(LINE_STYLES)]
    return ax.plot(points, heights, style, color=color, marker=marker)[0]


def _draw_panels(frames: Sequence[pd.DataFrame], rows: pd.Index, ax: Axes | None) -> Axes:
    """Draw a heatmap for each row, on one color scale. The panels subdivide `ax`, which becomes panel 0."""
    row_count = ceil(len(frames) / 3)
    column_count = ceil(len(frames) / row_count)
    if ax is None:
        ax = create_axes()
        _resize_figure(ax, 4 + 2 * column_count, 2.4 * row_count)
    panels, subplot_spec = [ax], ax.get_subplotspec()
    if len(frames) > 1 and subplot_spec:
        grid_spec = subplot_spec.subgridspec(row_count, column_count)
        ax.set_subplotspec(grid_spec[0])
        panels += [ax.figure.add_subplot(grid_spec[index]) for index in range(1, len(frames))]
    max_prob = max(frame.to_numpy().max() for frame in frames)
    images = [draw_heatmap(frame, panel, max_prob, 20) for frame, panel in zip(frames, panels, strict=True)]
    if rows.name is not None:
        for index, (panel, label) in enumerate(zip(panels, format_plot_labels(rows), strict=True)):
            title = f"{format_plot_labels([rows.name])[0]}: {label}"
            panel.set_title(textwrap.fill(title, 26), fontsize="medium")
            panel.yaxis.set_visible(index % column_count == 0)
    ax.figure.colorbar(images[0], ax=panels, label="probability")
    return ax


def draw_heatmap(frame: pd.DataFrame, ax: Axes, vmax: float, max_y_ticks: int = _MAX_Y_TICKS) -> AxesImage:
    origin = "lower" if frame.index.dtype.kind in "iuf" else "upper"
    image = ax.imshow(frame, "viridis", vmin=0, vmax=vmax, aspect="auto", origin=origin, interpolation="none")
    _set_ticks(ax.yaxis, frame.index, max_y_ticks)
    _set_ticks(ax.xaxis, frame.columns, _MAX_X_TICKS)
    return image


def compute_labels_height(index: pd.Index) -> float:
    """Return the height, in inches, of `index` as the tick labels of a vertical axis."""
    if is_numeric_grid(index) and index.is_monotonic_increasing:
        return 2.2
    labels = format_plot_labels(index[:_MAX_Y_TICKS], _MAX_LINE_LENGTH)
    return 0.2 * len(labels) * max(label.count("\n") + 1 for label in labels)


def create_axes() -> Axes:
    return plt.subplots(figsize=(6, 3.6), layout="constrained")[1]


def create_panels(count: int) -> tuple[Figure, list[Axes]]:
    """Return a new figure and its `count` axes, in rows of at most three."""
    if count > _MAX_PANELS:
        raise ModelError(f"The values have {count} fields. Select at most {_MAX_PANELS} with marginal().")
    row_count = ceil(count / 3)
    column_count = ceil(count / row_count)
    figure = plt.figure(figsize=(1 + 3.4 * column_count, 3 * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def _resize_figure(ax: Axes, width: float, height: float) -> None:
    cast(Figure, ax.figure).set_size_inches(width, min(max(height, 3.6), 12))


def style_axes(ax: Axes, names: pd.Index, handles: Sequence[Artist | BarContainer]) -> Axes:
    """Hide the outer spines, and add a legend unless there is a single unnamed series."""
    ax.spines[["top", "right"]].set_visible(False)
    if names.name is not None or len(handles) > 1:
        labels = format_plot_labels(names, 24)
        title = None if names.name is None else format_plot_labels([names.name], 24)[0]
        ax.legend(handles, labels, title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _set_ticks(axis: Axis, index: pd.Index, max_ticks: int) -> None:
    """Label the positions 0, 1, ... of `axis` with `index`, or with round numbers if it is a grid."""
    axis.set_label_text("" if index.name is None else format_plot_labels([index.name])[0])
    if is_numeric_grid(index) and index.is_monotonic_increasing:
        grid = index.to_numpy(float)
        locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=index.dtype.kind in "iu")
        ticks = [tick for tick in locator.tick_values(grid[0], grid[-1]) if grid[0] <= tick <= grid[-1]]
        axis.set_ticks(np.interp(ticks, grid, np.arange(len(index))), format_plot_labels(ticks))
        return
    positions = np.arange(0, len(index), max(1, ceil(len(index) / max_ticks)))
    values = index[positions]
    if isinstance(axis, YAxis):
        axis.set_ticks(positions, format_plot_labels(values, _MAX_LINE_LENGTH))
    elif horizontal_labels := _wrap_horizontal_labels(axis.axes, format_plot_labels(values)):
        axis.set_ticks(positions, horizontal_labels)
    else:
        angle = 40 if len(values) <= 10 else 90
        style = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
        axis.set_ticks(positions, format_plot_labels(values, max_length=_MAX_LINE_LENGTH), **style)


def _wrap_horizontal_labels(ax: Axes, labels: Sequence[str]) -> list[str]:
    """Return `labels` on at most two lines each if they then fit along the x-axis, and otherwise []."""
    inches = ax.bbox.width / ax.figure.dpi
    if ax.figure.get_layout_engine():
        # The layout engine narrows the axes by the width of the y-axis and legend that exceeds the margins.
        boxes = [artist.get_tightbbox() for artist in (ax.yaxis, ax.get_legend()) if artist]
        inches -= max(sum(box.width for box in boxes if box) / ax.figure.dpi - 1.3, 0)
    characters_per_inch = 10 if ax.images else 12  # The colorbar, added later, narrows a heatmap.
    width = max(1, int(characters_per_inch * inches / max(1, len(labels))))
    wrapped_labels = [textwrap.wrap(label, width, break_long_words=False) for label in labels]
    all_fit = all(len(lines) <= 2 and all(len(line) <= width for line in lines) for lines in wrapped_labels)
    return ["\n".join(lines) for lines in wrapped_labels] if all_fit else []


def format_plot_labels(values: Iterable[object], line_length: int = 1000, max_length: int = 60) -> list[str]:
    """Return wrapped labels, escaped so that Matplotlib does not parse them as mathtext."""
    labels = format_labels(list(values), max_length)
    return [textwrap.fill(label, line_length).replace("$", r"\$") for label in labels]


def create_index(labels: Sequence[object], name: Hashable) -> pd.Index:
    return pd.Index(create_label_series(labels), name=name, tupleize_cols=False)


def join_columns(frame: pd.DataFrame) -> pd.Index:
    """Return one label for each row of `frame`."""
    if frame.shape[1] == 1:
        return create_index(frame.iloc[:, 0].tolist(), frame.columns[0])
    labels = [", ".join(map(format_value, row)) for row in frame.itertuples(index=False)]
    return create_index(labels, ", ".join(map(format_value, frame.columns)))


def _create_joint_frame(values: pd.DataFrame, probs: np.ndarray) -> pd.DataFrame:
    """Cross-tabulate `probs`, with the first field of `values` as columns and the second as rows."""
    (column_codes, columns), (row_codes, rows) = (factorize_cells(column) for _, column in values.items())
    joint = np.zeros((len(rows), len(columns)))
    np.add.at(joint, (row_codes, column_codes), probs)
    column_name, row_name = values.columns
    frame = pd.DataFrame(joint, create_index(rows, row_name), create_index(columns, column_name))
    return sort_numeric_index(sort_numeric_index(frame).T).T


def sort_numeric_index(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sort_index(kind="stable") if frame.index.dtype.kind in "iuf" else frame


def is_numeric_grid(index: pd.Index) -> bool:
    """Return whether `index` has enough evenly spread numbers for a line to be more legible than bars."""
    if index.dtype.kind not in "iuf" or len(index) <= 8 or not (index.is_unique and np.isfinite(index).all()):
        return False
    steps = np.diff(np.sort(index))
    return len(index) > _MAX_X_TICKS or steps.max() <= 10 * steps.min()
