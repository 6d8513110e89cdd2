"""`find_fixed_point`, which iterates in Python while the state is concrete and the iteration is short."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral, Real

import jax
import numpy as np
from jax.core import Tracer, eval_context, eval_jaxpr
from jax.extend.core import Jaxpr
from jax.flatten_util import ravel_pytree

from ..diagnostics.errors import ModelError
from ..distributions.values import is_varying
from ..ir.node import Node
from ..options import get_tuning
from .convergence import Progress, compute_differences
from .loops import Iteration, Parameters, compute_limit, run_iteration
from .states import align_states, copy_state, extract_monitored_values, get_layout

_CYCLE_SEARCH_STEPS = 128
"""The last steps before `max_steps` run in Python, where they are searched for a cycle."""
_CYCLE_TOLERANCE = 1e-9
"""A state recurs if its distance from an earlier state is this fraction of one step's change."""
_MAX_LAYOUT_CHANGES = 100


def find_fixed_point[T](
    step: Callable[[T], T], initial: T, tolerance: float = 1e-8, max_steps: int = 1_000_000
) -> T:
    """Apply `step` repeatedly, until the state has converged, and return that state.

    An iteration that cycles, diverges or exceeds `max_steps` raises a `ModelError`. Under a JAX
    transformation it gives NaN. The gradient is that of the iteration, so it may depend on `initial`.

    Args:
        step: A pure function from a state to the next state. It may call models.
        initial: The first state: a pytree of numbers, arrays and finite `Choice` instances.
        tolerance: The largest accepted estimate of the distance of a number or a probability from its
            limit. If the iteration converges like 1 / n, as RSA can at α = 1, `tolerance` bounds only the
            last step, and the distance is about its square root.
        max_steps: The maximum number of steps.

    >>> print(f"{find_fixed_point(lambda x: (x + 2 / x) / 2, 1.0):.6f}")
    1.414214
    """
    if not (isinstance(tolerance, Real) and 0 <= tolerance < np.inf):
        raise ModelError(f"tolerance must be a finite number of at least 0, not {tolerance!r}.")
    if not (isinstance(max_steps, Integral) and 1 <= max_steps < 2**31):
        raise ModelError(f"max_steps must be an integer from 1 to 2**31 - 1, not {max_steps!r}.")
    state, aligned_state, progress = initial, initial, Progress()
    checkpoint, period, max_period = initial, 0, 1
    while progress.step_count < max_steps:
        new_state = step(copy_state(state))  # `step` may change its argument in place.
        # Aligning with the previous aligned state keeps each value of a `Choice` at one index.
        aligned_states = align_states(aligned_state, new_state)
        old, new = map(extract_monitored_values, aligned_states)
        if is_varying(old) or is_varying(new):
            return _find_traced_limit(step, state, tolerance, max_steps - int(progress.step_count))
        progress = progress.record_step(old, new, tolerance)
        step_count, change = int(progress.step_count), float(progress.change)
        if progress.has_converged:
            return state if math.isnan(change) else new_state
        if math.isnan(change):
            raise ModelError(f"The iteration diverges: step {step_count:,} gave NaN or an infinite number.")
        state, aligned_state, period = new_state, aligned_states[1], period + 1
        if tolerance < change < np.inf and _compute_distance(checkpoint, state) <= _CYCLE_TOLERANCE * change:
            raise ModelError(
                f"The iteration cycles with period {period}, by step {step_count:,}. To damp it, return the "
                "average of the old and the new state from step."
            )
        if period == max_period:  # Brent's cycle detection.
            checkpoint, period, max_period = state, 0, 2 * max_period
        if step_count == get_tuning().max_python_steps < max_steps - _CYCLE_SEARCH_STEPS:
            # A step that cannot be traced continues in Python, where a genuine error is raised again.
            with suppress(Exception):
                compiled_steps = max_steps - _CYCLE_SEARCH_STEPS
                state, progress = _run_compiled_steps(step, state, progress, tolerance, compiled_steps)
                aligned_state, checkpoint, period, max_period = state, state, 0, 1
            if progress.has_converged:
                return state if math.isnan(progress.change) else step(state)
    raise ModelError(
        f"The iteration did not converge in max_steps={max_steps:,}: the last step changed the state by "
        f"{progress.change:.2g}, and the limit is not yet known to be within tolerance={tolerance:g}. "
        "Increase one of them, or damp the step."
    )


