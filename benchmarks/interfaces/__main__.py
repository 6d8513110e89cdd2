"""Time each feature through each interface: `python -m benchmarks.interfaces [FEATURE ...]`.

Each row is a fresh process. A cell has the first call, including compilation, and then a warm call.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from gricean.inference import FitWarning, ModelError, fit
from gricean.inference.fitting.density import Density

from ..process import ResourceLimits, emit_measurements, run_module
from ..report import format_row, format_seconds
from ..timing import initialize_jax, time_call, time_repeated_calls
from . import formula
from .features import FEATURES, Example

SIZES = {name: sizes for name, (_, sizes) in FEATURES.items()} | {"formula": formula.SIZES}
COLUMNS = ["Direct", "`over`", "`jit`", "Gradient", "By hand: gradient", "`fit`", "By hand: `fit`"]
FIT_OPTIONS = {"draws": 100, "warmup": 100, "chains": 1, "progress": False}
ALPHA = 1.3

type Interfaces = Iterator[tuple[str, Callable[[float], object]]]


def iterate_model_interfaces(example: Example) -> Interfaces:
    rows = {"stimulus": pd.Series(example.stimuli)}

    def compute_prob(alpha: float) -> jax.Array:
        return example.agent(example.stimuli[0], alpha).prob(True)

    def analysis() -> None:
        agents = example.agent.over(rows, alpha=numpyro.sample("alpha", dist.Uniform(0, 2)))
        numpyro.sample("response", agents, obs=np.arange(len(example.stimuli)) % 2 == 0)

    yield "Direct", compute_prob
    yield "`over`", lambda alpha: example.agent.over(rows, alpha=alpha).probs
    yield "`jit`", jax.jit(compute_prob)
    yield "Gradient", jax.jit(jax.value_and_grad(compute_prob))
    yield "By hand: gradient", jax.jit(jax.value_and_grad(example.compute_jax_prob))
    yield "`fit`", lambda alpha: fit(analysis, **FIT_OPTIONS)
    np.testing.assert_allclose(compute_prob(ALPHA), example.compute_jax_prob(ALPHA), atol=example.tolerance)


def iterate_formula_interfaces(row_count: int) -> Interfaces:
    trials = formula.simulate_trials(row_count)

    def compute_energy(analysis: Callable[[pd.DataFrame], None], coordinate: float) -> jax.Array:
        with jax.ensure_compile_time_eval():
            density = Density(analysis, (trials,), {})
        return density.compute_terms(coordinate * np.linspace(-1, 1, density.size)).energy

    yield "Direct", lambda _: numpyro.handlers.seed(formula.analyze_with_formula, 0)(trials)
    yield "Gradient", jax.jit(jax.value_and_grad(partial(compute_energy, formula.analyze_with_formula)))
    yield "By hand: gradient", jax.jit(jax.value_and_grad(partial(compute_energy, formula.analyze_by_hand)))
    yield "`fit`", lambda _: fit(formula.analyze_with_formula, trials, **FIT_OPTIONS)
    yield "By hand: `fit`", lambda _: fit(formula.analyze_by_hand, trials, **FIT_OPTIONS)


def measure_feature(name: str, size: int) -> None:
    """Emit a cell for each interface."""
    initialize_jax()
    warnings.simplefilter("ignore", FitWarning)
    is_formula = name == "formula"
    interfaces = (
        iterate_formula_interfaces(size) if is_formula else iterate_model_interfaces(FEATURES[name][0](size))
    )
    for column, function in interfaces:
        try:
            first_seconds = time_call(function, ALPHA)[1]
        except ModelError:
            emit_measurements(**{column: "refused"})
            continue
        is_slow = first_seconds > 1 and not isinstance(function, jax.stages.Wrapped)
        durations = (
            [time_call(function, 0.99 * ALPHA)[1]] if is_slow else time_repeated_calls(function, ALPHA)
        )
        emit_measurements(**{column: f"{format_seconds(first_seconds)}, {format_seconds(min(durations))}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--size", type=int, help="Measure one feature at this size, in this process.")
    options = parser.parse_args()
    if options.size:
        return measure_feature(options.features[0], options.size)
    print(format_row(["Feature", "Size", *COLUMNS]), format_row(["---"] * (len(COLUMNS) + 2)), sep="\n")
    for name in options.features:
        for size in SIZES[name]:
            process = run_module("benchmarks.interfaces", name, f"--size={size}", limits=ResourceLimits(180))
            cells = [str(process.measurements.get(column, "")) for column in COLUMNS]
            print(format_row([name, f"{size:,}", *cells]), process.failure or "", flush=True)


if __name__ == "__main__":
    main()
