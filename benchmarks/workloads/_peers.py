"""Helper functions for the memo and JAX implementations."""

import functools
import linecache
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

type MemoModel = Callable[..., jax.Array]


def compile_memo_models(source: str, **global_variables: object) -> dict[str, MemoModel]:
    """Execute `source` as a module with `global_variables`, and return its namespace.

    The models are kept as source text because memo's domains must be global variables.
    """
    from memo import memo

    file_name = f"<memo {hash(source)}>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    namespace = {"memo": memo, "cached": cache_by_level, **global_variables}
    exec(compile(source, file_name, "exec"), namespace)
    return namespace


def cache_by_level(model: MemoModel) -> MemoModel:
    """Memoize `model(alpha, level)` for the most recent `alpha`, which may be a tracer and so unhashable."""
    cached_alpha, results = None, {}

    @functools.wraps(model)
    def call_model(alpha: ArrayLike, level: int, **options: object) -> jax.Array:
        nonlocal cached_alpha, results
        if alpha is not cached_alpha:
            cached_alpha, results = alpha, {}
        key = level, *options.items()
        if key not in results:
            results[key] = model(alpha, level, **options)
        return results[key]

    return call_model


def exponentiate_utility(utility: np.ndarray | jax.Array, alpha: ArrayLike) -> jax.Array:
    """Return exp(alpha × utility), with a finite gradient where `utility` is −∞."""
    is_possible = utility > -jnp.inf
    return jnp.where(is_possible, jnp.exp(alpha * jnp.where(is_possible, utility, 0)), 0)


def normalize[T: (np.ndarray, jax.Array)](weights: T, axis: int | tuple[int, ...] = -1) -> T:
    return weights / weights.sum(axis, keepdims=True)
