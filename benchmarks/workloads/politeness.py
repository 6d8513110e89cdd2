"""The gallery's polite listener: the expected state and the expected φ, shaped (2, utterance)."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.textbook import politeness as model

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize

UTTERANCES = list(model.HEARTS.meaning)
COST_NOT = 0.35
COSTS = np.array([model.cost(utterance, COST_NOT) for utterance in UTTERANCES])


def create_scale(state_count: int) -> model.Scale:
    """The same range of hearts, in finer steps."""
    hearts, meaning = model.HEARTS
    states = np.linspace(hearts[0], hearts[-1], state_count)
    return model.Scale(
        states, {word: np.interp(states, hearts, truth_values) for word, truth_values in meaning.items()}
    )


def build_gricean(scale: model.Scale) -> Query:
    def compute_answer(alpha):
        rows = {"utterance": UTTERANCES}
        posteriors = model.pragmatic_listener.over(rows, alpha1=alpha, cost_not=COST_NOT, scale=scale)
        return jnp.stack([posteriors.marginal("state").mean, posteriors.marginal("phi").mean])

    return compute_answer


def compute_literal_tables(scale: model.Scale) -> tuple[np.ndarray, np.ndarray]:
    """For the peers: log L₀, shaped (state, utterance), and each utterance's expected state."""
    literal = normalize(np.array(list(scale.meaning.values()))).T
    return np.log(literal), scale.states @ literal


MEMO_MODEL = """
@memo
def listener[u: U](alpha):
    hearer: thinks[
        speaker: given(s in S, wpp=1),
        speaker: given(phi in Phi, wpp=1),
        speaker: chooses(u in U, wpp=exp(
            alpha * (phi * informativity(u, s) + (1 - phi) * social_utility(u) - cost(u))
        )),
    ]
    hearer: observes[speaker.u] is u
    return hearer[E[hearts(speaker.s)]]
    return hearer[E[speaker.phi]]
"""


def build_memo(scale: model.Scale) -> Query:
    """The literal listener is precomputed."""
    informativity, social_utility, costs, states = map(
        jnp.asarray, (*compute_literal_tables(scale), COSTS, scale.states)
    )
    return compile_memo_models(
        MEMO_MODEL,
        U=jnp.arange(len(UTTERANCES)),
        S=jnp.arange(len(states)),
        Phi=jnp.asarray(model.PHIS),
        informativity=jax.jit(lambda u, s: informativity[s, u]),
        social_utility=jax.jit(lambda u: social_utility[u]),
        cost=jax.jit(lambda u: costs[u]),
        hearts=jax.jit(lambda s: states[s]),
    )["listener"]


def build_jax(scale: model.Scale) -> Query:
    informativity, social_utility = compute_literal_tables(scale)
    phi = model.PHIS[:, None, None]
    utility = phi * informativity + (1 - phi) * social_utility - COSTS  # (φ, state, utterance)

    @jax.jit
    def compute_answer(alpha):
        speaker = normalize(jnp.exp(alpha * utility))
        return jnp.stack([scale.states @ speaker.sum(0), model.PHIS @ speaker.sum(1)]) / speaker.sum((0, 1))

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("4 states", {"scale": model.HEARTS}, small=True, webppl=True),
        Case("40 states", {"scale": create_scale(40)}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=4.0,
    webppl_file="politeness.wppl",
    build_webppl_inputs=lambda scale: {**scale._asdict(), "phis": model.PHIS, "costs": COSTS},
)
