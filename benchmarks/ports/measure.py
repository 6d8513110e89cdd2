"""Measure one port in Gricean: `python -m benchmarks.ports.measure NAME [--transformations]`."""

import sys

import jax
import numpy as np

from ..process import emit_measurements
from ..timing import initialize_jax, time_call, time_repeated_calls
from . import load_port
from .port import Port

ROW_COUNT = 8
FINITE_DIFFERENCE_STEP = 1e-5


def measure_transformations(port: Port, value: object, expected_probability: float) -> None:
    """Time the probability of `value` through `over`, `jit` and a gradient, and check each result."""
    parameter = port.parameter_value
    rows = parameter * np.linspace(1, 0.9, ROW_COUNT)
    batch, over_seconds = time_call(lambda: port.call_model_over(rows).prob(value))
    np.testing.assert_allclose(batch[0], expected_probability, rtol=1e-8, err_msg="over")
    emit_measurements(over_seconds=over_seconds)

    def compute_probability(parameter: jax.Array) -> jax.Array:
        return port.call_model(parameter).prob(value)

    compiled = jax.jit(compute_probability)
    probability, cold_seconds = time_call(compiled, parameter)
    np.testing.assert_allclose(probability, expected_probability, rtol=1e-8, err_msg="jit")
    np.testing.assert_allclose(
        compiled(float(rows[-1])), batch[-1], rtol=1e-8, err_msg="the last row of over"
    )
    emit_measurements(
        jit_first_seconds=cold_seconds, jit_seconds=min(time_repeated_calls(compiled, parameter))
    )

    gradient = jax.jit(jax.grad(compute_probability))
    derivative, cold_seconds = time_call(gradient, parameter)
    step = parameter * FINITE_DIFFERENCE_STEP
    finite_difference = (compiled(parameter + step) - compiled(parameter - step)) / (2 * step)
    np.testing.assert_allclose(derivative, finite_difference, rtol=1e-5, atol=1e-9, err_msg="gradient")
    warm_seconds = min(time_repeated_calls(gradient, parameter))
    emit_measurements(gradient_first_seconds=cold_seconds, gradient_seconds=warm_seconds)


def main() -> None:
    name, *options = sys.argv[1:]
    port = load_port(name)
    initialize_jax()
    answer, first_seconds = time_call(port.compute_answer)
    emit_measurements(answer=answer, first_seconds=first_seconds)
    if "--transformations" in options:
        measure_transformations(port, *max(answer, key=lambda entry: entry[1]))


if __name__ == "__main__":
    main()
