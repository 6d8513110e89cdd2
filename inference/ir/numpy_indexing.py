"""NumPy implementations of JAX's gather and scatter primitives. Each input has `rank` leading axes."""

from collections.abc import Callable

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from .ops import Shape

type _Key = tuple[np.ndarray, ...]


def _index_windows(
    rank: int, shape: Shape, indices: np.ndarray, dims: GatherDimensionNumbers, window_sizes: Shape
) -> tuple[_Key, np.ndarray]:
    """Return the key that gathers clamped windows from an array of `shape`, and where they are in range."""
    starts = np.expand_dims(indices, tuple(rank + dim for dim in dims.offset_dims))
    ndim = starts.ndim - 1

    def make_range(size: int, dim: int) -> np.ndarray:
        return np.arange(size).reshape(-1, *[1] * (ndim - dim - 1))

    key = [*map(make_range, shape[:rank], range(rank), strict=True), *[np.array(0)] * len(window_sizes)]
    dropped_dims = dims.collapsed_slice_dims + dims.operand_batching_dims
    window_dims = [dim for dim in range(len(window_sizes)) if dim not in dropped_dims]
    for dim, result_dim in zip(window_dims, dims.offset_dims, strict=True):
        key[rank + dim] = make_range(window_sizes[dim], rank + result_dim)
    batch_dims = [dim for dim in range(rank, ndim) if dim - rank not in dims.offset_dims]
    for dim, batch_index in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True):
        key[rank + dim] = make_range(shape[rank + dim], batch_dims[batch_index])
    is_in_range = np.ones(starts.shape[:-1], bool)
    for position, dim in enumerate(dims.start_index_map):
        clamped_starts = np.clip(starts[..., position], 0, shape[rank + dim] - window_sizes[dim])
        is_in_range &= clamped_starts == starts[..., position]
        key[rank + dim] = key[rank + dim] + clamped_starts.astype(np.intp)
    return tuple(key), is_in_range


def gather_windows(
    rank: int,
    array: np.ndarray,
    indices: np.ndarray,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: GatherScatterMode = GatherScatterMode.CLIP,
    fill_value: float | None = None,
    **_: object,
) -> np.ndarray:
    key, is_in_range = _index_windows(rank, array.shape, indices, dimension_numbers, slice_sizes)
    if mode is not GatherScatterMode.FILL_OR_DROP or is_in_range.all():
        return array[key]
    return np.where(is_in_range, array[key], np.asarray(fill_value).astype(array.dtype))


def slice_window(rank: int, array: np.ndarray, *starts: np.ndarray, slice_sizes: Shape) -> np.ndarray:
    all_dims, indices = tuple(range(len(starts))), np.stack(np.broadcast_arrays(*starts), -1)
    return gather_windows(rank, array, indices, GatherDimensionNumbers(all_dims, (), all_dims), slice_sizes)


def scatter_windows(
    update_in_place: Callable[[np.ndarray, _Key, np.ndarray], None],
    rank: int,
    *inputs: np.ndarray,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
    **_: object,
) -> np.ndarray:
    (array, indices, updates), dims = inputs, GatherDimensionNumbers(*map(tuple, dimension_numbers))
    batch_shape = np.broadcast_shapes(*[operand.shape[:rank] for operand in inputs])
    result = np.broadcast_to(array, batch_shape + array.shape[rank:]).copy()
    update_sizes = (updates.shape[rank + dim] for dim in dims.offset_dims)
    dropped_dims = dims.collapsed_slice_dims + dims.operand_batching_dims
    window_sizes = tuple(1 if dim in dropped_dims else next(update_sizes) for dim in range(array.ndim - rank))
    key, is_in_range = _index_windows(rank, result.shape, indices, dims, window_sizes)
    is_kept, updates, *key = np.broadcast_arrays(
        is_in_range | (mode is GatherScatterMode.CLIP), updates, *key
    )
    update_in_place(result, tuple(index[is_kept] for index in key), updates[is_kept])
    return result
