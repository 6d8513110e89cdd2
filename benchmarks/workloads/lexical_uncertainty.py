"""The gallery's lexical uncertainty: a belief's expected size and P(exclusive), shaped (2, utterance)."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.textbook import lexical_uncertainty as model

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, exponentiate_utility, normalize

COST_OR, COST_BOTH = 0.2, 0.1


def duplicate_worlds(language: model.Language) -> model.Language:
    """Split each world into two that no word distinguishes."""

    def split_worlds(worlds):
        return [f"{world}, {weather}" for world in worlds for weather in ("wet", "dry")]

    lexicons = {
        name: {word: set(split_worlds(worlds)) for word, worlds in lexicon.items()}
        for name, lexicon in language.lexicons.items()
    }
    return model.Language(split_worlds(language.worlds), language.utterances, lexicons)


def build_gricean(language: model.Language) -> Query:
    constants = {"cost_or": COST_OR, "cost_both": COST_BOTH, "language": language}

    def compute_answer(alpha):
        posteriors = model.pragmatic_listener.over(
            {"utterance": language.utterances}, alpha=alpha, **constants
        )
        size = posteriors.marginal("belief").expectation(len)
        return jnp.stack([size, posteriors.marginal("lexicon").prob("exclusive")])

    return compute_answer


def compute_costs(language: model.Language) -> np.ndarray:
    return np.array([COST_OR * u.count(" or ") + COST_BOTH * u.count("both") for u in language.utterances])


def compute_tables(language: model.Language) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the peers: each belief's size and prior, and the utility, shaped (lexicon, belief, utterance)."""
    beliefs = np.array(list(product([0, 1], repeat=len(language.worlds)))[1:])
    sizes = beliefs.sum(1)
    prior = normalize(np.exp(-np.arange(4)[:, None] * sizes)).mean(0)
    is_true = np.array(
        [
            [
                any(world in lexicon[word] for word in utterance.split(" or "))
                for utterance in language.utterances
            ]
            for lexicon in language.lexicons.values()
            for world in language.worlds
        ]
    ).reshape(len(language.lexicons), len(language.worlds), -1)
    utility = -np.log(is_true.sum(1, keepdims=True)) - compute_costs(language)
    return sizes, prior, np.where(beliefs @ ~is_true > 0, -np.inf, utility)


MEMO_MODEL = """
@memo
def listener[u: U](alpha):
    hearer: thinks[
        speaker: given(b in B, wpp=prior(b)),
        speaker: given(lexicon in L, wpp=1),
        speaker: chooses(u in U, wpp=speaker_weight(u, b, lexicon, alpha)),
    ]
    hearer: observes[speaker.u] is u
    return hearer[E[belief_size(speaker.b)]]
    return hearer[Pr[speaker.lexicon == 0]]
"""


def build_memo(language: model.Language) -> Query:
    """memo has no sets or strings, so they are numbered, and the utility is precomputed."""
    sizes, prior, utility = map(jnp.asarray, compute_tables(language))
    return compile_memo_models(
        MEMO_MODEL,
        prior=jax.jit(lambda b: prior[b]),
        belief_size=jax.jit(lambda b: sizes[b]),
        speaker_weight=jax.jit(
            lambda u, b, lexicon, alpha: exponentiate_utility(utility[lexicon, b, u], alpha)
        ),
        **dict(zip("LBU", map(jnp.arange, utility.shape), strict=True)),
    )["listener"]


def build_jax(language: model.Language) -> Query:
    sizes, prior, utility = compute_tables(language)

    @jax.jit
    def compute_answer(alpha):
        joint = prior[:, None] * normalize(exponentiate_utility(utility, alpha))
        return jnp.stack([sizes @ joint.sum(0), joint[0].sum(0)]) / joint.sum((0, 1))

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("7 beliefs", {"language": model.WHO_CAME}, small=True, webppl=True),
        Case("63 beliefs", {"language": duplicate_worlds(model.WHO_CAME)}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=5.0,
    webppl_file="lexical_uncertainty.wppl",
    build_webppl_inputs=lambda language: {**language._asdict(), "costs": compute_costs(language)},
)
