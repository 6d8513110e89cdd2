"""The gallery's plural predication model: P(collective), shaped (speaker knows or not, utterance)."""

from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.textbook import plural_predication as model

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, exponentiate_utility, normalize

P_COLLECTIVE = 0.8
KNOWS = [True, False]
COSTS = np.array(list(model.COST.values()))


def build_gricean(weights: np.ndarray) -> Query:
    rows = {"utterance": list(model.COST) * 2, "knows": [knows for knows in KNOWS for _ in model.COST]}

    def compute_answer(alpha):
        posteriors = model.pragmatic_listener.over(
            rows, alpha=alpha, p_collective=P_COLLECTIVE, weights=weights
        )
        return posteriors.marginal("collective").prob(True).reshape(2, -1)

    return compute_answer


class Informativity(NamedTuple):
    """For the peers: the speaker's expected log L₀ over that of silence, shaped (knows, state, threshold).

    The entropy of her belief, the rest of the KL divergence, is the same for every utterance and cancels.
    """

    each: jax.Array
    together: jax.Array
    threshold_prior: jax.Array
    """Of the collective threshold."""

    @classmethod
    def from_weights(cls, weights: np.ndarray) -> Informativity:
        states = np.array(list(product(weights, repeat=3)))
        sums = states.sum(1)[:, None]
        totals, counts = np.unique(sums, return_counts=True)
        beliefs = normalize(1.0 * (sums == sums.T))

        def compute_score(meaning):
            possible = meaning > 0
            gain = np.log(np.where(possible, meaning, 1) / meaning.mean(0))
            score_with_access = np.where(possible, gain, -np.inf)
            return jnp.stack([score_with_access, np.where(beliefs @ ~possible > 0, -np.inf, beliefs @ gain)])

        each = states.min(1)[:, None] > weights - 1
        together = model.meaning("together-heavy", [sums], None, totals - 1, True, 1.0)
        return cls(compute_score(each), compute_score(np.asarray(together)), jnp.asarray(normalize(counts)))


MEMO_MODEL = """
@memo
def listener[k: K, u: U](alpha):
    hearer: knows(k)
    hearer: thinks[
        speaker: knows(k),
        speaker: given(s in S, wpp=1),
        speaker: given(d in D, wpp=1),
        speaker: given(t in T, wpp=threshold_prior(t)),
        speaker: given(c in C, wpp=reading_prior(c)),
        speaker: chooses(u in U, wpp=speaker_weight(u, k, s, d, t, c, alpha)),
    ]
    hearer: observes[speaker.u] is u
    return hearer[Pr[speaker.c == 1]]
"""


def build_memo(weights: np.ndarray) -> Query:
    """The literal listener and the speaker's beliefs are precomputed."""
    each, together, threshold_prior = Informativity.from_weights(weights)

    @jax.jit
    def speaker_weight(u, k, s, d, t, c, alpha):
        collective = (u == 3) | ((u == 1) & (c == 1))
        compute_score = jnp.where(collective, together[k, s, t], each[k, s, d])
        return exponentiate_utility(jnp.where(u == 0, 0, compute_score) - jnp.asarray(COSTS)[u], alpha)

    sizes = {"K": 2, "U": 4, "S": each.shape[1], "D": len(weights), "T": len(threshold_prior), "C": 2}
    return compile_memo_models(
        MEMO_MODEL,
        speaker_weight=speaker_weight,
        threshold_prior=jax.jit(lambda t: threshold_prior[t]),
        reading_prior=jax.jit(lambda c: jnp.where(c == 1, P_COLLECTIVE, 1 - P_COLLECTIVE)),
        **{name: jnp.arange(size) for name, size in sizes.items()},
    )["listener"]


def build_jax(weights: np.ndarray) -> Query:
    scores = Informativity.from_weights(weights)

    @jax.jit
    def compute_answer(alpha):
        cost_weights = jnp.exp(-alpha * COSTS)
        each, together = (
            exponentiate_utility(scores.each, alpha)[..., None],
            exponentiate_utility(scores.together, alpha)[:, :, None],
        )

        def compute_likelihood(heavy):
            utterance_weights = [
                x * cost_weight
                for x, cost_weight in zip([1, heavy, each, together], cost_weights, strict=True)
            ]
            inverse_normalizer = scores.threshold_prior / sum(utterance_weights)  # (knows, state, θ_d, θ_c)
            return jnp.stack(
                [(weight * inverse_normalizer).sum((1, 2, 3)) for weight in utterance_weights], 1
            )

        collective = P_COLLECTIVE * compute_likelihood(together)
        return collective / (collective + (1 - P_COLLECTIVE) * compute_likelihood(each))

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("27 states", {"weights": model.WEIGHTS}, small=True, webppl=True),
        Case("343 states", {"weights": np.arange(2, 9)}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=10.0,
    webppl_file="plural_predication.wppl",
    build_webppl_inputs=lambda weights: {
        "weights": weights,
        "costs": model.COST,
        "p_collective": P_COLLECTIVE,
    },
)
