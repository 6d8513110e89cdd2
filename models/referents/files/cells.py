"""The syntax of one cell of a text file: numbers, missing values, lists of labels and formula escapes."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from ..labels import has_list_punctuation

ALPHABETIC_MISSING_VALUES = frozenset({"null", "undefined", "None", "nan"})
"""The spellings of a missing value that are also plausible labels."""

MISSING_VALUES = ALPHABETIC_MISSING_VALUES | {"", "NA", "NULL", "NaN", "<NA>", "N/A", "n/a", "#N/A", "[]"}
"""What R, pandas, jsPsych, PsychoPy and spreadsheets write for a missing value."""

_SPREADSHEET_ERROR = re.compile(r"#NAME\?|#(REF|VALUE|NUM|NULL|DIV/0|SPILL|ERROR)!|Err:5\d\d")
_SYMBOLS = str.maketrans({"−": "-"} | dict.fromkeys("\u202f\u2009'’", " "))
_NUMBER = {
    mark: re.compile(
        rf"([-+]?(([1-9]\d{{0,2}}([{group} ]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?)( ?%)?"
    )
    for mark, group in (".,", ",.")
}
# Apostrophes that already precede a formula character are escaped too, so that the escape is reversible.
_FORMULA_PREFIX = re.compile(r"'*[-=+@\t\r]")


def parse_number(cell: str, decimal: str) -> float | None:
    """Return the value of `cell` with `decimal` as the decimal mark, or None if it is no such number."""
    match = _NUMBER[decimal].fullmatch(cell.translate(_SYMBOLS))
    if not match:
        return {"true": 1.0, "false": 0.0}.get(cell.lower())
    digits = match[1].replace("," if decimal == "." else ".", "").replace(" ", "").replace(decimal, ".")
    return float(digits) / (100 if cell.endswith("%") else 1)


def is_numeric(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in ".,")


def parse_numbers(
    cells: Sequence[str],
    locate_cell: Callable[[int], str],
    *,
    decimal: str | None = None,
    assume_point: bool = False,
    invalid_hint: str = "",
    ambiguous_hint: str = "Write it without a thousands separator, or with another number of decimals.",
) -> np.ndarray:
    """Return the finite values of `cells`, which share one decimal mark.

    Args:
        cells: The text of each number.
        locate_cell: Maps an index in `cells` to the location that starts an error message.
        decimal: The decimal mark. If None, the cells must determine it wherever it affects a value.
        assume_point: Whether cells that are all plain floats, such as `1.234`, have a decimal point.
        invalid_hint: The remedy for a cell that is not a finite number.
        ambiguous_hint: The remedy for a cell whose value depends on an undetermined mark.
    """
    if decimal == "." or (decimal is None and (assume_point or not _may_group_with_points(cells))):
        with suppress(ValueError):
            values = np.array(cells, dtype=float)
            if np.isfinite(values).all():
                return values
    unique = list(dict.fromkeys(cells))
    by_mark = {mark: np.array([parse_number(c, mark) for c in unique], float) for mark in decimal or ".,"}
    mark, values = max(by_mark.items(), key=lambda item: np.isfinite(item[1]).sum())
    alternative = by_mark.get(",", values)
    if not np.isfinite(values).all():
        cell = unique[np.isfinite(values).argmin()]
        reason = f"is not a finite number like 0{mark}25. {invalid_hint}".rstrip()
    elif np.isfinite(alternative).all() and (alternative != values).any():
        index = (alternative != values).argmax()
        cell = unique[index]
        reason = f"is ambiguous: it could be {values[index]:g} or {alternative[index]:g}. {ambiguous_hint}"
    else:
        value_by_cell = dict(zip(unique, values.tolist(), strict=True))
        return np.array([value_by_cell[cell] for cell in cells], float)
    raise ValueError(f"{locate_cell(cells.index(cell))}: {cell!r} {reason}")


def _may_group_with_points(cells: Sequence[str]) -> bool:
    """Whether `cells` contain points, all of which could be thousands separators."""
    has_point = any("." in cell for cell in cells)
    return has_point and all(parse_number(cell, ",") is not None for cell in cells if "." in cell)


def join_list(items: Iterable[str]) -> str:
    """Return the cell that `split_list` splits into `items`."""
    return " ".join(quote_item(item) if _needs_quotes(item) else item for item in items)


def quote_item(item: str) -> str:
    return '"' + item.replace('"', '""') + '"'


def _needs_quotes(item: str) -> bool:
    return item in MISSING_VALUES or has_list_punctuation(item) or bool(re.search(r'\s|^"', item))


def check_spreadsheet_error(cell: str, location: str) -> None:
    """Raise ValueError if `cell` is a formula's error value, which replaces a label such as `-ing`."""
    if _SPREADSHEET_ERROR.fullmatch(cell):
        raise ValueError(
            f"{location}: {cell!r} is a spreadsheet's error value, not a label. Restore the label, and put "
            "an apostrophe before one that starts with =, +, - or @."
        )


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Numbers are unchanged."""
    if not _FORMULA_PREFIX.match(cell) or is_numeric(cell) or cell in ("-inf", "-Inf", "-Infinity"):
        return cell
    return f"'{cell}"


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell) else cell
