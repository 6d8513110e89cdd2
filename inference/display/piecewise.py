"""Tabulates a piecewise measure: its density on a grid, or the moments and quantiles of each field.

The points of a grid are along a dimension before the batch dimensions.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import isfinite, prod
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from scipy.stats import qmc

from ..compiler.evaluation import call_in_graph
from ..diagnostics.errors import ModelError
from ..distributions.choice import Choice, get_field_name, get_measure, has_finite_support, wrap_measure
from ..distributions.columnar import ColumnarValues
from ..distributions.equality import compute_equality_key
from ..distributions.marginals import get_fields
from ..distributions.values import KeyPath, substitute_leaves
from ..integration.components import ClosedComponent
from ..integration.piecewise import PiecewiseMeasure
from ..integration.sampling import sample_components
from ..ir.graph import get_current_graph
from ..ir.node import Node
from .frames import (
    check_concrete_measure,
    create_row_frame,
    create_tidy_frame,
    create_value_frame,
    is_traced_measure,
)
from .text import FIELD_ADVICE, MAX_SUMMARY_ROWS, SUMMARY_QUANTILES, Summary, format_frame, format_label

_CURVE_POINT_COUNT = 401
_CONTOUR_POINT_COUNT = 61
_MAX_BISECTIONS = 30
_MIN_DRAWS = 2_000
"""Stratified draws sample every mode whose probability exceeds about `1 / _MIN_DRAWS`."""
_MAX_INTEGER_POINTS = 100_000

type _FieldStatistics = tuple[str, Mapping[str, ArrayLike]]
"""A field's label, and its statistics by name, each with the batch's shape."""


class GridEvaluation(NamedTuple):
    """One entry for each point of each row's grid."""

    row_indices: np.ndarray
    values: pd.DataFrame
    heights: pd.Series
    """Named "density", "probability" or "cdf"."""


def get_piecewise_measure(choice: Choice) -> PiecewiseMeasure:
    return cast(PiecewiseMeasure, get_measure(choice))


def _has_costly_quantiles(choice: Choice) -> bool:
    """Return whether a component has over two integration variables. A quantile costs about 40 integrals."""
    return any(len(component.structure.sites) > 2 for component in get_piecewise_measure(choice).components)


def _add_batch_dims(points: Sequence[float] | np.ndarray, choice: Choice) -> np.ndarray:
    return np.reshape(points, (-1, *[1] * len(choice.batch_shape)))


def convert_piecewise_to_frame(choice: Choice) -> pd.DataFrame:
    return create_tidy_frame(get_measure(choice), *evaluate_on_grid(choice))


def evaluate_on_grid(choice: Choice) -> GridEvaluation:
    """Evaluate the density or probability of `choice` or, if it has neither, its cdf."""
    measure = get_piecewise_measure(choice)
    check_concrete_measure(measure)
    entries = [component.structure.entry for component in measure.components]
    entries = [*{(compute_equality_key(entry.template), *entry.columns): entry for entry in entries}.values()]
    leaf_count = max(len(entry.columns) for entry in entries)
    specs = [spec for component in measure.components for spec in component.leaf_specs.values()]
    if leaf_count > 2 or any(spec.aval.shape for spec in specs):
        raise ModelError(f"A grid can show up to two scalar fields of a result. {FIELD_ADVICE}")
    point_count = _CURVE_POINT_COUNT if leaf_count == 1 else _CONTOUR_POINT_COUNT
    key_paths = {key_path for entry in entries for key_path in entry.columns}
    grids = {key_path: _create_grid(_select_leaf(measure, key_path), point_count) for key_path in key_paths}
    try:
        name = "density" if measure.is_continuous else "probability"
        return _evaluate_entries(choice, entries, grids, lambda value: np.exp(choice.log_prob(value)), name)
    except ModelError as error:
        if not measure.is_continuous:
            raise
        if not measure.is_numeric:
            raise ModelError(f"The fields have no joint density to show. {FIELD_ADVICE}") from error
    atoms = [cast(float, entry.template) for entry in entries if not entry.columns]
    grids = {(): _extend_to_atoms(choice, grids[()], [*filter(isfinite, atoms)])}
    return _evaluate_entries(choice, [entry for entry in entries if entry.columns], grids, choice.cdf, "cdf")


def _evaluate_entries(
    choice: Choice,
    entries: Sequence[ColumnarValues],
    grids: Mapping[KeyPath, np.ndarray],
    function: Callable[..., ArrayLike],
    name: str,
) -> GridEvaluation:
    """Evaluate `function` on the Cartesian product of the grids of each entry's leaves."""
    values, heights = [], []
    for entry in entries:
        sizes = [len(grids[key_path]) for key_path in entry.columns]
        mesh, shape = np.indices(sizes).reshape(len(sizes), prod(sizes)), (prod(sizes), *choice.batch_shape)
        leaves = {key_path: grids[key_path][mesh[dim]] for dim, key_path in enumerate(entry.columns)}
        heights.append(np.ravel(function(substitute_leaves(entry.template, leaves))))
        columns = {key_path: np.broadcast_to(leaf, shape).ravel() for key_path, leaf in leaves.items()}
        for index in range(prod(shape)):
            cells = {key_path: column.item(index) for key_path, column in columns.items()}
            values.append(substitute_leaves(entry.template, cells))
    row_indices = np.arange(len(values)) % prod(choice.batch_shape)
    order = np.argsort(row_indices, kind="stable")
    value_frame = create_value_frame([values[index] for index in order])
    return GridEvaluation(row_indices[order], value_frame, pd.Series(np.hstack(heights)[order], name=name))


