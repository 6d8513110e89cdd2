"""Time referent prediction and word learning against R's XSLmodels and a plain NumPy version.

    GRICEAN_DATA=path/to/data python benchmarks/word_learning.py

Prints a Markdown table, after checking that the answers agree. R's times were measured separately, with
R 4.2.2 on a two-core machine. The rows on human conditions need GRICEAN_DATA.
"""

import itertools
import os
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from gricean.models import predict_referent, predict_referents
from gricean.models import word_learning as wl
from numpy.testing import assert_allclose
from numpy.typing import ArrayLike


class Timing(NamedTuple):
    description: str
    gricean_seconds: float
    numpy: float | None
    r: float | None
    limit: float
    other_targets_met: bool = True


def normalize(weights: np.ndarray, axis: int) -> np.ndarray:
    total = weights.sum(axis=axis, keepdims=True)
    return weights / np.where(total > 0, total, 1)


def predict_with_numpy(matrix: np.ndarray, word: int, objects: Sequence[int], pragmatic: bool) -> np.ndarray:
    """Takes indices only, has no validation, and does not use log space."""
    prior = np.full(len(objects), 1 / len(objects))
    if pragmatic:
        literal = normalize(np.maximum(matrix[:, objects], 0) * prior, 1)
        row = normalize(literal**3, 0)[word] * prior
    else:
        row = np.maximum(matrix[word, objects], 0) * prior
    return row / row.sum() if row.any() else prior


def compute_decay_sse_with_numpy(
    conditions: Iterable[wl.Condition], alpha: float, delta: float, ch_dec: float
) -> float:
    errors, weights = [], []
    for condition in conditions:
        together, apart = condition.training.counts
        matrix = normalize(delta**together * alpha**apart, 0) ** ch_dec
        _, trials, targets = condition.items
        performance = normalize(matrix[trials.words[:, None], trials.candidates], 1)[
            np.arange(len(targets)), targets
        ]
        errors.append(((performance - condition.accuracy) ** 2).sum())
        weights.append(condition.participants)
    return float(np.average(errors, weights=weights))


def score_lexicon_with_numpy(
    lexicon: np.ndarray, heard: np.ndarray, seen: np.ndarray, intentions: np.ndarray
) -> float:
    """At alpha = gamma = 1 and kappa = 0.5, for trials of one size. `intentions` has a row for each."""
    background = normalize(np.where(lexicon.any(axis=1), 0.5, 1.0), 0)
    naming = np.where(lexicon.any(axis=0), normalize(lexicon * 1.0, 0), background[:, None])
    referential_likelihood = (
        (naming[heard[:, :, None], seen[:, None, :]] @ intentions.T).prod(axis=1).sum(axis=1)
    )
    return (
        np.log((background[heard].prod(axis=1) + referential_likelihood) / (len(intentions) + 1)).sum()
        - lexicon.sum()
    )


def learn_fgt_with_numpy(training: wl.Training, sweeps: int, warmup: int) -> np.ndarray:
    """One chain that proposes to flip each link in turn, and averages its conditional probability."""
    heard, seen, random = np.array(training.heard), np.array(training.seen), np.random.default_rng(0)
    intentions = normalize(np.array(list(itertools.product([0.0, 1.0], repeat=seen.shape[1])))[1:], 1)
    lexicon = np.zeros((len(training.words), len(training.objects)), dtype=bool)
    total, current = np.zeros(lexicon.shape), score_lexicon_with_numpy(lexicon, heard, seen, intentions)
    for sweep, link in itertools.product(range(warmup + sweeps), np.ndindex(lexicon.shape)):
        lexicon[link] ^= True
        score_difference = score_lexicon_with_numpy(lexicon, heard, seen, intentions) - current
        total[link] += (sweep >= warmup) / (
            1 + np.exp(-score_difference if lexicon[link] else score_difference)
        )
        if -random.exponential() < score_difference:
            current += score_difference
        else:
            lexicon[link] ^= True
    return total / sweeps


