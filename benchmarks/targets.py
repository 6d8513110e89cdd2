"""Performance targets, evaluated on the results of one run."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import geometric_mean
from typing import NamedTuple

from .result import Result, ResultsByTool, find_disagreements
from .workload import GRICEAN, JAX, MEMO, MINIMAL, WEBPPL
from .workloads import load_workload

COMMAND, GALLERY = "command", "gallery"
DIRECT_FIELDS = {"first_seconds": "first call", "direct_seconds": "repeated direct call"}
WARM_FIELDS = {"jit_seconds": "warm value", "gradient_seconds": "warm gradient"}
MINIMAL_ENUMERATOR_LIMITS = {"repeated-game": 3, "bandit": 3, "lists": 2, "labels": 2, "teaching": 2}
"""The upper limit on Gricean's time divided by the minimal enumerator's."""
EQUAL_TIME_LIMIT = 1.1
"""Two times count as equal up to this ratio, which allows for measurement noise."""


class Target(NamedTuple):
    description: str
    value: float | None
    limit: float
    unit: str
    is_lower_bound: bool = False

    @property
    def is_met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value >= self.limit if self.is_lower_bound else self.value <= self.limit


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def get_verified_result(results: ResultsByTool, tool: str) -> Result:
    """Return the result of `tool`, or an empty result if it is missing or the answers disagree."""
    return Result() if find_disagreements(results) else results.get(tool, Result())


def evaluate_targets(workload_name: str, case_name: str, results: ResultsByTool) -> Iterator[Target]:
    """Yield the targets of one case."""
    gricean, minimal, memo, webppl = (
        get_verified_result(results, x) for x in (GRICEAN, MINIMAL, MEMO, WEBPPL)
    )

    def require_speedup(field: str, peer: Result, peer_name: str, limit: float) -> Target:
        speedup = compute_ratio(getattr(peer, field), getattr(gricean, field))
        description = (DIRECT_FIELDS | WARM_FIELDS)[field]
        return Target(description, speedup, limit, f"× as fast as {peer_name}", is_lower_bound=True)

    if workload_name == GALLERY:
        yield Target("first answer after import", gricean.first_seconds, 1, " s")
        return
    if workload_name == COMMAND:
        total, imports = gricean.process_seconds, gricean.import_seconds
        yield Target(
            "whole process minus import time", total - imports if total and imports else None, 0.7, " s"
        )
        return
    workload = load_workload(workload_name)
    if limit := MINIMAL_ENUMERATOR_LIMITS.get(workload_name):
        for field, description in DIRECT_FIELDS.items():
            ratio = compute_ratio(getattr(gricean, field), getattr(minimal, field))
            yield Target(description, ratio, limit, "× the minimal enumerator's")
    is_largest_case = case_name == workload.cases[-1].name
    if workload_name.endswith("-domain") and is_largest_case:
        yield require_speedup("first_seconds", webppl, "WebPPL", 2)
    if workload_name == "compositional-lexica" and is_largest_case:
        yield Target("first call", gricean.first_seconds, 1, " s")
    if workload_name == "alternatives" and is_largest_case:
        ratio = compute_ratio(gricean.gradient_seconds, get_verified_result(results, JAX).gradient_seconds)
        yield Target("warm gradient", ratio, 1.5, "× hand-written JAX's")
    if workload_name == "comparison-class" and case_name in ("60 heights", "120 heights"):
        for field in WARM_FIELDS:
            yield require_speedup(field, memo, "memo", 10)
        yield Target("peak memory", compute_ratio(gricean.memory_bytes, memo.memory_bytes), 0.5, "× memo's")
    elif workload.is_sequential:
        if MEMO in workload.builders:
            yield require_speedup("first_seconds", memo, "memo", 2)
        if workload.webppl_file:
            yield require_speedup("first_seconds", webppl, "WebPPL", 2)
        if (memo.jit_seconds or 0) > 1e-3:
            yield require_speedup("jit_seconds", memo, "memo", 2)
    elif MEMO in workload.builders:
        for field in WARM_FIELDS:
            yield require_speedup(field, memo, "memo", 2 if (getattr(memo, field) or 0) > 1e-3 else 1)
    if workload_name == "comparison-class":
        yield Target("first call", compute_ratio(gricean.first_seconds, memo.first_seconds), 1.5, "× memo's")
        yield Target("repeated direct call", gricean.direct_seconds, 0.1, " s")
    yield Target("repeated direct calls", gricean.recompile_count, 0, " recompiles")


def evaluate_distribution_targets(
    results_by_case: Mapping[str, ResultsByTool], case_name: str
) -> Iterator[Target]:
    """Compare a case of `noisy-or` that uses a NumPyro distribution with the case that uses a list."""
    if case_name != "list":
        gricean, baseline = (
            get_verified_result(results_by_case.get(x, {}), GRICEAN) for x in (case_name, "list")
        )
        for field, description in DIRECT_FIELDS.items():
            ratio = compute_ratio(getattr(gricean, field), getattr(baseline, field))
            yield Target(description, ratio, EQUAL_TIME_LIMIT, "× the list's")


def evaluate_compile_target(cases: Iterable[ResultsByTool]) -> Target:
    """Average Gricean's compile time divided by memo's, over the cases in which both compiled and agree."""
    pairs = [(get_verified_result(results, GRICEAN), get_verified_result(results, MEMO)) for results in cases]
    ratios = [compute_ratio(gricean.compile_seconds, memo.compile_seconds) for gricean, memo in pairs]
    ratios = [ratio for ratio in ratios if ratio]
    mean_ratio = geometric_mean(ratios) if ratios else None
    return Target(f"compile time, geometric mean of {len(ratios)}", mean_ratio, 2, "× memo's")


def evaluate_run(run: Mapping[str, Mapping[str, ResultsByTool]]) -> Iterator[tuple[str, Target]]:
    """Yield the label and the value of each target that was measured, or whose case failed."""
    for workload_name, results_by_case in run.items():
        for case_name, results in results_by_case.items():
            targets = list(evaluate_targets(workload_name, case_name, results))
            if workload_name == "noisy-or":
                targets += evaluate_distribution_targets(results_by_case, case_name)
            has_failed = find_disagreements(results) or any(result.failure for result in results.values())
            for target in targets:
                if has_failed or target.value is not None:
                    yield f"{workload_name}, {case_name}", target
    compile_target = evaluate_compile_target(results for cases in run.values() for results in cases.values())
    if compile_target.value is not None:
        yield "all", compile_target
