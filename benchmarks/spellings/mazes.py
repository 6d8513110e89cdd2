"""The values of the moves in a maze with a goal, in two spellings and in memo. The size is its side."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gricean.inference import Choice, Model, infer, require
from numpy.typing import ArrayLike
from numpyro import sample

from ..workloads._peers import compile_memo_models
from .family import Family
from .planner import MOVES, build_maze

type Query = Callable[[], ArrayLike]

GOAL, STEP_COST = 0, 0.1


def count_steps(side: int) -> int:
    return 5 * (side - 1)


def select_start_cells(side: int) -> list[int]:
    return [side + 1, side * side // 2, side * side - side - 2]


def compute_expected(side: int) -> np.ndarray:
    next_cells, is_goal = build_maze(side).next_cells, (np.arange(side * side) == GOAL)[:, None]
    values = np.repeat(is_goal - STEP_COST, len(MOVES), axis=1)
    for _ in range(count_steps(side)):
        values = is_goal - STEP_COST + np.where(is_goal, 0.0, values.max(1)[next_cells])
    return values[select_start_cells(side)].ravel()


def make_query(payoff: Model[...], side: int) -> Query:
    cells = select_start_cells(side)
    rows = {"cell": np.repeat(cells, len(MOVES)), "move": np.tile(MOVES, len(cells))}
    return lambda: payoff.over(rows, steps=count_steps(side)).mean


def build_with_sampled_transition(side: int) -> Query:
    cells, next_cells = np.arange(side * side), jnp.asarray(build_maze(side).next_cells)

    @infer
    def payoff(cell, move, steps):
        reward = (cell == GOAL) - STEP_COST
        if steps == 0:
            return reward
        next_cell = sample("next_cell", Choice(cells, cells == next_cells[cell, move]))
        best = jnp.max(jnp.stack([payoff(next_cell, other, steps - 1).mean for other in range(4)]), axis=0)
        return reward + jnp.where(cell == GOAL, 0.0, best)

    return make_query(payoff, side)


def build_with_greedy_agent(side: int) -> Query:
    next_cells = jnp.asarray(build_maze(side).next_cells)

    @infer
    def payoff(cell, move, steps):
        reward = (cell == GOAL) - STEP_COST
        if steps == 0:
            return reward
        next_cell = next_cells[cell, move]
        next_move = sample("next_move", greedy_agent(next_cell, steps - 1))
        return reward + jnp.where(cell == GOAL, 0.0, payoff(next_cell, next_move, steps - 1).mean)

    @infer
    def greedy_agent(cell, steps):
        move = sample("move", Choice(MOVES))
        best = jnp.max(jnp.stack([payoff(cell, other, steps).mean for other in range(4)]), axis=0)
        require(payoff(cell, move, steps).mean >= best - 1e-9)
        return move

    return make_query(payoff, side)


_MEMO_SOURCE = """
@memo(cache=True)
def payoff[s: S, a: A](t):
    world: knows(s, a)
    world: given(after in S, wpp=is_next(s, a, after))
    return E[reward(s) + (0.0 if t == 0 else (s != GOAL) * value[world.after](t - 1))]

@memo
def value[s: S](t):
    agent: knows(s)
    agent: chooses(a in A, to_maximize=payoff[s, a](t))
    return E[payoff[s, agent.a](t)]
"""


def build_in_memo(side: int) -> Query:
    next_cells = jnp.asarray(build_maze(side).next_cells)
    payoff = compile_memo_models(
        _MEMO_SOURCE.replace("GOAL", str(GOAL)),
        S=jnp.arange(side * side),
        A=jnp.asarray(MOVES),
        is_next=jax.jit(lambda cell, move, after: 1.0 * (next_cells[cell, move] == after)),
        reward=jax.jit(lambda cell: (cell == GOAL) - STEP_COST),
    )["payoff"]
    return lambda: np.asarray(payoff(count_steps(side)))[select_start_cells(side)].ravel()


FAMILY = Family(
    {
        "sampled transition": build_with_sampled_transition,
        "greedy agent": build_with_greedy_agent,
        "memo": build_in_memo,
    },
    sizes=(11, 21),
    count_states=lambda side: side * side * count_steps(side),
    compute_expected=compute_expected,
)
