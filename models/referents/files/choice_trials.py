"""Reading forced-choice trials, with their priors and responses, from a file."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..labels import split_list
from ..lookup import make_labelled_axis
from ..validation import to_log_prior
from .cells import parse_numbers
from .delimited import DECIMAL_COMMA_SEPARATORS
from .tables import TableFile, read_table


class ChoiceTrials(NamedTuple):
    """Validated trials."""

    table: pd.DataFrame
    """The file's cells by line number. A `chosen` cell is one of its row's candidates, or empty."""
    candidates: list[list[str]]
    priors: list[list[float] | None] | None
    """Each trial's weights, where None is uniform; None if the file has no such column."""


def read_choice_trials(
    path: Path, m: pd.DataFrame, encoding: str | None = None, index_base: int | None = None
) -> ChoiceTrials:
    """Read trials with the columns `word` and `candidates`, and optionally `prior` and `chosen`.

    Args:
        path: The file.
        m: The association matrix, with text labels.
        encoding: As for `read_matrix`.
        index_base: If given, `chosen` is an index into the candidates, and this is the first one's.
    """
    file = read_table(path, ["word", "candidates"], ["chosen", "prior"], encoding, m.index, m.columns)
    table = file.cells
    lines = table.index.tolist()
    candidates = [split_list(cell) for cell in table["candidates"].tolist()]
    if all(len(row) == 1 for row in candidates):
        raise ValueError(f"{path} has one candidate a trial. List them in one cell, between spaces.")
    _check_spelling(path, lines, [[word] for word in table["word"].tolist()], m.index, "word")
    _check_spelling(path, lines, candidates, m.columns, "object")
    if "chosen" in table:
        table["chosen"] = _resolve_choices(path, file, candidates, index_base)
    elif index_base is not None:
        raise ValueError(f"--index-base is given, but {path} has no column named 'chosen'.")
    if "prior" not in table:
        return ChoiceTrials(table, candidates, None)

    def locate_prior(index: int) -> str:
        return f"{path}, line {lines[index]}: prior"

    assume_point = file.separator not in DECIMAL_COMMA_SEPARATORS
    priors = parse_priors(table["prior"].tolist(), locate_prior, assume_point)
    priors = [weights or None for weights in priors]
    for index, (weights, row) in enumerate(zip(priors, candidates, strict=True)):
        to_log_prior(weights, len(row), locate_prior(index))
    return ChoiceTrials(table, candidates, priors)


def parse_priors(
    cells: Sequence[str], locate_cell: Callable[[int], str], assume_point: bool = True
) -> list[list[float]]:
    """Return each cell's weights, which spaces or semicolons separate, or commas if there is neither.

    `locate_cell` and `assume_point` are as for `parse_numbers`.
    """
    rows = [cell.replace(";", " ").replace(", ", " ").split() for cell in cells]
    rows = [row[0].split(",") if len(row) == 1 else row for row in rows]
    cell_indices = [index for index, row in enumerate(rows) for _ in row]
    weights = parse_numbers(
        [item for row in rows for item in row],
        lambda index: f"{locate_cell(cell_indices[index])} is {cells[cell_indices[index]]!r}",
        assume_point=assume_point,
        invalid_hint="Separate the weights by spaces, as in '1 0 1'.",
    ).tolist()
    return [weights[start:stop] for start, stop in pairwise(accumulate(map(len, rows), initial=0))]


def _check_spelling(path: Path, lines: list[int], rows: list[list[str]], axis: pd.Index, kind: str) -> None:
    """Raise ValueError for a label in `rows` that is a near miss of one in `axis`."""
    labels = make_labelled_axis(axis)
    for item in dict.fromkeys(item for row in rows for item in row):
        near_miss = None if item in labels else labels.find_near_miss(item)
        if near_miss is not None:
            line = next(line for line, row in zip(lines, rows, strict=True) if item in row)
            raise ValueError(
                f"{path}, line {line}: the {kind} {item!r} is spelt {near_miss!r} in the matrix. Use one "
                f"spelling or, if it is a novel {kind}, add it to the matrix with entries of 0."
            )


def _resolve_choices(
    path: Path, file: TableFile, candidates: list[list[str]], index_base: int | None
) -> list[str]:
    """Return the label that was chosen on each trial, or "" if there was no response."""
    heading, responses = file.headings["chosen"], file.cells["chosen"].tolist()
    labels = responses if index_base is None else _index_candidates(responses, candidates, index_base)
    for line, response, label, row in zip(file.cells.index, responses, labels, candidates, strict=True):
        if not response or label in row:
            continue
        if index_base is None:
            reason = f"is not among the candidates {row}"
            hint = " If the column holds button indices, pass --index-base 0 or 1." * response.isdecimal()
        else:
            reason, hint = f"is not an index from {index_base} to {index_base + len(row) - 1}", ""
        raise ValueError(
            f"{path}, line {line}: {heading} {response!r} {reason}. Correct it, or leave the cell empty for "
            f"a trial without a response.{hint}"
        )
    # Only the heading `chosen` is specified to hold labels; jsPsych's `response` holds button indices.
    if index_base is None and heading.casefold() != "chosen":
        for base in (0, 1):
            alternative = _index_candidates(responses, candidates, base)
            if alternative != labels and alternative.count("") == labels.count(""):
                raise ValueError(
                    f"{path}: the column {heading!r} could hold labels or button indices. For labels, name "
                    "it 'chosen'; for indices into the candidates, pass --index-base 0 or 1."
                )
    return labels


def _index_candidates(responses: list[str], candidates: list[list[str]], index_base: int) -> list[str]:
    """Return the candidate that each response indexes, or "" if it is not a valid index."""
    indices = [int(response) - index_base if response.isdecimal() else -1 for response in responses]
    return [row[i] if 0 <= i < len(row) else "" for i, row in zip(indices, candidates, strict=True)]
