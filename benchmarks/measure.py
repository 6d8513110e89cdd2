"""Measure one Python tool on one case: `python -m benchmarks.measure WORKLOAD CASE TOOL FILE MEASURE...`.

The answer is saved in FILE, because serializing a large one as JSON would add to the tool's peak memory.
"""

import importlib
import statistics
import sys
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from .process import emit_measurements, read_resident_bytes
from .result import Result, find_disagreements
from .timing import initialize_jax, time_call, time_repeated_calls
from .workload import MEMO, MINIMAL, Case, Query, Workload
from .workloads import load_workload

DIRECT, JIT, GRADIENT = MEASURES = ("direct", "jit", "gradient")
CHECK = "check"
"""Computes the answer and the gradient, without timing them."""
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def build_gradient(query: Query) -> Query:
    """Differentiate the sum of squares with respect to alpha. A plain sum of probabilities is constant."""
    return jax.grad(lambda *arguments: jnp.sum(jnp.square(query(*arguments))))


def measure_direct_calls(query: Query, alpha: float, *data: object) -> None:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    direct_seconds = statistics.median(time_repeated_calls(query, alpha, *data))
    emit_measurements(direct_seconds=direct_seconds, recompile_count=events.count(COMPILE_EVENT))


def measure_case(
    workload: Workload, case: Case, tool: str, answer_path: str, measures: Collection[str]
) -> None:
    if tool == MEMO:
        importlib.import_module("memo")
    initialize_jax()
    arguments = workload.alpha, *jax.block_until_ready(workload.build_data(**case.parameters))
    baseline_bytes = read_resident_bytes()
    query = workload.builders[tool](**case.parameters)

    answer = None
    if DIRECT in measures or CHECK in measures:
        answer, first_seconds = time_call(query, *arguments)
        np.save(answer_path, answer)
        if DIRECT in measures:
            emit_measurements(first_seconds=first_seconds)
            measure_direct_calls(query, *arguments)
    if JIT in measures:
        compiled_query = jax.jit(query)
        compiled_answer, cold_seconds = time_call(compiled_query, *arguments)
        if disagreements := find_disagreements({tool: Result(answer), "jit": Result(compiled_answer)}):
            raise ArithmeticError(disagreements[0])
        if answer is None:
            np.save(answer_path, compiled_answer)
        jit_seconds = min(time_repeated_calls(compiled_query, *arguments))
        emit_measurements(compile_seconds=cold_seconds - jit_seconds, jit_seconds=jit_seconds)
    if GRADIENT in measures or (CHECK in measures and tool != MINIMAL):
        gradient = jax.jit(build_gradient(query))
        emit_measurements(gradient=float(gradient(*arguments)))
        if GRADIENT in measures:
            emit_measurements(gradient_seconds=min(time_repeated_calls(gradient, *arguments)))
    peak_bytes = read_resident_bytes(peak=True)
    if CHECK not in measures and peak_bytes and baseline_bytes:
        emit_measurements(memory_bytes=peak_bytes - baseline_bytes)


def main() -> None:
    workload_name, case_name, tool, answer_path, *measures = sys.argv[1:]
    workload = load_workload(workload_name)
    (case,) = (case for case in workload.cases if case.name == case_name)
    measure_case(workload, case, tool, answer_path, measures)


if __name__ == "__main__":
    main()
