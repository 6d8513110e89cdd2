"""The interface of one benchmark model."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, SupportsFloat

import numpy as np
from gricean.inference import Choice


class Problem(NamedTuple):
    """A module's `PROBLEM`. The `.wppl` file of the same name defines `model` and `summarize` for WebPPL."""

    model: Callable[[], object]
    summarize: Callable[[Choice], Sequence[SupportsFloat]]
    """Returns the probabilities or means that are compared with the reference."""
    compute_reference: Callable[[], np.ndarray]
    """Computes those numbers without either tool."""
    target_error: float
    """The root-mean-square error to reach."""
    webppl_methods: Sequence[str]
    """The keys of `methods` in measure.wppl that suit the model."""
    inputs: Mapping[str, object] = {}
    """The WebPPL variable `inputs`."""
    method: str = "importance"
