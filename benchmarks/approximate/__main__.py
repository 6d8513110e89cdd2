"""Compare the time to reach a given error with that of WebPPL's best method.

Each method runs with several seeds at doubling budgets. The first budget whose root-mean-square error is
within the target, or else the last one, is scaled to the target on the assumption that the squared error is
inversely proportional to the time. Times exclude the start-up of both tools.
"""

import argparse
import json
import statistics
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

import numpy as np

from ..process import ProcessResult, ResourceLimits, run_module, run_webppl
from .problem import Problem

TUNING_MODELS = ["rational_rules", "tug_of_war", "function_induction", "marbles"]
HELD_OUT_MODELS = ["infinite_mixture", "sentence_completion"]
LIMITS = ResourceLimits(timeout=25)


class BudgetResult(TypedDict):
    seconds: float
    estimates: list[list[float] | None]


class Timing(NamedTuple):
    seconds: float
    description: str


def compute_time_to_target(process: ProcessResult, reference: np.ndarray, target_error: float) -> Timing:
    timing, previous_seconds = Timing(np.inf, process.failure or "no answer"), np.inf
    for budget, result in cast("dict[str, BudgetResult]", process.measurements).items():
        seconds, estimates = result["seconds"], result["estimates"]
        if None not in estimates:
            error = float(np.sqrt(np.mean((np.array(estimates, float) - reference) ** 2)))
            # A smaller budget that missed the target bounds the time from below.
            scaled_seconds = max(seconds * (error / target_error) ** 2, min(previous_seconds, seconds))
            timing = Timing(scaled_seconds, f"error {error:.2g} in {seconds:.3g} s at a budget of {budget}")
            if error <= target_error:
                break
        previous_seconds = seconds
    return timing


def measure_problem(name: str, settings: dict[str, float]) -> dict[str, Timing]:
    """Return the timing of Gricean's method, followed by those of WebPPL's."""
    problem: Problem = import_module(f"{__package__}.{name}").PROBLEM
    processes = {
        f"Gricean {problem.method}": run_module(
            f"{__package__}.measure", name, json.dumps(settings), limits=LIMITS
        )
    }
    source = "\n".join(
        Path(__file__).with_name(f"{stem}.wppl").read_text("utf-8") for stem in (name, "measure")
    )
    for method in problem.webppl_methods:
        variables = {"inputs": problem.inputs, "settings": settings | {"method": method}}
        processes[f"WebPPL {method}"] = run_webppl(source, variables, LIMITS)
    reference = problem.compute_reference()
    print(f"{name}: time to an error of {problem.target_error}")
    return {
        label: compute_time_to_target(process, reference, problem.target_error)
        for label, process in processes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=TUNING_MODELS + HELD_OUT_MODELS)
    parser.add_argument("--seeds", type=int, default=8, help="runs at each budget")
    parser.add_argument("--seconds", type=float, default=0.3, help="stop doubling once a run takes longer")
    arguments, speedups = parser.parse_args(), {}
    settings = {"initialBudget": 1000, "seedCount": arguments.seeds, "maxSeconds": arguments.seconds}
    for name in arguments.models or TUNING_MODELS + HELD_OUT_MODELS:
        timings = measure_problem(name, settings)
        for label, timing in timings.items():
            print(f"  {label:20} {timing.seconds:9.3g} s   ({timing.description})")
        own_seconds, *peer_seconds = [timing.seconds for timing in timings.values()]
        if np.isfinite([own_seconds, min(peer_seconds)]).all():
            speedups[name] = min(peer_seconds) / own_seconds
            print(f"  {speedups[name]:.2g} times the speed of WebPPL's best method", flush=True)
    for label, names in [("held-out", HELD_OUT_MODELS), ("all", TUNING_MODELS + HELD_OUT_MODELS)]:
        ratios = [speedups[name] for name in names if name in speedups]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"Geometric mean, {label} models ({len(ratios)} of {len(names)}): {mean:.2g}")


if __name__ == "__main__":
    main()
