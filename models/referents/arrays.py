"""Operations on arrays that are either concrete, and then NumPy's doubles, or traced by JAX."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jax.typing import ArrayLike

type Array = np.ndarray | jax.Array
type Scalar = float | jax.Array


def is_traced(*values: object) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def call_jitted[T](function: Callable[..., T], *arrays: object, **static_arguments: object) -> T:
    """Call `function`. Unless `arrays` are traced, do so eagerly in double precision, and return NumPy."""
    if is_traced(arrays):
        return function(*arrays, **static_arguments)
    with jax.enable_x64(True), eval_context():
        return jax.tree.map(np.array, function(*arrays, **static_arguments))


def compute_exp(log_weights: Array) -> Array:
    return np.exp(log_weights) if isinstance(log_weights, np.ndarray) else jnp.exp(log_weights)


def compute_log(weights: Array) -> Array:
    """Return the logarithm of `weights`, with −inf and a gradient of 0 at weights of 0 or less."""
    if isinstance(weights, np.ndarray):
        # NumPy, unlike XLA, keeps subnormal numbers.
        return np.log(weights, out=np.full(weights.shape, -np.inf), where=weights > 0)
    is_zero = weights <= 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1.0, weights)))


def mask_invalid(values: Array, is_valid: ArrayLike) -> jax.Array:
    """Return `values`, with NaN where `is_valid` is false. A traced condition cannot raise an error."""
    return jnp.add(values, jnp.where(is_valid, 0.0, jnp.nan))


def pad_rows(rows: Sequence[Array | Sequence[int]], fill_value: float) -> Array:
    """Return `rows` as one array, padded at the end with `fill_value`, which also sets the dtype."""
    lengths = np.array([len(row) for row in rows], dtype=int)
    is_present = np.arange(lengths.max(initial=0)) < lengths[:, None]
    table = np.full(is_present.shape, fill_value)
    entries = [entry for row in rows for entry in row]
    if any(issubclass(entry_type, Tracer) for entry_type in set(map(type, entries))):
        return jnp.asarray(table).at[is_present].set(jnp.array(entries))
    table[is_present] = entries
    return table
