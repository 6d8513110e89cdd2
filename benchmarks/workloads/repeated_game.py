"""A repeated prisoner's dilemma with histories as tuples: what a player at level 2 expects to earn.

At level 0 a player copies the other's past moves, the recent ones most. Each further level plans the rest of
the game against the level below.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer

from ..minimal_enumerator import create_minimal_builder
from ..workload import GRICEAN, JAX, MINIMAL, Case, Query, Workload

MOVES = ["cooperate", "defect"]
PAYOFF = {"cooperate": {"cooperate": 3, "defect": 0}, "defect": {"cooperate": 5, "defect": 1}}
LEVEL = 2


@infer
def player(history: tuple, level: int, round_count: int, alpha):
    """`history` has her move and the other's, for each round so far."""
    if level == 0:
        weights = [
            1 + sum(2**t for t, (_, other_move) in enumerate(history) if other_move == move) for move in MOVES
        ]
        return numpyro.sample("move", Choice(MOVES, weights))
    move = numpyro.sample("move", Choice(MOVES))
    numpyro.factor("utility", alpha * predict_payoff(history, move, level, round_count, alpha).mean)
    return move


@infer
def predict_payoff(history: tuple, move: str, level: int, round_count: int, alpha):
    swapped = tuple((other_move, own_move) for own_move, other_move in history)
    reply = numpyro.sample("reply", player(swapped, level - 1, round_count, alpha))
    return PAYOFF[move][reply] + compute_value((*history, (move, reply)), level, round_count, alpha)


def compute_value(history: tuple, level: int, round_count: int, alpha):
    if len(history) == round_count:
        return 0.0
    moves = player(history, level, round_count, alpha)
    return moves.expectation(lambda move: predict_payoff(history, move, level, round_count, alpha).mean)


def build_gricean(round_count: int) -> Query:
    total = infer(compute_value)
    return lambda alpha: total((), LEVEL, round_count, alpha).mean


def build_jax(round_count: int) -> Query:
    """A round's table is over (my past moves, the other's, move), with a bit for each round."""
    payoff = np.array([[PAYOFF[own_move][other_move] for other_move in MOVES] for own_move in MOVES])
    imitation_policy = []
    for t in range(round_count):
        defections = np.broadcast_to(np.arange(2**t), (2**t, 2**t))
        imitation_policy.append(np.stack([2**t - defections, 1 + defections], -1) / (2**t + 1))

    @jax.jit
    def compute_answer(alpha):
        policy = list(imitation_policy)
        for _ in range(LEVEL):
            value = jnp.zeros((2**round_count, 2**round_count))
            for t in reversed(range(round_count)):
                outcomes = payoff[:, None, :, None] + value.reshape(2, 2**t, 2, 2**t)
                action_values = jnp.einsum("aibj,jib->ija", outcomes, policy[t])
                policy[t] = jax.nn.softmax(alpha * action_values)
                value = (policy[t] * action_values).sum(-1)
        return value[0, 0]

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("5 rounds", {"round_count": 5}, small=True, webppl=True)],
    builders={GRICEAN: build_gricean, MINIMAL: create_minimal_builder(__name__), JAX: build_jax},
    alpha=1.0,
    webppl_file="repeated_game.wppl",
    build_webppl_inputs=lambda round_count: {
        "rounds": round_count,
        "level": LEVEL,
        "moves": MOVES,
        "payoff": PAYOFF,
    },
    is_sequential=True,
)
