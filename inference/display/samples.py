"""Summarizes and smooths a sampled result whose values are continuous."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby, product
from math import prod

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from ..diagnostics.errors import ModelError
from ..distributions.choice import Choice, get_field_name, get_finite_measure, get_measure
from ..distributions.columnar import ColumnarValues
from ..distributions.columns import factorize_cells
from ..distributions.marginals import get_fields
from ..distributions.values import KeyPath, get_children
from ..ir.ops import Array
from ..sampling.estimates import SampleApproximation
from .frames import compute_sparse_probs, create_row_frame, find_top_indices
from .text import FIELD_ADVICE, MAX_SUMMARY_ROWS, SUMMARY_QUANTILES, Summary, format_frame, format_label

_MAX_LABELS = 10
_POINT_MASS_RATIO = 10
"""Unequal weights, and the repeated states of a chain, rarely make one draw this much heavier than others."""
_MIN_VISIBLE_MASS = 0.002


def get_sample_approximation(choice: Choice) -> SampleApproximation | None:
    estimate = get_measure(choice).error_estimate
    return (
        estimate.approximation
        if estimate and isinstance(estimate.approximation, SampleApproximation)
        else None
    )


def describe_sampling_error(choice: Choice) -> str:
    size, error = float(np.min(choice.effective_sample_size)), float(np.max(choice.error))
    unit = " sd" if has_continuous_samples(choice) or get_measure(choice).is_continuous else ""
    accuracy = (
        "an unknown standard error" if np.isnan(error) else f"a standard error of up to {error:.2g}{unit}"
    )
    return f"A sampled estimate, with {accuracy} (effective sample size {size:,.0f})."


def has_continuous_samples(choice: Choice) -> bool:
    approximation = get_sample_approximation(choice)
    return approximation is not None and approximation.is_continuous(get_measure(choice))


def _iterate_cells(
    value: object, columns: Mapping[KeyPath, Array], path: KeyPath, names: tuple[Hashable, ...]
) -> Iterator[tuple[tuple[Hashable, ...], object]]:
    """Yield the field names of each scalar in `value`, with that scalar or its column."""
    if path in columns or isinstance(value, np.ndarray):
        cells, row_dims = (columns[path], 1) if path in columns else (np.asarray(value), 0)
        yield from (
            ((*names, *index), cells[..., *index][()]) for index in np.ndindex(cells.shape[row_dims:])
        )
    elif (children := get_children(value)) is None:
        yield names, value
    else:
        for (key, child), name in zip(children, get_fields(value), strict=True):
            yield from _iterate_cells(child, columns, (*path, key), (*names, name))


def _iterate_row_samples(choice: Choice) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """For each row of the batch, yield a table with a column for each scalar, and the weights of its rows."""

    def create_record(template: object, columns: Mapping[KeyPath, Array]) -> dict[str, object]:
        cells = _iterate_cells(template, columns, (), ())
        return {
            ", ".join(map(format_label, names or [get_field_name(choice)])): cell for names, cell in cells
        }

    measure, frames = get_finite_measure(choice), []
    for is_columnar, group in groupby(measure.support.entries, lambda entry: type(entry) is ColumnarValues):
        entries = [*group]
        if not is_columnar:
            frames.append(pd.DataFrame([create_record(entry, {}) for entry in entries]))
        frames += [
            pd.DataFrame(create_record(entry.template, entry.columns))
            for entry in entries
            if isinstance(entry, ColumnarValues)
        ]
    frame, (rows, indices, probs) = pd.concat(frames, ignore_index=True), compute_sparse_probs(measure)
    for row in range(prod(choice.batch_shape)):
        is_selected = (rows == row) & (probs > 0)
        yield frame.iloc[indices[is_selected]].reset_index(drop=True), probs[is_selected]


def split_elements(choice: Choice) -> list[Choice]:
    """If the values are continuous samples of arrays or containers, return each shared element's marginal."""
    if not has_continuous_samples(choice):
        return [choice]

    def create_record(value: object) -> dict[str, object]:
        return {
            f"{get_field_name(choice)}[{', '.join(map(format_label, names))}]": cell
            for names, cell in _iterate_cells(value, {}, (), ())
            if names
        }

    if not create_record(choice.values[0]):
        return [choice]
    records = choice.marginal(create_record)
    first, *others = get_measure(records).iterate_templates()
    names = [name for name in get_fields(first) if all(name in get_fields(other) for other in others)]
    return [*map(records.marginal, names)] or [choice]


