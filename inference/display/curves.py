"""Plots a piecewise measure, or continuous samples, as curves or contours."""

from collections.abc import Hashable, Sequence
from itertools import starmap
from math import prod

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..diagnostics.errors import ModelError
from ..distributions.choice import Choice, get_field_name, get_measure, has_finite_support
from ..distributions.columns import factorize_cells
from .frames import create_row_frame
from .piecewise import evaluate_on_grid, get_piecewise_measure
from .plots import (
    COLORS,
    LINE_STYLES,
    create_axes,
    create_index,
    draw_line,
    format_plot_labels,
    join_columns,
    style_axes,
)
from .samples import evaluate_samples

_MAX_CURVES = len(LINE_STYLES) * len(COLORS)


def plot_continuous_choice(choice: Choice, ax: Axes | None = None) -> Axes:
    measure = get_measure(choice)
    if prod(choice.batch_shape) > _MAX_CURVES:
        raise ModelError(
            f"A plot can show {_MAX_CURVES} curves, but batch_shape={choice.batch_shape}. Run the model on "
            "fewer rows, or use to_frame()."
        )
    if has_finite_support(choice):
        row_indices, values, heights, axis_count = evaluate_samples(choice)
    else:
        row_indices, values, heights = evaluate_on_grid(choice)
        axis_count = max(len(component.leaf_specs) for component in get_piecewise_measure(choice).components)
    values = values.rename(columns={"value": get_field_name(choice)})
    if len(values.columns) == 1 and isinstance(values.iloc[0, 0], (tuple, list)):
        values = pd.DataFrame(values.iloc[:, 0].tolist())
    axis_fields = _select_axis_fields(values, axis_count)
    labels = values.drop(columns=axis_fields)
    if choice.batch_shape:
        rows = create_row_frame(measure).iloc[row_indices].reset_index(drop=True)
        labels = pd.concat([rows, labels], axis=1)
    names = join_columns(labels) if labels.shape[1] else pd.Index([heights.name] * len(values))
    codes, unique_names = factorize_cells(names)
    masks, ax = [codes == code for code in range(len(unique_names))], ax or create_axes()
    draw = _draw_curves if axis_count == 1 else _draw_contours
    handles = draw(ax, values.loc[:, axis_fields], heights, masks)
    quantity = "cumulative probability" if heights.name == "cdf" else heights.name
    x_label, y_label, *_ = format_plot_labels([*axis_fields, quantity])
    ax.set(xlabel=x_label, ylabel=y_label)
    return style_axes(ax, create_index(unique_names, names.name), handles)


def _select_axis_fields(values: pd.DataFrame, axis_count: int) -> list[Hashable]:
    """Return the `axis_count` numeric columns that have the most unique values, in their original order."""
    fields = [name for name, column in values.items() if column.dtype.kind in "iuf"]
    if len(fields) < axis_count:
        raise ModelError(
            f"The plot needs {axis_count} numeric fields that all values share, but has {len(fields)}. "
            "Select one or two fields with marginal()."
        )
    return sorted(sorted(fields, key=lambda name: -values[name].nunique())[:axis_count], key=fields.index)


def _draw_curves(
    ax: Axes, points: pd.DataFrame, heights: pd.Series, masks: Sequence[np.ndarray]
) -> list[Artist]:
    curves = [(points.iloc[mask, 0], heights.to_numpy()[mask]) for mask in masks]
    lines = [draw_line(ax, *curve, is_discrete=heights.name == "probability") for curve in curves]
    y_limit = max(0.0, *starmap(_compute_y_limit, curves)) if heights.name == "density" else np.inf
    is_clipped = len(ax.lines) == len(lines) and 0 < y_limit < heights.max()
    ax.set_ylim(0, y_limit if is_clipped else None, auto=False if is_clipped else None)
    return lines


def _compute_y_limit(points: pd.Series, densities: np.ndarray) -> float:
    """Return a y-axis limit that includes all `densities` except poles, such as those of Beta(0.5, 0.5)."""
    order = np.argsort(densities)
    masses = np.cumsum((np.nan_to_num(densities, posinf=0) * np.gradient(points.to_numpy()))[order])
    return 3 * float(densities[order][np.searchsorted(masses, 0.9 * masses[-1])])


def _draw_contours(
    ax: Axes, points: pd.DataFrame, heights: pd.Series, masks: Sequence[np.ndarray]
) -> list[Artist]:
    handles = []
    for index, mask in enumerate(masks):
        color, style = COLORS[index % len(COLORS)], LINE_STYLES[index % len(LINE_STYLES)]
        group_heights = heights.to_numpy()[mask]
        grid = pd.crosstab(points.iloc[mask, 1], points.iloc[mask, 0], group_heights, aggfunc="sum")
        if len(masks) == 1:
            contours = ax.contourf(grid.columns, grid.index, grid, 10, cmap="Blues")
            ax.figure.colorbar(contours, ax=ax, label=str(heights.name))
        else:
            levels = group_heights.max() * np.array([0.1, 0.5, 0.9])
            contours = ax.contour(grid.columns, grid.index, grid, levels, colors=color, linestyles=style)
            ax.clabel(contours, fmt="%.2g", fontsize="small")
            ax.set_title(f"Contours of {heights.name}", fontsize="medium")
        handles.append(Line2D([], [], color=color, linestyle=style))
    return handles
