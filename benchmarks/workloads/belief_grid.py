"""A POMDP on a grid of beliefs: the value of each belief to a maximizing caregiver. Alpha is the discount.

The problem is the crying baby of Kochenderfer, Wheeler and Wray (2022), *Algorithms for Decision Making*.
An updated belief is interpolated linearly between its two neighbors on the grid.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from gricean.inference import Choice, infer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models

BELIEFS = np.linspace(0, 1, 50)
ACTIONS = np.arange(3)
"""Feed, sing and ignore. The tables are over (hungry, action)."""
REWARD = np.array([[-5, -0.5, 0], [-15, -10.5, -10]])
HUNGER_PROBABILITY = np.array([[0, 0.1, 0.1], [0, 1, 1]])
CRY_PROBABILITY = np.array([[0.1, 0, 0.1], [0.8, 0.9, 0.8]])


def get_entry(table, hungry, action):
    return jnp.asarray(table)[hungry, action]


def compute_interpolation_weight(point, belief):
    return jnp.maximum(0, 1 - abs(point - belief) * (len(BELIEFS) - 1))


def sample_transition(belief, action):
    was_hungry = numpyro.sample("before", dist.Bernoulli(belief))
    hungry = numpyro.sample("hungry", dist.Bernoulli(get_entry(HUNGER_PROBABILITY, was_hungry, action)))
    return hungry, dist.Bernoulli(get_entry(CRY_PROBABILITY, hungry, action))


@infer
def update_belief(belief, action, cried):
    hungry, cry_distribution = sample_transition(belief, action)
    numpyro.sample("cried", cry_distribution, obs=cried)
    return hungry


@infer
def predict_belief(belief, action):
    cried = numpyro.sample("cried", sample_transition(belief, action)[1])
    return numpyro.sample(
        "point",
        Choice(BELIEFS, compute_interpolation_weight(BELIEFS, update_belief(belief, action, cried).mean)),
    )


@infer
def evaluate_belief(belief, steps: int, discount):
    def compute_action_value(action):
        reward = belief * get_entry(REWARD, 1, action) + (1 - belief) * get_entry(REWARD, 0, action)
        if steps == 1:
            return reward
        future = predict_belief(belief, action).expectation(
            lambda posterior: evaluate_belief(posterior, steps - 1, discount).mean
        )
        return reward + discount * future

    return compute_action_value(numpyro.sample("action", Choice.best(ACTIONS, compute_action_value)))


def build_gricean(steps: int) -> Query:
    return lambda alpha: evaluate_belief.over({"belief": BELIEFS}, steps=steps, discount=alpha).mean


MEMO_MODEL = """
@cached
@memo
def compute_action_value[b: B, a: A](alpha, t):
    carer: knows(b, a)
    carer: thinks[
        baby: knows(b, a),
        baby: chooses(was_hungry in S, wpp=compute_bernoulli_pmf(b, was_hungry)),
        baby: chooses(hungry in S, wpp=gets_hungry(was_hungry, a, hungry)),
        baby: chooses(cried in S, wpp=cries(hungry, a, cried)),
    ]
    carer: snapshots_self_as(later)
    return carer[E[reward(baby.was_hungry, a)] + (alpha * imagine[
        later: observes [baby.cried] is baby.cried,
        later: chooses(point in B, wpp=compute_interpolation_weight(point, Pr[baby.hungry == 1])),
        E[evaluate_belief[later.point](alpha, t - 1)]
    ] if t > 1 else 0.0)]

@memo
def evaluate_belief[b: B](alpha, t):
    carer: knows(b)
    carer: chooses(a in A, to_maximize=compute_action_value[b, a](alpha, t))
    return E[compute_action_value[b, carer.a](alpha, t)]
"""


def compute_bernoulli_pmf(probability, outcome):
    return jnp.where(outcome == 1, probability, 1 - probability)


def build_memo(steps: int) -> Query:
    evaluate_belief = compile_memo_models(
        MEMO_MODEL,
        B=jnp.asarray(BELIEFS),
        A=jnp.asarray(ACTIONS),
        S=jnp.arange(2),
        compute_bernoulli_pmf=jax.jit(compute_bernoulli_pmf),
        compute_interpolation_weight=jax.jit(compute_interpolation_weight),
        reward=jax.jit(lambda hungry, a: get_entry(REWARD, hungry, a)),
        gets_hungry=jax.jit(
            lambda was_hungry, a, hungry: compute_bernoulli_pmf(
                get_entry(HUNGER_PROBABILITY, was_hungry, a), hungry
            )
        ),
        cries=jax.jit(
            lambda hungry, a, cried: compute_bernoulli_pmf(get_entry(CRY_PROBABILITY, hungry, a), cried)
        ),
    )["evaluate_belief"]
    return lambda alpha: evaluate_belief(alpha, steps)


def build_jax(steps: int) -> Query:
    state_probs = np.stack([1 - BELIEFS, BELIEFS], 1)
    hungry, transitions = state_probs @ HUNGER_PROBABILITY, 0
    for likelihood in (CRY_PROBABILITY, 1 - CRY_PROBABILITY):
        probability = hungry * likelihood[1] + (1 - hungry) * likelihood[0]
        posterior = hungry * likelihood[1] / np.where(probability > 0, probability, 1)
        transitions += probability[..., None] * compute_interpolation_weight(BELIEFS, posterior[..., None])

    @jax.jit
    def compute_answer(alpha):
        def apply_bellman_backup(_, values):
            return (state_probs @ REWARD + alpha * transitions @ values).max(1)

        return jax.lax.fori_loop(0, steps, apply_bellman_backup, jnp.zeros(len(BELIEFS)))

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("50 beliefs, 100 steps", {"steps": 100}, small=True)],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=0.9,
    is_sequential=True,
)
