"""Print the first-call time of each spelling at two sizes, each measured in a fresh process."""

import argparse
import sys

from ..launch import get_unavailable_reason
from ..process import ProcessResult, ResourceLimits, run_module
from ..report import format_number, format_seconds, format_table
from . import FAMILIES


def get_seconds(process: ProcessResult) -> float | None:
    seconds = process.measurements.get("seconds")
    return seconds if isinstance(seconds, float) else None


def format_ratio(numerator: float | None, denominator: float | None) -> str:
    return format_number(numerator / denominator) if numerator and denominator else ""


def report_family(family_name: str, limits: ResourceLimits) -> bool:
    """Print the table for `family_name`, and return whether every spelling gave the expected answers."""
    family, processes = FAMILIES[family_name], {}
    small_size, large_size = family.sizes
    for spelling in family.spellings:
        if reason := get_unavailable_reason(spelling):
            print(f"{spelling} is {reason}.")
            continue
        command = "benchmarks.spellings.measure", family_name, spelling
        processes[spelling] = [run_module(*command, str(size), limits=limits) for size in family.sizes]
    fastest_seconds = min(filter(None, [get_seconds(large) for _, large in processes.values()]), default=None)
    state_growth = format_ratio(family.count_states(large_size), family.count_states(small_size))
    rows = []
    for spelling, (small, large) in processes.items():
        small_seconds, large_seconds = get_seconds(small), get_seconds(large)
        ratios = format_ratio(large_seconds, fastest_seconds), format_ratio(large_seconds, small_seconds)
        times = format_seconds(small_seconds), format_seconds(large_seconds)
        rows.append([spelling, *times, *ratios, state_growth, small.failure or large.failure or "correct"])
    sizes = [f"Size {size}" for size in family.sizes]
    header = ["Spelling", *sizes, "Ratio to fastest", "Growth in time", "Growth in states", "Check"]
    print(f"\n### {family_name}\n\n{format_table(header, rows)}", flush=True)
    return not any(process.failure for pair in processes.values() for process in pair)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spellings", description=__doc__)
    parser.add_argument("families", nargs="*", choices=FAMILIES, help="default: all families")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each process (default: 60)")
    arguments = parser.parse_args()
    limits = ResourceLimits(timeout=arguments.timeout)
    outcomes = [report_family(name, limits) for name in arguments.families or FAMILIES]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
