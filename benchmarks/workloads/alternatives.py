"""The log likelihood of simulated trials, each of which offers its own phrases from a large vocabulary.

The speaker chooses a phrase in proportion to exp(alpha × its score).
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, Domain, infer

from ..workload import GRICEAN, JAX, Case, Query, Workload


def simulate_trials(
    trial_count: int, alternative_count: int, phrase_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each alternative in each trial, and the index of each response."""
    generator = np.random.default_rng(0)
    rows = [generator.choice(phrase_count, alternative_count, replace=False) for _ in range(trial_count)]
    return np.array(rows), np.array([generator.choice(row) for row in rows])


def simulate_scores(phrase_count: int, **_: int) -> tuple[np.ndarray]:
    return (np.random.default_rng(1).normal(size=phrase_count),)


def build_gricean(**sizes: int) -> Query:
    labels = np.array([f"phrase {index}" for index in range(sizes["phrase_count"])], object)
    phrases, (alternatives, responses) = Domain(labels), simulate_trials(**sizes)
    rows = {"alternatives": phrases.encode(labels[alternatives].tolist())}

    @infer
    def speaker(alternatives, logits):
        phrase = numpyro.sample("phrase", Choice(alternatives))
        numpyro.factor("score", logits[phrases.index(phrase)])
        return phrase

    def compute_log_likelihood(alpha, scores):
        logits = jnp.asarray(alpha * scores)
        return speaker.over(rows, logits=logits).log_prob(labels[responses]).sum()

    return compute_log_likelihood


def build_jax(**sizes: int) -> Query:
    alternatives, responses = simulate_trials(**sizes)

    @jax.jit
    def compute_log_likelihood(alpha, scores):
        logits = alpha * scores
        return (logits[responses] - jax.nn.logsumexp(logits[alternatives], axis=1)).sum()

    return compute_log_likelihood


WORKLOAD = Workload(
    cases=[
        Case("100 trials", {"trial_count": 100, "alternative_count": 5, "phrase_count": 30}, small=True),
        Case("10,000 trials", {"trial_count": 10_000, "alternative_count": 50, "phrase_count": 2000}),
    ],
    builders={GRICEAN: build_gricean, JAX: build_jax},
    alpha=1.5,
    build_data=simulate_scores,
)
