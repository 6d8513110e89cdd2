"""Check that the ports agree with WebPPL, and compare the times of their first answers."""

import argparse
import sys
from collections.abc import Sequence
from statistics import geometric_mean

from ..launch import get_unavailable_reason
from ..process import DEFAULT_LIMITS, ResourceLimits, run_module
from ..report import format_number, format_row, format_seconds, format_table
from ..workload import WEBPPL
from . import PORT_NAMES, PORT_SETS, load_port
from .comparison import compare_answers, run_webppl_ports
from .measure import ROW_COUNT

TRANSFORMATION_TITLES = {
    "over_seconds": f"`over`, {ROW_COUNT} rows",
    "jit_first_seconds": "First `jit`",
    "jit_seconds": "Warm `jit`",
    "gradient_first_seconds": "First gradient",
    "gradient_seconds": "Warm gradient",
}
LEGEND = """\
Each first answer is measured in a fresh process, and excludes imports and WebPPL's start-up and compilation.
The ratio is Gricean's time divided by WebPPL's, so below 1 Gricean is faster."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ports", description=__doc__)
    parser.add_argument("--set", choices=PORT_SETS, help="default: both")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PORT_NAMES,
        default=PORT_NAMES,
        metavar="NAME",
        help=", ".join(PORT_NAMES),
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--quick", action="store_true", help="only check the answers, in one process for each tool"
    )
    mode.add_argument("--transformations", action="store_true", help="also time `over`, `jit` and a gradient")
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_LIMITS.timeout,
        metavar="SECONDS",
        help="for each process (default: %(default)s)",
    )
    return parser.parse_args()


def check_ports(names: Sequence[str], limits: ResourceLimits) -> bool:
    """Print whether each port agrees with WebPPL, and return whether all do."""
    webppl = run_webppl_ports(names, limits)
    if webppl.failure:
        print(f"WebPPL {webppl.failure}")
        return False
    all_agree = True
    for name in names:
        disagreements = compare_answers(load_port(name).compute_answer(), webppl.measurements[name])
        print(f"{name}: {'; '.join(disagreements) or 'same answer'}", flush=True)
        all_agree &= not disagreements
    return all_agree


def time_ports(names: Sequence[str], limits: ResourceLimits, *, with_transformations: bool) -> bool:
    """Print a table of times and their mean ratio, and return whether every port finished and agrees."""
    titles = TRANSFORMATION_TITLES if with_transformations else {}
    print(format_table(["Port", "Gricean", "WebPPL", "Ratio", *titles.values(), "Check"], []))
    ratios, all_succeeded = [], True
    for name in names:
        gricean = run_module(
            "benchmarks.ports.measure", name, *["--transformations"] * with_transformations, limits=limits
        )
        webppl = run_webppl_ports([name], limits)
        errors = [
            f"{tool} {x.failure}" for tool, x in [("Gricean", gricean), ("WebPPL", webppl)] if x.failure
        ]
        seconds = [process.measurements.get("first_seconds") for process in (gricean, webppl)]
        ratio = None
        if None not in seconds:
            disagreements = compare_answers(gricean.measurements["answer"], webppl.measurements[name])
            errors += disagreements
            if not disagreements:
                ratio = seconds[0] / seconds[1]
                ratios.append(ratio)
        cells = [*map(format_seconds, seconds), format_number(ratio)]
        cells += [format_seconds(gricean.measurements.get(field)) for field in titles]
        print(format_row([name, *cells, "; ".join(errors) or "same answer"]), flush=True)
        all_succeeded &= not errors
    if ratios:
        mean_ratio = format_number(geometric_mean(ratios))
        print(f"\nGeometric mean of the ratios, over {len(ratios)} of {len(names)} ports: {mean_ratio}")
    return all_succeeded


def main() -> int:
    """Return exit status 1 if a port fails or disagrees with WebPPL."""
    options = parse_arguments()
    if reason := get_unavailable_reason(WEBPPL):
        sys.exit(f"WebPPL is {reason}.")
    limits = ResourceLimits(options.timeout)
    names_by_set = {
        set_name: [name for name in names if name in options.only]
        for set_name, names in PORT_SETS.items()
        if options.set in (None, set_name)
    }
    if options.quick:
        return not check_ports([name for names in names_by_set.values() for name in names], limits)
    print(LEGEND)
    all_succeeded = True
    for set_name, names in names_by_set.items():
        if names:
            print(f"\n## Set `{set_name}`\n")
            all_succeeded &= time_ports(names, limits, with_transformations=options.transformations)
    return not all_succeeded


if __name__ == "__main__":
    sys.exit(main())
