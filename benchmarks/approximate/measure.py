"""Times one model in Gricean, with doubling budgets. measure.wppl does the same in WebPPL."""

import json
import sys
import time
from importlib import import_module

from gricean.inference import ModelError, infer

from ..process import emit_measurements
from .problem import Problem


def run_inference(problem: Problem, sample_count: int, seed: int) -> list[float] | None:
    """Return the estimates, or None if Gricean refuses to answer from so few samples."""
    try:
        result = infer(problem.model, samples=sample_count, method=problem.method, seed=seed)()
    except ModelError:
        return None
    return [float(number) for number in problem.summarize(result)]


def main(name: str, settings_text: str) -> None:
    problem, settings = import_module(f"{__package__}.{name}").PROBLEM, json.loads(settings_text)
    sample_count, seed_count, seconds = settings["initialBudget"], settings["seedCount"], 0.0
    run_inference(problem, sample_count, 0)  # The warm-up is not timed.
    estimates: list[list[float] | None] = []
    while seconds <= settings["maxSeconds"] or None in estimates:
        start_time = time.perf_counter()
        estimates = [run_inference(problem, sample_count, sample_count + seed) for seed in range(seed_count)]
        seconds = (time.perf_counter() - start_time) / seed_count
        emit_measurements(**{str(sample_count): {"seconds": seconds, "estimates": estimates}})
        sample_count *= 2


if __name__ == "__main__":
    main(*sys.argv[1:])
