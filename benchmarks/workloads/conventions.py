"""Convention formation: how likely a speaker is to use one word, before each trial with three partners."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.planning.conventions import GAME, Trial, speaker

from ..workload import GRICEAN, JAX, Case, Query, Workload

PARTNER_COUNT = 3


def simulate_trials(trials_per_partner: int) -> list[Trial]:
    """Roles swap after every two trials. Word i refers to object i in about 85% of trials."""
    is_error = np.random.default_rng(0).random(PARTNER_COUNT * trials_per_partner) < 0.15
    roles = "listener", "speaker"
    return [
        Trial(t // trials_per_partner, roles[t // 2 % 2], t % 2, t % 2 ^ int(error))
        for t, error in enumerate(is_error)
    ]


def build_gricean(trials_per_partner: int) -> Query:
    trials = simulate_trials(trials_per_partner)
    rows = {
        "partner": [trial.partner for trial in trials],
        "trials": [trials[:t] for t in range(len(trials))],
    }
    return lambda alpha: speaker.over(rows, referent=0, game=GAME._replace(alpha=alpha)).prob(0)


def build_jax(trials_per_partner: int) -> Query:
    """Arrays are over (joint lexicon, partner, word, object)."""
    partner, role, word, referent = map(np.array, zip(*simulate_trials(trials_per_partner), strict=True))
    lexicons = np.array(list(product(range(2), repeat=2 * PARTNER_COUNT))).reshape(
        -1, PARTNER_COUNT, 2, 1
    ) == np.arange(2)
    prior = jax.scipy.special.gammaln(GAME.concentration + lexicons.sum(1)).sum((1, 2))
    literal = np.log((1 - GAME.noise) * lexicons + GAME.noise / 2)
    age = np.subtract.outer(np.arange(len(role)), np.arange(len(role))) - 1
    memory = np.tril(GAME.memory**age, -1)

    @jax.jit
    def compute_answer(alpha):
        speaker_log_probs = jax.nn.log_softmax(alpha * literal, 2)[:, partner, word, referent]
        log_likelihoods = jnp.where(role == "speaker", speaker_log_probs, literal[:, partner, word, referent])
        beliefs = jax.nn.softmax(prior + memory @ log_likelihoods.T)
        return jax.nn.softmax(alpha * jnp.einsum("tl,ltw->tw", beliefs, literal[..., 0][:, partner]))[:, 0]

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("24 trials", {"trials_per_partner": 8}, small=True, webppl=True)],
    builders={GRICEAN: build_gricean, JAX: build_jax},
    alpha=2.0,
    webppl_file="conventions.wppl",
    build_webppl_inputs=lambda trials_per_partner: {
        "trials": [trial._asdict() for trial in simulate_trials(trials_per_partner)],
        **GAME._asdict(),
    },
    is_sequential=True,
)
