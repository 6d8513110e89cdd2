"""Training trials, encoded as indices into sorted vocabularies."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from ..referents.arrays import Array
from ..referents.columns import split_cells, to_list
from ..referents.labels import (
    check_list_syntax,
    find_near_duplicates,
    format_label,
    is_missing,
    is_number,
    normalize_number,
)
from ..referents.lookup import warn_novel_label
from ..referents.matrix import LabelledMatrix, attach_labels


class Training:
    """Training trials, in the form that `Learner.associations` receives.

    Two labels that differ only by letter case, spaces, leading zeros or a final period are distinct, and
    cause a `NovelLabelWarning`.

    Args:
        table: A row for each trial, whose `words` and `objects` are lists or text with spaces; or several
            rows for each `trial`, with one `word` and one `object`, either of which may be missing.

    Attributes:
        words: The sorted vocabulary.
        objects: The sorted objects.
        heard: For each trial, the indices in `words` of its words.
        seen: For each trial, the distinct indices in `objects` of its objects.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        check_trial_table(table, "training")
        if "condition" in table and len(set(table["condition"])) > 1:
            raise ValueError("training mixes conditions. Pass one at a time, as from groupby('condition').")
        if not ({"words", "objects"} <= set(table) or {"trial", "word", "object"} <= set(table)):
            raise ValueError(
                f"training has the columns {list(table)}, but needs 'words' and 'objects' (a row for each "
                "trial) or 'trial', 'word' and 'object' (several rows for each)."
            )
        self.words, self.heard = _encode_labels(_get_trial_labels(table, "word"), "word")
        self.objects, object_indices = _encode_labels(_get_trial_labels(table, "object"), "object")
        self.seen = [sorted(set(indices)) for indices in object_indices]

    @cached_property
    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each word and object, the number of trials with both, and the number with exactly one."""
        pair_counts = np.zeros((len(self.words), len(self.objects)))
        word_counts, object_counts = np.zeros((len(self.words), 1)), np.zeros(len(self.objects))
        for word_indices, object_indices in zip(self.heard, self.seen, strict=True):
            # Indexed addition counts a repeated word once.
            pair_counts[np.array(word_indices, dtype=int)[:, None], object_indices] += 1
            word_counts[word_indices] += 1
            object_counts[object_indices] += 1
        return pair_counts, word_counts + object_counts - 2 * pair_counts


def label_matrix(values: Array, training: Training) -> LabelledMatrix:
    """Return the word-by-object array `values` with the labels of `training`."""
    return attach_labels(values, training.words, training.objects)


def check_trial_table(table: object, name: str) -> None:
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"{name} must be a DataFrame of trials, not {type(table).__name__}.")
    if not len(table):
        raise ValueError(f"{name} has no rows, but needs at least one trial.")


def _get_trial_labels(table: pd.DataFrame, kind: str) -> list[Sequence[object]]:
    """Return each trial's labels of one `kind`, "word" or "object"."""
    if f"{kind}s" in table:
        cells = to_list(table[f"{kind}s"])
        for row, cell in zip(table.index, cells, strict=True):
            if isinstance(cell, str):
                check_list_syntax(cell, kind, f"training row {row!r}")
        return split_cells(cells)
    if any(table["trial"].isna()):
        raise ValueError(f"training has no 'trial' in row {table['trial'].isna().idxmax()!r}. Fill it in.")
    return [rows.tolist() for _, rows in table.groupby("trial", sort=False)[kind]]


def _encode_labels(trials: Sequence[Sequence[object]], kind: str) -> tuple[pd.Index, list[list[int]]]:
    """Return the sorted distinct labels of `trials`, and each trial's indices into them."""
    trials = [[item for item in trial if not is_missing(item)] for trial in trials]
    labels = {format_label(item): normalize_number(item) for trial in trials for item in trial}
    if not labels:
        raise ValueError(f"training has no {kind}s on any trial.")
    if pair := find_near_duplicates(labels):
        warn_novel_label(f"training has both {pair[0]!r} and {pair[1]!r}, which count as two {kind}s.")
    is_numeric = all(is_number(label) or text.isdecimal() for text, label in labels.items())
    sorted_texts = sorted(labels, key=float if is_numeric else None)
    indices = {text: index for index, text in enumerate(sorted_texts)}
    vocabulary = pd.Index([labels[text] for text in sorted_texts], name=kind)
    return vocabulary, [[indices[format_label(item)] for item in trial] for trial in trials]