def time_call[T](call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def time_warm_calls(
    call_gricean: Callable[[], ArrayLike], call_numpy: Callable[[], ArrayLike], number: int = 1
) -> tuple[float, float]:
    """The median times of two calls that give the same answer."""
    assert_allclose(call_gricean(), call_numpy(), rtol=1e-9)
    first, second = (
        float(np.median(timeit.repeat(f, number=number, repeat=9))) / number
        for f in (call_gricean, call_numpy)
    )
    return first, second


def create_labelled_matrix(matrix: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(
        matrix, [f"w{i}" for i in range(len(matrix))], [f"o{j}" for j in range(matrix.shape[1])]
    )


def time_single_trial(size: int, objects: list[int], pragmatic: bool, number: int) -> tuple[float, float]:
    matrix = np.random.default_rng(0).random((size, size))
    table, names = create_labelled_matrix(matrix), [f"o{j}" for j in objects]
    return time_warm_calls(
        lambda: predict_referent(table, "w2", names, pragmatic=pragmatic),
        lambda: predict_with_numpy(matrix, 2, objects, pragmatic),
        number,
    )


def measure_memory_ratio(size: int) -> float:
    """NumPy's peak plus XLA's working memory for a pragmatic trial with all candidates, in matrices."""
    matrix = np.random.default_rng(0).random((size, size))

    def predict(matrix: np.ndarray | jax.Array) -> ArrayLike:
        return predict_referent(matrix, 2, range(size), pragmatic=True)

    predict(matrix)
    tracemalloc.start()
    predict(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    compiled = jax.jit(predict).lower(matrix).compile().memory_analysis()
    return (peak + compiled.argument_size_in_bytes + compiled.temp_size_in_bytes) / matrix.nbytes


def time_predictions() -> Iterator[Timing]:
    for pragmatic, mode, r in [(False, "literal", 1e-4), (True, "pragmatic", 3e-4)]:
        times = time_single_trial(18, [0, 2, 7, 11], pragmatic, number=500)
        yield Timing(f"One warm call, 18 × 18 DataFrame, four candidates, {mode}", *times, r, r / 2)

    times, half, full = (
        time_single_trial(1000, list(range(1000)), True, number=2),
        measure_memory_ratio(500),
        measure_memory_ratio(1000),
    )
    description = (
        f"1000 × 1000, all candidates, pragmatic; memory {full:.1f} matrices ({half:.1f} at 500 × 500)"
    )
    yield Timing(description, *times, 0.2, 0.2 / 4, other_targets_met=full < 1.5 * half)

    random = np.random.default_rng(0)
    matrix, words = random.random((18, 18)), random.integers(0, 18, 10_000).tolist()
    objects = [random.permutation(18)[:4].tolist() for _ in words]
    table, chosen = pd.DataFrame(matrix), np.array([row[0] for row in objects])
    times = time_warm_calls(
        lambda: np.asarray(predict_referents(table, words, objects, pragmatic=True).prob(chosen)),
        lambda: [
            predict_with_numpy(matrix, word, row, True)[0] for word, row in zip(words, objects, strict=True)
        ],
    )
    yield Timing("10,000 pragmatic trials, warm", *times, 3.0, 3.0 / 50)


def time_learners(data_directory: Path) -> Iterator[Timing]:
    conditions = wl.read_conditions(data_directory)

    def decay() -> float:
        return wl.run(wl.BayesianDecay(0.7, 1.2, 0.5), conditions).sse

    jax.clear_caches()
    yield Timing("Bayesian decay over 53 conditions, first call", time_call(decay)[1], None, 0.3, 3.0)
    times = time_warm_calls(
        decay, lambda: compute_decay_sse_with_numpy(conditions.values(), 0.7, 1.2, 0.5), number=10
    )
    yield Timing("Bayesian decay over 53 conditions, warm", *times, 0.3, 0.3 / 10)

    jax.clear_caches()
    training = conditions["orig_4x4"].training
    runs = [
        time_call(lambda seed=seed: wl.FGT2009(1, seed=seed, progress=False).learn(training))
        for seed in range(5)
    ]
    spread = np.ptp([matrix for matrix, _ in runs], axis=0).max()
    # About as many sweeps as our 32 chains keep in total.
    plain, numpy_time = time_call(lambda: learn_fgt_with_numpy(training, sweeps=1500, warmup=50))
    assert_allclose(runs[0][0], plain, rtol=0, atol=0.05)
    description = (
        f"Frank et al. on orig_4x4, with compile; five seeds within {spread:.3f} (R: 0.2, target: 0.05)"
    )
    yield Timing(description, runs[0][1], numpy_time, 15.0, 15.0 / 2, other_targets_met=spread <= 0.05)
    for name, depth, variant in [("207", 0, "literal"), ("orig_4x4", 1, "RSA")]:
        jax.clear_caches()
        learner = wl.FGT2009(1, rsa_depth=depth, progress=False)
        _, seconds = time_call(partial(learner.learn, conditions[name]))
        yield Timing(f"Frank et al., {variant}, on {name}, with compile", seconds, None, None, 60.0)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def main() -> None:
    data = os.environ.get("GRICEAN_DATA")
    print("| Work | Gricean | R | Speed against R | NumPy | Speed against NumPy | Target | Met |")
    print("| --- " * 8 + "|")
    for timing in itertools.chain(
        time_predictions(), time_learners(Path(data) / "word_learning") if data else []
    ):
        r, plain = (
            ["", ""] if x is None else [format_seconds(x), f"{x / timing.gricean_seconds:.3g}×"]
            for x in (timing.r, timing.numpy)
        )
        met = "yes" if timing.gricean_seconds <= timing.limit and timing.other_targets_met else "no"
        cells = [
            timing.description,
            format_seconds(timing.gricean_seconds),
            *r,
            *plain,
            format_seconds(timing.limit),
            met,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    if not data:
        print("\nSet GRICEAN_DATA to time the learners on the human conditions too.")


if __name__ == "__main__":
    main()
