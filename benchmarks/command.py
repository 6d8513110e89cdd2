"""The wall time of `gricean comparison-class`, of importing Gricean, and of the equivalent WebPPL program."""

import json
import shutil
import sys
import sysconfig

import numpy as np

from .launch import get_unavailable_reason, run_webppl_case
from .process import ResourceLimits, run_process
from .result import Result
from .workload import GRICEAN, WEBPPL
from .workloads import comparison_class

TOOLS = (GRICEAN, WEBPPL)
CASE = comparison_class.WORKLOAD.cases[0]
"""The command's default size."""
RUN_COUNT = 3


def measure_command(tool: str, limits: ResourceLimits, *, check_only: bool) -> Result:
    """Return the answer and, unless `check_only`, the minimum wall times over `RUN_COUNT` runs."""
    if skip_reason := get_unavailable_reason(tool):
        return Result(skip_reason=skip_reason)
    results = []
    for _ in range(1 if check_only else RUN_COUNT):
        results.append(_run_gricean(limits) if tool == GRICEAN else _run_webppl(limits))
        if results[-1].failure:
            return Result(failure=results[-1].failure)
    if check_only:
        return Result(results[0].answer)
    fastest = min(results, key=lambda result: result.process_seconds or 0)
    if tool == GRICEAN:
        import_command = [sys.executable, "-c", "from gricean.inference import Choice, infer"]
        imports = [run_process(import_command, limits) for _ in range(RUN_COUNT)]
        fastest.import_seconds = min((run.wall_seconds for run in imports if not run.failure), default=None)
    return fastest


def _run_gricean(limits: ResourceLimits) -> Result:
    executable = shutil.which("gricean", path=sysconfig.get_path("scripts")) or shutil.which("gricean")
    if executable is None:
        return Result(failure="the `gricean` command is not installed")
    process = run_process([executable, "comparison-class", "--format", "json"], limits)
    if process.failure:
        return Result(failure=process.failure)
    answer = [row["p_superordinate"] for row in json.loads(process.stdout)]
    return Result(np.reshape(answer, (-1, 2)), process_seconds=process.wall_seconds)


def _run_webppl(limits: ResourceLimits) -> Result:
    process = run_webppl_case(comparison_class.WORKLOAD, CASE, limits, repeat=False)
    answer = Result.from_process(process).answer
    return Result(answer, process_seconds=process.wall_seconds, failure=process.failure)
