"""NumPy implementations of common JAX primitives.

The rules are an optimization: XLA needs about 20 ms to compile an operation that NumPy evaluates in
microseconds. A primitive without a rule is compiled instead.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
from jax.core import ShapedArray
from jax.lax import DotDimensionNumbers, RoundingMethod
from scipy import special

from .numpy_indexing import gather_windows, scatter_windows, slice_window
from .ops import Shape

type NumpyFunction = Callable[..., np.ndarray]

_NATIVE_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905
"""NumPy's arithmetic differs from XLA's on other dtypes: reduced precision, complex and sub-byte types."""


def _compute_quotient(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return np.where(divisor == 0, ~divisor, (dividend - np.fmod(dividend, divisor)) // divisor)


def _compute_remainder(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    remainder = np.fmod(dividend, divisor)
    return remainder if dividend.dtype.kind == "f" else np.where(divisor == 0, dividend, remainder)


def _compute_maximum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Unlike NumPy, XLA orders -0 below 0. A later division exposes the sign."""
    result = np.maximum(left, right)
    has_zero = left.dtype.kind == "f" and not result.all()
    return np.where((left == 0) & (right == 0), left + right, result) if has_zero else result


def _compute_minimum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.minimum(left, right)
    has_zero = left.dtype.kind == "f" and not result.all()
    return np.where((left == 0) & (right == 0), -(-left - right), result) if has_zero else result


def _select_case(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if index.dtype == bool:
        return np.where(index, cases[1], cases[0])
    return np.choose(index, cases, mode="clip")


def _view_as_signed(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.itemsize}")


def _to_total_order(array: np.ndarray) -> np.ndarray:
    """Map floats to integers in the order of IEEE 754's totalOrder, which includes NaN and signed zeros."""
    bits = _view_as_signed(array)
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits) if array.dtype.kind == "f" else array


def _compute_sinpi(array: np.ndarray) -> np.ndarray:
    nearest = np.rint(array)
    result = np.sin(np.pi * (array - nearest)) * (1 - 2 * (nearest % 2))
    return np.where(result == 0, np.copysign(0, array), result)


def _evaluate_polynomial(array: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    return reduce(lambda total, coefficient: total * array + coefficient, reversed(coefficients))


_UFUNCS: dict[str, NumpyFunction] = {
    **{name: getattr(np, name) for name in ["abs", "add", "ceil", "cos", "exp", "expm1", "floor", "log"]},
    **{name: getattr(np, name) for name in ["exp2", "log1p", "log2", "sin", "sqrt", "square", "tanh"]},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power},
    **{"div": _compute_quotient, "rem": _compute_remainder, "max": _compute_maximum, "min": _compute_minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "select_n": _select_case, "is_finite": np.isfinite},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"logistic": special.expit, "erf": special.erf, "erfc": special.erfc},
    **{"atan2": np.arctan2, "sinpi": _compute_sinpi, "polynomial": _evaluate_polynomial},
    **dict.fromkeys(["stop_gradient", "copy"], np.asarray),
    "clamp": lambda lower, array, upper: _compute_minimum(_compute_maximum(lower, array), upper),
    "lt_to": lambda left, right: _to_total_order(left) < _to_total_order(right),
    "le_to": lambda left, right: _to_total_order(left) <= _to_total_order(right),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": lambda array, count: _view_as_signed(array) >> _view_as_signed(count),
    "sign": lambda array: np.where(array == 0, array, np.sign(array)),
    "lgamma": lambda array: np.where(array == -np.inf, np.inf, special.gammaln(array)),
}

POINTWISE_PRIMITIVES = {*_UFUNCS, "convert_element_type", "integer_pow", "round", "rsqrt", "cbrt"}
POINTWISE_PRIMITIVES |= {"erf_inv", "digamma"}


def _convert_dtype(rank: int, array: np.ndarray, new_dtype: np.dtype, **_: object) -> np.ndarray:
    """Cast a float `array` to an integer `new_dtype` as XLA does: overflow saturates, and NaN becomes 0."""
    if array.dtype.kind != "f" or new_dtype.kind not in "iu":
        return array
    bounds = np.iinfo(new_dtype)
    result = np.where((array > bounds.min) & (array < bounds.max), array, 0).astype(new_dtype)
    result = np.where(array <= bounds.min, new_dtype.type(bounds.min), result)
    return np.where(array >= bounds.max, new_dtype.type(bounds.max), result)


def _insert_dims(
    rank: int, array: np.ndarray, shape: Shape, broadcast_dimensions: Shape, **_: object
) -> np.ndarray:
    sizes = [1] * len(shape)
    for dim, size in zip(broadcast_dimensions, array.shape[rank:], strict=True):
        sizes[dim] = size
    if array.ndim > rank + 1:
        array = array.transpose(*range(rank), *(rank + np.argsort(broadcast_dimensions)))
    return array.reshape((*array.shape[:rank], *sizes))


def _join_arrays(join: NumpyFunction, rank: int, arrays: Sequence[np.ndarray], dim: int) -> np.ndarray:
    batch_shape = np.broadcast_shapes(*[array.shape[:rank] for array in arrays])
    return join([np.broadcast_to(array, batch_shape + array.shape[rank:]) for array in arrays], rank + dim)


def _reduce_dims(reduce: NumpyFunction, rank: int, array: np.ndarray, axes: Shape, **_: object) -> np.ndarray:
    return reduce(array, tuple(rank + dim for dim in axes))


