"""The interface through which a sampling method makes the random choices of executions.

A particle's choices are a pure function of its key and its earlier choices. So an execution can be repeated,
alone or vectorized with others, without changing the result or biasing it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, overload

import numpy as np

from ..ir.axes import Axes
from ..ir.graph import ConcretizationRequired
from ..ir.node import get_axes
from ..ir.ops import Shape

_MASK = 2**64 - 1


class OptionTable(NamedTuple):
    """The distribution of a finite site's option index. An array may have a row for each particle."""

    log_probs: Sequence[float] | np.ndarray
    cumulative_probs: Sequence[float] | np.ndarray
    min_prob: float | np.ndarray
    """The smallest probability of a possible option."""
    max_prob: float | np.ndarray

    @classmethod
    def from_array(cls, log_probs: np.ndarray) -> OptionTable:
        cumulative_probs = np.exp(log_probs).cumsum(-1)
        cumulative_probs /= cumulative_probs[..., -1:]
        min_prob = np.exp(log_probs.min(-1, initial=0.0, where=log_probs > -np.inf))
        if log_probs.ndim > 1:
            return cls(log_probs, cumulative_probs, min_prob, np.exp(log_probs.max(-1)))
        return cls(log_probs.tolist(), cumulative_probs.tolist(), float(min_prob), math.exp(log_probs.max()))


class Particles(Protocol):
    """The particles of one execution: a single one, or a batch for which each method returns a row each."""

    def select_option(self, name: str, table: OptionTable) -> int | np.ndarray: ...

    def draw_noise(self, name: str, shape: Shape) -> float | np.ndarray:
        """Return the numbers that determine the value of a site. Their prior is standard normal."""
        ...

    def get_remaining_indices(self) -> np.ndarray:
        """Return the particles of the group that the finished execution has not accounted for."""
        ...


class ParticleBatch(Particles, Protocol):
    indices: np.ndarray


class Particle(Particles, Protocol):
    """The first particle of a group."""

    def vectorize(self, max_count: int, is_finite_site: bool) -> ParticleBatch:
        """Return the particles of the group that have made the same choices so far."""
        ...


def check_axes(value: object, particle_axes: Axes) -> None:
    """Make callers enumerate sequentially any of their sites that `value` varies with."""
    caller_axes = tuple(axis for axis in get_axes(value) if axis not in particle_axes)
    if caller_axes:
        raise ConcretizationRequired(caller_axes)


@overload
def compute_uniforms(key: int, counter: int) -> float: ...
@overload
def compute_uniforms(key: np.ndarray, counter: int | np.ndarray) -> np.ndarray: ...
def compute_uniforms(key: int | np.ndarray, counter: int | np.ndarray) -> float | np.ndarray:
    """Return output `counter` of the SplitMix64 generator with seed `key`, in the open interval (0, 1)."""
    bits = (key + (counter * 0x9E3779B97F4A7C15 & _MASK)) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return (((bits ^ bits >> 31) >> 12) + 0.5) * 2.0**-52


def compute_uniform_rows(keys: np.ndarray | int, counter: int, shape: Shape) -> np.ndarray:
    """Return the outputs from `counter` on as an array of `shape`, for each of `keys`."""
    keys, counters = (
        np.asarray(keys, np.uint64),
        np.arange(counter, counter + math.prod(shape), dtype=np.uint64),
    )
    return compute_uniforms(keys[..., None], counters).reshape(keys.shape + shape)
