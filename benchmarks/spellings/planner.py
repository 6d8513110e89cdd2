"""The total reward that a maximizing agent collects in a square maze, starting from a corner.

The size is the maze's side, and the agent makes twice as many moves. The rewards are simulated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from gricean.inference import Choice, infer, require
from numpy.typing import ArrayLike
from numpyro import sample

from .family import Family

type Query = Callable[[], ArrayLike]

OFFSETS = [(0, -1), (0, 1), (-1, 0), (1, 0)]
MOVES = np.arange(len(OFFSETS))


class Maze(NamedTuple):
    is_wall: np.ndarray
    rewards: np.ndarray
    next_cells: np.ndarray
    """The result of each move from each cell. A blocked move stays in its cell."""


def build_maze(side: int) -> Maze:
    cells = np.arange(side * side)
    rows, columns = np.divmod(cells, side)
    is_wall = (rows % 4 == 2) & ((columns + 2 * rows) % 7 > 1)
    row_offsets, column_offsets = np.transpose(OFFSETS)
    target_rows = np.clip(rows[:, None] + row_offsets, 0, side - 1)
    targets = target_rows * side + np.clip(columns[:, None] + column_offsets, 0, side - 1)
    rewards = np.random.default_rng(0).random(len(cells)) * (rows + columns)
    return Maze(is_wall, rewards, np.where(is_wall[targets], cells[:, None], targets))


def compute_expected(side: int) -> float:
    maze, values = build_maze(side), np.zeros(side * side)
    for _ in range(2 * side):
        values = (maze.rewards + values)[maze.next_cells].max(1)
    return values[0]


def build_with_lists(side: int) -> Query:
    maze = build_maze(side)
    is_wall, rewards = maze.is_wall.reshape(side, side).tolist(), maze.rewards.reshape(side, side).tolist()

    @infer
    def value(position, steps):
        def compute_utility(offset):
            row, column = position[0] + offset[0], position[1] + offset[1]
            if not (0 <= row < side and 0 <= column < side) or is_wall[row][column]:
                row, column = position
            return rewards[row][column] + (value((row, column), steps - 1).mean if steps > 1 else 0.0)

        return compute_utility(sample("move", Choice.best(OFFSETS, compute_utility)))

    return lambda: value((0, 0), 2 * side).mean


def build_with_lookup(side: int) -> Query:
    _, rewards, next_cells = map(jnp.asarray, build_maze(side))

    @infer
    def value(cell, steps):
        def compute_utility(move):
            next_cell = next_cells[cell, move]
            return rewards[next_cell] + (value(next_cell, steps - 1).mean if steps > 1 else 0.0)

        return compute_utility(sample("move", Choice.best(MOVES, compute_utility)))

    return lambda: value(0, 2 * side).mean


def build_with_loop_over_moves(side: int) -> Query:
    _, rewards, next_cells = map(jnp.asarray, build_maze(side))

    @infer
    def value(cell, steps):
        if steps == 0:
            return 0.0
        successors = [next_cells[cell, move] for move in range(len(MOVES))]
        return jnp.max(jnp.array([rewards[other] + value(other, steps - 1).mean for other in successors]))

    return lambda: value(0, 2 * side).mean


def build_with_coordinates(side: int) -> Query:
    maze, offsets = build_maze(side), jnp.array(OFFSETS)
    is_wall, rewards = (jnp.asarray(table.reshape(side, side)) for table in (maze.is_wall, maze.rewards))

    @infer
    def value(row, column, steps):
        def compute_utility(move):
            target_row = jnp.clip(row + offsets[move, 0], 0, side - 1)
            target_column = jnp.clip(column + offsets[move, 1], 0, side - 1)
            is_blocked = is_wall[target_row, target_column]
            position = jnp.where(is_blocked, row, target_row), jnp.where(is_blocked, column, target_column)
            return rewards[position] + (value(*position, steps - 1).mean if steps > 1 else 0.0)

        return compute_utility(sample("move", Choice.best(MOVES, compute_utility)))

    return lambda: value(0, 0, 2 * side).mean


def build_with_transition_matrix(side: int) -> Query:
    maze = build_maze(side)
    rewards, transitions = jnp.asarray(maze.rewards), jnp.asarray(np.eye(side * side)[maze.next_cells])

    @infer
    def payoff(cell, move, steps):
        next_cell = sample("next_cell", dist.Categorical(transitions[cell, move]))
        return rewards[next_cell] + (value(next_cell, steps - 1).mean if steps > 1 else 0.0)

    @infer
    def value(cell, steps):
        move = sample("move", Choice.best(MOVES, lambda move: payoff(cell, move, steps).mean))
        return payoff(cell, move, steps).mean

    return lambda: value(0, 2 * side).mean


def build_with_require(side: int) -> Query:
    _, rewards, next_cells = map(jnp.asarray, build_maze(side))

    @infer
    def payoff(cell, move, steps):
        next_cell = sample("next_cell", Choice(np.arange(side * side)))
        require(next_cell == next_cells[cell, move])
        if steps == 1:
            return rewards[next_cell]
        next_move = sample("next_move", agent(next_cell, steps - 1))
        return rewards[next_cell] + payoff(next_cell, next_move, steps - 1).mean

    @infer
    def agent(cell, steps):
        move = sample("move", Choice(MOVES))
        best = jnp.max(jnp.stack([payoff(cell, other, steps).mean for other in range(len(MOVES))]))
        require(payoff(cell, move, steps).mean >= best - 1e-9)
        return move

    return lambda: payoff.over({"move": MOVES}, cell=0, steps=2 * side).mean.max()


FAMILY = Family(
    {
        "lists": build_with_lists,
        "lookup": build_with_lookup,
        "loop over moves": build_with_loop_over_moves,
        "coordinates": build_with_coordinates,
        "transition matrix": build_with_transition_matrix,
        "require": build_with_require,
    },
    sizes=(10, 20),
    count_states=lambda side: 2 * side**3,
    compute_expected=compute_expected,
)
