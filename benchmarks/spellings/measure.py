"""Time the first call of one spelling: `python -m benchmarks.spellings.measure FAMILY SPELLING SIZE`."""

import sys

import numpy as np

from ..process import emit_measurements
from ..timing import initialize_jax, time_call
from . import FAMILIES


def measure_spelling(family_name: str, spelling: str, size: int) -> None:
    initialize_jax()
    family = FAMILIES[family_name]
    answer, seconds = time_call(family.spellings[spelling](size))
    np.testing.assert_allclose(answer, family.compute_expected(size), rtol=1e-9, atol=1e-12)
    emit_measurements(seconds=seconds)


if __name__ == "__main__":
    measure_spelling(sys.argv[1], sys.argv[2], int(sys.argv[3]))
