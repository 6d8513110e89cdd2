"""Equality of floats up to rounding error.

The tolerance depends on the magnitude of the two floats, never on that of other values. Integers are exact.
A cancellation residue, such as 0.1 + 0.2 − 0.3, equals 0 unless the support has other tiny values.
"""

import math
from collections.abc import Collection
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ..ir.ops import Array


class _Precision(NamedTuple):
    epsilon: float
    relative_tolerance: float
    absolute_tolerance: float
    """A small number may be the difference of larger numbers, and inherit their rounding error."""
    max_relative_tolerance: float
    """Caps `absolute_tolerance`, as a fraction of the number."""


_FLOAT64, _FLOAT32 = _Precision(2.0**-52, 1e-13, 2e-12, 1e-9), _Precision(2.0**-23, 1e-6, 2e-6, 1e-4)


def _get_precision(*arrays: Array) -> _Precision:
    dtypes = (jax.dtypes.canonicalize_dtype(float), *[array.dtype for array in arrays])
    return _FLOAT32 if np.float32 in dtypes else _FLOAT64


def _is_close(xp: ModuleType, left: Array, right: Array, precision: _Precision) -> Array:
    magnitude = xp.minimum(abs(left), abs(right))
    min_tolerance = xp.minimum(precision.absolute_tolerance, precision.max_relative_tolerance * magnitude)
    tolerance = xp.maximum(precision.relative_tolerance * magnitude, min_tolerance)
    has_fraction = (left != xp.floor(left)) | (right != xp.floor(right))
    return (left == right) | ((abs(left - right) <= tolerance) & has_fraction)


def _is_match(xp: ModuleType, query: Array, point: Array, precision: _Precision) -> Array:
    """Return whether `query` matches its nearest `point`. Either may have been cast from float32."""

    def was_float32(number: Array) -> Array:
        return (number.astype(np.float32) == number) & (number * 2**12 != xp.floor(number * 2**12))

    is_float32_match = (was_float32(query) | was_float32(point)) & _is_close(xp, query, point, _FLOAT32)
    return _is_close(xp, query, point, precision) | is_float32_match


def _is_residue(xp: ModuleType, numbers: Array, precision: _Precision) -> Array:
    """Detect cancellation residues: small multiples of epsilon, or fractions of it with long decimals."""
    magnitude, epsilon = abs(numbers), precision.epsilon
    # A logarithm and a power would dominate the run time of a planner's step.
    unit, *decades = [10.0 ** (math.floor(math.log10(epsilon / 256)) + offset) for offset in range(4)]
    for decade in decades:
        unit = xp.where(magnitude >= decade, decade, unit)
    multiple, mantissa = magnitude * (1024 / epsilon), magnitude / unit
    is_near_epsilon = (magnitude > epsilon / 256) & (magnitude < 4 * epsilon)
    is_fraction = is_near_epsilon & (abs(mantissa - xp.round(mantissa)) > 1e-4)
    is_residue = ((magnitude < precision.absolute_tolerance) & (multiple == xp.floor(multiple))) | is_fraction
    # Python's arithmetic is float64, regardless of JAX's precision.
    return is_residue if precision is _FLOAT64 else is_residue | _is_residue(xp, numbers, _FLOAT64)


def _remove_rounding_residues[T: Array](
    xp: ModuleType, numbers: T, points: Array, precision: _Precision
) -> T:
    """Replace residues by 0, unless `points` has other tiny numbers along its last dimension."""
    if xp is np and not ((abs(numbers) < precision.absolute_tolerance) & (numbers != 0)).any():
        return numbers
    is_tiny_value = (abs(points) < 100 * precision.absolute_tolerance) & ~_is_residue(xp, points, precision)
    has_tiny_value = is_tiny_value.any(-1, keepdims=points.ndim > 1)
    return xp.where(_is_residue(xp, numbers, precision) & ~has_tiny_value, 0, numbers)


def compute_argmax_mask(xp: ModuleType, numbers: Array) -> Array:
    """Return a mask of the numbers along the last dimension that equal the greatest, up to rounding.

    Numbers that are all tiny and nonnegative may be likelihoods. In that case, only the low-order bits of a
    number near 1, such as the residue of 0.1 + 0.2 - 0.3, count as 0.
    """
    precision = _get_precision(numbers)
    rounded_numbers = _remove_rounding_residues(xp, numbers, numbers, precision)
    if rounded_numbers is not numbers:
        is_tiny = ((numbers >= 0) & (numbers < precision.absolute_tolerance)) | (numbers == -np.inf)
        multiple = numbers * (16 / precision.epsilon)
        is_last_bits = (multiple < 64) & (multiple == xp.floor(multiple))
        numbers = xp.where(is_tiny.all(-1, keepdims=True) & ~is_last_bits, numbers, rounded_numbers)
    return _is_close(xp, numbers, numbers.max(-1, keepdims=True), precision)


