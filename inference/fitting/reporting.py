"""The argument checks, progress bars, R-hat and errors that `fit`, `optimize` and `recover` share."""

from collections.abc import Mapping
from itertools import product
from typing import cast

import jax
import numpy as np
from arviz_stats.base.array import array_stats
from tqdm import tqdm

from ..diagnostics.errors import ModelError, abbreviate_value
from ..diagnostics.progress import create_progress_bar
from .density import Density
from .levels import Cell, Levels

MAX_R_HAT = 1.05


class FitWarning(UserWarning):
    """A result may be unreliable.

    For example, draws diverged, chains disagree, a marginal likelihood is inaccurate, or runs of `recover`
    are missing.
    """


def check_counts(minimum: int = 1, /, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, (int, np.integer)) or count < minimum:
            raise ModelError(f"{name} must be an integer, at least {minimum}, not {count!r}.")


def create_fitting_bar(total: int, enabled: bool, leave: bool = True) -> tqdm:
    """Return a progress bar without a time estimate, as the first steps can be a hundred times slower."""
    bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
    return create_progress_bar("compiling", total, enabled=enabled, leave=leave, bar_format=bar_format)


def restart_bar(bar: tqdm, description: str) -> None:
    bar.set_description(description, refresh=False)
    bar.reset()


def create_nan_error(subject: str, density: Density, position: np.ndarray) -> ModelError:
    values = jax.device_get(density.compute_terms(position).values)
    location = ", ".join(
        f"{name} = {abbreviate_value(np.round(values[name], 3).tolist())}" for name in density.indices
    )
    return ModelError(
        f"{subject} encountered parameters for which the model gives NaN, as when a sum or integral misses "
        f"its tolerance, near {location}. Part of the posterior would be omitted. Call the model with those "
        "values to see why, and then narrow the priors, smooth the model or raise @infer(tolerance=...)."
    )


def compute_r_hat(draws: np.ndarray) -> np.ndarray:
    """Return the rank-normalized split R-hat of each element, for `draws` of shape (chain, draw, element)."""
    with np.errstate(all="ignore"):
        if len(draws) > 1 or draws.shape[1] < 2:
            return cast(np.ndarray, array_stats.rhat(draws, chain_axis=0, draw_axis=1))
        # ArviZ needs two chains, and splits each. Passing the halves would compare quarters, which gives
        # more false positives. Two copies compare the halves, with 2/3 of the variance between them.
        within_term = 1 - 1 / (draws.shape[1] // 2)
        between_term = compute_r_hat(draws.repeat(2, 0)) ** 2 - within_term
        return np.sqrt(within_term + 1.5 * between_term)


def get_element_labels(levels: Levels | None, shape: tuple[int, ...]) -> list[object]:
    """Return each element's label, its index, or both as text. A scalar's label is the empty string."""
    if not shape:
        return [""]
    labels = levels.labels if levels else range(shape[0])
    if len(shape) > 1:
        inner_labels = [axis.labels for axis in levels.inner_axes] if levels else []
        labels = map(Cell, product(labels, *(inner_labels or map(range, shape[1:]))))
    return [str(label) if type(label) is Cell else label for label in labels]


def format_r_hat(name: str, label: object, r_hat: float) -> str:
    return f"{r_hat:.2f} for {name}" if label == "" else f"{r_hat:.2f} for {name}[{label}]"


def describe_high_r_hat(density: Density, values: Mapping[str, np.ndarray]) -> str:
    """Describe each parameter's highest R-hat if it exceeds `MAX_R_HAT`. Return "" if none does."""
    descriptions = []
    for name in density.parameter_shapes:
        draws = values[name]
        r_hat = compute_r_hat(draws.reshape(*draws.shape[:2], -1))
        if (r_hat > MAX_R_HAT).any():
            labels, worst = get_element_labels(density.get_levels(name), draws.shape[2:]), np.nanargmax(r_hat)
            descriptions.append(format_r_hat(name, labels[worst], r_hat[worst]))
    return f"R-hat is {', '.join(descriptions)}" if descriptions else ""
