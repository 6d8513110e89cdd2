"""Run the ports' WebPPL programs, and compare their distributions with Gricean's."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..process import DEFAULT_LIMITS, ProcessResult, ResourceLimits, run_webppl
from ..result import Result, find_disagreements
from ..workload import GRICEAN, WEBPPL
from . import PROGRAM_DIRECTORY, load_port

type Answer = Iterable[tuple[object, float]]
"""Each value of a distribution, with its probability."""

MEASURE_FUNCTION = """
var measurePort = function(name, answer) {
  var call = timeCall(answer, parameterValues[name]);
  var result = call.value;
  var entries = map(function(value) { return [value, Math.exp(result.score(value))]; }, result.support());
  emitMeasurements(_.fromPairs([[name, entries], ["first_seconds", call.seconds]]));
};
"""


def run_webppl_ports(names: Sequence[str], limits: ResourceLimits = DEFAULT_LIMITS) -> ProcessResult:
    """Run the ports in one process. It emits each answer under the port's name, and `first_seconds`."""
    parts = [(PROGRAM_DIRECTORY / "_common.wppl").read_text("utf-8"), MEASURE_FUNCTION]
    for name in names:
        source = (PROGRAM_DIRECTORY / f"{name.replace('-', '_')}.wppl").read_text("utf-8")
        parts.append(f'(function() {{\n{source}\nmeasurePort("{name}", answer);\n}})();')
    parameter_values = {name: load_port(name).parameter_value for name in names}
    return run_webppl("\n".join(parts), {"parameterValues": parameter_values}, limits)


def compare_answers(gricean_answer: Answer, webppl_answer: Answer) -> list[str]:
    """Return the disagreements between two distributions. An omitted value has probability 0."""
    probabilities: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for column, answer in enumerate([gricean_answer, webppl_answer]):
        for value, probability in answer:
            probabilities[json.dumps(_normalize_value(value), sort_keys=True)][column] += probability
    gricean, webppl = np.transpose(list(probabilities.values()))
    return find_disagreements({WEBPPL: Result(webppl), GRICEAN: Result(gricean)})


def _normalize_value(value: object) -> object:
    """Convert tuples to lists, and booleans and numbers to floats: NumPyro's coins are 0 and 1."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_normalize_value(item) for item in value]
    return np.asarray(value, float).item()
