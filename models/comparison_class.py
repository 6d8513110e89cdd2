"""Tall for whom? A listener infers the comparison class of an adjective (Tessler and Goodman, 2022).

    L₀(h | u, θ, c) ∝ P(h | c) ⟦u⟧_θ(h)
    S₁(u | h, θ, c) ∝ L₀(h | u, θ, c)^α
    L₁(c, h | u)    ∝ P(c) P(h | subordinate) Σ_θ S₁(u | h, θ, c)

This is the model of chapter 5 of *Probabilistic Language Understanding* (Scontras, Tessler and Franke). There
the heights and thresholds lie on a grid. With `continuous=True` they do not, as in the paper.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ..inference import Choice, infer
from . import rsa

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Category = tuple[Any, Any]
"""The mean and standard deviation of a category's heights."""

ADJECTIVES = ["tall", "short"]
UTTERANCES = [*ADJECTIVES, "silence"]
MAX_HEIGHT_COUNT = 420
"""Time grows with the cube of the number of heights."""
PEOPLE = (0.0, 1.0)
CATEGORIES = MappingProxyType(
    {"basketball players": (1.0, 0.5), "soccer players": (0.0, 0.5), "gymnasts": (-1.0, 0.5)}
)
_GRID_CONFLICT_MESSAGE = "With continuous=True there is no grid. Omit bins and grid, or omit continuous."


def height_grid(bins: float = 3, superordinate: Category = PEOPLE) -> np.ndarray:
    """Return a grid of heights from 3 standard deviations below the mean up to, but excluding, 3 above.

    Args:
        bins: The number of grid points per standard deviation.
        superordinate: The mean and the standard deviation.
    """
    mean, sd = superordinate
    # The factor keeps rounding error from including the upper bound.
    return mean + sd * (np.arange(6 * bins * (1 - 1e-12)) / bins - 3)


def height_prior(category: Category, grid: np.ndarray | None) -> dist.Distribution:
    """Return the normal distribution of `category`, discretized on `grid` unless `grid` is `None`."""
    mean, sd = category
    return dist.Normal(mean, sd) if grid is None else Choice(grid, logits=-(((grid - mean) / sd) ** 2) / 2)


def thresholds(grid: np.ndarray) -> dict[str, np.ndarray]:
    """Return the thresholds half a step below each height in `grid` for "tall", and above for "short"."""
    # A single height has no step, and any margin makes both adjectives true of it.
    half_steps = np.diff(grid) / 2 if len(grid) > 1 else np.abs(grid) + 1
    edges = np.concatenate([grid[:1] - half_steps[0], (grid[1:] + grid[:-1]) / 2, grid[-1:] + half_steps[-1]])
    return {"tall": edges[:-1], "short": edges[1:]}


def threshold_priors(superordinate: Category, grid: np.ndarray | None) -> dict[str, dist.Distribution]:
    """Return a uniform prior for each adjective's threshold.

    The support is `thresholds(grid)`. If `grid` is `None`, it is the interval within three standard
    deviations of the mean of `superordinate`.
    """
    if grid is not None:
        return {word: Choice(options) for word, options in thresholds(grid).items()}
    mean, sd = superordinate
    return dict.fromkeys(ADJECTIVES, dist.Uniform(mean - 3 * sd, mean + 3 * sd))


def game(
    theta: Mapping[str, Any], comparison_class: Category, alpha: ArrayLike, grid: np.ndarray | None
) -> rsa.Game:
    """Return the RSA game for the thresholds `theta` and for `comparison_class`.

    `alpha` is the speaker's rationality, and `grid` has the heights, or is `None` for continuous heights.
    """

    def meaning(utterance: str, height: Any) -> ArrayLike:
        return {"tall": height > theta["tall"], "short": height < theta["short"], "silence": True}[utterance]

    return rsa.Game(height_prior(comparison_class, grid), UTTERANCES, meaning, alpha)


@infer
def pragmatic_listener(
    utterance: Any,
    subordinate: Category,
    alpha: ArrayLike = 5.0,
    superordinate: Category = PEOPLE,
    grid: Sequence[float] | np.ndarray | None = None,
    class_prior: ArrayLike = 0.5,
    continuous: bool = False,
) -> dict[str, object]:
    """L₁: infers `comparison_class` and `height`.

    Args:
        utterance: "tall", "short" or "silence".
        subordinate: The mean and standard deviation of the referent's category.
        alpha: α, the speaker's rationality.
        superordinate: The mean and standard deviation of the superordinate class.
        grid: The possible heights, by default `height_grid(3, superordinate)`.
        class_prior: The prior probability of the superordinate class.
        continuous: Whether heights and thresholds are continuous instead of on a grid.

    >>> posterior = pragmatic_listener("tall", subordinate=(1, 0.5))
    >>> print(f"{posterior.marginal('comparison_class').prob('superordinate'):.4f}")
    0.5809
    """
    if continuous and grid is not None:
        raise ValueError(_GRID_CONFLICT_MESSAGE)
    grid = None if continuous else height_grid(3, superordinate) if grid is None else np.sort(grid)
    classes = {"subordinate": subordinate, "superordinate": superordinate}
    c: Any = numpyro.sample("comparison_class", Choice(list(classes), [1 - class_prior, class_prior]))
    height = numpyro.sample("height", height_prior(subordinate, grid))
    theta = {
        word: numpyro.sample(word, prior) for word, prior in threshold_priors(superordinate, grid).items()
    }
    numpyro.sample("heard", rsa.speaker(height, game(theta, classes[c], alpha, grid)), obs=utterance)
    return {"comparison_class": c, "height": height}


