"""The test performance of a matrix or a learner, and its squared error against human accuracy."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..referents.arrays import Array, Scalar, call_jitted, compute_exp
from ..referents.batching import evaluate_groups
from ..referents.lookup import NOVEL
from ..referents.matrix import LabelledMatrix, MatrixLike, compute_log_associations, validate_matrix
from ..referents.predict import TrialPriors, compute_trial_log_probs
from ..referents.trials import EncodedTrials
from ..referents.validation import ListenerOptions, validate_exponent, validate_options
from .conditions import NO_TARGET, Condition, make_default_test, parse_test
from .learners import Learner, get_padded_size
from .training import label_matrix

type Conditions = Condition | Iterable[Condition] | Mapping[str, Condition] | Mapping[int, Condition]


def get_perf(m: MatrixLike, d: Scalar = 1) -> Array:
    """Return each word's accuracy among all objects, if the i-th word names the i-th object.

    Args:
        m: Association strengths, with a row for each word and a column for each object.
        d: The power to which the entries are raised.

    Returns:
        A probability for each row. It is 0 for the rows beyond the number of columns.

    >>> get_perf([[3, 1], [1, 1]], d=2).round(3).tolist()
    [0.9, 0.5]
    """
    values, d = validate_matrix(m).values, validate_exponent(d, "d")
    log_associations = compute_log_associations(values, None, d)
    return call_jitted(_compute_target_probs, log_associations, *make_default_test(*values.shape), d)


def forced_choice(
    m: MatrixLike, test: pd.DataFrame, *, prior: TrialPriors | None = None, **options: Unpack[ListenerOptions]
) -> Array:
    """Return the probability of choosing the target on each test trial.

    Args:
        m: As for `predict_referents`.
        test: A row for each trial, with its `word`, its `candidates` and optionally its `target`. The default
            target is the candidate with the word's own label.
        prior: As for `predict_referents`.
        **options: `pragmatic`, `threshold`, `rsa_alpha`, `depth` and `d`, as for `predict_referents`.

    Returns:
        A probability for each row of `test`, or NaN if its target is not a candidate.

    >>> m = pd.DataFrame([[3, 1], [1, 1]], index=[1, 2], columns=[1, 2])
    >>> forced_choice(m, pd.DataFrame({"word": [1, 2], "candidates": ["2 1", "2 1"]})).round(3).tolist()
    [0.75, 0.5]
    """
    words, candidates, targets = parse_test(test)
    log_probs = compute_trial_log_probs(m, words, candidates, prior, validate_options(**options))
    target_probs = compute_exp(log_probs[np.arange(len(targets)), targets])
    return target_probs + np.where(targets == NO_TARGET, np.nan, 0.0)


@jax.jit
def _compute_target_probs(
    log_associations: Array, trials: EncodedTrials, targets: Array, d: Scalar | None
) -> jax.Array:
    """Return the literal listener's probability of each target, or 0 for `NO_TARGET`."""
    groups = trials._replace(words=trials.words[:, None])
    log_probs = evaluate_groups(log_associations, groups, d, 0.0, depth=0)
    return jnp.where(targets == NO_TARGET, 0.0, jnp.exp(log_probs[np.arange(len(targets)), 0, targets]))


class _ItemBatch(NamedTuple):
    """The test items of several conditions, concatenated and padded."""

    condition_indices: np.ndarray
    trials: EncodedTrials
    targets: np.ndarray
    accuracy: np.ndarray
    """NaN where there are no human data."""


@lru_cache(maxsize=8)
def _concatenate_items(conditions: tuple[Condition, ...]) -> _ItemBatch:
    row_count = get_padded_size(sum(len(condition.items.words) for condition in conditions))
    width = get_padded_size(max(condition.items.trials.candidates.shape[1] for condition in conditions))
    words, candidates = np.full(row_count, NOVEL), np.full((row_count, width), NOVEL)
    log_prior, accuracy = np.zeros((row_count, width)), np.full(row_count, np.nan)
    condition_indices, targets = np.zeros(row_count, dtype=int), np.full(row_count, NO_TARGET)
    start = 0
    for index, condition in enumerate(conditions):
        trials = condition.items.trials
        rows, size = slice(start, start + len(trials.words)), trials.candidates.shape[1]
        words[rows], candidates[rows, :size] = trials.words, trials.candidates
        log_prior[rows, :size], log_prior[rows, size:] = trials.log_prior, -np.inf
        condition_indices[rows], targets[rows] = index, condition.items.targets
        accuracy[rows] = np.nan if condition.accuracy is None else condition.accuracy
        start = rows.stop
    return _ItemBatch(condition_indices, EncodedTrials(words, candidates, log_prior), targets, accuracy)


