"""A trust game, five levels deep: the mean investment of each type of investor.

What is sent is tripled, and the trustee returns a share. Each player has a private altruism weight on
the other's payoff. The trustee's weight is scaled by her posterior mean of the investor's.

Held out: the engine is not tuned on this workload.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer

from ..workload import GRICEAN, JAX, MEMO, Case, Query, Workload
from ._peers import compile_memo_models, normalize

ALTRUISM_WEIGHTS, AMOUNTS, SHARES = np.linspace(0, 2, 9), np.linspace(0, 10, 21), np.linspace(0, 1, 11)


def compute_investor_utility(amount, share, altruism):
    return jnp.log1p(10 - amount + 3 * amount * share) + altruism * jnp.log1p(3 * amount * (1 - share))


def compute_trustee_utility(amount, share, altruism):
    return jnp.log1p(3 * amount * (1 - share)) + altruism * jnp.log1p(10 - amount + 3 * amount * share)


@infer
def investor(altruism, level: int, alpha):
    amount = numpyro.sample("amount", Choice(AMOUNTS))
    returned = predict_repayment(amount, level - 1, alpha)
    numpyro.factor(
        "utility", alpha * returned.expectation(lambda x: compute_investor_utility(amount, x, altruism))
    )
    return amount


@infer
def infer_altruism(amount, level: int, alpha):
    altruism = numpyro.sample("altruism", Choice(ALTRUISM_WEIGHTS))
    if level > 0:
        numpyro.sample("sent", investor(altruism, level, alpha), obs=amount)
    return altruism


@infer
def trustee(amount, altruism, level: int, alpha):
    share = numpyro.sample("share", Choice(SHARES))
    effective_altruism = altruism * infer_altruism(amount, level, alpha).mean
    numpyro.factor("utility", alpha * compute_trustee_utility(amount, share, effective_altruism))
    return share


@infer
def predict_repayment(amount, level: int, alpha):
    return numpyro.sample(
        "share", trustee(amount, numpyro.sample("altruism", Choice(ALTRUISM_WEIGHTS)), level, alpha)
    )


def build_gricean(level_count: int) -> Query:
    return lambda alpha: investor.over({"altruism": ALTRUISM_WEIGHTS}, level=level_count, alpha=alpha).mean


MEMO_MODEL = """
@memo
def investor[c: C, m: M](alpha, level):
    me: knows(c)
    me: chooses(m in M, wpp=exp(alpha * imagine[
        other: knows(m),
        other: given(k in C, wpp=uniform_weight(k)),
        other: chooses(s in S, wpp=trustee[m, k, s](alpha, level - 1)),
        E[compute_investor_utility(m, other.s, c)]
    ]))
    return Pr[me.m == m]

@memo
def trustee[m: M, k: C, s: S](alpha, level):
    me: knows(m, k)
    me: thinks[
        other: given(c in C, wpp=uniform_weight(c)),
        other: chooses(m in M, wpp=investor[c, m](alpha, level) if level > 0 else uniform_weight(m)),
    ]
    me: observes [other.m] is m
    me: chooses(s in S, wpp=exp(alpha * compute_trustee_utility(m, s, k * E[other.c])))
    return Pr[me.s == s]
"""


def build_memo(level_count: int) -> Query:
    amounts = jnp.asarray(AMOUNTS)
    investor = compile_memo_models(
        MEMO_MODEL,
        C=jnp.asarray(ALTRUISM_WEIGHTS),
        M=amounts,
        S=jnp.asarray(SHARES),
        uniform_weight=jax.jit(jnp.ones_like),  # With wpp=1, memo rounds to single precision.
        compute_investor_utility=jax.jit(compute_investor_utility),
        compute_trustee_utility=jax.jit(compute_trustee_utility),
    )["investor"]
    return lambda alpha: investor(alpha, level_count) @ amounts


def build_jax(level_count: int) -> Query:
    """Arrays are over (care, amount, share)."""
    altruism, amount = ALTRUISM_WEIGHTS[:, None, None], AMOUNTS[:, None]

    @jax.jit
    def compute_answer(alpha):
        def compute_level(_, sent):
            effective_altruism = altruism * (ALTRUISM_WEIGHTS @ normalize(sent, 0))[:, None]
            returned = jax.nn.softmax(
                alpha * compute_trustee_utility(amount, SHARES, effective_altruism)
            ).mean(0)
            return jax.nn.softmax(
                alpha * (returned * compute_investor_utility(amount, SHARES, altruism)).sum(-1)
            )

        return (
            jax.lax.fori_loop(0, level_count, compute_level, jnp.ones((len(ALTRUISM_WEIGHTS), len(AMOUNTS))))
            @ AMOUNTS
        )

    return compute_answer


WORKLOAD = Workload(
    cases=[Case("5 levels", {"level_count": 5}, small=True)],
    builders={GRICEAN: build_gricean, MEMO: build_memo, JAX: build_jax},
    alpha=3.0,
    is_sequential=True,
)
