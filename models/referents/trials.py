"""Validation of many trials, and their encoding as indices into a matrix."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import Tracer

from .arrays import Array, compute_log, is_traced, pad_rows
from .columns import split_cells, to_list
from .labels import is_collection, is_missing, split_list
from .lookup import NOVEL, Axis, stack_indices
from .validation import compute_log_priors, is_valid_prior, to_float_array, to_log_prior


class EncodedTrials(NamedTuple):
    """Trials as indices into a matrix. Short rows are padded with `NOVEL` candidates of prior 0."""

    words: Array
    candidates: Array
    log_prior: Array


def split_candidates(objects: Iterable[object]) -> list[Sequence[object]]:
    """Return the candidates of each trial, from the argument `objects` of `predict_referents`."""
    cells = to_list(objects) if is_collection(objects) else [objects]
    candidates = split_cells(cells)
    if not candidates:
        raise ValueError("objects is empty, so there are no trials.")
    is_flat = not any(map(is_collection, cells)) and all(len(row) == 1 for row in candidates)
    if is_flat or not is_collection(objects):
        raise ValueError(
            "objects must hold a list of candidates for each trial. "
            "To use the same ones throughout, pass [objects] * len(words)."
        )
    if is_traced([row for row in candidates if not isinstance(row, list | tuple)]):
        raise ValueError(
            "objects is traced, but names the values of a Choice. Use jax.vmap on predict_referent."
        )
    return candidates


def encode_trials(
    word_axis: Axis,
    object_axis: Axis,
    words: Iterable[object],
    candidates: Sequence[Sequence[object]],
    prior: object = None,
) -> EncodedTrials:
    """Validate trials, and look up their words and candidates."""
    if isinstance(words, Tracer):
        word_indices = cast(Array, word_axis.get_index(words, "words"))
    else:
        labels = to_list(words) if is_collection(words) else [words]
        word_indices = _get_indices(word_axis, labels, "words entry", lambda index: index)
    if len(word_indices) != len(candidates):
        raise ValueError(
            f"words has {len(word_indices)} entries and objects has {len(candidates)}; give one for each "
            "trial."
        )
    sizes = np.array([len(row) for row in candidates])
    if not sizes.all():
        raise ValueError(
            f"objects is empty in trial {sizes.argmin()} (counted from 0); it needs a candidate."
        )
    is_present = np.arange(sizes.max()) < sizes[:, None]
    items = [item for row in candidates for item in row]
    candidate_indices = np.full(is_present.shape, NOVEL)
    candidate_indices[is_present] = _get_indices(
        object_axis, items, "objects entry", lambda index: int(is_present.nonzero()[0][index])
    )
    return EncodedTrials(word_indices, candidate_indices, _to_log_priors(prior, is_present))


def _get_indices(
    axis: Axis, items: Sequence[object], name: str, get_trial_index: Callable[[int], int]
) -> Array:
    """Look each distinct item up once. `get_trial_index` maps an index in `items` to its trial."""
    try:
        unique_items = dict.fromkeys(items)
    except TypeError:
        return stack_indices([axis.get_index(item, name) for item in items])
    indices = {}
    for item in unique_items:
        try:
            indices[item] = axis.get_index(item, name)
        except ValueError as error:
            first_index = next(index for index, other in enumerate(items) if other is item)
            raise ValueError(f"In trial {get_trial_index(first_index)} (counted from 0), {error}") from None
    return stack_indices([indices[item] for item in items])


def _to_log_priors(prior: object, is_present: np.ndarray) -> Array:
    """Return each trial's log prior, with −inf for the padding, where `is_present` is false."""
    if prior is None:
        return compute_log(is_present * 1.0)
    sizes = is_present.sum(axis=1)
    if not is_collection(prior):
        raise ValueError(
            f"prior is {prior!r}, but must be a list of weights, or one such list for each trial."
        )
    if isinstance(prior, np.ndarray | jax.Array) and prior.shape == is_present.shape:
        weights = to_float_array(prior, "prior") * is_present
    else:
        rows = list(prior) if isinstance(prior, Tracer) else to_list(prior)
        has_rows = any(is_collection(row) or isinstance(row, str) for row in rows)
        if not has_rows and not all(map(is_missing, rows)):
            if sizes.min() != sizes.max():
                raise ValueError(
                    "prior is one list of weights, but trials differ in size. Give one for each trial."
                )
            return to_log_prior(prior, int(sizes[0])) + np.zeros(is_present.shape)
        if len(rows) != len(sizes):
            raise ValueError(f"prior has {len(rows)} rows for {len(sizes)} trials; give one for each trial.")
        weights = pad_rows(list(map(_parse_prior, rows, sizes.tolist(), range(len(rows)), strict=True)), 0.0)
    if isinstance(weights, np.ndarray) and not is_valid_prior(weights).all():
        index = int(is_valid_prior(weights).argmin())
        to_log_prior(weights[index, : sizes[index]], sizes[index], _format_prior_name(index))
    return compute_log_priors(weights)


def _parse_prior(cell: object, size: int, trial_index: int) -> Array:
    """Return the `size` weights of one trial, from a sequence, from text or from a missing value."""
    if is_missing(cell):
        return np.ones(size)
    name = _format_prior_name(trial_index)
    weights = to_float_array(split_list(cell) if isinstance(cell, str) else cell, name)
    if weights.size != size:
        raise ValueError(f"{name} has {weights.size} weights for {size} candidates; give one for each.")
    return weights.reshape(size)


def _format_prior_name(trial_index: int) -> str:
    return f"prior of trial {trial_index} (counted from 0)"