def _compute_distance[T](first: T, second: T) -> float:
    differences = compute_differences(*map(extract_monitored_values, align_states(first, second)))
    return float(abs(differences).max(initial=0))


def _run_compiled_steps[T](
    step: Callable[[T], T], state: T, progress: Progress, tolerance: float, max_steps: int
) -> tuple[T, Progress]:
    """Continue as compiled code, and return the state before the last step, which Python must repeat."""
    state, jaxpr = _trace_step(step, state)

    @jax.jit
    def run_steps(state: T, parameters: Parameters, progress: Progress) -> tuple[T, Progress]:
        vector, unravel = ravel_pytree(state)
        iteration = _create_iteration(jaxpr, unravel, tolerance, max_steps)
        vector, _, progress = run_iteration(iteration, vector, parameters, progress)
        return unravel(vector), progress._replace(step_count=progress.step_count - 1)

    with eval_context():
        results = run_steps(*jax.tree.map(np.asarray, (state, _get_parameters(jaxpr), progress)))
        return jax.tree.map(np.array, results)


def _find_traced_limit[T](step: Callable[[T], T], state: T, tolerance: float, max_steps: int) -> T:
    state, jaxpr = _trace_step(step, state)
    vector, unravel = ravel_pytree(state)
    if vector.dtype.kind != "f":
        raise TypeError("A traced state needs a float or a Choice, which is NaN if the iteration fails.")
    run_loop = partial(compute_limit, _create_iteration(jaxpr, unravel, tolerance, max_steps))
    # In a model, `checkpoint` makes the loop one node. Otherwise each of its results would run it again.
    run_loop = jax.checkpoint(run_loop, policy=jax.checkpoint_policies.everything_saveable)
    limit = jax.jit(run_loop)(vector, _get_parameters(jaxpr))
    if type(limit) is Node and not limit.is_traced and np.isnan(limit.get_concrete_value()).any():
        limit.concretize_value(np.asarray)  # Sequential enumeration finds whether a possible execution fails.
    return unravel(limit)


def _trace_step[T](step: Callable[[T], T], state: T) -> tuple[T, Jaxpr]:
    """Return `state` in a layout that `step` preserves, and the jaxpr of `step` on that layout."""
    state = align_states(state, state)[0]
    for _ in range(_MAX_LAYOUT_CHANGES):
        jaxpr, shapes = jax.make_jaxpr(lambda old: align_states(old, step(old))[1], return_shape=True)(state)
        layout = get_layout(state)
        state = align_states(state, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))[0]
        if get_layout(state) == layout:
            return state, jaxpr
    raise ModelError("Each step adds values to a Choice. List all of them in initial, with weights of 0.")


def _get_parameters(jaxpr: Jaxpr) -> Parameters:
    return [constant for constant in jaxpr.consts if isinstance(constant, Tracer)]


def _create_iteration(
    jaxpr: Jaxpr, unravel: Callable[[jax.Array], object], tolerance: float, max_steps: int
) -> Iteration:
    def apply_step(vector: jax.Array, parameters: Parameters) -> jax.Array:
        tracers = iter(parameters)
        constants = [next(tracers) if isinstance(constant, Tracer) else constant for constant in jaxpr.consts]
        return ravel_pytree(eval_jaxpr(jaxpr, constants, *jax.tree.leaves(unravel(vector))))[0]

    return Iteration(apply_step, lambda state: extract_monitored_values(unravel(state)), tolerance, max_steps)
