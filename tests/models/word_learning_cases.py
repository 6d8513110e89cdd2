"""Conversion of the word-learning reference cases, whose numbers are positions from 1, to our arguments."""

import numpy as np
import pandas as pd
import pytest


def make_params(cases):
    return [pytest.param(case, id=case["id"]) for case in cases]


def make_matrix(entry):
    values = np.array(entry["values"], dtype=float)
    return values if entry["words"] is None else pd.DataFrame(values, entry["words"], entry["objects"])


def convert_arguments(entry, word, objects):
    """Return the matrix, word and objects of a call. A position becomes a label or an index from 0."""
    m = make_matrix(entry)

    def is_label(item):
        return isinstance(item, str | list)

    def get_label(item, labels):
        return labels[item - 1] if isinstance(item, int) else item

    if entry["words"] and any(map(is_label, [word, *objects])):
        return m, get_label(word, entry["words"]), [get_label(item, entry["objects"]) for item in objects]
    word, *objects = (item if is_label(item) else item - 1 for item in [word, *objects])
    return np.asarray(m), word, objects
