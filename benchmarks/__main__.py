"""Check that Gricean and its peers agree, time them, and print Markdown tables."""

import argparse
import os
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import version

from . import command, gallery, report
from .launch import get_unavailable_reason, launch_case, select_measures
from .measure import CHECK, DIRECT, MEASURES
from .process import DEFAULT_LIMITS, ResourceLimits
from .result import ResultsByTool, find_disagreements
from .targets import COMMAND, GALLERY
from .workload import GRICEAN, MEMO, TOOLS
from .workloads import WORKLOAD_NAMES, load_workload

BENCHMARK_NAMES = [*WORKLOAD_NAMES, COMMAND, GALLERY]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=BENCHMARK_NAMES,
        default=BENCHMARK_NAMES,
        metavar="NAME",
        help=", ".join(BENCHMARK_NAMES),
    )
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--measures",
        nargs="+",
        choices=MEASURES,
        default=MEASURES,
        help="direct: the first call and repeated direct calls; jit: compilation and warm calls; "
        "gradient: warm calls of the compiled gradient (default: all)",
    )
    mode.add_argument(
        "--quick",
        action="store_const",
        const=[CHECK],
        dest="measures",
        help="only check that answers and gradients agree",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_LIMITS.timeout,
        metavar="SECONDS",
        help="for each process (default: %(default)s)",
    )
    parser.add_argument(
        "--memory",
        type=float,
        default=DEFAULT_LIMITS.memory_gigabytes,
        metavar="GB",
        help="for each process, on Linux (default: %(default)s)",
    )
    return parser.parse_args()


def run_cases(name: str, options: argparse.Namespace) -> Iterator[tuple[str, ResultsByTool]]:
    """Run the selected cases of benchmark `name`, one process at a time."""
    limits, measures = ResourceLimits(options.timeout, options.memory), options.measures
    tools = [tool for tool in TOOLS if tool in options.tools and select_measures(tool, measures)]
    if name in WORKLOAD_NAMES:
        workload = load_workload(name)
        for case in workload.cases:
            if ("small" if case.small else "large") in options.sizes:
                case_tools = [tool for tool in tools if tool in workload.list_tools(case)]
                yield (
                    case.name,
                    {tool: launch_case(name, case, tool, limits, measures) for tool in case_tools},
                )
    elif "small" not in options.sizes:
        return
    elif name == COMMAND and (DIRECT in measures or CHECK in measures):
        case_tools = [tool for tool in tools if tool in command.TOOLS]
        results = {x: command.measure_command(x, limits, check_only=CHECK in measures) for x in case_tools}
        yield command.CASE.name, results
    elif name == GALLERY and DIRECT in measures and GRICEAN in tools:
        for model_name in gallery.MODEL_NAMES:
            yield model_name, {GRICEAN: gallery.launch_model(model_name, limits)}


def describe_environment() -> str:
    packages = ["jax", "numpyro", *([] if get_unavailable_reason(MEMO) else ["memo-lang"])]
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    return f"{machine}; Python {platform.python_version()}, {versions}."


def main() -> int:
    """Return exit status 1 if the tools disagree or Gricean fails. A missed target is only reported."""
    options = parse_arguments()
    is_timed = CHECK not in options.measures
    print(describe_environment() + f"\n\n{report.LEGEND}" * is_timed, flush=True)
    run = {}
    for name in dict.fromkeys(options.only):
        if results_by_case := {
            case_name: results for case_name, results in run_cases(name, options) if results
        }:
            run[name] = results_by_case
            print(f"\n## {name}\n\n{report.format_workload_table(results_by_case)}", flush=True)
    if is_timed:
        print(f"\n## Targets\n\n{report.format_target_table(run)}")
    return any(
        find_disagreements(results) or (GRICEAN in results and results[GRICEAN].failure)
        for results_by_case in run.values()
        for results in results_by_case.values()
    )


if __name__ == "__main__":
    sys.exit(main())
