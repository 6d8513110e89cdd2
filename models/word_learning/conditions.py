"""The conditions of a cross-situational word-learning experiment: training, test and human accuracy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..referents.columns import split_cells, to_list
from ..referents.labels import format_label, is_missing
from ..referents.lookup import make_labelled_axis
from ..referents.trials import EncodedTrials, encode_trials
from ..referents.validation import VectorLike, to_float_array, validate_integer, validate_number
from .training import Training, check_trial_table

NO_TARGET = -1
"""The target index of a trial whose correct object is not among its candidates."""


class Items(NamedTuple):
    """The test trials of a condition."""

    words: list[object]
    trials: EncodedTrials
    targets: np.ndarray
    """The index of each trial's correct object among its candidates, or `NO_TARGET`."""


class Condition:
    """One condition of an experiment.

    Args:
        training: The training trials, as for `Training`.
        test: Forced-choice trials, as for `forced_choice`. Without them, each word is tested among all
            objects, and the target of the i-th word in sorted order is the i-th object.
        accuracy: The proportion of correct human responses: a mapping or Series by word, or a list in the
            order of the test trials (or of the sorted words).
        participants: The number of people, which weights this condition in `Run.sse`.
        name: The condition's key in the results of `run`.

    >>> training = pd.DataFrame({"words": ["dax wug", "dax fep"], "objects": ["cup dog", "cup key"]})
    >>> Condition(training, accuracy={"dax": 0.8, "fep": 0.5, "wug": 0.6}, name="pilot")
    <Condition 'pilot': 3 words, 3 objects, 2 training trials>
    """

    def __init__(
        self,
        training: pd.DataFrame,
        test: pd.DataFrame | None = None,
        accuracy: Mapping[str, float] | Mapping[int, float] | VectorLike | None = None,
        participants: int | None = None,
        name: str | None = None,
    ) -> None:
        self.training = Training(training)
        self.name = name
        self.participants = (
            None if is_missing(participants) else validate_integer(participants, "participants", minimum=1)
        )
        self.items = _make_items(self.training, test)
        self.accuracy = None if accuracy is None else _validate_accuracy(accuracy, self.items.words)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return (
            f"<Condition{name}: {len(self.training.words)} words, {len(self.training.objects)} objects, "
            f"{len(self.training.heard)} training trials>"
        )


type TrainingLike = pd.DataFrame | Condition | Training


def to_training(training: TrainingLike) -> Training:
    if isinstance(training, Condition):
        return training.training
    return training if isinstance(training, Training) else Training(training)


def ambiguous_example() -> Condition:
    """Return a condition of two trials, after which each word could name either of two objects."""
    training = pd.DataFrame({"words": [[1, 2], [3, 4]], "objects": [[2, 1], [3, 4]]})
    return Condition(training, accuracy=[0.5] * 4, name="ambiguous")


def unambiguous_example() -> Condition:
    """Return a condition of three trials, which together identify an object for each word."""
    training = pd.DataFrame({"words": [[1, 2], [1, 3], [3, 2]], "objects": [[2, 1], [1, 3], [2, 3]]})
    return Condition(training, accuracy=[0.5] * 3, name="unambiguous")


def parse_test(test: pd.DataFrame) -> tuple[list[object], list[Sequence[object]], np.ndarray]:
    """Return the words and candidates of `test`, and the first index of each target among its candidates."""
    check_trial_table(test, "test")
    if not {"word", "candidates"} <= set(test):
        raise ValueError(f"test has the columns {list(test)}, but needs 'word' and 'candidates'.")
    words, candidates = to_list(test["word"]), split_cells(test["candidates"])
    targets = map(format_label, to_list(test["target"]) if "target" in test else words)
    target_indices = [
        next((index for index, item in enumerate(row) if format_label(item) == target), NO_TARGET)
        for row, target in zip(candidates, targets, strict=True)
    ]
    return words, candidates, np.array(target_indices)


def make_default_test(word_count: int, object_count: int) -> tuple[EncodedTrials, np.ndarray]:
    """Return a trial for each word among all objects, and its target: the object with the word's index."""
    words = np.arange(word_count)
    candidates = np.broadcast_to(np.arange(object_count), (word_count, object_count))
    trials = EncodedTrials(words, candidates, np.zeros(candidates.shape))
    return trials, np.where(words < object_count, words, NO_TARGET)


def _make_items(training: Training, test: pd.DataFrame | None) -> Items:
    if test is None:
        return Items(training.words.tolist(), *make_default_test(len(training.words), len(training.objects)))
    words, candidates, targets = parse_test(test)
    if NO_TARGET in targets:
        index = int(targets.argmin())
        raise ValueError(
            f"test row {test.index.tolist()[index]!r} (word {words[index]!r}) does not have its target among "
            f"the candidates {candidates[index]}. Name the correct object in a column 'target'."
        )
    word_axis, object_axis = make_labelled_axis(training.words), make_labelled_axis(training.objects)
    return Items(words, encode_trials(word_axis, object_axis, words, candidates), targets)


def _validate_accuracy(accuracy: object, words: list[object]) -> np.ndarray:
    """Return a proportion for each of `words`."""
    if isinstance(accuracy, Mapping | pd.Series):
        accuracy_by_word = {format_label(word): value for word, value in accuracy.items()}
        if len(accuracy_by_word) < len(accuracy):
            raise ValueError(
                "accuracy repeats a word. Give one value for each word, or a list in the order of the test."
            )
        if missing := [word for word in words if format_label(word) not in accuracy_by_word]:
            raise ValueError(
                f"accuracy has no entry for word {missing[0]!r}. A mapping or Series is matched by word; "
                "pass a list to match by position."
            )
        accuracy = [accuracy_by_word[format_label(word)] for word in words]
    proportions = np.asarray(to_float_array(accuracy, "accuracy"))
    if proportions.shape != (len(words),):
        raise ValueError(f"accuracy has shape {proportions.shape}, but {len(words)} words are tested.")
    for word, proportion in zip(words, proportions.tolist(), strict=True):
        validate_number(proportion, f"accuracy of word {word!r}", maximum=1)
    return proportions
