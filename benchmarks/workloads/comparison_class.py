"""The comparison-class model: P(superordinate), shaped (category, adjective)."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models import comparison_class as model
from jax.scipy.stats import norm

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models

CATEGORIES = list(model.CATEGORIES.values())
ROWS = {
    "utterance": model.ADJECTIVES * len(CATEGORIES),
    "subordinate": [category for category in CATEGORIES for _ in model.ADJECTIVES],
}


def build_gricean(bins: int) -> Query:
    grid = model.height_grid(bins)

    def compute_answer(alpha):
        posteriors = model.pragmatic_listener.over(ROWS, alpha=alpha, grid=grid)
        return posteriors.marginal("comparison_class").prob("superordinate").reshape(-1, 2)

    return compute_answer


MEMO_MODEL = """
@memo
def listener[u: U](mean, sd, alpha):
    hearer: thinks[
        speaker: given(i in X, wpp=compute_density(i, mean, sd)),
        speaker: given(tall in X, wpp=1),
        speaker: given(short in X, wpp=1),
        speaker: given(c in C, wpp=1),
        speaker: chooses(u in U, wpp=compute_speaker_weight(u, i, tall, short, c, mean, sd, alpha)),
    ]
    hearer: observes[speaker.u] is u
    return hearer[Pr[speaker.c == 1]]
"""


def build_memo(bins: int) -> Query:
    """The literal listener is a closed form in plain JAX."""
    x = jnp.asarray(model.height_grid(bins))

    @jax.jit
    def compute_density(i, mean, sd):
        return norm.pdf(x[i], mean, sd)

    @jax.jit
    def compute_speaker_weight(u, i, tall, short, c, mean, sd, alpha):
        prior = jnp.stack([jax.nn.softmax(norm.logpdf(x, mean, sd)), jax.nn.softmax(norm.logpdf(x))])
        above, below = jnp.cumsum(prior[:, ::-1], 1)[:, ::-1], jnp.cumsum(prior, 1)
        tall_weight = (i >= tall) * above[c, tall] ** -alpha
        short_weight = (i <= short) * below[c, short] ** -alpha
        return jnp.where(u == 0, tall_weight, jnp.where(u == 1, short_weight, 1.0))

    domains = {"X": jnp.arange(len(x)), "U": jnp.arange(3), "C": jnp.arange(2)}
    listener = compile_memo_models(
        MEMO_MODEL, compute_density=compute_density, compute_speaker_weight=compute_speaker_weight, **domains
    )["listener"]
    return lambda alpha: jnp.stack([listener(mean, sd, alpha)[:2] for mean, sd in CATEGORIES])


def build_jax(bins: int) -> Query:
    """Powers are taken on small factors, so this underflows at a very large alpha."""
    x = model.height_grid(bins)
    tall, short = x[:, None] >= x, x[:, None] <= x  # (height, threshold)

    def compute_likelihood(height_prior, comparison_prior, alpha):
        # The literal listener's prior at the true height cancels in the speaker.
        tall_weight = tall * (comparison_prior @ tall) ** -alpha
        short_weight = short * (comparison_prior @ short) ** -alpha
        inverse_normalizer = 1 / (tall_weight[:, :, None] + short_weight[:, None, :] + 1)
        return jnp.stack(
            [
                height_prior @ (tall_weight * inverse_normalizer.sum(2)).sum(1),
                height_prior @ (short_weight * inverse_normalizer.sum(1)).sum(1),
            ]
        )

    @jax.jit
    def compute_answer(alpha):
        population_prior = jax.nn.softmax(norm.logpdf(x))
        rows = []
        for mean, sd in CATEGORIES:
            height_prior = jax.nn.softmax(norm.logpdf(x, mean, sd))
            subordinate, superordinate = (
                compute_likelihood(height_prior, height_prior, alpha),
                compute_likelihood(height_prior, population_prior, alpha),
            )
            rows.append(superordinate / (subordinate + superordinate))
        return jnp.stack(rows)

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("18 heights", {"bins": 3}, small=True, webppl=True),
        Case("60 heights", {"bins": 10}),
        Case("120 heights", {"bins": 20}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=5.0,
    webppl_file="comparison_class.wppl",
    build_webppl_inputs=lambda bins: {"heights": model.height_grid(bins), "categories": np.array(CATEGORIES)},
)
