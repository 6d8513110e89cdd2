"""The benchmarks' implementations agree, and the harness reports their results correctly."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))  # The benchmarks are not installed.

from benchmarks.launch import get_unavailable_reason
from benchmarks.ports import PORT_NAMES, PORT_SETS, load_port
from benchmarks.ports.comparison import compare_answers, run_webppl_ports
from benchmarks.process import ResourceLimits, run_process
from benchmarks.result import Result, find_disagreements
from benchmarks.targets import evaluate_compile_target, evaluate_run, evaluate_targets
from benchmarks.workload import GRICEAN, JAX, MEMO, MINIMAL, WEBPPL
from benchmarks.workloads import WORKLOAD_NAMES, load_workload


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_gricean_and_the_minimal_enumerator_agree_with_hand_written_jax(name):
    workload = load_workload(name)
    cases = [case for case in workload.cases if case.small]
    assert cases
    tools = [GRICEAN, JAX, *[MINIMAL] * (MINIMAL in workload.builders)]
    for case in cases:
        arguments = workload.alpha, *workload.build_data(**case.parameters)
        results = {tool: Result(workload.builders[tool](**case.parameters)(*arguments)) for tool in tools}
        assert not find_disagreements(results)


@pytest.mark.parametrize("incorrect_answer", [[0.5, 0.500001], [0.5, float("nan")], [0.5]])
def test_incorrect_answer_is_detected(incorrect_answer):
    assert find_disagreements({GRICEAN: Result(incorrect_answer), JAX: Result([0.5, 0.5])})


def test_compile_times_are_averaged_where_both_tools_compiled_and_agree():
    cases = [
        {GRICEAN: Result(1, compile_seconds=8), MEMO: Result(1, compile_seconds=1)},
        {GRICEAN: Result(1, compile_seconds=1), MEMO: Result(1, compile_seconds=2)},
        {GRICEAN: Result(1, compile_seconds=9), MEMO: Result(2, compile_seconds=1)},
        {GRICEAN: Result(1, compile_seconds=9), MEMO: Result(skip_reason="not installed")},
        {GRICEAN: Result(1, compile_seconds=9)},
    ]
    assert evaluate_compile_target(cases).value == pytest.approx(2)
    assert evaluate_compile_target([]).is_met is None


@pytest.mark.parametrize(("jit_seconds", "expected"), [(1e-4, [True]), (1e-2, [True, False])])
def test_planners_must_answer_first_in_half_the_time(jit_seconds, expected):
    results = {
        GRICEAN: Result(first_seconds=1, jit_seconds=jit_seconds),
        MEMO: Result(first_seconds=2, jit_seconds=jit_seconds),
    }
    assert [x.is_met for x in evaluate_targets("maze", "", results) if "memo" in x.unit] == expected


def test_run_reports_measured_targets_as_ratios():
    run = {
        "bandit": {"a": {GRICEAN: Result(first_seconds=5), MINIMAL: Result(first_seconds=2)}},
        "labels": {"b": {GRICEAN: Result(first_seconds=5), MINIMAL: Result(first_seconds=2)}},
        "noisy-or": {
            "list": {GRICEAN: Result(first_seconds=2)},
            "Bernoulli": {GRICEAN: Result(first_seconds=3)},
        },
        "command": {"c": {GRICEAN: Result(process_seconds=2, import_seconds=1.5)}},
    }
    assert [(label, target.value, target.is_met) for label, target in evaluate_run(run)] == [
        ("bandit, a", 2.5, True),
        ("labels, b", 2.5, False),
        ("noisy-or, Bernoulli", 1.5, False),
        ("command, c", 0.5, True),
    ]


def test_targets_of_a_failed_case_are_reported_as_not_measured():
    targets = list(evaluate_run({"labels": {"a": {GRICEAN: Result(failure="timed out after 60 s")}}}))
    assert targets
    assert all(target.is_met is None for _, target in targets)


def test_measurements_emitted_before_an_error_are_kept():
    source = "from benchmarks.process import emit_measurements; emit_measurements(first_seconds=2); 1 / 0"
    result = Result.from_process(run_process([sys.executable, "-c", source]))
    assert result.first_seconds == 2
    assert "ZeroDivisionError" in (result.failure or "")


def test_process_is_killed_at_the_timeout():
    process = run_process([sys.executable, "-c", "import time; time.sleep(600)"], ResourceLimits(timeout=0.1))
    assert process.failure == "timed out after 0.1 s"


def test_port_sets_partition_the_ports():
    assert sorted(PORT_SETS["first"] + PORT_SETS["second"]) == PORT_NAMES
    assert len(PORT_SETS["first"]) == len(PORT_SETS["second"]) == 10
    assert all(load_port(name).parameter_value > 0 for name in PORT_NAMES)


def test_port_answers_are_compared_by_value():
    answer = [({"a": (1, 0), "b": "x"}, 0.75), ("y", 0.25), ("z", 0.0)]
    assert not compare_answers(answer, [("y", 0.25), ({"b": "x", "a": [True, False]}, 0.75)])
    assert compare_answers(answer, [("y", 0.25), ({"b": "x", "a": [False, True]}, 0.75)])
    assert compare_answers(answer, [("y", 0.75), ({"b": "x", "a": [True, False]}, 0.25)])


@pytest.mark.slow
@pytest.mark.skipif(bool(get_unavailable_reason(WEBPPL)), reason="WebPPL is not installed")
def test_small_ports_agree_with_webppl():
    names = ["blickets", "information-gain", "number-game", "restaurant-pomdp", "semantic-parsing"]
    process = run_webppl_ports(names)
    assert process.failure is None
    for name in names:
        assert not compare_answers(load_port(name).compute_answer(), process.measurements[name])