@jax.jit
def _score_items(log_matrices: Array, items: _ItemBatch, d: Scalar | None) -> tuple[jax.Array, jax.Array]:
    """Return each item's performance, and each condition's sum of squared errors."""
    condition_indices, trials, targets, accuracy = items
    condition_count, word_count, object_count = log_matrices.shape
    # Words do not compete in the literal listener, so the conditions' matrices can be concatenated.
    words = jnp.where(trials.words == NOVEL, NOVEL, condition_indices * word_count + trials.words)
    log_associations = log_matrices.reshape(-1, object_count)
    performance = _compute_target_probs(log_associations, trials._replace(words=words), targets, d)
    errors = jnp.where(jnp.isnan(accuracy), 0.0, performance - accuracy)
    return performance, jax.ops.segment_sum(errors**2, condition_indices, condition_count)


class Run:
    """The result of `run`. `sse` and `unweighted_sse` are differentiable in `BayesianDecay`'s parameters.

    Args:
        learner: The learner to train and test.
        conditions: The conditions, by name.
    """

    def __init__(self, learner: Learner, conditions: dict[Hashable, Condition]) -> None:
        self.conditions = conditions
        trainings = [condition.training for condition in conditions.values()]
        self._log_matrices = learner.log_associations(trainings)
        self._items = _concatenate_items(tuple(conditions.values()))
        self._has_accuracy = [condition.accuracy is not None for condition in conditions.values()]
        self._performance, self._sse = call_jitted(
            _score_items, self._log_matrices, self._items, learner.ch_dec
        )

    @property
    def sse(self) -> Scalar:
        """The mean of `sse_by_condition`, weighted by `participants`.

        A condition without `participants` has weight 0. If all weights are 0, this is `unweighted_sse`.
        """
        participant_counts = [condition.participants or 0 for condition in self.conditions.values()]
        weights = np.multiply(participant_counts, self._has_accuracy).tolist()
        return self._average_errors(weights) if any(weights) else self.unweighted_sse

    @property
    def unweighted_sse(self) -> Scalar:
        """The mean of `sse_by_condition` over the conditions that have human data."""
        if not any(self._has_accuracy):
            raise ValueError("No condition has human data to compare with. Give Condition an accuracy.")
        return self._average_errors(self._has_accuracy)

    @cached_property
    def sse_by_condition(self) -> pd.Series:
        """Each condition's sum of squared errors, or NaN without human data."""
        errors = np.where(self._has_accuracy, self._sse[: len(self.conditions)], np.nan)
        return pd.Series(errors, index=pd.Index(self.conditions, name="condition"), name="sse")

    @cached_property
    def performance(self) -> pd.DataFrame:
        """A row for each tested word, with the learner's `performance` and the human `accuracy`."""
        rows = [(name, word) for name, condition in self.conditions.items() for word in condition.items.words]
        return pd.DataFrame(rows, columns=["condition", "word"]).assign(
            performance=self._performance[: len(rows)], accuracy=self._items.accuracy[: len(rows)]
        )

    @cached_property
    def matrices(self) -> dict[Hashable, LabelledMatrix]:
        """Each condition's association matrix, by name."""
        matrices = {}
        for index, (name, condition) in enumerate(self.conditions.items()):
            training = condition.training
            log_matrix = self._log_matrices[index, : len(training.words), : len(training.objects)]
            matrices[name] = label_matrix(compute_exp(log_matrix), training)
        return matrices

    def _average_errors(self, weights: Sequence[float]) -> Scalar:
        return self._sse[: len(weights)] @ (np.array(weights) / sum(weights))


def run(learner: Learner, conditions: Conditions) -> Run:
    """Train a learner on each condition, test it with the literal listener, and compare it with people.

    Args:
        learner: An instance of a `Learner`.
        conditions: One `Condition`, several, or a mapping from names to conditions.

    Returns:
        The results, keyed by the mapping's keys, or else by each condition's name or, without one, its index.

    >>> from gricean.models.word_learning import BayesianDecay, unambiguous_example
    >>> print(f"{run(BayesianDecay(alpha=0.5), unambiguous_example()).sse:.4f}")
    0.0833
    """
    if not isinstance(learner, Learner):
        raise ValueError(f"learner is {learner!r}, but must be a learner, such as BayesianDecay(alpha=0.5).")
    if isinstance(conditions, Mapping):
        pairs = list(cast(Mapping[Hashable, Condition], conditions).items())
    else:
        unnamed = [conditions] if isinstance(conditions, Condition) else conditions
        pairs = [(getattr(item, "name", None) or index, item) for index, item in enumerate(unnamed)]
    if not pairs or not all(isinstance(condition, Condition) for _, condition in pairs):
        raise ValueError(
            "conditions must be one or more Condition objects. Wrap a table as Condition(training)."
        )
    conditions_by_name: dict[Hashable, Condition] = dict(pairs)
    if len(conditions_by_name) < len(pairs):
        raise ValueError(
            "Two conditions have the same name. Rename one, or pass a mapping from names to them."
        )
    return Run(learner, conditions_by_name)
