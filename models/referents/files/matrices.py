"""Reading an association matrix from a file."""

import re
from collections import Counter
from itertools import pairwise, takewhile
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from .cells import MISSING_VALUES, check_spreadsheet_error, is_numeric, parse_numbers
from .delimited import DECIMAL_COMMA_SEPARATORS, Row, read_rows

_NON_FINITE = MISSING_VALUES | {"inf", "-inf", "Inf", "-Inf"}
_TOTALS = {"total", "totals", "grand total", "sum", "all"}
_WORD_HEADING = re.compile(r"(?i)words?|word[\W_]+objects?|row[._ ]?names?|unnamed: 0|\.\.\.1")
"""A heading of row labels that is not an object: the documented one, or one that R or pandas generates."""
_AMBIGUOUS_HEADING = re.compile(r"(?i)(words?|labels?|items?|index)([\W_].*)?")
"""A heading that could be of row labels or of an object."""
_OBJECT_HEADING = re.compile(r"(?i)(obj|object|referent|col|column)([\W_]*(id|index|label|no|num|number))?")
_WEIGHT_HEADING = re.compile(
    r"(?i)(\w+[\W_])?(weight|value|strength|assoc(iation)?|prob(ability)?|freq(uency)?|count|score)s?"
    r"( ?\(.*\))?"
)
_GENERATED_LONG_HEADINGS = (["j", "x"], ["level_1", "0"])
"""The last two headings of a sparse matrix's summary in R, and of a stacked DataFrame."""


def read_matrix(
    path: str | PathLike[str],
    *,
    header: bool | None = None,
    row_labels: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a word-by-object matrix as R, pandas or a spreadsheet saved it.

    Labels stay text. An axis without labels, or with R's `V1`, `V2`, …, is labelled "1" to "n". The layout is
    inferred from the file. If the file is ambiguous, the error names the option that resolves it.

    Args:
        path: A delimited text file of up to 256 MB.
        header: Whether the first row names the objects.
        row_labels: Whether the first column names the words.
        decimal: The decimal mark, "." or ",".
        encoding: The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.

    Returns:
        The matrix, with words as its index and objects as its columns.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "matrix.csv")
    ...     _ = path.write_text(";cup;dog\\nNA;0,5;2\\n007;1;0\\n")
    ...     read_matrix(path).to_dict("index")
    {'NA': {'cup': 0.5, 'dog': 2.0}, '007': {'cup': 1.0, 'dog': 0.0}}
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}, but must be '.' or ','.")
    rows, separator = read_rows(Path(path), encoding, _count_numbers)
    try:
        return _parse_matrix(rows, separator, header, row_labels, decimal)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _count_numbers(rows: list[Row]) -> int:
    return sum(is_numeric(cell) for row in rows for cell in row.cells[:50])


def _parse_matrix(
    rows: list[Row], separator: str, header: bool | None, row_labels: bool | None, decimal: str | None
) -> pd.DataFrame:
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    titles = takewhile(lambda pair: _is_title(*pair, width, separator), pairwise(rows))
    rows = rows[len(list(titles)) :]
    first_row = rows[0]
    header = _is_header(first_row, rows[-1], width) if header is None else header
    body, headings = (rows[1:], first_row.cells) if header else (rows, [])
    # R's write.table leaves the row names without a heading.
    if (
        header
        and len(headings) == width - 1
        and (first_row.quoted or _could_be_labels([r.cells[0] for r in body]))
    ):
        headings = ["", *headings]
    width = len(headings) or width
    if ragged_row := next((row for row in body if len(row.cells) != width), None):
        raise ValueError(
            f"line {ragged_row.line}: expected {width} cells but found {len(ragged_row.cells)}. Give every "
            "object a heading, give every word a number for each (0 for no association), and remove any "
            "notes."
        )
    order = _order_columns(headings, body) if header and row_labels is None else list(range(width))
    if order != sorted(order):
        headings = [headings[index] for index in order]
        body = [row._replace(cells=[row.cells[index] for index in order]) for row in body]
    # The index of the first column of numbers.
    offset = _count_label_columns(headings, body) if row_labels is None and body else int(bool(row_labels))
    if not body or offset == width:
        raise ValueError(
            f"line {first_row.line}: found no rows of numbers between commas, semicolons or tabs."
        )
    objects = headings[offset:]
    if all(label.upper() == f"V{i + 1}" for i, label in enumerate(objects)):
        objects = [str(i + 1) for i in range(width - offset)]
    words = [row.cells[offset - 1] if offset else str(i + 1) for i, row in enumerate(body)]
    index = _make_index("word", "row", words, [row.line for row in body])
    columns = _make_index("object", "column", objects, [first_row.line] * len(objects))
    m = pd.DataFrame(_parse_entries(body, order[offset:], separator, decimal), index, columns)
    _check_long_headings(objects, first_row.line)
    if row_labels is None and headings[:offset] != [""]:
        _check_long_entries(m.to_numpy(), bool(offset), body[0].line)
    _check_margins(words, m.to_numpy())
    _check_margins(objects, m.to_numpy().T)
    return m


