"""Look-up of words and objects along one axis of a matrix."""

import difflib
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.core import Tracer

from .arrays import Array
from .labels import (
    NUMBER_PATTERN,
    fold_label,
    format_label,
    has_list_punctuation,
    is_collection,
    is_missing,
    is_number,
)

NOVEL = -1
"""The index of a word or object that is not in the matrix."""

INVALID = -2
"""The index for a negative traced position, which makes its trial's probabilities NaN."""


class NovelLabelWarning(UserWarning):
    """A word or object is not in the matrix, probably because it is misspelt."""


class PositionalAxis:
    """An axis without labels, which is indexed by position, counted from 0."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.labels = range(size)

    def get_index(self, item: object, name: str) -> int | jax.Array:
        """Return the index of `item`, or `NOVEL`. `name` is the argument's name in messages."""
        if type(item) is int and 0 <= item < self.size:
            return item
        if isinstance(item, Tracer):
            if not jnp.issubdtype(item.dtype, jnp.integer):
                raise ValueError(f"{name} has type {item.dtype}, but positions must be integers.")
            return jnp.select([item < 0, item < self.size], [INVALID, item.astype(int)], NOVEL)
        item = _validate_label(item, name)
        if isinstance(item, str):
            warn_novel_label(
                f"{name} {item!r} counts as novel, because m has no labels. Give a position from 0."
            )
            return NOVEL
        if not is_number(item) or item < 0 or item % 1:
            raise ValueError(
                f"{name} {item!r} is not a position. A matrix without labels takes whole numbers from 0."
            )
        return int(item) if item < self.size else NOVEL


class LabelledAxis:
    """An axis that is indexed by label only. A duplicate label refers to its first occurrence."""

    def __init__(self, labels: tuple[object, ...]) -> None:
        self.size = len(labels)
        self.labels = labels
        self._indices = {format_label(label): index for index, label in reversed(list(enumerate(labels)))}

    def __contains__(self, label: object) -> bool:
        return format_label(label) in self._indices

    def get_index(self, item: object, name: str) -> int:
        """Return the index of `item`, or `NOVEL`. `name` is the argument's name in messages."""
        if type(item) in (str, int) and (index := self._indices.get(str(item))) is not None:
            return index
        if isinstance(item, Tracer):
            raise ValueError(
                f"{name} is traced, so it cannot be matched with labels. "
                "Pass a plain array, such as m.to_numpy(), and positions from 0."
            )
        item = _validate_label(item, name)
        text = format_label(item)
        if text in self._indices:
            return self._indices[text]
        if is_number(item) and not self._has_numbers:
            raise ValueError(
                f"{name} {item!r} is a number, but m has labels such as {self.labels[0]!r}, and is "
                "looked up by label only. To pick by position, counted from 0, use m.index[i] for a word "
                "and m.columns[j] for an object, or pass m.to_numpy()."
            )
        near_miss = self.find_near_miss(text)
        if near_miss is not None or has_list_punctuation(text):
            hint = "Separate labels by spaces only." if near_miss is None else f"Did you mean {near_miss!r}?"
            warn_novel_label(f"{name} {item!r} is not in the matrix, so it counts as novel. {hint}")
        return NOVEL

    def find_near_miss(self, label: str) -> str | None:
        """Return the label that equals `label` under `fold_label`, if there is one."""
        return self._folded_labels.get(fold_label(label))

    def find_closest_label(self, label: str) -> str:
        """Return the label whose spelling is most similar to that of `label`."""
        [closest] = difflib.get_close_matches(fold_label(label), self._folded_labels, n=1, cutoff=0)
        return self._folded_labels[closest]

    @cached_property
    def _folded_labels(self) -> Mapping[str, str]:
        return {fold_label(label): label for label in self._indices}

    @cached_property
    def _has_numbers(self) -> bool:
        return any(map(NUMBER_PATTERN.fullmatch, self._indices))


type Axis = PositionalAxis | LabelledAxis

_make_cached_axis = lru_cache(maxsize=128)(LabelledAxis)


def make_labelled_axis(labels: pd.Index) -> LabelledAxis:
    return _make_cached_axis(tuple(labels.tolist()))


def stack_indices(indices: Sequence[int | jax.Array]) -> Array:
    """Return the results of `get_index` as an array, which is NumPy's unless one of them is traced."""
    return np.array(indices, dtype=int) if set(map(type, indices)) <= {int} else jnp.array(indices)


def _validate_label(item: object, name: str) -> object:
    """Return `item`, which must be one label that is not missing, as a Python value."""
    if is_collection(item):
        raise ValueError(f"{name} must be one label, not {item!r}. For many trials use predict_referents.")
    label = getattr(item, "item", lambda: item)()
    if is_missing(label):
        raise ValueError(f"{name} is missing ({label!r}). Fill it in, or leave the trial out.")
    return label


def warn_novel_label(message: str) -> None:
    """Warn at the caller's own line, so that Python repeats the warning for each such line."""
    package_prefix = f"{Path(__file__).parents[1]}{os.sep}"
    warnings.warn(message, NovelLabelWarning, skip_file_prefixes=(package_prefix,))