def _slice_array(
    rank: int, array: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> np.ndarray:
    strides = strides or (1,) * len(start_indices)
    return array[..., *map(slice, start_indices, limit_indices, strides, strict=True)]


def _transpose_array(rank: int, array: np.ndarray, permutation: Sequence[int]) -> np.ndarray:
    return array.transpose(*range(rank), *[rank + dim for dim in permutation])


def _make_iota(rank: int, shape: Shape, dimension: int, **_: object) -> np.ndarray:
    return np.arange(shape[dimension]).reshape(-1, *[1] * (len(shape) - dimension - 1))


def _round_array(rank: int, array: np.ndarray, rounding_method: RoundingMethod) -> np.ndarray:
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(array)
    return np.where(abs(array - np.trunc(array)) == 0.5, array + np.copysign(0.5, array), np.rint(array))


def _accumulate_dim(ufunc: np.ufunc, rank: int, array: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    flipped_dims = (rank + axis,) if reverse else ()
    return np.flip(ufunc.accumulate(np.flip(array, flipped_dims), rank + axis), flipped_dims)


def _contract_dims(
    rank: int, left: np.ndarray, right: np.ndarray, dimension_numbers: DotDimensionNumbers, **_: object
) -> np.ndarray:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left_labels = [*range(left.ndim - rank)]
    shared_labels = dict(zip([*right_summed, *right_batch], [*left_summed, *left_batch], strict=True))
    right_labels = [shared_labels.get(dim, len(left_labels) + dim) for dim in range(right.ndim - rank)]
    free_labels = [label for label in left_labels + right_labels if label not in shared_labels.values()]
    result_labels = [..., *left_batch, *free_labels]
    return np.einsum(left, [..., *left_labels], right, [..., *right_labels], result_labels, optimize=True)


_RULES_BY_PRIMITIVE: dict[str, NumpyFunction] = {
    "integer_pow": lambda rank, array, y: array**y,
    "convert_element_type": _convert_dtype,
    "broadcast_in_dim": _insert_dims,
    "iota": _make_iota,
    "slice": _slice_array,
    "empty": lambda rank, **_: np.array(0),
    "transpose": _transpose_array,
    "concatenate": lambda rank, *arrays, dimension: _join_arrays(np.concatenate, rank, arrays, dimension),
    "stack": lambda rank, *arrays, axis: _join_arrays(np.stack, rank, arrays, axis),
    **{f"reduce_{name}": partial(_reduce_dims, getattr(np, name)) for name in ("sum", "prod", "max", "min")},
    "reduce_and": partial(_reduce_dims, np.bitwise_and.reduce),
    "reduce_or": partial(_reduce_dims, np.bitwise_or.reduce),
    "argmax": lambda rank, array, axes, index_dtype: array.argmax(rank + axes[0]),
    "argmin": lambda rank, array, axes, index_dtype: array.argmin(rank + axes[0]),
    "cumsum": partial(_accumulate_dim, np.add),
    "cumprod": partial(_accumulate_dim, np.multiply),
    "dot_general": _contract_dims,
    "round": _round_array,
    "bitcast_convert_type": lambda rank, array, new_dtype: array.view(new_dtype),
    "rev": lambda rank, array, dimensions: np.flip(array, tuple(rank + dim for dim in dimensions)),
    "tile": lambda rank, array, reps: np.tile(array, reps),
    "gather": gather_windows,
    "dynamic_slice": slice_window,
    "scatter": partial(scatter_windows, np.ndarray.__setitem__),
    "scatter-add": partial(scatter_windows, np.add.at),
}


def _sort_arrays(
    result_index: int, rank: int, *inputs: np.ndarray, dimension: int, num_keys: int, **_: object
) -> np.ndarray:
    arrays = np.broadcast_arrays(*inputs)
    permutation = np.lexsort(arrays[:num_keys][::-1], rank + dimension)
    return np.take_along_axis(arrays[result_index], permutation, rank + dimension)


def _split_array(result_index: int, rank: int, array: np.ndarray, sizes: Shape, axis: int) -> np.ndarray:
    return array.take(sum(sizes[:result_index]) + np.arange(sizes[result_index]), rank + axis)


_RULES_WITH_MULTIPLE_RESULTS: dict[str, NumpyFunction] = {
    "sort": _sort_arrays,
    "split": _split_array,
    "unstack": lambda result_index, rank, array, axis: array.take(result_index, rank + axis),
}


def find_numpy_rule(
    name: str,
    params: Mapping[str, object],
    inputs: Sequence[ShapedArray],
    result: ShapedArray,
    result_index: int = 0,
) -> NumpyFunction | None:
    """Return the NumPy implementation of the primitive `name`, or None if it must be compiled.

    The rule takes the number of leading axes and the inputs. Its output broadcasts to `result.shape`.
    """
    if not all(aval.dtype in _NATIVE_DTYPES for aval in [*inputs, result]):
        return None
    if name in ("reduce_max", "reduce_min", "gather", "scatter", "scatter-add") and not inputs[0].size:
        return None  # NumPy has no identity element for these reductions, and no index to clamp to.
    if name == "scatter" and params["update_jaxpr"] is not None:
        return None  # `array.at[index].apply(function)`, which does not assign its updates.
    if name == "bitcast_convert_type" and inputs[0].shape != result.shape:
        return None
    if name == "dot_general" and any(aval.dtype != result.dtype for aval in inputs):
        return None
    if name in _RULES_WITH_MULTIPLE_RESULTS:
        return partial(_RULES_WITH_MULTIPLE_RESULTS[name], result_index, **params)
    if name in _UFUNCS and params.get("out_dtype") is None:
        return lambda rank, *arrays: _UFUNCS[name](*arrays)
    return partial(_RULES_BY_PRIMITIVE[name], **params) if name in _RULES_BY_PRIMITIVE else None
