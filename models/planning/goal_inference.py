"""Where is she going? An observer inverts the plans of an agent in a grid world.

    Q_h(s, a, g)  = −C(a) + V_{h−1}(T(s, a), g)
    π_h(a | s, g) ∝ exp(β Q_h(s, a, g))
    V_h(s, g)     = Σ_a π_h(a | s, g) Q_h(s, a, g), and 0 at the goal or when h = 0
    P(g | s₁…s_T) ∝ P(g) Π_t Σ_a π(a | s_t, g) [T(s_t, a) = s_{t+1}]

After Baker, Saxe and Tenenbaum (2009), "Action understanding as inverse planning": their model with one
goal, or with changing goals if `change` is above 0. Here the agent looks only `horizon` steps ahead.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Position = tuple[int, int]
"""A row index and a column index, from 0 at the top left."""

SHIFTS = np.array(list(product([-1, 0, 1], repeat=2)))
MOVES = np.arange(len(SHIFTS))
COSTS = np.maximum(np.hypot(*SHIFTS.T), 1)
"""A move costs its length, and staying costs 1."""


class Grid:
    """A grid world. A move into a wall or off the grid leaves the agent in its cell.

    Args:
        rows: Strings of equal length, in which `#` is a wall.
        goals: The (row, column) position of each goal, by name.
    """

    def __init__(self, rows: Sequence[str], goals: Mapping[Any, Position]):
        if isinstance(rows, str) or len({len(row) for row in rows}) != 1:
            raise ValueError("rows must be a list of strings, all of the same length.")
        self.walls = np.array([list(row) for row in rows]) == "#"
        self.goals = {name: self.cell(position) for name, position in goals.items()}
        cells = np.arange(self.walls.size)
        padded_cells = np.pad(
            np.where(self.walls, -1, cells.reshape(self.walls.shape)), 1, constant_values=-1
        )
        row, column = np.divmod(cells[:, None], self.walls.shape[1])
        next_cells = padded_cells[row + 1 + SHIFTS[:, 0], column + 1 + SHIFTS[:, 1]]
        self.next = jnp.asarray(np.where(next_cells < 0, cells[:, None], next_cells))

    def cell(self, place: Position) -> int:
        """Return the row-major index of the cell at `place`, a (row, column) position."""
        (row, column), (height, width) = place, self.walls.shape
        if not (0 <= row < height and 0 <= column < width) or self.walls[row, column]:
            raise ValueError(f"Row {row}, column {column} is in a wall or off the {height} × {width} grid.")
        return row * width + column


def worth(
    cell: ArrayLike, move: ArrayLike, goal: ArrayLike, grid: Grid, beta: ArrayLike, horizon: int
) -> ArrayLike:
    """Return Q for `move`, an index into `SHIFTS`, given the cell indices `cell` and `goal`.

    `grid`, `beta` and `horizon` are as for `observer`.
    """
    future_value = value(grid.next[cell, move], goal, grid, beta, horizon - 1).mean if horizon > 1 else 0.0
    return future_value - jnp.asarray(COSTS)[move]


@infer
def policy(cell: ArrayLike, goal: ArrayLike, grid: Grid, beta: ArrayLike, horizon: int) -> object:
    """π: chooses an index into `SHIFTS`, given the cell indices `cell` and `goal`.

    `grid`, `beta` and `horizon` are as for `observer`.
    """
    move = numpyro.sample("move", Choice(MOVES))
    numpyro.factor("utility", beta * worth(cell, move, goal, grid, beta, horizon))
    return move


@infer
def value(cell: ArrayLike, goal: ArrayLike, grid: Grid, beta: ArrayLike, horizon: int) -> object:
    """The distribution of Q under `policy`, given the cell indices `cell` and `goal`. Its mean is V.

    `grid`, `beta` and `horizon` are as for `observer`.
    """
    move = numpyro.sample("move", policy(cell, goal, grid, beta, horizon))
    return jnp.where(cell == goal, 0.0, worth(cell, move, goal, grid, beta, horizon))


@infer
def step(cell: ArrayLike, goal: ArrayLike, grid: Grid, beta: ArrayLike, horizon: int) -> object:
    """The distribution of the next cell index under `policy`, given the cell indices `cell` and `goal`.

    `grid`, `beta` and `horizon` are as for `observer`.
    """
    return grid.next[cell, numpyro.sample("move", policy(cell, goal, grid, beta, horizon))]


@infer
def goal_index(
    path: Sequence[Position], grid: Grid, beta: ArrayLike, change: ArrayLike, horizon: int
) -> object:
    """Infers the index of the current goal. Indices, unlike names, allow vectorized planning for all goals.

    `path`, `grid`, `beta`, `change` and `horizon` are as for `observer`.
    """
    cells, goals = jnp.array(list(grid.goals.values())), np.arange(len(grid.goals))
    goal: Any = numpyro.sample("goal 0", Choice(goals))
    for t, (cell, next_cell) in enumerate(pairwise(map(grid.cell, path))):
        if t > 0:
            goal = numpyro.sample(
                f"goal {t}", Choice(goals, (1 - change) * (goals == goal) + change / len(goals))
            )
        numpyro.sample(f"step {t}", step(cell, cells[goal], grid, beta, horizon), obs=next_cell)
    return goal


@infer
def observer(
    path: Sequence[Position], grid: Grid, beta: ArrayLike = 2.0, change: ArrayLike = 0.0, horizon: int = 30
) -> object:
    """Infers the name of the agent's current goal.

    Args:
        path: The agent's (row, column) position at each step.
        grid: The walls and the goals.
        beta: β, the agent's rationality.
        change: The probability that the agent resamples her goal between steps.
        horizon: h, the number of steps that the agent plans ahead.

    >>> grid = Grid([".....", "..#..", "..#.."], {"tea": (0, 4), "cake": (2, 0)})
    >>> print(f"{observer([(1, 1), (0, 2)], grid, horizon=8).prob('tea'):.3f}")
    0.999
    """
    belief = goal_index(path, grid, beta, change, horizon)
    numpyro.factor("evidence", belief.log_evidence)
    goal: Any = numpyro.sample("goal", belief)
    return list(grid.goals)[goal]


def plot(path: Sequence[Position], grid: Grid, **parameters: Any) -> "Figure":
    """Plot `path` on `grid`, beside the posterior after each step. `parameters` are passed to `observer`."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator

    beliefs = [observer(path[: t + 1], grid, **parameters) for t in range(len(path))]
    figure, (grid_axes, posterior_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    grid_axes.pcolormesh(*(np.arange(n + 1) - 0.5 for n in grid.walls.shape[::-1]), grid.walls, **_CELL_STYLE)
    grid_axes.set(aspect="equal", xticks=[], yticks=[], frame_on=False)
    grid_axes.invert_yaxis()
    for (row, column), t in {(row, column): t for t, (row, column) in enumerate(path)}.items():
        grid_axes.text(column, row, str(t), size=7, ha="center", va="center", bbox=_STEP_LABEL_STYLE)
    grid_axes.plot(*np.transpose(path)[::-1], color="black", linewidth=1)
    lines, labels = [], [str(name).replace("$", r"\$") for name in grid.goals]
    for i, (label, (name, cell)) in enumerate(zip(labels, grid.goals.items(), strict=True)):
        style = {"color": _COLORS[i % len(_COLORS)], "marker": "osD^v"[i % 5]}
        row, column = divmod(cell, grid.walls.shape[1])
        grid_axes.plot(column, row, markersize=14, **style)
        grid_axes.annotate(label, (column, row), (0, 10), textcoords="offset points", ha="center")
        lines += posterior_axes.plot([belief.prob(name) for belief in beliefs], markersize=4, **style)
    posterior_axes.set(xlabel="steps seen", ylabel="probability of the goal", ylim=(-0.03, 1.03))
    posterior_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    posterior_axes.spines[["top", "right"]].set_visible(False)
    posterior_axes.legend(lines, labels, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


# Okabe and Ito's palette, which colour-blind readers can distinguish.
_COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
_CELL_STYLE = {"cmap": "Greys", "vmin": 0, "vmax": 1.5, "edgecolors": "0.9", "linewidth": 0.5}
_STEP_LABEL_STYLE = {"boxstyle": "circle", "facecolor": "white", "linewidth": 0.8}