def _check_long_headings(objects: list[str], line: int) -> None:
    """Raise ValueError if `objects` are the headings of a long table, with a row for each word and object."""
    has_object = any(map(_OBJECT_HEADING.fullmatch, objects))
    if len(objects) > 3:
        is_long = has_object and any(map(_WEIGHT_HEADING.fullmatch, objects))
    else:
        has_weight = _WEIGHT_HEADING.fullmatch(objects[-1]) or objects[-2:] in _GENERATED_LONG_HEADINGS
        is_long = len(objects) > 1 and (has_object or has_weight)
    if is_long:
        raise ValueError(
            f"line {line}: {', '.join(objects[:6])} could be a matrix's objects, or the columns of a long "
            "table (word, object, weight). Pivot a long table to one column for each object. In a matrix, "
            "rename the objects."
        )


def _check_long_entries(entries: np.ndarray, has_row_labels: bool, line: int) -> None:
    """Raise ValueError if all but the last column of `entries` look like a long table's numeric labels."""
    labels, weights = entries[:, :-1], entries[:, -1]
    if labels.shape[1] != 2 - has_row_labels or (labels % 1).any() or labels.min() < 0:
        return
    pair_count = len(np.unique(labels, axis=0))
    label_counts = [len(np.unique(column)) for column in labels.T]
    has_fractions = (weights % 1).any() and labels.max() > 1
    if has_row_labels:
        is_long = has_fractions and pair_count > 1 and weights.max() <= 1
    else:
        is_full_grid = pair_count == np.prod(label_counts)
        is_long = pair_count == len(entries) and min(label_counts) > 1 and (has_fractions or is_full_grid)
    if is_long:
        option = "--row-labels" if has_row_labels else "--no-row-labels"
        raise ValueError(
            f"line {line}: this could be a matrix, or a long table (word, object, weight) whose objects are "
            "numbers. Pivot a long table to one column for each object. For a matrix, pass "
            f"{option} (in Python, row_labels={has_row_labels})."
        )


def _check_margins(labels: list[str], entries: np.ndarray) -> None:
    """Raise ValueError if a row of `entries` with a label such as `Total` is the others' sum or mean."""
    for index, label in enumerate(labels):
        # The first of two equal rows is not evidence of a total.
        if label.lower() not in _TOTALS or (index == 0 and len(labels) <= 2):
            continue
        others, margin = np.delete(entries, index, axis=0), entries[index]
        # Independent rounding errors grow with the square root of their number.
        rounding_unit = _get_rounding_unit(entries)
        sum_tolerance = 1e-8 + rounding_unit * np.sqrt(len(entries))
        if np.allclose(others.sum(axis=0), margin, rtol=0.01, atol=sum_tolerance):
            raise ValueError(f"{label!r} is the sum of the other entries. Remove the totals, or rename it.")
        is_constant = (others == others[:1]).all()
        if not is_constant and np.allclose(others.mean(axis=0), margin, rtol=0.01, atol=rounding_unit):
            raise ValueError(f"{label!r} is the mean of the other entries. Remove the margins, or rename it.")


def _get_rounding_unit(entries: np.ndarray) -> float:
    """Return the last decimal place of `entries` if they may be rounded to 2 to 6 decimals, or else 0."""
    for decimals in range(7):
        if np.allclose(entries, entries.round(decimals), rtol=0, atol=1e-12):
            return 10.0**-decimals if decimals >= 2 else 0.0
    return 0.0


def _is_text(cells: list[str]) -> bool:
    """Whether labels outnumber numbers in `cells`. Missing and infinite values count as neither."""
    present = [cell for cell in cells if cell not in _NON_FINITE]
    return 2 * sum(map(is_numeric, present)) < len(present)


def _could_be_labels(cells: list[str]) -> bool:
    are_row_numbers = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
    return are_row_numbers or not all(map(is_numeric, cells))


