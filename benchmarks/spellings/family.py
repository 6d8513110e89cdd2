"""The description of one question and of its spellings."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

type Spelling = Callable[[int], Callable[[], ArrayLike]]
"""Builds the tables and models for one size, and returns the query to time."""


class Family(NamedTuple):
    spellings: Mapping[str, Spelling]
    sizes: Sequence[int]
    count_states: Callable[[int], int]
    """The number of distinct states for a size, summed over all steps."""
    compute_expected: Callable[[int], ArrayLike]
    """The answer for a size, from NumPy alone."""
