"""A maze with a transition table: the value of each cell to a maximizing agent. Alpha is the discount."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models

SIDE_LENGTH = 21
CELLS, MOVES = np.arange(SIDE_LENGTH**2), np.arange(4)
GOAL = SIDE_LENGTH**2 - 1


def compute_next_cells() -> np.ndarray:
    """Every other row is a wall with three gaps. A blocked move leaves the cell unchanged."""
    indices, rng = CELLS.reshape(SIDE_LENGTH, SIDE_LENGTH).copy(), np.random.default_rng(0)
    for row in indices[1::2]:
        row[rng.permutation(SIDE_LENGTH)[3:]] = -1
    padded = np.pad(indices, 1, constant_values=-1)
    next_cell = np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]], -1)
    next_cell = next_cell.reshape(len(CELLS), len(MOVES))
    return np.where(next_cell < 0, CELLS[:, None], next_cell)


NEXT_CELLS = jnp.asarray(compute_next_cells())


@infer
def value(cell, steps_left: int, discount):
    def compute_action_value(move):
        next_cell = NEXT_CELLS[cell, move]
        return (next_cell == GOAL) + (
            discount * value(next_cell, steps_left - 1, discount).mean if steps_left > 1 else 0.0
        )

    return compute_action_value(numpyro.sample("move", Choice.best(MOVES, compute_action_value)))


def build_gricean(steps: int) -> Query:
    return lambda alpha: value.over({"cell": CELLS}, steps_left=steps, discount=alpha).mean


MEMO_MODEL = """
@cached
@memo
def compute_action_value[s: S, a: A](alpha, t):
    world: knows(s, a)
    world: given(next_cell in S, wpp=transition_prob(s, a, next_cell))
    return E[reward(world.next_cell) + (alpha * value[world.next_cell](alpha, t - 1) if t > 1 else 0.0)]

@memo
def value[s: S](alpha, t):
    walker: knows(s)
    walker: chooses(a in A, to_maximize=compute_action_value[s, a](alpha, t))
    return E[compute_action_value[s, walker.a](alpha, t)]
"""


def build_memo(steps: int) -> Query:
    value = compile_memo_models(
        MEMO_MODEL,
        S=jnp.asarray(CELLS),
        A=jnp.asarray(MOVES),
        transition_prob=jax.jit(lambda s, a, next_cell: 1.0 * (NEXT_CELLS[s, a] == next_cell)),
        reward=jax.jit(lambda next_cell: 1.0 * (next_cell == GOAL)),
    )["value"]
    return lambda alpha: value(alpha, steps)


def build_jax(steps: int) -> Query:
    @jax.jit
    def compute_answer(alpha):
        def apply_bellman_backup(_, value):
            return ((NEXT_CELLS == GOAL) + alpha * value[NEXT_CELLS]).max(1)

        return jax.lax.fori_loop(0, steps, apply_bellman_backup, jnp.zeros(len(CELLS)))

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("21 × 21, 100 steps", {"steps": 100}, small=True)],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=0.95,
    is_sequential=True,
)
