"""Named axes, and broadcasting arrays over them."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, overload

import jax
import numpy as np

from .ops import Array, Shape


class Axis(NamedTuple):
    """A named dimension. Its level is one more than the number of axes that were open at its creation."""

    level: int
    size: int


type Axes = tuple[Axis, ...]

ROW_LEVEL = 0
"""The level of the row axis of `over`, which always comes first and is never reduced."""


class BroadcastPlan(NamedTuple):
    broadcast_axes: Axes
    result_axes: Axes
    signature: Hashable
    """Equal for plans that differ only in the names of their axes."""


def has_row_axis(axes: Axes) -> bool:
    return bool(axes) and axes[0].level == ROW_LEVEL


def drop_row_axis(axes: Axes) -> Axes:
    return axes[1:] if has_row_axis(axes) else axes


def get_axis_sizes(axes: Iterable[Axis]) -> Shape:
    return tuple([axis.size for axis in axes])


@lru_cache(maxsize=4096)
def count_positions(axes: Axes) -> int:
    return prod(get_axis_sizes(axes))


def merge_axes(layouts: Sequence[Axes]) -> Axes:
    """Return the union of `layouts`, ordered so that an array that has all the axes is not transposed."""
    unique_layouts = [axes for axes in dict.fromkeys(layouts) if axes]
    if len(unique_layouts) <= 1:
        return unique_layouts[0] if unique_layouts else ()
    unique_layouts.sort(key=count_positions, reverse=True)
    merged_axes = tuple(dict.fromkeys(axis for axes in unique_layouts for axis in axes))
    if merged_axes == unique_layouts[0]:
        return merged_axes
    # The result is a new array, so its longest axis can be last, where loops are vectorized.
    return tuple(sorted(merged_axes, key=lambda axis: (axis.level != ROW_LEVEL, axis.size, axis.level)))


@lru_cache(maxsize=4096)
def plan_broadcast(broadcast_axes: Axes | None, result_axes: Axes | None, *input_axes: Axes) -> BroadcastPlan:
    broadcast_axes = merge_axes(input_axes) if broadcast_axes is None else broadcast_axes
    result_axes = broadcast_axes if result_axes is None else result_axes
    dims = [
        tuple([broadcast_axes.index(axis) if axis in broadcast_axes else -1 for axis in axes])
        for axes in (result_axes, *input_axes)
    ]
    signature = has_row_axis(broadcast_axes), get_axis_sizes(broadcast_axes), *dims
    return BroadcastPlan(broadcast_axes, result_axes, signature)


def get_reduced_dims(axes: Axes, kept_axes: Axes) -> tuple[int, ...]:
    """Return the negative index in `axes` of each axis that is not in `kept_axes`."""
    return tuple(dim - len(axes) for dim, axis in enumerate(axes) if axis not in kept_axes)


@overload
def align_dims(array: np.ndarray, dims: Sequence[int], rank: int, ndim: int = 0) -> np.ndarray: ...
@overload
def align_dims(array: jax.Array, dims: Sequence[int], rank: int, ndim: int = 0) -> jax.Array: ...
def align_dims(array: Array, dims: Sequence[int], rank: int, ndim: int = 0) -> Array:
    """Move the leading dimensions of `array` to `dims` among `rank`, and pad the trailing ones to `ndim`."""
    permutation, shape = _plan_alignment(array.shape, tuple(dims), rank, ndim)
    array = array.transpose(permutation) if permutation else array
    return array if array.shape == shape else array.reshape(shape)


@lru_cache(maxsize=4096)
def _plan_alignment(shape: Shape, dims: tuple[int, ...], rank: int, ndim: int) -> tuple[Shape | None, Shape]:
    axis_count = len(dims)
    leading_shape = [1] * (rank + max(ndim - len(shape) + axis_count, 0))
    for source, destination in enumerate(dims):
        leading_shape[destination] = shape[source]
    permutation = (*sorted(range(axis_count), key=dims.__getitem__), *range(axis_count, len(shape)))
    is_identity = list(permutation) == sorted(permutation)
    return None if is_identity else permutation, (*leading_shape, *shape[axis_count:])
