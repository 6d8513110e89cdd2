"""Format results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

from .result import Result, ResultsByTool, find_disagreements
from .targets import compute_ratio, evaluate_run
from .workload import GRICEAN

COLUMN_TITLES = {
    "first_seconds": "First call",
    "direct_seconds": "Direct call",
    "compile_seconds": "Compile",
    "jit_seconds": "Warm `jit`",
    "gradient_seconds": "Warm gradient",
    "memory_bytes": "Peak memory",
    "process_seconds": "Whole process",
    "import_seconds": "Import",
}
LEGEND = """\
Each row is a fresh process, in double precision. In parentheses is a peer's value divided by Gricean's, so
above 1 Gricean is better. The first call excludes imports, the definition of the model, and WebPPL's start-up
and compilation. Direct calls (median) and warm calls (minimum) each have a new alpha. Compile time is the
first call under `jit`, including tracing, minus a warm call. Peak memory is the resident set size above its
level after imports, and includes compilation."""


def format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))


def format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{format_number(seconds * scale)} {unit}"


def format_workload_table(results_by_case: Mapping[str, ResultsByTool]) -> str:
    all_results = [result for results in results_by_case.values() for result in results.values()]
    fields = [field for field in COLUMN_TITLES if any(getattr(x, field) is not None for x in all_results)]
    rows = []
    for case_name, results in results_by_case.items():
        disagreements = find_disagreements(results)
        for tool, result in results.items():
            baseline = Result() if tool == GRICEAN else results.get(GRICEAN, Result())
            cells = ["" if disagreements else _format_cell(field, result, baseline) for field in fields]
            rows.append(
                [case_name, tool, *cells, "; ".join(disagreements) or _format_status(result, results)]
            )
    return format_table(["Case", "Tool", *(COLUMN_TITLES[field] for field in fields), "Check"], rows)


def format_target_table(run: Mapping[str, Mapping[str, ResultsByTool]]) -> str:
    rows = [
        [
            label,
            target.description,
            f"{'≥' if target.is_lower_bound else '≤'} {target.limit:g}{target.unit}",
            format_number(target.value),
            {True: "met", False: "**missed**", None: "not measured"}[target.is_met],
        ]
        for label, target in evaluate_run(run)
    ]
    return format_table(["Case", "Measure", "Target", "Measured", "Status"], rows)


def _format_status(result: Result, results: ResultsByTool) -> str:
    compared = [
        quantity
        for quantity in ("answer", "gradient")
        if getattr(result, quantity) is not None
        and sum(getattr(other, quantity) is not None for other in results.values()) > 1
    ]
    messages = [compared and "same " + " and ".join(compared), result.skip_reason, result.failure]
    return "; ".join(message for message in messages if message)


def _format_cell(field: str, result: Result, baseline: Result) -> str:
    value = getattr(result, field)
    if value is None:
        return ""
    text = f"{format_number(value / 1e6)} MB" if field == "memory_bytes" else format_seconds(value)
    ratio = compute_ratio(value, getattr(baseline, field))
    return text if ratio is None else f"{text} ({format_number(ratio)}×)"
