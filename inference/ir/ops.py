"""The operations of a graph, each implemented once for both NumPy and JAX."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Array = np.ndarray | jax.Array
type ArrayFunction = Callable[..., Array]
type Shape = tuple[int, ...]


class Backend(NamedTuple):
    """The context of an operation. Each input has `rank` leading dimensions for axes, and then its shape."""

    xp: ModuleType
    rank: int
    has_tangent: tuple[bool, ...] = ()
    """Whether each input may have a tangent."""
    step_index: int = 0
    """The index of the instruction in its program."""

    def stop_gradient[T](self, value: T) -> T:
        return lax.stop_gradient(value) if any(self.has_tangent) else value

    def inline_jit_calls(self) -> AbstractContextManager[object]:
        """Return a context in which `jnp` functions trace in half the time. It would unroll a `lax.scan`."""
        return jax.disable_jit() if self.xp is jnp else nullcontext()


class Op(NamedTuple):
    """An operation, which is evaluated as `run(backend, *inputs, *params)`."""

    run: ArrayFunction
    params: tuple[Any, ...] = ()
    is_pointwise: bool = False
    """Whether the shapes of the inputs broadcast against each other."""
    is_variadic: bool = False
    """Whether `run` receives all inputs as one array, stacked along the first dimension after the axes."""
    padding_value: float | None = None
    """For a variadic operation, an additional input that does not change the result."""
    is_data_movement: bool = False
    """Whether `run` does no arithmetic, so that constant folding is worthwhile at any size."""
    creates_row_axis: bool = False
    """Whether the result has a row axis although the input has none."""
    is_lazy: bool = False
    """Whether the result is exempt from `limits.elements`, because most consumers read only the inputs."""


def apply_identity(backend: Backend, array: Array, *_: object) -> Array:
    return array


def _apply_error_mask(backend: Backend, array: Array, error_mask: Array) -> Array:
    # An invalid condition is true, so that its execution is not rejected before the error is reported.
    fill_value = np.nan if jnp.issubdtype(array.dtype, np.inexact) else True
    return backend.xp.where(error_mask, fill_value, array).astype(array.dtype)


ALIAS = Op(apply_identity, is_data_movement=True)
"""The same data in the same order, with other axes or another type."""
ERROR_MASKED = Op(_apply_error_mask, is_pointwise=True)
"""A value and the mask of its invalid elements (see `error_masks.py`)."""


def vmap_leading_dims(function: ArrayFunction, rank: int, *inputs: Array) -> Array:
    """Map a JAX function over `rank` leading dimensions of `inputs`, which broadcast."""
    if rank == 0:
        return function(*inputs)
    map_inner_dims = partial(vmap_leading_dims, function, rank - 1)
    in_axes = [0 if array.shape[0] > 1 else None for array in inputs]
    inputs = tuple(array if array.shape[0] > 1 else array.reshape(array.shape[1:]) for array in inputs)
    if 0 in in_axes:
        return jax.vmap(map_inner_dims, in_axes)(*inputs)
    return lax.expand_dims(map_inner_dims(*inputs), [0])
