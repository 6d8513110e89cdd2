"""A compiled iteration of a vector, with a reverse-mode derivative although its length is not static."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from ..ir.ops import Array
from .convergence import MIN_POWER_LAW_COUNT, Progress

type Parameters = Sequence[jax.Array | None]
type Carry = tuple[jax.Array, jax.Array, Progress]

_CHECKPOINT_COUNT = 32
"""One for each possible number of set bits in a step count below 2**31."""


class Iteration(NamedTuple):
    step: Callable[[jax.Array, Parameters], jax.Array]
    monitor: Callable[[jax.Array], Array]
    """Maps a state to the numbers that must converge."""
    tolerance: float
    max_steps: int


def run_iteration(
    iteration: Iteration, state: jax.Array, parameters: Parameters, progress: Progress
) -> Carry:
    """Continue from `progress`, and return the last two states with the new progress."""

    def run_step(carry: Carry) -> Carry:
        _, old, progress = carry
        new = iteration.step(old, parameters)
        progress = progress.record_step(iteration.monitor(old), iteration.monitor(new), iteration.tolerance)
        return old, new, progress

    def should_continue(carry: Carry) -> jax.Array:
        progress = carry[2]
        return ~(jnp.isnan(progress.change) | progress.has_converged) & (
            progress.step_count < iteration.max_steps
        )

    carry = state, state, progress.convert_to_carry(iteration.monitor(state))
    return lax.while_loop(should_continue, run_step, carry)


def _run_forward(
    iteration: Iteration, initial: jax.Array, parameters: Parameters
) -> tuple[jax.Array, tuple[jax.Array, Parameters, jax.Array, jax.Array]]:
    old, new, progress = run_iteration(iteration, initial, parameters, Progress())
    is_undefined = jnp.isnan(progress.change)
    state = jnp.where(progress.has_converged, jnp.where(is_undefined, old, new), np.nan)
    count = jnp.where(progress.has_converged, progress.step_count - is_undefined, 0)
    # Under a power law, the derivative need not have a limit, so it is that of the returned state.
    max_count = jnp.where(progress.power_law_count >= MIN_POWER_LAW_COUNT, count, iteration.max_steps)
    return state, (initial, parameters, count, max_count)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def compute_limit(iteration: Iteration, initial: jax.Array, parameters: Parameters) -> jax.Array:
    """Return the last state of the iteration, or NaN if it does not converge."""
    return _run_forward(iteration, initial, parameters)[0]


def _count_derivative_steps(
    iteration: Iteration,
    initial: jax.Array,
    parameters: Parameters,
    min_count: jax.Array,
    max_count: jax.Array,
) -> jax.Array:
    """Return the number of steps after which a generic directional derivative stops converging.

    This exceeds `min_count` if the derivative lags behind the state, as when `initial` is the fixed point.
    """
    inputs, unravel = ravel_pytree((initial, parameters))
    direction = jnp.sin(jnp.arange(1, inputs.size + 1, dtype=inputs.dtype) ** 2)

    def apply_step(state: jax.Array, inputs: jax.Array) -> jax.Array:
        return iteration.step(state, unravel(inputs)[1])

    def compute_monitored_tangent(state: jax.Array, tangent: jax.Array) -> jax.Array:
        return jax.jvp(iteration.monitor, [state], [tangent])[1]

    def run_step(carry: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        (state, tangent, previous), _ = carry
        new_state, new_tangent = jax.jvp(apply_step, (state, inputs), (tangent, direction))
        old, new = (
            compute_monitored_tangent(state, tangent),
            compute_monitored_tangent(new_state, new_tangent),
        )
        progress = previous.record_step(old, new, iteration.tolerance)
        is_converging = jnp.less(progress.change, previous.change) & ~progress.has_converged
        return (new_state, new_tangent, progress), is_converging | (progress.step_count < min_count)

    tangent = direction[: initial.size].astype(initial.dtype)
    (_, _, progress), _ = lax.while_loop(
        lambda carry: carry[1] & (carry[0][2].step_count < max_count),
        run_step,
        ((initial, tangent, Progress().convert_to_carry(iteration.monitor(initial))), min_count > 0),
    )
    # The last step may be undefined.
    return jnp.maximum(progress.step_count - ~jnp.isfinite(progress.change), min_count)


def _run_backward(
    iteration: Iteration,
    residuals: tuple[jax.Array, list[jax.Array], jax.Array, jax.Array],
    cotangent: jax.Array,
) -> tuple[jax.Array, Parameters]:
    """Backpropagate through n steps, recomputing about n log₂(n) / 2 of them from checkpoints.

    Each computed state overwrites the checkpoint numbered by the set bits of its index. That preserves the
    states whose index is the current one without its lowest set bits, from which the recomputation starts.
    """
    initial, all_parameters, min_count, max_count = residuals
    parameters = [array if jnp.issubdtype(array.dtype, jnp.floating) else None for array in all_parameters]

    def apply_step(state: jax.Array, floats: Parameters) -> jax.Array:
        pairs = zip(floats, all_parameters, strict=True)
        return iteration.step(state, [original if array is None else array for array, original in pairs])

    inputs = lax.stop_gradient((initial, parameters))
    count = _count_derivative_steps(iteration._replace(step=apply_step), *inputs, min_count, max_count)

    def recompute(index: jax.Array, checkpoints: jax.Array) -> jax.Array:
        state = apply_step(checkpoints[lax.population_count(index)], parameters)
        return checkpoints.at[lax.population_count(index + 1)].set(state)

    def reverse_step(offset: jax.Array, carry: tuple[jax.Array, jax.Array, Parameters]) -> object:
        (checkpoints, cotangent, totals), index = carry, count - 1 - offset
        start = jnp.where(offset == 0, 0, index & (index + 1))
        checkpoints = lax.fori_loop(start, index, recompute, checkpoints)
        _, pull_back = jax.vjp(apply_step, checkpoints[lax.population_count(index)], parameters)
        cotangent, terms = pull_back(cotangent)
        return checkpoints, cotangent, jax.tree.map(jnp.add, totals, terms)

    # The gradient of a failed iteration is NaN, unless its result is unused.
    fill_value = jnp.where((min_count == 0) & cotangent.any(), np.nan, 0)
    totals = jax.tree.map(lambda array: jnp.full_like(array, fill_value), parameters)
    carry = jnp.tile(initial, (_CHECKPOINT_COUNT, 1)), cotangent + fill_value, totals
    return lax.fori_loop(0, count, reverse_step, carry)[1:]


compute_limit.defvjp(_run_forward, _run_backward)
