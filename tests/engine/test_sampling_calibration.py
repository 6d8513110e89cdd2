"""On random programs, both sampling methods converge to the enumerator's result, within their error.

For a larger study, run `python tests/engine/test_sampling_calibration.py METHOD SAMPLES PROGRAMS SEEDS`.
"""

import functools
import random
import sys
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require
from numpyro import factor, sample

pytestmark = pytest.mark.slow

STEP_COUNT = 7


class Step(NamedTuple):
    """One site of a program. The state before it selects its weights, and may skip it."""

    is_array: bool
    weights: list[list[float]]
    skipping_state: int
    log_factors: list[float]
    rejected_pair: tuple[int, int]


def create_program(seed):
    """Return a function with thousands of executions, whose sites and option counts vary between them."""
    generator = random.Random(seed)

    def create_step():
        counts = [generator.choice([2, 3, 3, 4, 10] if generator.random() < 0.2 else [3]) for _ in range(3)]
        return Step(
            generator.random() < 0.3,
            [[generator.uniform(0.3, 1) ** 2 for _ in range(count)] for count in counts],
            generator.randrange(12),
            [generator.gauss(0, 0.4) for _ in range(3)],
            (generator.randrange(9), generator.randrange(3)),
        )

    steps, result_index = [create_step() for _ in range(STEP_COUNT)], generator.randrange(STEP_COUNT)

    def run_program():
        states = [0]
        for index, step in enumerate(steps):
            state, option = states[-1], 0
            weights = step.weights[state]
            if state != step.skipping_state:
                normalized = np.divide(weights, sum(weights))
                prior = (
                    dist.Categorical(normalized) if step.is_array else Choice(range(len(weights)), weights)
                )
                option = int(sample(f"option {index}", prior))
            require((state, option) != step.rejected_pair)
            factor(f"factor {index}", step.log_factors[option % 3])
            states.append((state + option) % 3)
        return states[result_index + 1]

    return run_program


@functools.cache
def compute_exact_probs(program_index):
    return infer(create_program(program_index))().prob(np.arange(3))


def measure_errors(method, sample_count, program_count, seed_count):
    """Return a row for each run that did not raise: its largest deviation, and its reported error."""
    rows = []
    for program_index in range(program_count):
        program = create_program(program_index)
        expected = compute_exact_probs(program_index)
        for seed in range(program_index * seed_count, (program_index + 1) * seed_count):
            try:
                result = infer(program, samples=sample_count, method=method, seed=seed)()
            except ModelError:
                continue
            rows.append([abs(result.prob(np.arange(3)) - expected).max(), result.error])
    return np.array(rows).T


@pytest.mark.parametrize(
    ("method", "sample_count", "seed_count"), [("importance", 500, 8), ("mcmc", 4000, 1)]
)
def test_twice_the_error_covers_the_exact_result(method, sample_count, seed_count):
    deviations, errors = measure_errors(method, sample_count, 3, seed_count)
    assert len(errors) >= 0.9 * 3 * seed_count  # A run with degenerate weights raises.
    assert (deviations <= 2 * errors).mean() >= 0.9
    assert errors.mean() < 2 * np.sqrt(np.mean(deviations**2))


def test_importance_sampling_converges():
    deviations = [measure_errors("importance", count, 1, 3)[0].mean() for count in (200, 5000)]
    assert deviations[1] < deviations[0] / 5


if __name__ == "__main__":
    deviations, errors = measure_errors(sys.argv[1], *map(int, sys.argv[2:]))
    print(f"{len(errors)} runs; twice the error covers all values in {(deviations <= 2 * errors).mean():.1%}")
    print(
        f"mean error {errors.mean():.4f}; RMS of the largest deviation {np.sqrt(np.mean(deviations**2)):.4f}"
    )