def predict(
    alpha: float = 5.0,
    bins: float = 3,
    superordinate: Category = PEOPLE,
    categories: Mapping[str, Category] = CATEGORIES,
    *,
    grid: Sequence[float] | np.ndarray | None = None,
    class_prior: float = 0.5,
    continuous: bool = False,
) -> "pd.DataFrame":
    """Return the listener's inferences from hearing that a member of each category is "tall" or "short".

    Args:
        alpha: The speaker's rationality, from 0 to 1e9.
        bins: The number of grid points in one standard deviation of `superordinate`, above 0 and at most 70.
        superordinate: The mean and standard deviation of the superordinate class.
        categories: The mean and standard deviation of each subordinate class, by name.
        grid: The possible heights, instead of `bins`.
        class_prior: The prior probability of the superordinate class.
        continuous: Whether to use no grid. Heights are then normal, and thresholds are uniform within three
            standard deviations of the superordinate's mean.

    Returns:
        A row for each category and adjective, with `p_superordinate` and `expected_height`.

    >>> predict().head(2).round(4)
                 category utterance  p_superordinate  expected_height
    0  basketball players      tall           0.5809           1.1132
    1  basketball players     short           0.4075           0.7662
    """
    import pandas as pd

    _validate_arguments(alpha, bins, superordinate, categories, grid, class_prior)
    if continuous and (grid is not None or bins != 3):
        raise ValueError(_GRID_CONFLICT_MESSAGE)
    # In the superordinate's standard units, single precision is as accurate for millimetres as for metres.
    origin, unit = superordinate
    heights = height_grid(bins) if grid is None else (np.asarray(grid, float) - origin) / unit
    rows = [(name, word) for name in categories for word in ADJECTIVES]
    subordinates = (np.array([categories[name] for name, _ in rows], float) - (origin, 0)) / unit
    posterior = pragmatic_listener.over(
        {"utterance": [word for _, word in rows], "subordinate": subordinates},
        alpha=float(alpha),
        grid=None if continuous else heights,
        class_prior=float(class_prior),
        continuous=continuous,
    )
    table = pd.DataFrame(rows, columns=pd.Index(["category", "utterance"]))
    table["p_superordinate"] = np.asarray(posterior.marginal("comparison_class").prob("superordinate"), float)
    table["expected_height"] = origin + unit * np.asarray(posterior.marginal("height").mean, float)
    if table.isna().any(axis=None):
        raise ValueError("The predictions contain NaN. Use a smaller alpha or larger standard deviations.")
    return table


def _validate_arguments(
    alpha: float,
    bins: float,
    superordinate: Category,
    categories: Mapping[str, Category],
    grid: Sequence[float] | np.ndarray | None,
    class_prior: float,
) -> None:
    if not 0 <= alpha <= rsa.MAX_ALPHA:
        raise ValueError(f"alpha must be a number from 0 to {rsa.MAX_ALPHA:g}, not {alpha}.")
    if not 0 <= class_prior <= 1:
        raise ValueError(f"class_prior must be a probability between 0 and 1, not {class_prior}.")
    if grid is None and not 0 < bins <= MAX_HEIGHT_COUNT / 6:
        raise ValueError(f"bins must be above 0 and at most {MAX_HEIGHT_COUNT // 6}, not {bins}.")
    if grid is not None and not (
        np.ndim(grid) == 1
        and 2 <= len(np.unique(grid)) == len(grid) <= MAX_HEIGHT_COUNT
        and np.isfinite(grid).all()
    ):
        raise ValueError(f"grid must be a list of 2 to {MAX_HEIGHT_COUNT} distinct, finite heights.")
    if not categories:
        raise ValueError('categories is empty. Give at least one, as in {"jockeys": (-2, 0.5)}.')
    for name, category in [
        ("the superordinate", superordinate),
        *((repr(k), v) for k, v in categories.items()),
    ]:
        if np.shape(category) != (2,) or not np.isfinite(category).all() or category[1] <= 0:
            raise ValueError(
                f"For {name}, give a finite mean and a standard deviation above 0, not {category}."
            )


def plot(predictions: "pd.DataFrame", ax: "Axes | None" = None) -> "Axes":
    """Plot P(superordinate) as bars, in a group for each adjective.

    Args:
        predictions: A table from `predict`.
        ax: The axes to draw on. By default, a new figure is created.
    """
    from ..inference import grouped_bars

    ax = grouped_bars(predictions.pivot_table("p_superordinate", "utterance", "category", sort=False), ax)
    ax.set(ylabel="P(superordinate comparison class)", ylim=(0, 1))
    return ax
