"""Learners that count how often words and objects occur together."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ..referents.arrays import Array, Scalar, call_jitted, compute_exp, compute_log
from ..referents.matrix import LabelledMatrix, validate_matrix
from ..referents.validation import validate_exponent, validate_integer, validate_number
from .conditions import TrainingLike, to_training
from .training import Training, label_matrix


def get_padded_size(size: int, minimum: int = 32) -> int:
    """Round `size` up to a power of two, so that similar sizes share one compilation."""
    return max(minimum, 1 << (size - 1).bit_length())


def stack_matrices(matrices: Sequence[Array]) -> np.ndarray:
    """Return concrete matrices of different shapes as one array, with every axis padded with zeros."""
    shape = [get_padded_size(max(matrix.shape[axis] for matrix in matrices)) for axis in (0, 1)]
    stacked = np.zeros((get_padded_size(len(matrices), minimum=1), *shape))
    for index, matrix in enumerate(matrices):
        stacked[index, : matrix.shape[0], : matrix.shape[1]] = matrix
    return stacked


class Learner(ABC):
    """A rule that turns training trials into an association matrix. A subclass defines `associations`.

    Attributes:
        ch_dec: The power to which `run` raises the associations at test, or None.
    """

    ch_dec: Scalar | None = None

    @abstractmethod
    def associations(self, training: Training) -> Array:
        """Return the association strengths after `training`.

        Args:
            training: The encoded trials.

        Returns:
            An array with a row for each of `training.words` and a column for each of `training.objects`.
        """

    def learn(self, training: TrainingLike) -> LabelledMatrix:
        """Return the labelled association matrix after `training`.

        Args:
            training: A DataFrame of trials as for `Training`, a `Training`, or a `Condition`.

        Returns:
            A DataFrame with sorted labels, or a DataArray if a parameter is traced.
        """
        training = to_training(training)
        return label_matrix(self.associations(training), training)

    def log_associations(self, trainings: Sequence[Training]) -> Array:
        """Return the logarithms of several conditions' matrices. Override it if the entries can underflow.

        Args:
            trainings: The encoded trials of each condition.

        Returns:
            An array by condition, word and object, padded with −inf to powers of two.
        """
        matrices = [validate_matrix(self.associations(training)).values for training in trainings]
        return compute_log(stack_matrices(matrices))


@dataclass(frozen=True)
class Baseline(Learner):
    """Associates a word and an object by the number of trials that have both.

    Args:
        reps: The number of passes through the training trials.

    >>> import pandas as pd
    >>> training = pd.DataFrame({"words": ["dax wug", "dax"], "objects": ["cup dog", "cup"]})
    >>> Baseline().learn(training).loc["dax"].to_dict()
    {'cup': 2.0, 'dog': 1.0}
    """

    reps: int = 1

    def __post_init__(self) -> None:
        validate_integer(self.reps, "reps", minimum=1)

    def associations(self, training: Training) -> np.ndarray:
        match_counts, _ = training.counts
        return self.reps * match_counts


@dataclass(frozen=True)
class BayesianDecay(Learner):
    """Infers the probability that each word is the name of each object.

        m[word, object] ∝ delta ** (trials with both) × alpha ** (trials with exactly one)

    Columns sum to 1, or to 0 where `alpha=0` excludes every word. `alpha`, `delta` and `ch_dec` may be
    traced.

    Args:
        alpha: The factor for each trial with only the word or only the object.
        delta: The factor for each trial with both.
        ch_dec: The power to which `run` raises the matrix at test. It does not change the matrix.
        reps: The number of passes through the training trials.

    >>> import pandas as pd
    >>> training = pd.DataFrame({"words": ["dax wug", "dax"], "objects": ["cup dog", "cup"]})
    >>> BayesianDecay(alpha=0.5, delta=2).learn(training)["cup"].round(3).to_dict()
    {'dax': 0.8, 'wug': 0.2}
    """

    alpha: Scalar
    delta: Scalar = 1.0
    ch_dec: Scalar | None = 1.0
    reps: int = 1

    def __post_init__(self) -> None:
        for name in ("alpha", "delta"):
            object.__setattr__(self, name, validate_number(getattr(self, name), name))
        object.__setattr__(self, "ch_dec", validate_exponent(self.ch_dec, "ch_dec"))
        validate_integer(self.reps, "reps", minimum=1)

    def associations(self, training: Training) -> Array:
        log_matrices = self.log_associations([training])
        return compute_exp(log_matrices[0, : len(training.words), : len(training.objects)])

    def log_associations(self, trainings: Sequence[Training]) -> Array:
        counts = zip(*(training.counts for training in trainings), strict=True)
        match_counts, mismatch_counts = (self.reps * stack_matrices(matrices) for matrices in counts)
        return call_jitted(_compute_log_decay, match_counts, mismatch_counts, self.alpha, self.delta)


@jax.jit
def _compute_log_decay(match_counts: Array, mismatch_counts: Array, alpha: Scalar, delta: Scalar) -> Array:
    def compute_log_power(base: Scalar, count: Array) -> jax.Array:
        return jnp.where(base == 0, jnp.where(count > 0, -jnp.inf, 0.0), count * jnp.log(base + (base == 0)))

    log_weights = compute_log_power(delta, match_counts) + compute_log_power(alpha, mismatch_counts)
    # Every word and object occurs on some trial, so pairs without counts are padding.
    is_possible = (match_counts + mismatch_counts > 0) & ~jnp.isneginf(log_weights)
    # A column without possible words is normalized as a uniform one, which keeps gradients finite.
    fill_value = jnp.where(is_possible.any(axis=1, keepdims=True), -jnp.inf, 0.0)
    log_probs = jax.nn.log_softmax(jnp.where(is_possible, log_weights, fill_value), axis=1)
    return jnp.where(is_possible, log_probs, -jnp.inf)
