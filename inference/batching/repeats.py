"""Finds the rows of a traced column that must be equal, from the operations that computed it.

A parameter for each participant reaches the rows through a gather, and row-wise arithmetic preserves those
repeats. The rows of any operation that is not recognized count as distinct, which costs only time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr

from .._compat import TracedOperation, get_traced_operation, unwrap_tracer
from ..distributions.columnar import find_unique_rows
from ..ir.numpy_rules import POINTWISE_PRIMITIVES
from ..ir.ops import Array

type InputFinder = Callable[[object], Sequence[object] | None]

_DIMENSION_PARAMS = {"squeeze": "dimensions", "concatenate": "dimension", "stack": "axis"} | dict.fromkeys(
    ["reduce_sum", "reduce_prod", "reduce_max", "reduce_min"], "axes"
)
"""For each primitive that affects only some dimensions, the parameter that lists those dimensions."""


def find_equal_rows(column: Array) -> np.ndarray:
    """Return an integer code for each row. Rows with equal codes have equal values and derivatives."""
    sources = _find_sources(column, _get_tracer_inputs)
    has_numpy_dtypes = all(isinstance(getattr(source, "dtype", None), np.dtype) for source in sources)
    if not has_numpy_dtypes or any(isinstance(source, Tracer) for source in sources):
        return np.arange(len(column))
    return find_unique_rows([np.zeros(len(column)), *map(np.asarray, sources)])[1]


def _find_sources(output: object, get_inputs: InputFinder) -> list[object]:
    """Return the arrays such that each row of `output` depends only on the same row of each array."""
    sources, visited_values, stack = [], {}, [output]
    while stack:
        value = stack.pop()
        if id(value) not in visited_values and _get_leading_shape(value) not in [(), (1,)]:
            visited_values[id(value)] = value
            inputs = get_inputs(value)
            if inputs is None:
                sources.append(value)
            stack += inputs or []
    return sources


def _get_leading_shape(value: object) -> tuple[int, ...]:
    return getattr(getattr(value, "aval", value), "shape", ())[:1]


def _get_tracer_inputs(tracer: object) -> Sequence[object] | None:
    operation = get_traced_operation(tracer)
    return _get_row_inputs(operation, tracer) if operation else unwrap_tracer(tracer)


def _get_row_inputs(operation: TracedOperation, output: object) -> Sequence[object] | None:
    """Return the inputs that determine `output` row by row, or None if the operation may mix rows."""
    name, inputs = operation.primitive_name, operation.inputs
    params: Mapping[str, Any] = operation.params
    if name in POINTWISE_PRIMITIVES or name == "add_any":
        return inputs
    if name in _DIMENSION_PARAMS:
        return None if 0 in np.ravel(params[_DIMENSION_PARAMS[name]]) else inputs
    if name in ("slice", "reshape"):
        keeps_rows = _get_leading_shape(inputs[0]) == _get_leading_shape(output)
        return inputs if keeps_rows and not params.get("dimensions") else None
    if name == "broadcast_in_dim":
        dimensions = params["broadcast_dimensions"]
        if 0 not in dimensions:
            return []
        return inputs if dimensions[0] == 0 else None
    if name == "gather":
        numbers = params["dimension_numbers"]
        return None if 0 in numbers.offset_dims or numbers.operand_batching_dims else inputs[1:]
    if name in ("jit", "custom_jvp_call"):
        return _get_call_inputs(params["jaxpr" if name == "jit" else "call_jaxpr"].jaxpr, operation)
    return None


def _get_call_inputs(jaxpr: Jaxpr, call: TracedOperation) -> Sequence[object] | None:
    operations = {
        id(output): TracedOperation(equation.primitive.name, equation.params, equation.invars, index)
        for equation in jaxpr.eqns
        for index, output in enumerate(equation.outvars)
    }
    arguments = dict(zip(map(id, jaxpr.invars), call.inputs, strict=True))

    def get_inputs(variable: object) -> Sequence[object] | None:
        return _get_row_inputs(operations[id(variable)], variable) if id(variable) in operations else None

    sources = _find_sources(jaxpr.outvars[call.output_index], get_inputs)
    if all(id(source) in arguments for source in sources):
        return [arguments[id(source)] for source in sources]
    return None
