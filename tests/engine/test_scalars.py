"""An array site's values under sequential enumeration, against the same values in a list."""

import copy
import json
import math
import pickle
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from gricean.inference import Choice, infer
from numpyro import sample


def accumulate_in_place(x):
    count = x > 0
    count += x > 1
    return count, x > 0


USES = {
    "label": lambda x: f"{(x, x > 1, [x / 2], {-x: abs(x)}, round(x / 3, 1))} {x:03d} {x > 1}",
    "numpy's own label": lambda x: f"{(np.sqrt(4.0), np.float32(1) / 3)}",
    "count": lambda x: (x > 0) + (x > 1) - (x > 2) + sum([x > 0, x > 0]),
    "in place": accumulate_in_place,
    "logic": lambda x: ((x > 0) & (x < 3), (x > 0) | False, True ^ (x > 0), not x > 1),
    "fraction": lambda x: 2**-x,
    "huge": lambda x: (x * 2**62 * 4, 10 ** (x * 10), x << 70),
    "mask": lambda x: tuple(np.arange(2)[np.array([x > 0, x > 1])].tolist()),
    "jax": lambda x: float(jnp.where(x > 1, jnp.square(x / 2), jnp.arange(4)[x]) + x * jnp.ones(())),
    "jax mask": lambda x: tuple((~jnp.array([x > 0, x > 1])).tolist()),
    "index": lambda x: (
        "ab"[x > 1],
        {True: "yes", False: "no"}[x > 1],
        "ha" * x,
        (x > 1) * "ha",
        (*range(x),),
    ),
    "set": lambda x: sorted({x, x > 1, x / 2})[-1],
    "rational": lambda x: Fraction(1, 2) * x + x * Fraction(1, 3),
    "copies": lambda x: repr(pickle.loads(pickle.dumps(copy.deepcopy((x, x > 1, x / 2))))),
    "json": lambda x: json.dumps([x, x > 1]),
    "math": lambda x: (math.floor(x / 2), math.exp(x > 1), divmod(x, 2), max(x, 1.5), x == "a"),
}


def evaluate_sequentially(use, values):
    """Return the values of `use(x)`. The call to `bool` forces sequential enumeration."""
    return infer(lambda: (bool(x := sample("x", Choice(values))), use(x)))().marginal(1).values


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_sequential_values_compute_and_format_like_python_numbers(use, dtype):
    expected = dict.fromkeys(map(USES[use], range(4)))
    assert repr(evaluate_sequentially(USES[use], np.arange(4, dtype=dtype))) == repr([*expected])
    assert evaluate_sequentially(USES[use], np.arange(4, dtype=dtype)) == [*expected]


def test_inversion_and_division_by_zero_follow_jax():
    assert evaluate_sequentially(lambda x: (~(x > 0), 1 / x, x.astype(float)), np.arange(2)) == [
        (True, np.inf, 0),
        (False, 1, 1),
    ]


def test_table_rows_format_like_python_numbers():
    @infer
    def model():
        x, y = row = sample("pair", Choice(np.array([[0, 1], [2, 3]], np.int8)))
        return f"{(x, y, row[1] * 100, row.sum())}"

    assert model().values == ["(0, 1, 100, 1)", "(2, 3, 300, 5)"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64, np.float16])
def test_vectorized_values_have_64_bits(dtype):
    values = np.array([3, 99], dtype)
    assert infer(lambda: (sample("x", Choice(values)) - 4) * 1001)().values == [-1001, 95095]
