"""Summarizes a finite measure in a short table, renders summaries as text or HTML, and formats labels."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate, chain, pairwise
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..distributions.finite_measure import FiniteMeasure
from ..distributions.values import iterate_leaves, map_leaves
from .frames import (
    compute_sparse_probs,
    create_row_frame,
    create_value_frame,
    find_top_indices,
    is_traced_measure,
)

FIELD_ADVICE = "Select fields with marginal(), or draw each field with plot_marginals()."
SUMMARY_QUANTILES = {"5%": 0.05, "median": 0.5, "95%": 0.95}
MAX_SUMMARY_ROWS = 20
MATHJAX_IGNORE_CLASSES = ["tex2jax_ignore", "mathjax_ignore"]
_MAX_SUMMARY_COLUMNS = 10
_MAX_LABEL_LENGTH = 60


class Summary(NamedTuple):
    """A table of strings, as labels on the left and numbers on the right, with a note on omitted entries."""

    labels: pd.DataFrame
    numbers: pd.DataFrame
    note: str


def summarize_finite_measure(measure: FiniteMeasure) -> Summary | None:
    if is_traced_measure(measure) or not measure.support.size:
        return None
    row_indices, value_indices, probs = compute_sparse_probs(measure)
    values, row_count, omissions = measure.support.copy_values(), prod(measure.batch_shape), []
    dense_probs = np.zeros((min(row_count, MAX_SUMMARY_ROWS), len(values)))
    is_shown = row_indices < MAX_SUMMARY_ROWS
    dense_probs[row_indices[is_shown], value_indices[is_shown]] = probs[is_shown]
    max_values = _MAX_SUMMARY_COLUMNS if measure.batch_shape else MAX_SUMMARY_ROWS
    top_indices = find_top_indices(np.bincount(value_indices, probs, len(values)), max_values)
    if len(values) > max_values:
        omissions.append(f"the {max_values} most probable of {len(values):,} values")
    if row_count > MAX_SUMMARY_ROWS:
        omissions.append(f"the first {MAX_SUMMARY_ROWS} of {row_count:,} rows")
    note = f"Showing {' and '.join(omissions)}; to_frame() has them all." if omissions else ""
    value_labels = format_frame(create_value_frame([values[index] for index in top_indices]))
    cells = np.vectorize(_format_probability, otypes=[object])(dense_probs[:, top_indices])
    if not measure.batch_shape:
        return Summary(value_labels, pd.DataFrame({"probability": cells[0]}), note)
    numbers = pd.DataFrame(cells, columns=[", ".join(fields) for fields in value_labels.to_numpy()])
    return Summary(format_frame(create_row_frame(measure).iloc[:MAX_SUMMARY_ROWS]), numbers, note)


def _format_probability(prob: float) -> str:
    return f"{prob:.6f}" if prob >= 1e-4 or prob == 0 else f"{prob:.2e}"


def format_frame(frame: pd.DataFrame) -> pd.DataFrame:
    columns = {format_label(name): format_labels(column.tolist()) for name, column in frame.items()}
    return pd.DataFrame(columns)


def format_summary_text(summary: Summary | None) -> str:
    if summary is None:
        return "Choice(...)"
    columns = []
    for frame, justify in [(summary.labels, str.ljust), (summary.numbers, str.rjust)]:
        for name, column in frame.items():
            cells = [str(name), *column]
            width = max(map(len, cells))
            columns.append([justify(cell, width) for cell in cells])
    lines = ["  ".join(cells) for cells in zip(*columns, strict=True)]
    return "\n".join([*lines, summary.note] if summary.note else lines)


def format_summary_html(summary: Summary | None) -> str | None:
    if summary is None:
        return None
    frame = pd.concat([summary.labels, summary.numbers], axis=1)
    html = escape_mathjax(frame.to_html(index=False, border=0, classes=MATHJAX_IGNORE_CLASSES))
    return f"{html}<p>{summary.note}</p>" if summary.note else html


def escape_mathjax(html: str) -> str:
    """Wrap each dollar sign in an element, for versions of MathJax that ignore `MATHJAX_IGNORE_CLASSES`."""
    return html.replace("$", "<span>$</span>")


class _PrintableSet(frozenset[object]):
    """A set whose `repr` has no type name, and an order that does not depend on the hash seed."""

    def __repr__(self) -> str:
        numbers = sorted(item for item in self if isinstance(item, (int, float)))
        texts = sorted(repr(make_sets_printable(item)) for item in self.difference(numbers))
        return "{" + ", ".join([*map(format_value, numbers), *texts]) + "}" if self else "∅"


def make_sets_printable(value: object) -> object:
    """Return `value` with a `_PrintableSet` in place of each set or frozenset in it."""
    leaves = iterate_leaves(value)
    sets = {path: leaf for path, leaf in leaves if type(leaf) is set or type(leaf) is frozenset}
    if not sets:
        return value
    return map_leaves(lambda path, leaf: _PrintableSet(sets[path]) if path in sets else leaf, value)


def format_value(value: object, digits: int = 6) -> str:
    """Format `value` on one line: a float without rounding error, and a function by its name."""
    if isinstance(value, (float, np.floating)):
        return f"{round(float(value), 12) if abs(value) > 1e-17 else value:.{digits}g}"
    name = getattr(value, "__name__", None) if callable(value) else None
    return (name or str(make_sets_printable(value))).replace("\n", " ")


def format_label(value: object) -> str:
    return shorten_labels([format_value(value)])[0]


def format_labels(values: Collection[object], max_length: int = _MAX_LABEL_LENGTH) -> list[str]:
    """Format `values` with enough digits to distinguish floats, and with quotes to distinguish "1" from 1."""
    floats = {round(float(value), 12) for value in values if isinstance(value, (float, np.floating))}

    def distinguishes_floats(digits: int) -> bool:
        return len({format_value(number, digits) for number in floats}) == len(floats)

    digits = next(filter(distinguishes_floats, range(6, 15)), 6)
    is_mixed = len({isinstance(value, str) for value in values}) > 1
    labels = []
    for value in values:
        needs_quotes = isinstance(value, str) and (is_mixed or not value.strip())
        labels.append(format_value(repr(value) if needs_quotes else value, digits))
    return shorten_labels(labels, max_length)


def shorten_labels(labels: Sequence[str], max_length: int = _MAX_LABEL_LENGTH) -> list[str]:
    """Truncate long labels or, if the results would collide, elide the words that are not distinctive."""
    short_labels = [label if len(label) <= max_length else label[: max_length - 1] + "…" for label in labels]
    if len({*short_labels}) == len({*labels}):
        return short_labels
    word_lists = [re.findall(r"\S{1,20}\s*|$", label) for label in labels]
    # A trie of the labels' words, in which each node is the hash of a prefix.
    prefixes = [
        [*accumulate(words, lambda prefix, word: hash((prefix, word)), initial=0)] for words in word_lists
    ]
    children: dict[int, set[int]] = defaultdict(set)
    for parent, child in chain(*map(pairwise, prefixes)):
        children[parent].add(child)

    def elide_shared_words(words: list[str], nodes: list[int]) -> str:
        is_kept = [index < 2 or len(children[node]) > 1 for index, node in enumerate(nodes)]
        # A dict's key is kept with its value.
        parts = [
            word if not word or is_kept[index] or (is_kept[index + 1] and word.endswith(": ")) else "… "
            for index, word in enumerate(words)
        ]
        return re.sub("(… )+", "… ", "".join(parts)).strip()

    return [
        label if len(label) <= max_length else elide_shared_words(words, nodes)
        for label, words, nodes in zip(labels, word_lists, prefixes, strict=True)
    ]