def _is_continuous(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and column.nunique() > min(_MAX_LABELS, len(column) // 2)


def summarize_samples(choice: Choice) -> Summary:
    row_indices, labels, records = [], [], []
    for row, (frame, probs) in enumerate(_iterate_row_samples(choice)):
        for name, column in frame.items():
            weights, cells = probs[column.notna()], column.dropna()
            if _is_continuous(cells):
                mean = np.average(cells, weights=weights)
                quantiles = np.quantile(
                    cells, [*SUMMARY_QUANTILES.values()], weights=weights, method="inverted_cdf"
                )
                statistics = {"mean": mean, "sd": np.average((cells - mean) ** 2, weights=weights) ** 0.5}
                new_records = {name: statistics | dict(zip(SUMMARY_QUANTILES, quantiles, strict=True))}
            else:
                codes, values = factorize_cells(cells)
                totals = np.bincount(codes, weights)
                new_records = {
                    f"{name} = {format_label(values[index])}": {"probability": totals[index]}
                    for index in find_top_indices(totals, _MAX_LABELS)
                }
            row_indices += [row] * len(new_records)
            labels += new_records
            records += [
                {key: f"{number:.4g}" for key, number in record.items()} for record in new_records.values()
            ]
    label_frame = pd.DataFrame({"": labels})
    if choice.batch_shape:
        rows = format_frame(create_row_frame(get_measure(choice)).iloc[row_indices])
        label_frame = pd.concat([rows, label_frame], axis=1)
    note = f"Showing {MAX_SUMMARY_ROWS} of {len(labels):,} lines." if len(labels) > MAX_SUMMARY_ROWS else ""
    return Summary(
        label_frame.head(MAX_SUMMARY_ROWS), pd.DataFrame(records[:MAX_SUMMARY_ROWS]).fillna(""), note
    )


def evaluate_samples(choice: Choice) -> tuple[np.ndarray, pd.DataFrame, pd.Series, int]:
    """Return a `GridEvaluation`, followed by the number of its dimensions.

    It is a kernel density estimate or, if some value is a point mass and so has no density, the cdf.
    """
    samples = [*_iterate_row_samples(choice)]
    names = (name for frame, _ in samples for name, column in frame.items() if _is_continuous(column))
    fields = [*dict.fromkeys(names)]
    if not 0 < len(fields) <= 2 or any(frame[fields].isna().to_numpy().any() for frame, _ in samples):
        raise ModelError(f"A plot needs one or two continuous fields that all values have. {FIELD_ADVICE}")
    mixed_fields = [
        name
        for frame, probs in samples
        for name, column in frame.items()
        if name in fields and _has_point_mass(column, probs)
    ]
    if mixed_fields and len(fields) > 1:
        raise ModelError(
            f"The field {mixed_fields[0]} has a point mass, which a plot of two fields cannot show. "
            "Use plot_marginals()."
        )
    evaluate = _accumulate_points if mixed_fields else _smooth_points
    row_indices, frames, heights = [], [], []
    for row, (frame, probs) in enumerate(samples):
        labels = frame.drop(columns=fields).map(format_label)
        for rows in (
            labels.groupby([*labels]).indices.values() if labels.shape[1] else [np.arange(len(frame))]
        ):
            points, new_heights = evaluate(frame[fields].to_numpy(float)[rows], probs[rows])
            frames.append(pd.DataFrame(points, columns=fields).assign(**labels.iloc[rows[0]]))
            row_indices += [row] * len(points)
            heights += new_heights.tolist()
    return (
        np.array(row_indices),
        pd.concat(frames, ignore_index=True),
        pd.Series(heights, name="cdf" if mixed_fields else "smoothed density"),
        len(fields),
    )


def _has_point_mass(column: pd.Series, probs: np.ndarray) -> bool:
    """Return whether a visible value far outweighs a typical draw among the lighter values."""
    masses = np.sort(np.bincount(np.unique(column.to_numpy(float), return_inverse=True)[1], probs))
    typical_masses = np.cumsum(masses**2) / np.cumsum(masses)
    thresholds = np.maximum(_POINT_MASS_RATIO * typical_masses[:-1], _MIN_VISIBLE_MASS)
    return not _is_continuous(column) or bool((masses[1:] > thresholds).any())


def _accumulate_points(points: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cdf before and after each value at which it passes a multiple of `_MIN_VISIBLE_MASS`."""
    values, inverse_indices = np.unique(points, return_inverse=True)
    cdf = np.cumulative_sum(np.bincount(inverse_indices.ravel(), probs), include_initial=True)
    is_shown = np.diff(np.floor(cdf / cdf[-1] / _MIN_VISIBLE_MASS)) > 0
    return values[is_shown].repeat(2)[:, None], np.stack([cdf[:-1], cdf[1:]], -1)[is_shown].ravel()


def _smooth_points(points: np.ndarray, probs: np.ndarray) -> tuple[list[tuple[float, ...]], np.ndarray]:
    """Use Scott's bandwidth, with reflection at the edges, where the support may end."""
    ndim, size = points.shape[1], probs.sum() ** 2 / (probs**2).sum()
    low, lower, upper, high = np.quantile(
        points, [0.001, 0.25, 0.75, 0.999], 0, weights=probs, method="inverted_cdf"
    )
    spread = np.where(upper > lower, upper - lower, np.where(high > low, high - low, 1.0))
    ranges = [*zip(np.maximum(low, lower - 6 * spread), np.minimum(high, upper + 6 * spread), strict=True)]
    masses, edges = np.histogramdd(points, 400 if ndim == 1 else 60, ranges, weights=probs)
    widths = np.array([edge[1] - edge[0] for edge in edges])
    density = gaussian_filter(masses, spread / 1.349 * size ** (-1 / (ndim + 4)) / widths) / widths.prod()
    return [*product(*[(edge[1:] + edge[:-1]) / 2 for edge in edges])], density.ravel()
