"""The listener for labelled matrices and forced-choice trials."""

from collections.abc import Iterable, Sequence
from typing import cast

import pandas as pd
from jax.core import Tracer

from ...inference import Choice
from .arrays import Array, Scalar, call_jitted, compute_exp
from .batching import evaluate_group, evaluate_groups, group_trials
from .columns import check_label_order, get_shared_index, to_list
from .labels import is_collection
from .lookup import NOVEL, stack_indices
from .matrix import MatrixLike, compute_log_associations, validate_matrix
from .trials import EncodedTrials, encode_trials, split_candidates
from .validation import ListenerSettings, VectorLike, to_log_prior, validate_options

type TrialPriors = VectorLike | Sequence[VectorLike | str | None]


def predict_referent(
    m: MatrixLike,
    word: object,
    objects: Iterable[object],
    prior: VectorLike | None = None,
    pragmatic: bool = False,
    threshold: Scalar | None = None,
    rsa_alpha: Scalar = 3,
    depth: int = 1,
    d: Scalar | None = None,
) -> Array:
    """Return the probability that `word` refers to each of `objects`.

    Under `jax.jit`, `jax.vmap` and `jax.grad`, you may trace `prior`, `threshold`, `rsa_alpha`, `d`,
    positions, and the entries of a plain array or DataArray. An invalid traced value gives NaN, not an error.
    The gradient with respect to an entry or a prior weight of 0 is 0.

    Args:
        m: Association strengths, with a row for each word and a column for each object. Negative entries
            count as 0. A DataFrame or DataArray is looked up by label only, where `1` matches `"1"`. A plain
            array is looked up by position, counted from 0.
        word: The word that was heard. If it is not in `m`, or fits no candidate, the result is the prior.
        objects: The candidates. No word fits a candidate that is not in `m`.
        prior: A weight for each candidate; uniform by default. A weight of 0 removes the candidate.
        pragmatic: Whether the listener considers the other words of `m` that the speaker could have used.
        threshold: If given, entries at or above it become 1, and the others 0.
        rsa_alpha: The speaker's rationality in pragmatic mode, with `rsa_alpha * d` at most 1e9.
        depth: The listener's level of reasoning in pragmatic mode, from 0 (literal) to 50.
        d: If given, entries are raised to this power, from 0 to 1e9, after the threshold. Zeros stay zero.

    Returns:
        A probability for each of `objects`, in their order. Unless an argument is traced, this is a NumPy
        array, computed in double precision.

    Warns:
        NovelLabelWarning: If a label differs from one in `m` only by letter case, spaces, leading zeros or a
            final period; if it is a fragment of a list, such as `"cup,"`; or if `m` has no labels.

    >>> m = pd.DataFrame([[1, 0], [1, 1]], index=["ball", "wug"], columns=["ball", "toy"])
    >>> predict_referent(m, "wug", ["ball", "toy"]).round(3).tolist()
    [0.5, 0.5]
    >>> predict_referent(m, "wug", ["ball", "toy"], pragmatic=True).round(3).tolist()
    [0.1, 0.9]
    """
    values, word_axis, object_axis = validate_matrix(m)
    threshold, d, alpha, depth = validate_options(pragmatic, threshold, rsa_alpha, depth, d)
    if not is_collection(objects) or isinstance(objects, set | frozenset):
        raise ValueError(
            f"objects is {objects!r}, but must list the candidates in order, such as ['cup', 'dog']."
        )
    row = word_axis.get_index(word, "word")
    if isinstance(objects, Tracer):
        columns = cast(Array, object_axis.get_index(objects, "objects"))
    else:
        objects = to_list(objects)
        columns = stack_indices([object_axis.get_index(item, "objects entry") for item in objects])
    if not len(columns):
        raise ValueError("objects is empty, but a trial needs at least one candidate.")
    check_label_order(prior, objects, "prior")
    if depth == 0 and isinstance(row, int) and row != NOVEL:
        values, row = values[row : row + 1], 0
    arguments = (EncodedTrials(stack_indices([row]), columns, to_log_prior(prior, len(columns))), d, alpha)
    log_associations = compute_log_associations(values, threshold, arguments)
    return compute_exp(call_jitted(evaluate_group, log_associations, *arguments, depth=depth)[0])


def predict_referents(
    m: MatrixLike,
    words: Iterable[object],
    objects: Iterable[object],
    prior: TrialPriors | None = None,
    pragmatic: bool = False,
    threshold: Scalar | None = None,
    rsa_alpha: Scalar = 3,
    depth: int = 1,
    d: Scalar | None = None,
) -> Choice:
    """Return `predict_referent` for many trials, as a distribution that `obs=` accepts.

    Args:
        m: As for `predict_referent`.
        words: The word of each trial.
        objects: The candidates of each trial, as a sequence or as text with spaces, such as "cup dog".
            Trials may differ in their number of candidates.
        prior: One list of weights for all trials, or a list for each trial, where None is uniform.
        pragmatic: As for `predict_referent`.
        threshold: As for `predict_referent`.
        rsa_alpha: As for `predict_referent`.
        depth: As for `predict_referent`.
        d: As for `predict_referent`.

    Returns:
        A batched `Choice` over the objects, with a row for each trial. Arguments that are pandas columns must
        share their index, which labels the rows.

    >>> choices = predict_referents([[3, 1, 0], [1, 1, 2]], words=[0, 1], objects=[[0, 1], [0, 1, 2]])
    >>> choices.probs.round(3).tolist()
    [[0.75, 0.25, 0.0], [0.25, 0.25, 0.5]]
    """
    candidates = split_candidates(objects)
    settings = validate_options(pragmatic, threshold, rsa_alpha, depth, d)
    log_probs = compute_trial_log_probs(m, words, candidates, prior, settings)
    is_shared_prior = isinstance(prior, pd.Series) and pd.api.types.is_numeric_dtype(prior)
    if is_shared_prior:
        for row in dict.fromkeys(map(tuple, candidates)):
            check_label_order(prior, row, "prior")
    index = get_shared_index(words=words, objects=objects, prior=None if is_shared_prior else prior)
    options = candidates if index is None else pd.Series(candidates, index, dtype=object, name="objects")
    return Choice.from_rows(cast(Sequence[Sequence[object]], options), log_probs)


def compute_trial_log_probs(
    m: MatrixLike,
    words: Iterable[object],
    candidates: Sequence[Sequence[object]],
    prior: TrialPriors | None,
    settings: ListenerSettings,
) -> Array:
    """Return a row of log-probabilities for each trial, in the order of its candidates, padded with −inf."""
    values, word_axis, object_axis = validate_matrix(m)
    groups, trial_indices = group_trials(encode_trials(word_axis, object_axis, words, candidates, prior))
    arguments = (groups, settings.d, settings.alpha)
    log_associations = compute_log_associations(values, settings.threshold, arguments)
    return call_jitted(evaluate_groups, log_associations, *arguments, depth=settings.depth)[trial_indices]
