"""The tiger problem with beliefs as arguments: what a softmax planner expects, who may listen or open a door.

After Kaelbling, Littman and Cassandra (1998), "Planning and acting in partially observable stochastic
domains". Here, opening a door ends the game.

Held out: the engine is not tuned on this workload.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models

DOORS = ["left", "right"]
ACCURACY, LISTEN_REWARD, TREASURE_REWARD, TIGER_REWARD = 0.85, -1.0, 10.0, -100.0


def create_observation_model(tiger: str) -> Choice:
    return Choice(DOORS, [ACCURACY if door == tiger else 1 - ACCURACY for door in DOORS])


@infer
def update_belief(belief: Choice, heard: str):
    tiger = numpyro.sample("tiger", belief)
    numpyro.sample("heard", create_observation_model(tiger), obs=heard)
    return tiger


@infer
def action_value(belief: Choice, action: str, steps: int, alpha):
    tiger = numpyro.sample("tiger", belief)
    if action != "listen":
        return TIGER_REWARD if action == tiger else TREASURE_REWARD
    heard = numpyro.sample("heard", create_observation_model(tiger))
    return LISTEN_REWARD + (value(update_belief(belief, heard), steps - 1, alpha).mean if steps > 1 else 0.0)


@infer
def value(belief: Choice, steps: int, alpha):
    action = numpyro.sample("action", Choice([*DOORS, "listen"]))
    utility = action_value(belief, action, steps, alpha).mean
    numpyro.factor("utility", alpha * utility)
    return utility


def build_gricean(steps: int) -> Query:
    return lambda alpha: value(Choice(DOORS), steps, alpha).mean


MEMO_MODEL = """
@cached
@memo
def action_value[n: N, a: A](alpha, t):
    world: knows(n)
    world: given(tiger in D, wpp=belief(n, tiger))
    world: given(heard in D, wpp=create_observation_model(tiger, heard))
    world: given(next_count in N, wpp=transition_prob(n, heard, next_count))
    return E[reward(world.tiger, a) + (a == 2) * (value[world.next_count](alpha, t - 1) if t > 1 else 0.0)]

@memo
def value[n: N](alpha, t):
    agent: knows(n)
    agent: chooses(a in A, wpp=exp(alpha * action_value[n, a](alpha, t)))
    return E[action_value[n, agent.a](alpha, t)]
"""


def compute_right_probability(count_difference):
    """The belief, when the right door has `count_difference` more observations than the left."""
    return jax.nn.sigmoid(count_difference * np.log(ACCURACY / (1 - ACCURACY)))


def build_memo(steps: int) -> Query:
    """memo's states are finite, so the difference of the observation counts represents the belief."""
    value = compile_memo_models(
        MEMO_MODEL,
        N=jnp.arange(-steps, steps + 1),
        A=jnp.arange(3),
        D=jnp.arange(2),
        belief=jax.jit(lambda n, tiger: compute_right_probability(n * (2 * tiger - 1))),
        create_observation_model=jax.jit(
            lambda tiger, heard: jnp.array([ACCURACY, 1 - ACCURACY])[tiger ^ heard]
        ),
        transition_prob=jax.jit(
            lambda n, heard, next_count: 1.0 * (next_count == jnp.clip(n + 2 * heard - 1, -steps, steps))
        ),
        reward=jax.jit(
            lambda tiger, a: jnp.where(
                a == 2, LISTEN_REWARD, jnp.where(a == tiger, TIGER_REWARD, TREASURE_REWARD)
            )
        ),
    )["value"]
    return lambda alpha: value(alpha, steps)[steps]


def build_jax(steps: int) -> Query:
    @jax.jit
    def compute_answer(alpha):
        right = compute_right_probability(np.arange(-steps, steps + 1))
        right_observation_prob = right * ACCURACY + (1 - right) * (1 - ACCURACY)
        open_rewards = [p * TIGER_REWARD + (1 - p) * TREASURE_REWARD for p in (1 - right, right)]

        def apply_bellman_backup(_, value):
            action_value = jnp.stack(
                [
                    *open_rewards,
                    LISTEN_REWARD
                    + right_observation_prob * jnp.roll(value, -1)
                    + (1 - right_observation_prob) * jnp.roll(value, 1),
                ]
            )
            return (jax.nn.softmax(alpha * action_value, 0) * action_value).sum(0)

        return jax.lax.fori_loop(0, steps, apply_bellman_backup, jnp.zeros_like(right))[steps]

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("10 steps", {"steps": 10}, small=True)],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=1.0,
    is_sequential=True,
)
