"""Reading the conditions of an experiment from a directory of CSV files."""

from os import PathLike
from pathlib import Path

import pandas as pd

from ..referents.files.cells import parse_numbers
from ..referents.files.tables import read_table
from ..referents.labels import find_near_duplicates, split_list
from .conditions import Condition


def read_conditions(folder: str | PathLike[str]) -> dict[str, Condition]:
    """Read an experiment's conditions from CSV files that each have a column `condition`.

    Args:
        folder: A directory with `training_trials.csv` and optionally `test_trials.csv`, `accuracy.csv` and
            `conditions.csv`. The reference page on file formats lists their columns.

    Returns:
        The conditions by name, in the order of the training file.
    """
    training_path = _find_file(folder, "training_trials.csv")
    table = read_table(training_path, ["condition", "words", "objects"], []).cells
    trainings = _group_by_condition(table)
    if pair := find_near_duplicates(trainings):
        raise ValueError(f"{training_path}: the condition {pair[0]!r} is also spelt {pair[1]!r}. Choose one.")
    words, objects = (set(split_list(" ".join(table[column]))) for column in ("words", "objects"))

    def read_optional_file(
        name: str, *columns: str, numeric_column: str | None = None
    ) -> dict[str, pd.DataFrame]:
        path = _find_file(folder, name)
        if not path.exists():
            return {}
        keys = ["condition", *columns]
        required, optional = (keys, ["target"]) if numeric_column is None else ([*keys, numeric_column], [])
        table = read_table(path, required, optional, words=words, objects=objects).cells
        for line, condition in table["condition"].items():
            if condition not in trainings:
                raise ValueError(
                    f"{path}, line {line}: the condition {condition!r} is not in training_trials.csv. "
                    "Correct its spelling, or drop the row."
                )
        if numeric_column is not None:
            table[numeric_column] = _parse_column(table.loc[:, numeric_column], path)
            table = table.drop_duplicates(required)
            if any(is_duplicate := table.duplicated(keys)):
                raise ValueError(
                    f"{path}, line {is_duplicate.idxmax()}: found a second {numeric_column}. Keep one."
                )
        return _group_by_condition(table)

    tests = read_optional_file("test_trials.csv", "word", "candidates")
    accuracies = read_optional_file("accuracy.csv", "word", numeric_column="accuracy")
    participant_counts = read_optional_file("conditions.csv", numeric_column="n_participants")
    conditions = {}
    for name, training in trainings.items():
        accuracy = accuracies[name].set_index("word").loc[:, "accuracy"] if name in accuracies else None
        participants = (
            participant_counts[name]["n_participants"].item() if name in participant_counts else None
        )
        try:
            conditions[name] = Condition(training, tests.get(name), accuracy, participants, name)
        except ValueError as error:
            raise ValueError(f"{folder}, condition {name!r}: {error}") from None
    unweighted = [name for name in accuracies if conditions[name].participants is None]
    if unweighted and any(conditions[name].participants for name in accuracies):
        raise ValueError(
            f"{folder}: conditions.csv has no n_participants for condition {unweighted[0]!r}, so `sse` would "
            "omit it. Give the count for every condition in accuracy.csv, or for none."
        )
    return conditions


def _find_file(directory: str | PathLike[str], name: str) -> Path:
    """Return the path of `name` in `directory`, in another letter case if only that exists."""
    path = Path(directory, name)
    return path if path.exists() else min(path.parent.glob(name, case_sensitive=False), default=path)


def _group_by_condition(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in table.groupby("condition", sort=False)}


def _parse_column(column: pd.Series, path: Path) -> pd.Series:
    """Return the numbers in the non-empty cells of `column`, by line number."""
    present = column.loc[column != ""]
    # A proportion has no thousands separator, but a count may have either.
    is_count = column.name == "n_participants"
    expected = "a whole number without separators" if is_count else "a proportion, such as 0.75"
    hint = f"Write {column.name} as {expected}."
    values = parse_numbers(
        present.tolist(),
        lambda index: f"{path}, line {present.index[index]}",
        assume_point=not is_count,
        invalid_hint=hint,
        ambiguous_hint=hint,
    )
    return pd.Series(values, present.index)
