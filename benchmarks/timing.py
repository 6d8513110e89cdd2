"""Time calls inside the current process."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro

REPEAT_SECONDS = 0.4
"""The time budget for the repeated calls of one measurement."""


def initialize_jax() -> None:
    """Enable double precision and load the compiler, so that no timed call includes JAX's start-up."""
    numpyro.enable_x64()
    jax.block_until_ready(jax.jit(jnp.negative)(1.0))


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Return `function(*arguments)` and its duration in seconds, including asynchronous computation."""
    start_time = time.perf_counter()
    value = jax.block_until_ready(function(*arguments))
    return value, time.perf_counter() - start_time


def time_repeated_calls(function: Callable[..., object], parameter: float, *data: object) -> list[float]:
    """Return the durations of repeated calls: at least three, unless they exceed 5 × `REPEAT_SECONDS`.

    Each call perturbs `parameter`, so that no cache can return an earlier result.
    """
    durations: list[float] = []
    deadline = time.perf_counter() + REPEAT_SECONDS
    while time.perf_counter() < deadline or (len(durations) < 3 and sum(durations) < 5 * REPEAT_SECONDS):
        durations.append(time_call(function, parameter * (1 - 1e-7 * (len(durations) + 1)), *data)[1])
    return durations
