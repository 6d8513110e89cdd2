"""A two-armed bandit with beliefs as arguments: the reward that a softmax planner expects."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.inference import Choice
from gricean.models.planning import bandit

from ..minimal_enumerator import create_minimal_builder
from ..workload import GRICEAN, JAX, MINIMAL, Case, Query, Workload

REWARD_PROBABILITIES = {"risky": [0.25, 0.75], "steady": [0.4, 0.6]}


def build_gricean(pulls: int) -> Query:
    beliefs = {arm: Choice(probabilities) for arm, probabilities in REWARD_PROBABILITIES.items()}
    return lambda alpha: bandit.value(beliefs, pulls, alpha).mean


def build_jax(pulls: int) -> Query:
    """A table for each number of pulls made, over the wins and losses of both arms."""
    counts = np.indices((pulls + 1,) * 4)[..., None]
    means = []
    for arm, probabilities in enumerate(np.array(list(REWARD_PROBABILITIES.values()))):
        weights = probabilities ** counts[2 * arm] * (1 - probabilities) ** counts[2 * arm + 1]
        means.append(weights @ probabilities / weights.sum(-1))

    @jax.jit
    def compute_answer(alpha):
        def apply_bellman_backup(_, value):
            action_values = jnp.stack(
                [
                    p * (1 + jnp.roll(value, -1, 2 * arm)) + (1 - p) * jnp.roll(value, -1, 2 * arm + 1)
                    for arm, p in enumerate(means)
                ]
            )
            return (jax.nn.softmax(alpha * action_values, 0) * action_values).sum(0)

        return jax.lax.fori_loop(0, pulls, apply_bellman_backup, jnp.zeros_like(means[0]))[0, 0, 0, 0]

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("4 pulls", {"pulls": 4}, small=True, webppl=True),
        Case("11 pulls", {"pulls": 11}, webppl=True),
    ],
    builders={
        GRICEAN: build_gricean,
        MINIMAL: create_minimal_builder(__name__, bandit=bandit.__name__),
        JAX: build_jax,
    },
    alpha=3.0,
    webppl_file="bandit.wppl",
    build_webppl_inputs=lambda pulls: {"pulls": pulls, "probabilities": list(REWARD_PROBABILITIES.values())},
    is_sequential=True,
)
