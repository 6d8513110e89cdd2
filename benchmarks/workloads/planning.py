"""Planning as inference on a line, with noisy moves: the soft value of each starting position."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize

MOVES = np.array([-0.1, -0.05, 0.0, 0.05, 0.1])
STEPS = 20


def compute_transition_logit(position, move, next_position):
    return -(((next_position - position - move) / 0.05) ** 2) / 2


def compute_reward(position):
    return jnp.sin(9 * position) * position


@infer
def choose_move(position, steps: int, positions: np.ndarray, alpha):
    move = numpyro.sample("move", Choice(MOVES))
    next_position = numpyro.sample(
        "next position", Choice(positions, logits=compute_transition_logit(position, move, positions))
    )
    numpyro.factor("reward", alpha * compute_reward(next_position))
    if steps > 1:
        numpyro.factor("future", choose_move(next_position, steps - 1, positions, alpha).log_evidence)
    return move


def build_gricean(position_count: int) -> Query:
    positions = np.linspace(0, 1, position_count)
    return lambda alpha: (
        choose_move.over({"position": positions}, steps=STEPS, positions=positions, alpha=alpha).log_evidence
    )


MEMO_MODEL = """
@memo
def soft_value[p: P](alpha, steps):
    agent: knows(p)
    agent: chooses(m in M, wpp=uniform_weight(m))
    agent: given(next_position in P, wpp=transition_weight(p, m, next_position))
    return E[
        reward_weight(agent.next_position, alpha)
        * (soft_value[agent.next_position](alpha, steps - 1) if steps > 1 else 1.0)
    ]
"""


def build_memo(position_count: int) -> Query:
    positions, moves = jnp.linspace(0, 1, position_count), jnp.asarray(MOVES)
    soft_value = compile_memo_models(
        MEMO_MODEL,
        P=jnp.arange(position_count),
        M=jnp.arange(len(MOVES)),
        uniform_weight=jax.jit(
            lambda m: jnp.ones_like(moves[m])
        ),  # With wpp=1, memo rounds to single precision.
        transition_weight=jax.jit(
            lambda p, m, next_position: jnp.exp(
                compute_transition_logit(positions[p], moves[m], positions[next_position])
            )
        ),
        reward_weight=jax.jit(
            lambda next_position, alpha: jnp.exp(alpha * compute_reward(positions[next_position]))
        ),
    )["soft_value"]
    return lambda alpha: jnp.log(soft_value(alpha, STEPS))


def build_jax(position_count: int) -> Query:
    positions = np.linspace(0, 1, position_count)
    transitions = normalize(
        np.exp(compute_transition_logit(positions[:, None], MOVES[:, None, None], positions))
    ).mean(0)

    @jax.jit
    def compute_answer(alpha):
        reward_weight = jnp.exp(alpha * compute_reward(positions))
        return jnp.log(
            jax.lax.fori_loop(
                0,
                STEPS,
                lambda _, soft_value: transitions @ (reward_weight * soft_value),
                jnp.ones(position_count),
            )
        )

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("30 positions", {"position_count": 30}, small=True),
        Case("300 positions", {"position_count": 300}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=1.0,
)
