"""Continuous choices, compared with grids and with WebPPL's MCMC. Run `python -m benchmarks.continuous`.

Each row is a fresh process, and excludes imports and WebPPL's start-up. `--quick` times only direct calls of
the six continuous comparison-class conditions.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np
import numpyro.distributions as dist
import pandas  # noqa: F401  # `predict` imports it, which must not be timed.
from gricean.inference import Choice, infer, require
from gricean.inference.options import Tuning, get_tuning, use_tuning
from gricean.models import comparison_class
from numpyro import factor, sample

from .launch import get_unavailable_reason
from .process import ProcessResult, ResourceLimits, emit_measurements, run_module, run_webppl
from .report import format_number, format_seconds, format_table
from .timing import initialize_jax, time_call, time_repeated_calls
from .workload import WEBPPL

ALPHA = 5.0
CONTINUOUS, WITHOUT_TABLES = "continuous", "continuous, without tables"
GRID_BINS = {f"{6 * bin_count} heights": bin_count for bin_count in (3, 10, 20, 40, 70)}
LIMITS = ResourceLimits(timeout=600)
MCMC_TOLERANCE = 0.005
"""The root-mean-square error over `MCMC_RUN_COUNT` runs that MCMC must reach."""
MCMC_RUN_COUNT = 10


@infer
def literal_listener(utterance: str, theta: jax.Array | float) -> jax.Array:
    height = cast(jax.Array, sample("height", dist.Normal(0, 1)))
    require(utterance == "silence" or height > theta)
    return height


@infer
def speaker(height: object, theta: object) -> object:
    utterance = sample("utterance", Choice(["tall", "silence"]))
    factor("informative", ALPHA * literal_listener(utterance, theta).log_prob(height))
    return utterance


@infer
def pragmatic_listener(utterance: str) -> object:
    height, theta = sample("height", dist.Normal(0, 1)), sample("theta", dist.Uniform(-3, 3))
    sample("heard", speaker(height, theta), obs=utterance)
    return height


class SmallModel(NamedTuple):
    compute_mean: Callable[[], jax.Array]
    webppl_body: str


# WebPPL cannot evaluate a listener's density, so its speaker is in closed form.
SMALL_MODELS = {
    "one site": SmallModel(
        lambda: literal_listener("tall", 1.0).mean,
        "var height = gaussian(0, 1); condition(height > 1); return height;",
    ),
    "two sites": SmallModel(
        lambda: pragmatic_listener("tall").mean,
        "var height = gaussian(0, 1); var theta = uniform(-3, 3); condition(height > theta);"
        "factor(-Math.log(1 + Math.pow(computeUpperTail(theta), alpha))); return height;",
    ),
}
# `computeUpperTail` is the normal survival function, by formula 7.1.26 of Abramowitz and Stegun (1964).
MCMC_PROGRAM = """
var computeUpperTail = function(x) {
  var t = 1 / (1 + 0.3275911 * Math.abs(x) / Math.SQRT2);
  var higherTerms = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
  var series = t * (0.254829592 + t * (-0.284496736 + t * higherTerms));
  var tail = series * Math.exp(-x * x / 2) / 2;
  return x > 0 ? tail : 1 - tail;
};
var estimateMean = function(samples) {
  return expectation(Infer({method: 'MCMC', samples: samples, burn: 100}, function() { MODEL_BODY }));
};
util.seedRNG(1);
var runs = repeat(runCount, function() { return timeCall(estimateMean, sampleCount); });
emitMeasurements({means: _.map(runs, 'value'), seconds: _.map(runs, 'seconds')});
"""


def measure_conditions(case_name: str, includes_jit: bool) -> None:
    """Emit the answer and the durations of the six conditions, on the grid that `case_name` names, if any."""
    grid = comparison_class.height_grid(GRID_BINS[case_name]) if case_name in GRID_BINS else None
    subordinates = np.repeat([*comparison_class.CATEGORIES.values()], 2, 0)
    rows = {"utterance": comparison_class.ADJECTIVES * 3, "subordinate": subordinates}

    def predict_conditions(alpha: float) -> np.ndarray:
        table = comparison_class.predict(alpha, grid=grid, continuous=grid is None)
        return table[["p_superordinate", "expected_height"]].to_numpy()

    @jax.jit
    def run_compiled(alpha: float) -> tuple[jax.Array, jax.Array]:
        heard = comparison_class.pragmatic_listener.over(
            rows, alpha=alpha, grid=grid, continuous=grid is None
        )
        return heard.marginal("comparison_class").prob("superordinate"), heard.marginal("height").mean

    answer, first_seconds = time_call(predict_conditions, ALPHA)
    warm_seconds = min(time_repeated_calls(predict_conditions, ALPHA))
    emit_measurements(answer=answer, first_seconds=first_seconds, warm_seconds=warm_seconds)
    if includes_jit:
        _, first_jit_seconds = time_call(run_compiled, ALPHA)
        jit_seconds = min(time_repeated_calls(run_compiled, ALPHA))
        emit_measurements(compile_seconds=first_jit_seconds - jit_seconds, jit_seconds=jit_seconds)


def measure_case(case_name: str, includes_jit: bool) -> None:
    initialize_jax()
    if case_name in SMALL_MODELS:
        answer, first_seconds = time_call(SMALL_MODELS[case_name].compute_mean)
        emit_measurements(answer=answer, first_seconds=first_seconds)
        return
    with use_tuning(Tuning(min_tabulated_integrals=2**40) if case_name == WITHOUT_TABLES else get_tuning()):
        measure_conditions(case_name, includes_jit)


def read_measurements(process: ProcessResult) -> dict[str, np.ndarray]:
    if process.failure:
        raise RuntimeError(f"The benchmark process {process.failure}")
    return {name: np.array(value, float) for name, value in process.measurements.items()}


def launch_case(case_name: str, includes_jit: bool = False) -> dict[str, np.ndarray]:
    arguments = ["--case", case_name, *([] if includes_jit else ["--quick"])]
    return read_measurements(run_module("benchmarks.continuous", *arguments, limits=LIMITS))


def time_mcmc(webppl_body: str, expected_mean: np.ndarray) -> tuple[int, float]:
    """Return the sample count that reaches `MCMC_TOLERANCE`, within a factor of 2, and its minimum time."""
    for sample_count in [4000 * 2**exponent for exponent in range(10)]:
        variables = {"alpha": ALPHA, "runCount": MCMC_RUN_COUNT, "sampleCount": sample_count}
        runs = read_measurements(
            run_webppl(MCMC_PROGRAM.replace("MODEL_BODY", webppl_body), variables, LIMITS)
        )
        if np.sqrt(np.mean((runs["means"] - expected_mean) ** 2)) < MCMC_TOLERANCE:
            return sample_count, runs["seconds"].min()
    raise RuntimeError(f"MCMC did not reach an error of {MCMC_TOLERANCE}.")


def report_conditions(is_quick: bool) -> None:
    results = {
        case_name: launch_case(case_name, includes_jit=not is_quick and case_name != WITHOUT_TABLES)
        for case_name in [CONTINUOUS, WITHOUT_TABLES, *([] if is_quick else GRID_BINS)]
    }
    titles = {"first_seconds": "First answer", "warm_seconds": "Warm call"}
    titles |= {} if is_quick else {"compile_seconds": "Compile", "jit_seconds": "Warm `jit`"}
    baseline, rows = results[CONTINUOUS], []
    for case_name, result in results.items():
        durations = [format_seconds(float(result[name])) if name in result else "" for name in titles]
        ratio = format_number(float(result["first_seconds"] / baseline["first_seconds"]))
        rows.append([case_name, *durations, ratio, f"{abs(result['answer'] - baseline['answer']).max():.2g}"])
    print(format_table(["Six conditions", *titles.values(), "First answer, relative", "Difference"], rows))


def report_small_models() -> None:
    rows, unavailable_reason = [], get_unavailable_reason(WEBPPL)
    for case_name, model in SMALL_MODELS.items():
        result = launch_case(case_name)
        seconds, comparison = float(result["first_seconds"]), unavailable_reason
        if comparison is None:
            sample_count, mcmc_seconds = time_mcmc(model.webppl_body, result["answer"])
            ratio = format_number(mcmc_seconds / seconds)
            comparison = f"{format_seconds(mcmc_seconds)} ({ratio}×) for {sample_count:,} samples"
        rows.append([case_name, format_seconds(seconds), comparison])
    print("\n" + format_table(["Model", "First answer", "WebPPL's MCMC"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="omit jit, the grids and WebPPL")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        measure_case(arguments.case, includes_jit=not arguments.quick)
        return
    report_conditions(arguments.quick)
    if not arguments.quick:
        report_small_models()


if __name__ == "__main__":
    main()
