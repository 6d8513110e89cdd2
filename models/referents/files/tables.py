"""Reading a table with named columns, such as trials or accuracies, from a file."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..labels import check_list_syntax, split_list
from .cells import (
    ALPHABETIC_MISSING_VALUES,
    MISSING_VALUES,
    check_spreadsheet_error,
    join_list,
    quote_item,
)
from .delimited import Row, read_rows

_SYNONYMS = {
    "word": ("word", "words"),
    "words": ("words", "word"),
    "objects": ("objects", "object"),
    "candidates": ("candidates", "objects", "candidate"),
    "chosen": ("chosen", "choice", "response"),
    "prior": ("prior", "priors"),
    "target": ("target", "targets"),
}
_LABEL_KINDS = {"word": "word", "words": "word"} | dict.fromkeys(
    ["objects", "candidates", "chosen", "target"], "object"
)
_LIST_COLUMNS = ("words", "objects", "candidates")
_NON_EMPTY_COLUMNS = ("condition", "word", "candidates")
_WHOLE_FLOAT = re.compile(r"(\d+)\.0")


class TableFile(NamedTuple):
    """The contents of a file with a header."""

    cells: pd.DataFrame
    """Text, indexed by line number. The requested columns have their canonical names, and "" if missing."""
    headings: dict[str, str]
    """The file's own heading for each requested column that it has."""
    separator: str


def read_table(
    path: Path,
    required: list[str],
    optional: list[str],
    encoding: str | None = None,
    words: Iterable[str] = (),
    objects: Iterable[str] = (),
) -> TableFile:
    """Read a table whose headings may have any letter case.

    Args:
        path: The file.
        required: The columns that it must have.
        optional: The columns that it may have.
        encoding: As for `read_matrix`.
        words: Labels that are taken literally in a column of words, even if spelt like a missing value.
        objects: The same, for columns of objects.
    """

    def count_required(rows: list[Row]) -> int:
        return max((len(_find_columns(row, required)) for row in rows), default=0)

    rows, separator = read_rows(path, encoding, count_required)
    header = max(rows[:30], key=lambda row: count_required([row]))
    names = _find_columns(header, [*required, *optional])
    if missing := [name for name in required if name not in names.values()]:
        raise ValueError(
            f"{path} has no column named {missing[0]!r}; line {header.line} has {', '.join(header.cells)}. "
            f"Start the table with a header that includes {', '.join(required)}."
        )
    columns = [names.get(index, cell) for index, cell in enumerate(header.cells)]
    columns = [name.casefold() if name.casefold() in names.values() else name for name in columns]
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    table = _build_frame(path, body, columns, separator)
    labels = {"word": set(words), "object": set(objects)}
    for name in names.values():
        known = labels[_LABEL_KINDS[name]] if name in _LABEL_KINDS else set()
        normalized = {
            cell: _normalize_cell(cell, name, known, f"{path}, line {line}")
            for line, cell in table[name].drop_duplicates().to_dict().items()
        }
        table[name] = [normalized[cell] for cell in table[name].tolist()]
    return TableFile(table, {name: header.cells[index] for index, name in names.items()}, separator)


def _find_columns(row: Row, names: list[str]) -> dict[int, str]:
    """Map the index of each heading in `row` that stands for one of `names` to that name."""
    cells = [cell.casefold().replace(" ", "_") for cell in row.cells]
    matches = {name: [cells.index(s) for s in _SYNONYMS.get(name, [name]) if s in cells] for name in names}
    return {indices[0]: name for name, indices in matches.items() if indices}


def _build_frame(path: Path, body: list[Row], columns: list[str], separator: str) -> pd.DataFrame:
    """Return the cells of `body` by line number, without the columns that have no heading."""
    if not body:
        raise ValueError(f"{path} has no rows below its header.")
    # R's write.table leaves the row names without a heading.
    if all(len(row.cells) == len(columns) + 1 for row in body):
        numbers = {row.cells[0] for row in body if row.cells[0].isdecimal() and separator in "\t "}
        columns = [""] * (len(numbers) == len(body) or all(0 in row.quoted for row in body)) + columns
    for row in body:
        if len(row.cells) > len(columns):
            raise ValueError(
                f"{path}, line {row.line}: found {len(row.cells)} cells under {len(columns)} headings. "
                f"Put a cell that contains {separator!r} in double quotes, and separate candidates by spaces."
            )
    cells = [row.cells + [""] * (len(columns) - len(row.cells)) for row in body]
    table = pd.DataFrame(cells, index=[row.line for row in body], columns=columns)
    return table.loc[:, table.columns != ""]


def _normalize_cell(cell: str, column: str, known: set[str], location: str) -> str:
    """Return `cell` in canonical form, or "" if it is missing. The labels of a list are added to `known`."""
    if column == "condition" or column in _LABEL_KINDS:
        check_spreadsheet_error(cell, location)
    # No matrix says which conditions and training labels exist, so `null` may be one.
    may_be_label = column in ("condition", "words", "objects") and cell in ALPHABETIC_MISSING_VALUES
    if cell in MISSING_VALUES and cell not in known and not may_be_label:
        if column in _NON_EMPTY_COLUMNS:
            content = f"{cell!r}, a missing value" if cell else "empty"
            raise ValueError(f"{location}: the {column} cell is {content}. Fill it, or drop the row.")
        return ""
    if column not in _LIST_COLUMNS:
        return _normalize_label(cell, known) if column in _LABEL_KINDS else cell
    items = split_list(cell)
    if known.issuperset(items):
        return cell
    check_list_syntax(cell, _LABEL_KINDS[column], location, known)
    for item in items:
        if item in MISSING_VALUES and item not in known and quote_item(item) not in cell:
            raise ValueError(
                f"{location}: {item!r} in {column} could be a missing value or a label. Delete it, or write "
                f"the label with double quotes inside the cell: {quote_item(item)}."
            )
    items = [_normalize_label(item, known) for item in items]
    known.update(items)
    return join_list(items)


def _normalize_label(label: str, known: set[str]) -> str:
    # pandas saves a column of integers as 1.0, 2.0, … if it has missing values.
    match = _WHOLE_FLOAT.fullmatch(label)
    return match[1] if match and label not in known else label
