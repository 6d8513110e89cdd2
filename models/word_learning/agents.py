"""The RSA listener and speaker on an association matrix, as word-by-object tables."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import pandas as pd

from .. import rsa
from ..referents.arrays import Array, Scalar, call_jitted, compute_log
from ..referents.columns import check_label_order
from ..referents.listener import make_game
from ..referents.matrix import LabelledMatrix, MatrixLike, attach_labels, is_data_array, validate_matrix
from ..referents.validation import (
    VectorLike,
    to_float_array,
    to_log_prior,
    validate_depth,
    validate_exponent,
)


def rsa_listener(
    m: MatrixLike,
    prior: VectorLike | None = None,
    alpha: Scalar = 3,
    cost: VectorLike | None = None,
    depth: int = 1,
) -> LabelledMatrix | Array:
    """Return P(object | word) for every word and object of a matrix.

    Args:
        m: Association strengths, with a row for each word and a column for each object.
        prior: A weight for each column; uniform by default.
        alpha: The speaker's rationality, from 0 to 1e9.
        cost: A cost for each row; 0 by default.
        depth: The listener's level of reasoning, from 0 (literal) to 50.

    Returns:
        A table with the labels of `m`. Rows sum to 1, or to 0 if the word fits no object of positive prior.

    >>> rsa_listener([[1, 0], [1, 1]]).round(3).tolist()
    [[1.0, 0.0], [0.1, 0.9]]
    """
    return _evaluate_agent(_compute_listener_table, m, prior, alpha, cost, validate_depth(depth, "depth"))


def rsa_speaker(
    m: MatrixLike,
    prior: VectorLike | None = None,
    alpha: Scalar = 3,
    cost: VectorLike | None = None,
    depth: int = 1,
) -> LabelledMatrix | Array:
    """Return P(word | object) for the speaker who addresses `rsa_listener` with the same arguments.

    Args:
        m: As for `rsa_listener`.
        prior: As for `rsa_listener`.
        alpha: As for `rsa_listener`.
        cost: As for `rsa_listener`.
        depth: The level of the listener whom the speaker addresses.

    Returns:
        A table with the labels of `m`. Columns sum to 1, or to 0 if no word fits the object or its prior
        is 0.

    >>> rsa_speaker([[1, 0], [1, 1]], alpha=1, depth=0).round(3).tolist()
    [[0.667, 0.0], [0.333, 1.0]]
    """
    return _evaluate_agent(compute_speaker_table, m, prior, alpha, cost, validate_depth(depth, "depth") + 1)


@partial(jax.jit, static_argnames="depth")
def _compute_listener_table(
    log_meanings: Array, log_prior: Array, alpha: Scalar, costs: Array | None, depth: int
) -> jax.Array:
    game = make_game(log_meanings, log_prior, alpha, costs)
    return rsa.listener.over({"utterance": game.utterances}, game=game, depth=depth).probs


@partial(jax.jit, static_argnames="depth")
def compute_speaker_table(
    log_meanings: Array, log_prior: Array, alpha: Scalar, costs: Array | None, depth: int
) -> jax.Array:
    """Return S(word | object) at level `depth`, with a row for each word."""
    game = make_game(log_meanings, log_prior, alpha, costs)
    return rsa.speaker.over({"state": np.arange(len(log_prior))}, game=game, depth=depth).probs.T


def _evaluate_agent(
    compute_table: Callable[..., Array], m: object, prior: object, alpha: object, cost: object, depth: int
) -> LabelledMatrix | Array:
    """Validate the arguments, call `compute_table`, and give its result the labels of `m`."""
    values, words, objects = validate_matrix(m)
    check_label_order(prior, objects.labels, "prior")
    check_label_order(cost, words.labels, "cost")
    costs = None if cost is None else to_float_array(cost, "cost")
    if costs is not None:
        is_finite = not isinstance(costs, np.ndarray) or np.isfinite(costs).all()
        if costs.shape != (words.size,) or not is_finite:
            raise ValueError(f"cost is {costs}, but needs one finite number for each of {words.size} words.")
    log_prior, alpha = to_log_prior(prior, objects.size), validate_exponent(alpha, "alpha")
    table = call_jitted(compute_table, compute_log(values), log_prior, alpha, costs, depth=depth)
    if is_data_array(m):
        return m.copy(data=table)
    return attach_labels(table, m.index, m.columns) if isinstance(m, pd.DataFrame) else table
