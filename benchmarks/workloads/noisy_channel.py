"""Speaking over a channel that confuses neighbouring words: the listener's table, shaped (heard, state).

After Bergen and Goodman (2015), "The strategic use of noise in pragmatic reasoning".
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize


def compute_log_meaning(word, state):
    """Words and states are both points between 0 and 1."""
    return -(((word - state) / 0.2) ** 2) / 2


def compute_channel_logit(said, heard):
    return -abs(said - heard) / 0.05


def create_channel(said, points):
    return Choice(points, logits=compute_channel_logit(said, points))


@infer
def literal_listener(heard, points):
    state, said = (numpyro.sample(name, Choice(points)) for name in ("state", "said"))
    numpyro.factor("meaning", compute_log_meaning(said, state))
    numpyro.sample("heard", create_channel(said, points), obs=heard)
    return state


@infer
def speaker(state, points, alpha):
    said = numpyro.sample("said", Choice(points))
    utility = create_channel(said, points).expectation(
        lambda heard: literal_listener(heard, points).log_prob(state)
    )
    numpyro.factor("utility", alpha * utility)
    return said


@infer
def listener(heard, points, alpha):
    state = numpyro.sample("state", Choice(points))
    said = numpyro.sample("said", speaker(state, points, alpha))
    numpyro.sample("heard", create_channel(said, points), obs=heard)
    return state


def build_gricean(word_count: int) -> Query:
    points = np.linspace(0, 1, word_count)
    return lambda alpha: listener.over({"heard": points}, points=points, alpha=alpha).probs


def compute_tables(word_count: int) -> tuple[np.ndarray, np.ndarray]:
    """For the peers: the channel, shaped (said, heard), and the utility, shaped (said, state)."""
    points = np.linspace(0, 1, word_count)
    noise = normalize(np.exp(compute_channel_logit(points[:, None], points)))
    return noise, noise @ np.log(normalize(noise.T @ np.exp(compute_log_meaning(points[:, None], points))))


MEMO_MODEL = """
@memo
def listener[h: P, s: P](alpha):
    hearer: thinks[
        speaker: given(s in P, wpp=1),
        speaker: chooses(u in P, wpp=exp(alpha * get_utility(u, s))),
        speaker: given(h in P, wpp=get_channel_prob(u, h)),
    ]
    hearer: observes[speaker.h] is h
    hearer: knows(s)
    return hearer[Pr[speaker.s == s]]
"""


def build_memo(word_count: int) -> Query:
    """The speaker's utility is precomputed."""
    noise, utility = map(jnp.asarray, compute_tables(word_count))
    lookups = {
        "get_utility": jax.jit(lambda u, s: utility[u, s]),
        "get_channel_prob": jax.jit(lambda u, h: noise[u, h]),
    }
    return compile_memo_models(MEMO_MODEL, P=jnp.arange(word_count), **lookups)["listener"]


def build_jax(word_count: int) -> Query:
    noise, utility = compute_tables(word_count)
    return jax.jit(lambda alpha: normalize(noise.T @ normalize(jnp.exp(alpha * utility), 0)))


WORKLOAD = Workload(
    cases=[Case("20 words", {"word_count": 20}, small=True), Case("200 words", {"word_count": 200})],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=3.0,
)
