"""The figures of `plot_predictions` and `plot_recovery`."""

import math
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from ..diagnostics.errors import ModelError
from ..display.plots import COLORS, format_plot_labels, grouped_bars, join_columns
from ..distributions.columns import factorize_cells
from .levels import serialize_label

_MARKERS = "os^DvP*X<>ph"
_MAX_PANELS = 16


class _LegendKey(NamedTuple):
    """A categorical variable that colors or markers may encode."""

    name: object
    codes: np.ndarray
    labels: list[object]


def plot_comparison(table: pd.DataFrame, ax: Axes | None) -> float:
    """Draw the table of `plot_predictions`, and return r².

    Colors encode responses and markers encode conditions, if few enough. A single variable uses both.
    """
    ax = ax or plt.figure(figsize=(6, 4), layout="constrained").add_subplot()
    conditions = join_columns(table.loc[:, :"n"].drop(columns=["value", "n"], errors="ignore"))
    responses = _LegendKey("response", *factorize_cells(table["value"] if "value" in table else []))
    keys = [responses, _LegendKey(conditions.name, *factorize_cells(conditions))]
    # Colors encode the first key and markers the last. There are more markers than colors.
    marker_only_keys = [key for key in keys if len(COLORS) < len(key.labels) <= len(_MARKERS)]
    keys = [key for key in keys if 1 < len(key.labels) <= len(COLORS)] + marker_only_keys[-1:]
    codes = [keys[index].codes if keys else np.zeros(len(table), int) for index in (0, -1)]
    # The error bars of single categorical responses would fill the axes.
    is_ungrouped = {*table["n"]} == {1} and {*table["people"]} <= {0, 1}
    for _, rows in table.groupby(codes):
        color, marker = COLORS[codes[0][rows.index[0]] % len(COLORS)], _MARKERS[codes[1][rows.index[0]]]
        predicted, observed = rows["model"], rows["people"]
        if not is_ungrouped:
            style = {"color": color, "alpha": 0.4, "linewidth": 1}
            ax.hlines(observed, rows["model_lower"], rows["model_upper"]).set(**style)
            ax.vlines(predicted, rows["people_lower"], rows["people_upper"]).set(**style)
        ax.plot(predicted, observed, marker, color=color, ms=6 if len(table) <= 40 else 4, alpha=0.8)
    if keys:
        _draw_legend(ax, keys)
    statistic = "proportion" if "value" in table else "mean"
    if len(responses.labels) == 1:
        statistic += f" of “{format_plot_labels(responses.labels, max_length=24)[0]}”"
    r_squared = _compute_correlation(table["model"], table["people"]) ** 2
    title = f"r² = {r_squared:.3f}" + (" for single trials\nGroup them with by=" if is_ungrouped else "")
    ax.set(xlabel=f"model ({statistic})", ylabel=f"people ({statistic})", title=title)
    _draw_identity_line(ax)
    return r_squared


def _draw_legend(ax: Axes, keys: list[_LegendKey]) -> None:
    handles = []
    for key in keys:
        handles.append(Line2D([], [], linestyle="", label=format_plot_labels([key.name], 32)[0] + ":"))
        for index, label in enumerate(format_plot_labels(key.labels, max_length=32)):
            color = COLORS[index % len(COLORS)] if key is keys[0] else "0.3"
            style = {"marker": _MARKERS[index], "linestyle": ""} if key is keys[-1] else {"linewidth": 6}
            handles.append(Line2D([], [], color=color, label=label))
            handles[-1].set(**style)
    layout = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handlelength": 1, "labelspacing": 0.2}
    ax.legend(handles, [handle.get_label() for handle in handles], frameon=False, fontsize="small", **layout)


def plot_recovery(table: pd.DataFrame) -> Figure:
    """Plot estimates against the truth, with a panel for each parameter, and return the figure.

    Args:
        table: The result of `recover`, or a selection of its rows with at most 16 parameters.
    """
    panel_columns = ["analysis", "parameter"] if "analysis" in table else ["parameter"]
    panels = table.dropna(subset="truth").groupby(panel_columns, sort=False)
    if not 0 < len(panels) <= _MAX_PANELS:
        raise ModelError(
            f"The table has {len(panels)} parameters with a truth, and 1 to {_MAX_PANELS} can be drawn. "
            """Select some, as in table.query("parameter == 'alpha'")."""
        )
    row_count = math.ceil(len(panels) / 4)
    column_count = math.ceil(len(panels) / row_count)
    figure = plt.figure(figsize=(3.4 * column_count, 3.4 * row_count), layout="constrained")
    for number, (_, rows) in enumerate(panels, 1):
        ax = figure.add_subplot(row_count, column_count, number)
        draw_panel = _draw_confusion_panel if rows["lower"].isna().to_numpy().all() else _draw_interval_panel
        draw_panel(ax, rows, ": ".join(format_plot_labels(rows[panel_columns].iloc[0])))
    return figure


def _draw_confusion_panel(ax: Axes, rows: pd.DataFrame, title: str) -> None:
    truth, estimate = rows["truth"].map(serialize_label), rows["estimate"].map(serialize_label)
    grouped_bars(pd.crosstab(truth, estimate, normalize="index"), ax)
    ax.set(title=f"{title}\n{(truth == estimate).mean():.0%} correct", ylabel="proportion")


def _draw_interval_panel(ax: Axes, rows: pd.DataFrame, title: str) -> None:
    truth, estimate = rows["truth"].astype(float), rows["estimate"].astype(float)
    is_covered = (rows["lower"] <= truth) & (truth <= rows["upper"])
    # Runs with the same true value would overlap, so their x coordinate is the rank of the estimate.
    is_constant = len(truth.unique()) == 1
    positions = estimate.rank(method="first") if is_constant else truth
    colors = np.where(is_covered, COLORS[0], COLORS[5])
    ax.vlines(positions, rows["lower"], rows["upper"], colors.tolist(), alpha=0.3, linewidth=1)
    ax.scatter(positions, estimate, 8, colors)
    title += f"\n{is_covered.mean():.0%} covered"
    if is_constant:
        ax.set(title=title, xlabel="runs, in order of estimate", ylabel="estimate")
        ax.axhline(truth.iloc[0], color="0.5", linestyle="--", linewidth=1)
        ax.spines[["top", "right"]].set_visible(False)
    else:
        title += f", r = {_compute_correlation(truth, estimate):.2f}"
        ax.set(title=title, xlabel="truth", ylabel="estimate")
        _draw_identity_line(ax)


def _compute_correlation(first: ArrayLike, second: ArrayLike) -> float:
    rows = np.array([first, second], float)
    return float(np.corrcoef(rows)[0, 1]) if np.ptp(rows, 1).all() else np.nan


def _draw_identity_line(ax: Axes) -> None:
    limits = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot(limits, limits, color="0.5", linestyle="--", linewidth=1, zorder=0)
    ax.set(xlim=limits, ylim=limits, box_aspect=1)
    ax.spines[["top", "right"]].set_visible(False)
