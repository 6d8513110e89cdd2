"""Goal inference in a grid world: the posterior over three goals, after a walk around a wall."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.planning.goal_inference import COSTS, MOVES, Grid, observer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize

GRID = Grid(["." * 17] * 3 + ["........#........"] * 6, {"A": (0, 16), "B": (8, 16), "C": (0, 10)})
PATH = [(8, 0), (7, 1), (6, 2), (5, 3), (4, 4), (3, 5), (2, 6), (2, 7), (2, 8), (2, 9)]
GOALS, CELLS = np.array(list(GRID.goals.values())), np.array([GRID.cell(location) for location in PATH])
IS_CONSISTENT_MOVE = np.asarray(GRID.next)[CELLS[:-1]] == CELLS[1:, None]
"""For each step, which moves produce it."""


def build_gricean(horizon: int) -> Query:
    def compute_answer(alpha):
        belief = observer(PATH, GRID, alpha, horizon=horizon)
        return jnp.stack([belief.prob(goal) for goal in GRID.goals])

    return compute_answer


MEMO_MODEL = """
@cached
@memo
def value[s: S, g: G](alpha, t):
    agent: knows(s, g)
    agent: chooses(a in A, wpp=exp(alpha * action_value[s, a, g](alpha, t)))
    return 0.0 if s == g else E[action_value[s, agent.a, g](alpha, t)]

@cached
@memo
def action_value[s: S, a: A, g: G](alpha, t):
    world: knows(s, a)
    world: given(next_cell in S, wpp=transition_prob(s, a, next_cell))
    return (E[value[world.next_cell, g](alpha, t - 1)] if t > 1 else 0.0) - cost(a)

@memo
def policy[s: S, a: A, g: G](alpha, t):
    agent: knows(s, g)
    agent: chooses(a in A, wpp=exp(alpha * action_value[s, a, g](alpha, t)))
    return Pr[agent.a == a]
"""


def compute_posterior(policy):
    """From π, shaped (cell, move, goal)."""
    return normalize((policy[CELLS[:-1]] * IS_CONSISTENT_MOVE[..., None]).sum(1).prod(0))


def build_memo(horizon: int) -> Query:
    policy = compile_memo_models(
        MEMO_MODEL,
        S=jnp.arange(len(GRID.next)),
        A=jnp.asarray(MOVES),
        G=jnp.asarray(GOALS),
        transition_prob=jax.jit(lambda s, a, next_cell: 1.0 * (GRID.next[s, a] == next_cell)),
        cost=jax.jit(lambda a: jnp.asarray(COSTS)[a]),
    )["policy"]
    observe = jax.jit(compute_posterior)
    return lambda alpha: observe(policy(alpha, horizon))


def build_jax(horizon: int) -> Query:
    is_at_goal = np.arange(len(GRID.next))[:, None] == GOALS

    @jax.jit
    def compute_answer(alpha):
        def apply_bellman_backup(_, value):
            action_value = value[GRID.next] - COSTS[:, None]
            return jnp.where(is_at_goal, 0, (jax.nn.softmax(alpha * action_value, 1) * action_value).sum(1))

        value = jax.lax.fori_loop(1, horizon, apply_bellman_backup, jnp.zeros(is_at_goal.shape))
        return compute_posterior(jax.nn.softmax(alpha * (value[GRID.next] - COSTS[:, None]), 1))

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("9 × 17, 30 steps", {"horizon": 30}, small=True)],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=2.0,
    is_sequential=True,
)
