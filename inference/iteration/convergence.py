"""The stopping rule of an iteration, in NumPy or in compiled code.

One small step proves nothing: the state may be leaving an unstable fixed point, or approaching its limit
slowly. So the iteration stops when both of these hold:

- The second half of all steps was small, relative to `tolerance` and to the largest step. That lets a fast
  component decay, which would otherwise hide a slow one in the same numbers.
- Each number's changes shrink, and their geometric series sums to at most `tolerance`.

An iteration that converges like 1 / n, as RSA can at α = 1, would need 1 / `tolerance` steps. It stops at its
first small step in which no number's change grows exponentially.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.values import is_varying
from ..ir.ops import Array

_MIN_CONTRACTION = 100
"""A small step is this many times smaller than the largest step, unless it is within `_NOISE_ULPS`."""
_NOISE_ULPS = 1024
_PASS_VALIDITY_STEPS = 16
"""A passed convergence test is valid for this many steps, since rounding noise fails it at random."""
_POWER_LAW_RATIOS = 3, 5
"""Under 1 / n, doubling n divides the change by 4. Geometric decay squares that ratio with each doubling."""
MIN_POWER_LAW_COUNT = 3
_MAX_POLYNOMIAL_DEGREE = 10


def get_array_module(*arrays: object) -> ModuleType:
    """Prefer NumPy, because JAX would compile each operation."""
    return jnp if any(map(is_varying, arrays)) else np


def compute_differences(old: Array, new: Array) -> jax.Array:
    """Return `new - old`, with 0 for rounding errors, and NaN after a NaN or an overflow."""
    xp = get_array_module(old, new)
    with np.errstate(all="ignore"):
        is_unchanged = (old == new) | (abs(new - old) < 8 * xp.finfo(new.dtype).eps * abs(new))
        has_overflowed = xp.isinf(new) & xp.isfinite(old)
        return xp.where(is_unchanged, 0, xp.where(has_overflowed, np.nan, new - old))


class Progress(NamedTuple):
    """The statistics of an iteration's steps so far."""

    step_count: Array | int = 0
    change: Array | float = np.inf
    """The largest absolute difference in the last step. It is NaN if the iteration has diverged."""
    max_change: Array | float = 0.0
    last_large_step: Array | int = 0
    checkpoint_change: Array | float = 0.0
    """The `change` at the latest step count that is a power of 2."""
    power_law_count: Array | int = 0
    """The number of consecutive doublings of the step count, up to the latest, that followed a power law."""
    differences: Array | float = 0.0
    pass_expiry_steps: Array | int = 0
    """For each number, the last step at which its latest passed convergence test is valid."""
    has_converged: Array | bool = False

    def convert_to_carry(self, values: Array) -> Progress:
        """Return this record with the shapes and dtypes that `record_step` gives for the vector `values`."""

        def convert_leaf(leaf: Array) -> jax.Array:
            dtype = jnp.result_type(leaf)
            return jnp.asarray(leaf, values.dtype if dtype.kind == "f" else dtype)

        zeros = jnp.zeros(values.shape, int)
        return jax.tree.map(convert_leaf, self._replace(differences=1.0 * zeros, pass_expiry_steps=zeros))

    def record_step(self, old: Array, new: Array, tolerance: float) -> Progress:
        """Return the record after one more step, which has changed the vector `old` to `new`."""
        xp, step_count = get_array_module(old, new), self.step_count + 1
        differences = compute_differences(old, new)
        change = abs(differences).max(initial=0)
        change = xp.where((step_count == 1) & xp.isnan(change), np.inf, change)
        max_change = xp.maximum(self.max_change, xp.where(xp.isfinite(change), change, 0))
        previous, pass_expiry_steps = self.differences, self.pass_expiry_steps
        if np.shape(previous) not in ((), differences.shape):
            # A support has grown, so each number is compared with the largest previous difference.
            previous, pass_expiry_steps = xp.sign(differences) * self.change, 0
        with np.errstate(all="ignore"):
            rounding_errors = xp.finfo(new.dtype).eps * xp.where(xp.isfinite(new), abs(new), 0)
            noise = _NOISE_ULPS * rounding_errors.max(initial=0)
            is_small = change <= xp.minimum(tolerance, xp.maximum(max_change / _MIN_CONTRACTION, noise))
            ratio = self.checkpoint_change / change
            is_power_law = (_POWER_LAW_RATIOS[0] < ratio) & (ratio < _POWER_LAW_RATIOS[1])
            is_checkpoint = step_count & self.step_count == 0
            power_law_count = xp.where(
                is_checkpoint, is_power_law * (self.power_law_count + 1), self.power_law_count
            )
            is_sublinear = power_law_count >= MIN_POWER_LAW_COUNT
            growth = abs(differences) - abs(previous) - rounding_errors
            remainders = abs(differences) * (
                abs(differences) / (abs(differences - previous) + rounding_errors)
            )
            passes_test = (differences == 0) | xp.where(
                is_sublinear,
                growth * step_count <= _MAX_POLYNOMIAL_DEGREE * abs(previous),
                (growth <= 0) & (remainders <= tolerance),
            )
        last_large_step = xp.where(is_small, self.last_large_step, step_count)
        is_confirmed = is_small & (is_sublinear | (step_count >= 2 * last_large_step))
        pass_expiry_steps = is_confirmed * xp.where(
            passes_test, step_count + _PASS_VALIDITY_STEPS, pass_expiry_steps
        )
        # A step from the limit may be undefined, as 0 / 0 is at the fixed point of the secant method.
        is_past_limit = xp.isnan(change) & (self.last_large_step < self.step_count)
        return Progress(
            step_count,
            change,
            max_change,
            last_large_step,
            xp.where(is_checkpoint, change, self.checkpoint_change),
            power_law_count,
            xp.where(xp.isfinite(differences), differences, 0),
            pass_expiry_steps,
            (change == 0) | is_past_limit | (pass_expiry_steps >= step_count).all(),
        )
