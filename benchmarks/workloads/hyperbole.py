"""The gallery's hyperbole model: the expected price and P(too much), shaped (2, utterance)."""

import jax
import jax.numpy as jnp
import numpy as np
from gricean.models.textbook import hyperbole as model

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize


def create_item(price_count: int) -> model.Item:
    """Round prices, each with the precise one above it, with priors interpolated from the kettle's."""
    prices = (np.linspace(5, 1000, price_count // 2, dtype=int)[:, None] * 10 + [0, 1]).ravel()
    kettle = model.KETTLE
    return model.Item(prices, *(np.interp(prices, kettle.prices, prior) for prior in kettle[1:]))


def build_gricean(item: model.Item) -> Query:
    def compute_answer(alpha):
        posteriors = model.pragmatic_listener.over({"utterance": item.prices}, alpha=alpha, item=item)
        return jnp.stack([posteriors.marginal("price").mean, posteriors.marginal("valence").prob(1)])

    return compute_answer


MEMO_MODEL = """
@memo
def listener[u: P](alpha):
    hearer: thinks[
        speaker: given(p in P, wpp=prior(p)),
        speaker: given(v in V, wpp=valence(p, v)),
        speaker: given(q in Q, wpp=1),
        speaker: chooses(u in P, wpp=speaker_weight(u, p, v, q, alpha)),
    ]
    hearer: observes[speaker.u] is u
    return hearer[E[price(speaker.p)]]
    return hearer[Pr[speaker.v == 1]]
"""


def build_memo(item: model.Item) -> Query:
    """The literal listener is a closed form in plain JAX. Questions are in the order of `QUDS`."""
    prices, weights, too_much = map(jnp.asarray, item)
    rounded = model.rounded(prices)

    @jax.jit
    def valence(p, v):
        return jnp.where(v == 1, too_much[p], 1 - too_much[p])

    @jax.jit
    def speaker_weight(u, p, v, q, alpha):
        matches_question = jnp.where(q >= 3, rounded[u] == rounded[p], (q == 1) | (u == p))
        informativity = jnp.where((q == 0) | (q == 3), 0, jnp.log(valence(u, v)))
        return matches_question * jnp.exp(alpha * (informativity - (prices[u] != rounded[u])))

    domains = {"P": jnp.arange(len(prices)), "V": jnp.arange(2), "Q": jnp.arange(len(model.QUDS))}
    lookups = {"prior": jax.jit(lambda p: weights[p]), "price": jax.jit(lambda p: prices[p])}
    return compile_memo_models(
        MEMO_MODEL, valence=valence, speaker_weight=speaker_weight, **lookups, **domains
    )["listener"]


def build_jax(item: model.Item) -> Query:
    prices = item.prices
    rounded = model.rounded(prices)
    valence = np.stack([1 - item.too_much, item.too_much])  # (valence, price)
    exact, approximate = np.eye(len(prices)), 1.0 * (rounded[:, None] == rounded)  # (price, utterance)

    @jax.jit
    def compute_answer(alpha):
        cost_weight = jnp.exp(-alpha * (prices != rounded))
        price_weight, valence_weight = cost_weight[None, None], (cost_weight * valence**alpha)[:, None]
        questions = [
            exact * price_weight,
            valence_weight,
            exact * valence_weight,
            approximate * price_weight,
            approximate * valence_weight,
        ]
        joint = (item.weights * valence)[..., None] * sum(map(normalize, questions))
        return jnp.stack([prices @ joint.sum(0), joint[1].sum(0)]) / joint.sum((0, 1))

    return compute_answer


WORKLOAD = Workload(
    cases=[
        Case("10 prices", {"item": model.KETTLE}, small=True, webppl=True),
        Case("100 prices", {"item": create_item(100)}),
    ],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=1.0,
    webppl_file="hyperbole.wppl",
    build_webppl_inputs=lambda item: item._asdict(),
)