def _extend_to_atoms(choice: Choice, grid: np.ndarray, atoms: Sequence[float]) -> np.ndarray:
    """Add points around the `atoms` that `grid` does not span, so that the cdf shows its jumps there."""
    outer_atoms = [atom for atom in atoms if ((atom <= grid[0]) | (atom >= grid[-1])).any()]
    offsets = _add_batch_dims([-1 / 31, -1e-6, 0, 1 / 31], choice) * (grid[-1] - grid[0])
    return np.sort(np.concatenate([grid, *[atom + offsets for atom in outer_atoms]]), 0)


def _select_leaf(measure: PiecewiseMeasure, key_path: KeyPath) -> Choice:
    """Return the distribution of one leaf, over the components that have it."""

    def select_column(entry: ColumnarValues) -> ColumnarValues:
        return ColumnarValues(None, {(): entry.columns[key_path]}, 1)

    groups = [
        [component.pushforward(select_column) for component in group if key_path in component.leaf_specs]
        for group in measure.component_groups
    ]
    return wrap_measure(replace(measure, component_groups=groups))


def _create_grid(marginal: Choice, point_count: int) -> np.ndarray:
    """Return points that cover most of the mass of a distribution of scalars."""
    if not get_measure(marginal).is_continuous:
        return _create_integer_grid(marginal)
    if _has_costly_quantiles(marginal):
        mean, sd = np.asarray(marginal.mean), np.sqrt(marginal.variance)
        grid = np.linspace(mean - 4 * sd, mean + 4 * sd, min(point_count, 121))
    else:
        probs = _add_batch_dims([0.001, 0.1, 0.9, 0.999], marginal)
        low, lower, upper, high = np.asarray(marginal.icdf(probs))
        margin = 2 * (upper - lower)
        low, high = np.maximum(low, lower - margin), np.minimum(high, upper + margin)
        grid = np.linspace(low - (high - low) / 31, high + (high - low) / 31, point_count)
    with suppress(ModelError):  # Without a density the cdf is shown, and it reveals every mode.
        return _refine_around_modes(marginal, grid)
    return grid


def _create_integer_grid(marginal: Choice) -> np.ndarray:
    bounds = np.rint(marginal.icdf(_add_batch_dims([1e-6, 1 - 1e-6], marginal))).astype(int)
    if np.max(marginal.expectation(lambda value: abs(value - round(value)))) > 1e-9:
        raise ModelError("An infinite discrete support must be of integers to be listed. Return the counts.")
    point_count = np.ptp(bounds) + 1
    if point_count > _MAX_INTEGER_POINTS:
        raise ModelError(f"{point_count:,} integers are too many to list. Use cdf(), icdf() or prob().")
    return _add_batch_dims(np.arange(bounds.min(), bounds.max() + 1), marginal)


def _refine_around_modes(marginal: Choice, grid: np.ndarray) -> np.ndarray:
    """Return the uniform `grid` with points added at unresolved modes, by sampling and then bisection."""

    def compute_density(points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.exp(marginal.log_prob(points)), posinf=0)

    densities, is_costly = compute_density(grid), _has_costly_quantiles(marginal)
    # Even and odd points must both integrate to 1, since a single coarse sum may do so by chance.
    integrals = np.array([np.trapezoid(densities[start::2], grid[start::2], axis=0) for start in (0, 1)])
    is_complete = (abs(integrals - 1) < 0.02).all()
    if is_complete and is_costly:
        return grid
    draws = _draw_stratified_values(get_piecewise_measure(marginal), len(grid) if is_costly else _MIN_DRAWS)
    # Beyond the grid, the threshold omits a tail but not a mode.
    peak = densities.max(0)
    threshold = 0.1 * peak if is_complete else 0.01 * np.minimum(peak, 1 / (grid[-1] - grid[0]))
    is_missed = compute_density(draws) - 1.2 * _get_cell_densities(draws, grid, densities) > threshold
    if is_complete and not is_missed.any():
        return grid
    draw_order = np.argsort(~is_missed, 0, kind="stable")
    new_points = np.take_along_axis(draws, draw_order[: max(is_missed.sum(0).max(), 1)], 0)
    for _ in range(_MAX_BISECTIONS):
        grid = np.concatenate([grid, new_points])
        densities, order = np.concatenate([densities, compute_density(new_points)]), np.argsort(grid, 0)
        grid, densities = np.take_along_axis(grid, order, 0), np.take_along_axis(densities, order, 0)
        cell_errors = abs(np.diff(densities, axis=0)) * np.diff(grid, axis=0)
        split_count = (cell_errors > 0.2 / len(grid)).sum(0).max()
        if not split_count:
            break
        midpoints = (grid[1:] + grid[:-1]) / 2
        new_points = np.take_along_axis(midpoints, np.argsort(-cell_errors, 0)[:split_count], 0)
    return grid