def _is_title(row: Row, next_row: Row, width: int, separator: str) -> bool:
    precedes_header = (
        not next_row.cells[0] or len(next_row.cells) - 1 in next_row.quoted or _is_text(next_row.cells[1:])
    )
    min_width = width - (0 in next_row.quoted or _could_be_labels(next_row.cells[:1]))
    # Between spaces, a title has as many cells as it has words.
    if len(row.cells) == 1 or separator == " ":
        is_outside_table = precedes_header or not min_width <= len(row.cells) <= width
    else:
        is_outside_table = len(row.cells) < width - 1
    return is_outside_table and _is_text([cell for cell in row.cells if cell])


def _is_header(first_row: Row, last_row: Row, width: int) -> bool:
    corner, *rest = first_row.cells
    if (
        not corner
        or _is_text(rest or [corner])
        or len(first_row.quoted) > max(len(last_row.quoted), len(rest))
    ):
        return True
    if first_row is last_row or not _could_be_labels(first_row.cells if is_numeric(corner) else rest):
        return False
    if _WORD_HEADING.fullmatch(corner) or len(first_row.cells) == width - 1:
        return True
    raise ValueError(
        f"line {first_row.line}: {', '.join(first_row.cells[:4])} could be the objects' labels or a row of "
        "numbers. State which with --header or --no-header (in Python, header=True or False)."
    )


def _order_columns(headings: list[str], body: list[Row]) -> list[int]:
    """Return the column indices, with a column of text that is headed `word` moved before the entries."""
    order = list(range(len(headings)))
    word_columns = [index for index in order if _WORD_HEADING.fullmatch(headings[index])]
    if len(word_columns) == 1 and _is_text([row.cells[word_columns[0]] for row in body]):
        order.insert(int(headings[0] == ""), order.pop(word_columns[0]))
    return order


def _count_label_columns(headings: list[str], body: list[Row]) -> int:
    """Return the number of columns before the entries: none, the words, or row numbers and then the words."""
    first, second = ([cell for row in body for cell in row.cells[i : i + 1]] for i in (0, 1))
    word_columns = [i for i, heading in enumerate(headings) if _WORD_HEADING.fullmatch(heading)]
    ambiguous_columns = [i for i, heading in enumerate(headings) if _AMBIGUOUS_HEADING.fullmatch(heading)]
    has_empty_corner = headings[:1] == [""]
    has_row_numbers = has_empty_corner and all(map(str.isdecimal, first))
    if has_row_numbers and _could_be_labels(second) and (word_columns == [1] or _is_text(second)):
        return 2
    is_fractional = all(map(is_numeric, first)) and not all(map(str.isdecimal, first))
    if (word_columns[:1] == [0] and not is_fractional) or (not word_columns and _is_text(first)):
        return 1
    # A series of headings, such as `item_1` and `item_2`, names objects.
    if not word_columns and len(ambiguous_columns) != 1:
        if has_empty_corner or (second and all(row.quoted == {0} for row in body)):
            return 1
        if not second or not _could_be_labels(first):
            return 0
    raise ValueError(
        f"line {body[0].line}: the column of words is ambiguous. Put it first, headed 'word', or state "
        "whether the first column has the words with --row-labels or --no-row-labels (in Python, "
        "row_labels=True or False)."
    )


def _make_index(kind: str, dimension: str, labels: list[str], lines: list[int]) -> pd.Index:
    for label, line in zip(labels, lines, strict=True):
        check_spreadsheet_error(label, f"line {line}")
    index = pd.Index(labels, name=kind)
    for i in np.flatnonzero(index.duplicated() | (index == "")):
        reason = f"the {kind} {labels[i]!r} is duplicated" if labels[i] else f"this {dimension} has no {kind}"
        raise ValueError(
            f"line {lines[i]}: {reason}. A matrix needs exactly one {dimension} for each {kind}."
        )
    return index


def _parse_entries(body: list[Row], columns: list[int], separator: str, decimal: str | None) -> np.ndarray:
    """Return the numbers in the last cells of `body`, whose indices in the file are `columns`."""
    width = len(columns)
    return parse_numbers(
        [cell for row in body for cell in row.cells[-width:]],
        lambda index: f"line {body[index // width].line}, cell {columns[index % width] + 1}",
        decimal=decimal,
        assume_point=separator not in DECIMAL_COMMA_SEPARATORS,
        invalid_hint="Write 0 for no association.",
        ambiguous_hint="Name the decimal mark with --decimal (in Python, decimal='.' or ',').",
    ).reshape(-1, width)
