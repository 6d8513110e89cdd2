"""The wall time of fits, including compilation: `python -m benchmarks.fits [NAME ...]`.

Each runs in a separate process. `word-learning` needs the human data in the directory `GRICEAN_DATA`.
"""

import os
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import arviz as az
import jax
import numpy as np
import pandas as pd
import xarray as xr
from gricean.inference import encode_labels, fit, marginal_likelihood, optimize, predictions
from gricean.models import warm_for_winter as warm
from gricean.models import word_learning as wl
from gricean.models.textbook import reference_game_bda
from numpyro.infer.util import log_density

from . import production
from .process import read_resident_bytes


def time_function[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def describe_convergence(posterior: xr.DataTree) -> str:
    summary = az.summary(posterior, round_to=4)
    r_hat, ess = summary["r_hat"].astype(float).max(), summary["ess_bulk"].astype(float).min()
    return f"R-hat at most {r_hat:.3f}, at least {ess:.0f} effective draws"


def fit_reference_game() -> None:
    posterior, seconds = time_function(fit, reference_game_bda.analysis, progress=False)
    print(
        f"Reference game, 4 × 1,000 draws: {seconds:.1f} s (target 20 s); {describe_convergence(posterior)}"
    )


def fit_warm_for_winter() -> None:
    counts, fits = pd.read_csv(Path(__file__).parents[1] / "data" / "warm_for_winter_counts.csv"), {}
    for variant in reversed(warm.VARIANTS):
        fits[variant], seconds = time_function(
            fit, warm.analysis, counts, variant, draws=300, warmup=150, chains=2, progress=False
        )
        cells = warm.compare_with_people(fits[variant], counts, variant).groupby("task")
        r2 = ", ".join(f"{task} {rows['people'].corr(rows['model']) ** 2:.3f}" for task, rows in cells)
        print(
            f"Warm for winter, {variant}, 2 × 300 draws: {seconds:.0f} s; "
            f"{describe_convergence(fits[variant])}; r²: {r2}"
        )
        evidence, seconds = time_function(marginal_likelihood, warm.analysis, fits[variant], counts, variant)
        print(f"  log evidence {evidence.log_evidence:.2f} ± {evidence.error:.2f}, in {seconds:.0f} s")
    print(az.summary(fits["both"]).to_string(), az.compare(fits).to_string(), sep="\n")


def fit_word_learning() -> None:
    data_directory = Path(os.environ["GRICEAN_DATA"]) / "word_learning"
    estimate, seconds = time_function(
        lambda: optimize(wl.decay_analysis, wl.read_conditions(data_directory), use_priors=False)
    )
    print(
        f"Bayesian decay, 53 conditions: SSE {estimate.deterministic['sse']:.5f} "
        f"in {seconds:.1f} s (target 20 s)"
    )
    trials, training = (
        pd.read_csv(data_directory / f"{name}_benitez_2020.csv") for name in ("choices", "training")
    )
    matrices, fits = {name: wl.Baseline().learn(rows) for name, rows in training.groupby("condition")}, {}
    for name in ("literal", "pragmatic"):
        fits[name], seconds = time_function(
            fit, wl.choice_analysis, trials, matrices, name == "pragmatic", target_accept=0.97, progress=False
        )
        print(
            f"Benitez choices, {name}, 4 × 1,000 draws: {seconds:.0f} s; {describe_convergence(fits[name])}"
        )
    print(az.compare(fits).to_string())


def measure_scaling() -> None:
    values = {
        "cost": 0.1,
        "lapse": 0.05,
        "location": 1.3,
        "scale": 0.3,
        "alpha": np.full(100, 3.0),
    } | production.TRUE_RELIABILITY
    gradient_seconds = []
    for trial_count in (10_000, 100_000):
        arguments = (production.simulate_trials(trial_count),)
        model = encode_labels(production.analysis)
        gradient = jax.jit(jax.grad(lambda x, m=model, a=arguments: log_density(m, a, {}, x)[0]))
        _, compile_seconds = time_function(lambda g=gradient: jax.block_until_ready(g(values)))
        gradient_seconds.append(
            min(timeit.repeat(lambda g=gradient: jax.block_until_ready(g(values)), number=1, repeat=30))
        )
        print(
            f"Production, {trial_count:,} trials: compiles in {compile_seconds:.1f} s (target 15 s); "
            f"gradient {1e3 * gradient_seconds[-1]:.1f} ms"
        )
    print(
        f"Ten times the trials take {gradient_seconds[1] / gradient_seconds[0]:.1f} times as long "
        "(target: at most 10)"
    )


def measure_predictions() -> None:
    trials, rng = production.simulate_trials(30_000, context_count=20), np.random.default_rng(0)
    draws = {name: rng.uniform(0.6, 0.9, 400) for name in [*production.FEATURES, "cost", "location", "scale"]}
    draws |= {"lapse": rng.uniform(0, 0.1, 400), "alpha": rng.lognormal(1.3, 0.3, (400, 100))}
    for seed, call in enumerate(["first", "second"]):
        table, seconds = time_function(predictions, production.analysis, draws, trials, seed=seed)
        print(f"Production, {len(table):,} predictions of 30,000 trials, {call} call: {seconds:.1f} s")


def measure_memory() -> None:
    def read_resident_megabytes() -> float:
        return (read_resident_bytes() or 0) / 1e6

    sizes, trials, is_finished = [], production.simulate_trials(), threading.Event()

    def record_memory() -> None:
        while not is_finished.wait(60):
            sizes.append(round(read_resident_megabytes()))

    threading.Thread(target=record_memory).start()
    posterior, seconds = time_function(
        fit, production.analysis, trials, leave_out=trials["participant"], progress=False
    )
    is_finished.set()
    print(
        f"Production, 4 × 1,000 draws: {seconds:.0f} s; {describe_convergence(posterior)}; "
        f"MB each minute: {sizes}"
    )
    sizes = [
        fit(reference_game_bda.analysis, seed=seed, progress=False) and round(read_resident_megabytes())
        for seed in range(12)
    ]
    print(f"MB after each of 12 further fits of the reference game: {sizes}")


BENCHMARKS = {
    "reference-game": fit_reference_game,
    "warm-for-winter": fit_warm_for_winter,
    "word-learning": fit_word_learning,
    "scale": measure_scaling,
    "predictions": measure_predictions,
    "memory": measure_memory,
}

if __name__ == "__main__":
    if unknown := [name for name in sys.argv[1:] if name not in BENCHMARKS]:
        sys.exit(f"Unknown benchmark {unknown[0]!r}. Choose from {', '.join(BENCHMARKS)}.")
    if len(sys.argv) == 2:
        BENCHMARKS[sys.argv[1]]()
    else:
        for name in sys.argv[1:] or [
            x for x in BENCHMARKS if x != "word-learning" or "GRICEAN_DATA" in os.environ
        ]:
            subprocess.run([sys.executable, "-m", "benchmarks.fits", name], check=True)