def _draw_stratified_values(measure: PiecewiseMeasure, min_count: int) -> np.ndarray:
    """Return draws of a scalar from a low-discrepancy sequence."""
    draw_count = max(min_count, 4 * max(map(len, measure.component_groups)))
    site_count = max(len(component.structure.sites) for component in measure.components)
    uniforms = qmc.Halton(1 + site_count, rng=0).random(draw_count).T

    def draw_row(components: list[ClosedComponent]) -> Node:
        return sample_components(components, get_current_graph().lift_value(uniforms), 1)

    return np.moveaxis(np.asarray(call_in_graph(measure.map_rows, draw_row))[..., 1], -1, 0)


def _get_cell_densities(points: np.ndarray, grid: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Return the larger of the `densities` on either side of each point in a uniform `grid`, or 0 outside."""
    indices = np.clip(np.floor((points - grid[0]) / (grid[1] - grid[0])), 0, len(grid) - 2).astype(int)
    max_densities = np.take_along_axis(np.maximum(densities[1:], densities[:-1]), indices, 0)
    return np.where((points >= grid[0]) & (points <= grid[-1]), max_densities, 0)


def summarize_piecewise_choice(choice: Choice) -> Summary | None:
    if is_traced_measure(get_measure(choice)):
        return None
    fields, row_count = [*_compute_statistics(choice, ())], prod(choice.batch_shape)
    shown_count = min(row_count, max(MAX_SUMMARY_ROWS // len(fields), 1))
    records = [
        {name: _format_statistic(np.ravel(array)[row]) for name, array in statistics.items()}
        for row in range(shown_count)
        for _, statistics in fields
    ]
    labels = pd.DataFrame({"": [label for label, _ in fields] * shown_count})
    if choice.batch_shape:
        row_indices = np.arange(shown_count).repeat(len(fields))
        rows = format_frame(create_row_frame(get_measure(choice)).iloc[row_indices])
        labels = rows if len(fields) == 1 else pd.concat([rows, labels], axis=1)
    notes, error = [], np.max(choice.error)
    if shown_count < row_count:
        notes.append(f"Showing the first {shown_count} of {row_count:,} rows.")
    if error:
        notes.append(f"The estimated error is {error:.0e}.")
    return Summary(labels, pd.DataFrame(records).fillna(""), " ".join(notes))


def _compute_statistics(choice: Choice, key_path: tuple[Hashable, ...]) -> Iterator[_FieldStatistics]:
    """Yield statistics for each number and each label in the values of `choice`, which is at `key_path`."""
    label = ", ".join(map(format_label, key_path)) or format_label(get_field_name(choice))
    if has_finite_support(choice):
        for value in choice.values[:MAX_SUMMARY_ROWS]:
            yield f"{label} = {format_label(value)}", {"probability": choice.prob(value)}
    elif get_measure(choice).is_numeric:
        yield from _compute_numeric_statistics(choice, label)
    else:
        first, *others = map(get_fields, get_measure(choice).iterate_templates())
        shared_keys = [key for key in first if all(key in other for other in others)]
        for key in shared_keys:
            yield from _compute_statistics(choice.marginal(key), (*key_path, key))
        if not shared_keys:
            yield label, {}


def _compute_numeric_statistics(choice: Choice, label: str) -> Iterator[_FieldStatistics]:
    leaf_specs = (component.leaf_specs for component in get_piecewise_measure(choice).components)
    event_shape = next(filter(None, leaf_specs))[()].aval.shape
    shape = choice.batch_shape + event_shape
    statistics = {
        "mean": _compute_or_nan(lambda: choice.mean, shape),
        "sd": _compute_or_nan(lambda: choice.variance**0.5, shape),
    }
    if event_shape:
        for index in np.ndindex(event_shape):
            yield f"{label}{list(index)}", {name: array[..., *index] for name, array in statistics.items()}
        return
    if not _has_costly_quantiles(choice):
        probs = _add_batch_dims([*SUMMARY_QUANTILES.values()], choice)
        quantiles = _compute_or_nan(lambda: choice.icdf(probs), (len(probs), *shape))
        statistics |= zip(SUMMARY_QUANTILES, quantiles, strict=True)
        # Show 0 for a statistic that is 0 up to integration error.
        tolerance = 1e-6 * (statistics["95%"] - statistics["5%"])
        statistics = {name: np.where(abs(array) < tolerance, 0, array) for name, array in statistics.items()}
    yield label, statistics


def _compute_or_nan(compute: Callable[[], ArrayLike], shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.asarray(compute()) + np.zeros(shape)
    except ModelError:
        return np.full(shape, np.nan)


def _format_statistic(number: float) -> str:
    return "–" if np.isnan(number) else f"{number:.5g}"
