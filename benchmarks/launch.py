"""Run one tool on one case, in a separate process."""

import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from .measure import CHECK, DIRECT
from .process import ProcessResult, ResourceLimits, run_module, run_webppl
from .result import Result
from .workload import MEMO, MINIMAL, WEBPPL, Case, Workload
from .workloads import load_workload

BENCHMARK_DIRECTORY = Path(__file__).parent


def get_unavailable_reason(tool: str) -> str | None:
    """Return the installation instructions for `tool` if it is missing, and otherwise None."""
    if tool == MEMO and not find_spec("memo"):
        return "not installed (`pip install memo-lang`)"
    if tool == WEBPPL and not shutil.which("webppl"):
        return "not on PATH (`npm install -g webppl`)"
    return None


def select_measures(tool: str, measures: Collection[str]) -> list[str]:
    """Return the `measures` that `tool` supports. WebPPL and the minimal enumerator do not run under JAX."""
    return [measure for measure in measures if tool not in (WEBPPL, MINIMAL) or measure in (DIRECT, CHECK)]


def launch_case(
    workload_name: str, case: Case, tool: str, limits: ResourceLimits, measures: Collection[str]
) -> Result:
    workload = load_workload(workload_name)
    if skip_reason := workload.unsupported_tools.get(tool) or get_unavailable_reason(tool):
        return Result(skip_reason=skip_reason)
    if tool == WEBPPL:
        result = Result.from_process(run_webppl_case(workload, case, limits, repeat=DIRECT in measures))
        return result if DIRECT in measures else Result(result.answer, failure=result.failure)
    with tempfile.TemporaryDirectory() as directory:
        answer_path = Path(directory, "answer.npy")
        arguments = [workload_name, case.name, tool, str(answer_path), *select_measures(tool, measures)]
        result = Result.from_process(run_module("benchmarks.measure", *arguments, limits=limits))
        with suppress(
            OSError, EOFError, ValueError
        ):  # The file is missing or truncated if the process failed.
            result.answer = np.load(answer_path)
        return result


def run_webppl_case(workload: Workload, case: Case, limits: ResourceLimits, *, repeat: bool) -> ProcessResult:
    """Run the workload's WebPPL file, followed by `measure.wppl`."""
    variables = {
        "inputs": workload.build_webppl_inputs(**case.parameters),
        "settings": {"alpha": workload.alpha, "repeat": repeat},
    }
    paths = [f"workloads/{workload.webppl_file}", "measure.wppl"]
    source = "\n".join((BENCHMARK_DIRECTORY / path).read_text("utf-8") for path in paths)
    return run_webppl(source, variables, limits)
