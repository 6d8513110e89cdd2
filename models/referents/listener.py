"""The choice rule: `rsa`'s listener, with an association matrix M as the meaning of each word.

    L₀(object | word) ∝ P(object) M[word, object] ^ d
    Sₙ(word | object) ∝ Lₙ₋₁(object | word) ^ α
    Lₙ(object | word) ∝ P(object) Sₙ(word | object)

A word that fits no object carries no information, so its listener keeps the prior.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ...inference import Choice, temper
from .. import rsa
from .arrays import Array, Scalar, compute_log
from .validation import validate_exponents


def compute_referent_probs(
    associations: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    d: Scalar | None = 1.0,
    alpha: Scalar = 3.0,
    depth: int = 0,
) -> jax.Array:
    """Return P(object | word) for every word of an array.

    It works under `jax.jit`, `jax.vmap` and `jax.grad` in every argument but `depth`. For labels, and
    for errors about an invalid matrix or prior, use `predict_referent`.

    Args:
        associations: A row for each word and a column for each candidate. Negative entries count as 0.
        prior: A non-negative weight for each candidate; uniform by default.
        d: The power to which the entries are raised, from 0 to 1e9. Zeros stay zero.
        alpha: The speaker's rationality, with `alpha * d` from 0 to 1e9. It has no effect at depth 0.
        depth: The listener's level of reasoning. 0 is the literal listener.

    Returns:
        An array of the shape of `associations`, whose rows sum to 1.

    >>> compute_referent_probs(jnp.array([[1, 0], [1, 1]]), depth=1).round(3).tolist()
    [[1.0, 0.0], [0.1, 0.9]]
    """
    d, alpha = validate_exponents(d, alpha, depth)
    weights = jnp.asarray(associations, float)
    prior = jnp.ones(weights.shape[1]) if prior is None else jnp.asarray(prior, float)
    return jnp.exp(compute_referent_log_probs(compute_log(weights), compute_log(prior), d, alpha, depth))


@partial(jax.jit, static_argnames="depth")
def compute_referent_log_probs(
    log_associations: Array, log_prior: Array, d: Scalar | None, alpha: Scalar, depth: int
) -> jax.Array:
    """`compute_referent_probs` in log space. `d=None` skips the exponentiation."""
    log_meanings = log_associations if d is None else temper(log_associations, d)
    game = make_game(log_meanings, log_prior, alpha)
    listener = rsa.listener.over({"utterance": game.utterances}, game=game, depth=depth)
    fits_no_object = jnp.isneginf(listener.log_evidence)
    return jnp.where(fits_no_object[:, None], jax.nn.log_softmax(log_prior), listener.logits)


def make_game(
    log_meanings: ArrayLike, log_prior: Array, alpha: ArrayLike, costs: Array | None = None
) -> rsa.Game:
    """Return the game whose utterances are the rows of `log_meanings`, and whose states are its columns."""
    log_table = jnp.asarray(log_meanings)
    word_count, object_count = log_table.shape
    return rsa.Game(
        prior=Choice(np.arange(object_count), logits=log_prior),
        utterances=np.arange(word_count),
        meaning=lambda word, referent: jnp.exp(log_table[word, referent]),
        alpha=alpha,
        cost=rsa.get_zero_cost if costs is None else lambda word: costs[word],
    )
