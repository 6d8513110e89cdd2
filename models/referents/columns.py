"""Columns of labels or numbers, as lists, arrays or pandas Series."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import pandas as pd
from jax.core import Tracer

from .labels import format_label, is_collection, is_missing, normalize_number, split_list

_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


def to_list(column: Iterable[object]) -> list[object]:
    """Return the entries of `column` as Python values."""
    convert = getattr(column, "tolist", None)
    return list(column) if convert is None else convert()


def split_cells(column: Iterable[object]) -> list[Sequence[object]]:
    """Return the labels of each cell, which is a sequence, one label, or text such as "1 8".

    Labels split from text become integers if all of them are, as `pandas.read_csv` does with a column.
    """
    cells = to_list(column)
    items_by_text = {text: split_list(text) for text in {cell for cell in cells if isinstance(cell, str)}}
    if all(map(_CANONICAL_INTEGER.fullmatch, {item for items in items_by_text.values() for item in items})):
        items_by_text = {text: list(map(int, items)) for text, items in items_by_text.items()}

    def split_cell(cell: object) -> Sequence[object]:
        if isinstance(cell, str):
            return items_by_text[cell]
        if isinstance(cell, Tracer):
            return cast(Sequence[object], cell)
        if is_collection(cell):
            return to_list(cell)
        return [] if is_missing(cell) else [normalize_number(cell)]

    return [cell if isinstance(cell, list | tuple) else split_cell(cell) for cell in cells]


def check_label_order(numbers: object, labels: Iterable[object], name: str) -> None:
    """Raise ValueError if `numbers`, which are read by position, are indexed by `labels` in another order."""
    if isinstance(numbers, pd.Series) and not isinstance(numbers.index, pd.RangeIndex):
        actual, expected = list(map(format_label, numbers.index)), list(map(format_label, labels))
        if actual != expected and set(actual) == set(expected):
            raise ValueError(
                f"{name} is read in order, but its labels start {actual[:4]} where {expected[:4]} is "
                "expected. Reorder it with .loc, or pass a list."
            )


def get_shared_index(**columns: object) -> pd.Index | None:
    """Return the index that the Series among `columns` share, or None. Raise ValueError if they differ.

    An unnamed Series with the default index came from no table, so it counts as a list.
    """
    indexes = {
        name: column.index
        for name, column in columns.items()
        if isinstance(column, pd.Series)
        and not (column.name is None and column.index.equals(pd.RangeIndex(len(column))))
    }
    for (name, index), (other_name, other_index) in pairwise(indexes.items()):
        if not index.equals(other_index):
            raise ValueError(
                f"{name} has the index {index[:4].tolist()}, but {other_name} has {other_index[:4].tolist()} "
                "(first 4 labels). Take both from one table, after any sorting or filtering, or pass lists."
            )
    return next(iter(indexes.values()), None)
