"""Labels of words and objects: their canonical text, and lists of them in one string."""

import math
import re
import unicodedata
from collections.abc import Container, Iterable
from typing import TypeGuard

import numpy as np
import pandas as pd

NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?")
_LIST_ITEM = re.compile(r'"((?:[^"]|"")+)"(?!\S)|(\S+)')
_LIST_PUNCTUATION = re.compile(r"[,;|]|^\[[^\]]*$")


def is_number(label: object) -> TypeGuard[float]:
    return isinstance(label, int | float | np.integer | np.floating) and not isinstance(label, bool)


def is_missing(label: object) -> bool:
    return label is None or label is pd.NA or (isinstance(label, float | np.floating) and math.isnan(label))


def is_collection(cell: object) -> TypeGuard[Iterable[object]]:
    """Whether `cell` is an iterable of labels, as opposed to one label."""
    return not isinstance(cell, str) and isinstance(cell, Iterable) and getattr(cell, "ndim", 1) > 0


def normalize_number(label: object) -> object:
    """Return `label`, as an int if it is a whole number."""
    return int(label) if is_number(label) and float(label).is_integer() else label


def format_label(label: object) -> str:
    """Return the text of `label` in a CSV file, so that 1, 1.0 and "1" are equal, and "01" is distinct."""
    return unicodedata.normalize("NFC", str(normalize_number(label)))


def fold_label(label: str) -> str:
    """Return `label` without its letter case, spaces, leading zeros and final period."""
    folded = "".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
    return format_label(float(folded)) if NUMBER_PATTERN.fullmatch(folded) else folded


def find_near_duplicates(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return the first two distinct `labels` that are equal under `fold_label`, if there are any."""
    first_spellings: dict[str, str] = {}
    for label in labels:
        first_spelling = first_spellings.setdefault(fold_label(label), label)
        if first_spelling != label:
            return first_spelling, label
    return None


def split_list(cell: str) -> list[str]:
    """Return the space-separated items of `cell`. Double quotes protect an item's own spaces."""
    return [unquoted or quoted.replace('""', '"') for quoted, unquoted in _LIST_ITEM.findall(cell)]


def has_list_punctuation(item: str) -> bool:
    """Whether `item` looks like a fragment of a list in another syntax, such as `cup,` or `['cup'`."""
    return bool(_LIST_PUNCTUATION.search(item))


def check_list_syntax(cell: str, kind: str, location: str, known: Container[str] = ()) -> None:
    """Raise ValueError if an unquoted label in `cell` has list punctuation and is not `known`.

    `kind` is "word" or "object", and `location` starts the message.
    """
    if not re.search(r"[,;|[]", cell):
        return
    for _, item in _LIST_ITEM.findall(cell):
        if has_list_punctuation(item) and item not in known:
            raise ValueError(
                f"{location}: {item!r} is not a valid {kind}. Separate {kind}s by spaces only, and put "
                "double quotes around a label that contains punctuation."
            )
