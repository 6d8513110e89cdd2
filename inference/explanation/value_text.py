"""Short text for arguments, values and distributions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..diagnostics.errors import abbreviate_value
from ..display.text import format_label, make_sets_printable, shorten_labels
from ..distributions.choice import Choice, is_plain_choice
from ..distributions.values import KeyPath, is_dataclass_with_eq, map_leaves

_MAX_LENGTH = 60
_MAX_LISTED_ELEMENTS = 6


class Verbatim(str):
    """Text whose `repr` has no quotes."""

    def __repr__(self) -> str:
        return str(self)


def abbreviate_repr(value: object) -> str:
    text = abbreviate_value(map_leaves(_simplify_leaf, value)).replace("\n", " ")
    if "..." in text and (hasattr(value, "_fields") or is_dataclass_with_eq(type(value))):
        return f"{type(value).__name__}(…)"
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 1] + "…"


def format_repr(value: object) -> str:
    return repr(map_leaves(_simplify_leaf, value)).replace("\n", " ")


def format_distinct_reprs(values: Sequence[object]) -> list[str]:
    """Return abbreviated reprs of `values`, or longer reprs if distinct values would have the same text."""
    short_texts, full_texts = [*map(abbreviate_repr, values)], [*map(format_repr, values)]
    return short_texts if len({*short_texts}) >= len({*full_texts}) else shorten_labels(full_texts)


def format_top_values(values: Sequence[object], probs: np.ndarray, max_count: int) -> str:
    order = np.argsort(-probs.round(12), kind="stable")[: max_count + 1]
    order = order[probs[order] > 0]
    texts = format_distinct_reprs([values[index] for index in order[:max_count]])
    items = [f"{text}: {probs[index]:.3g}" for text, index in zip(texts, order, strict=False)]
    return ", ".join([*items, "…"] if len(order) > max_count else items) or "impossible"


def _simplify_leaf(_: KeyPath, leaf: object) -> object:
    if isinstance(leaf, Choice):
        if not is_plain_choice(leaf) or leaf.batch_shape:
            return Verbatim("Choice(...)")
        return Verbatim(f"Choice({format_top_values(leaf.values, np.asarray(leaf.probs), 3)})")
    if hasattr(leaf, "dims") and hasattr(leaf, "ndim"):  # An xarray value, such as a posterior mean.
        leaf = np.asarray(leaf)[()]
    if isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.size <= _MAX_LISTED_ELEMENTS:
        return map_leaves(_simplify_leaf, leaf.tolist())
    if isinstance(leaf, (np.ndarray, pd.Series, pd.DataFrame)) and leaf.ndim:
        kind = "array" if isinstance(leaf, np.ndarray) else type(leaf).__name__
        return Verbatim(f"<{kind} of {' × '.join(map(str, leaf.shape))}>")
    if type(leaf).__repr__ is object.__repr__:
        return Verbatim(f"<{type(leaf).__name__}>")
    if isinstance(leaf, (float, pd.Interval)) or (callable(leaf) and hasattr(leaf, "__name__")):
        return Verbatim(format_label(leaf))
    return make_sets_printable(leaf)