def is_well_separated(grid: object) -> bool:
    """Return whether `grid` is a NumPy vector that increases by far more than rounding error at each step."""
    if type(grid) is not np.ndarray or grid.ndim != 1:
        return False
    if grid.dtype.kind != "f":
        return bool((grid[1:] > grid[:-1]).all())
    with np.errstate(all="ignore"):
        min_steps = 2 * _get_precision(grid).absolute_tolerance * np.maximum(abs(grid[1:]), 1)
        return bool((grid[1:] - grid[:-1] > min_steps).all())


def is_short_and_well_separated(values: Collection[object]) -> bool:
    """A fast path of `is_well_separated` for up to 8 unsorted floats, the typical result of a planner."""
    if len(values) > 8 or {*map(type, values)} != {float}:
        return False
    neighbors = pairwise(sorted(cast("Collection[float]", values)))
    return all(high - low > 2 * _FLOAT32.absolute_tolerance * max(abs(high), 1) for low, high in neighbors)


def merge_close_points(grid: np.ndarray) -> np.ndarray | None:
    """Return sorted `grid` with each run of close points set to its shortest decimal, or None if no runs."""
    if is_well_separated(grid):
        return None
    precision = _get_precision(grid)
    with np.errstate(all="ignore"):
        points = _remove_rounding_residues(np, grid, grid, precision)
        starts = np.flatnonzero(np.r_[True, ~_is_close(np, points[:-1], points[1:], precision)])
        ends = np.r_[starts[1:], len(grid)]
        # A run that is wider than rounding error is a very fine grid.
        is_one_value = (ends - starts > 1) & _is_close(np, points[starts], points[ends - 1], precision)
    merged_grid = grid.copy()
    for start, end in zip(starts[is_one_value], ends[is_one_value], strict=True):
        merged_grid[start:end] = min(points[start:end], key=lambda point: len(str(point)))
    return merged_grid if is_one_value.any() else None


def find_grid_indices(grid: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of each of `queries` in a sorted `grid` of distinct points, or −1."""
    upper = np.minimum(np.searchsorted(grid, queries), len(grid) - 1)
    is_exact = grid[upper] == queries
    if is_exact.all() or "f" not in (grid.dtype.kind, queries.dtype.kind):
        return np.where(is_exact, upper, -1)
    with np.errstate(all="ignore"):
        precision, lower, grid = _get_precision(grid, queries), np.maximum(upper - 1, 0), grid.astype(float)
        nearest = np.where(abs(grid[lower] - queries) < abs(grid[upper] - queries), lower, upper)
        queries = _remove_rounding_residues(np, queries.astype(float), grid, precision)
        is_match = _is_match(
            np, queries, _remove_rounding_residues(np, grid[nearest], grid, precision), precision
        )
    return np.where(is_exact, upper, np.where(is_match, nearest, -1))


def compute_match_mask(points: ArrayLike, query: ArrayLike, is_merged: bool) -> jax.Array:
    """Return a mask of the unsorted `points` that a traced `query` matches, along a new last dimension.

    Unless `is_merged` is true, `points` may contain several roundings of one value.
    """
    points, query = lax.stop_gradient(jnp.asarray(points)), lax.stop_gradient(jnp.asarray(query))[..., None]
    is_equal = points == query
    if not any(jnp.issubdtype(array.dtype, jnp.floating) for array in (points, query)):
        return is_equal
    precision, points = _get_precision(points, query), points.astype(float)
    query = _remove_rounding_residues(jnp, query.astype(float), points, precision)
    points = _remove_rounding_residues(jnp, points, points, precision)
    distance = jnp.where(is_equal, 0, abs(points - query))
    is_nearest = distance == jnp.where(jnp.isnan(distance), jnp.inf, distance).min(-1, keepdims=True)
    nearest = jnp.where(is_nearest, points, -jnp.inf).max(-1, keepdims=True)
    is_candidate = is_nearest if is_merged else _is_close(jnp, points, nearest, precision)
    return is_equal | (is_candidate & _is_match(jnp, query, nearest, precision))
