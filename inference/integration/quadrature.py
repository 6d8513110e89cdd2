"""Adaptive quadrature as one graph operation, which computes a batch of independent integrals.

Each integral starts with a panel between each pair of adjacent breakpoints, and bisects the panels with
the largest errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, prod

import numpy as np

from ..diagnostics.errors import ModelError
from ..ir.graph import get_current_graph
from ..ir.node import Node, make_aval
from ..ir.ops import Array, Backend, Op
from .budget import open_budget
from .chunking import get_batch_shape, map_chunks
from .cumulative import integrate_factorized
from .derivatives import refine_mesh_with_jvp
from .problem import QuadratureProblem, ResultField
from .refinement import integrate_with_numpy


@dataclass(frozen=True)
class Quadrature(QuadratureProblem):
    """The operation that solves a `QuadratureProblem`, mapping `InputGroups` to a `ResultField` vector."""

    is_cost_check: bool = False
    """If true, an eager call only enforces `limits.points`, and the result is meaningless."""
    requires_reverse_mode = True
    """A NaN derivative reports an error above the tolerance, and forward mode would drop it."""

    def __call__(self, backend: Backend, *inputs: Array) -> Array:
        used_inputs = inputs[: self.input_count]
        if backend.xp is np:
            result = self._integrate_with_numpy(backend, used_inputs)
        else:
            result = map_chunks(backend, self._integrate_with_jax, used_inputs, self.chunk_size)
        return backend.xp.broadcast_to(result, (*get_batch_shape(backend, inputs), len(ResultField)))

    def _integrate_with_jax(self, flat_inputs: list[Array]) -> Array:
        return refine_mesh_with_jvp(self, flat_inputs).result

    def _integrate_with_numpy(self, backend: Backend, inputs: Sequence[Array]) -> Array:
        integrate_chunk = partial(integrate_factorized if self.factorization else integrate_with_numpy, self)
        integrate_batch = partial(map_chunks, backend, integrate_chunk, inputs, 4 * self.chunk_size)
        with open_budget(self.site_names, prod(get_batch_shape(backend, inputs))) as budget:
            if budget and self.depth > 2:
                budget.pilot_weight = 1.0
                integrate_batch()
                budget.pilot_weight = None
            if self.is_cost_check and not (budget and budget.estimated_points > budget.max_points):
                return np.zeros(len(ResultField))
            return integrate_batch()

    def add_to_graph(self, inputs: Sequence[Node]) -> Node:
        """Return the result's node. If it depends on a variable, the enclosing integral checks its error."""
        graph = get_current_graph()
        result = graph.apply_op(Op(self), inputs, make_aval((len(ResultField),), graph.float_dtype))
        if result.variables or self.is_cost_check:
            return result
        is_concrete = graph.is_eager and not result.is_traced
        if is_concrete and _exceeds_tolerance(result.get_concrete_value(), self.tolerance).any():
            raise ModelError(
                f"The sum or integral over {', '.join(map(repr, self.site_names))} cannot be brought within "
                f"the tolerance of {self.tolerance:g}. It may diverge, as the mean of a Cauchy does, or have "
                "too many steps or spikes. Smooth the model, or allow more error with @infer(tolerance=...)."
                + get_precision_hint()
            )
        graph.error_estimates.append(get_result_field(result, ResultField.ERROR))
        return graph.apply_op(Op(_mask_inaccurate, (self.tolerance,)), [result], result.aval)


def get_precision_hint() -> str:
    is_single = get_current_graph().float_dtype == np.float32
    return " JAX is in single precision, which is often too coarse." if is_single else ""


def get_result_field(result: Node, field: ResultField) -> Node:
    op = Op(_select_field, (int(field),), is_data_movement=True)
    return get_current_graph().apply_op(op, [result], make_aval((), result.dtype))


def _select_field(backend: Backend, result: Array, index: int) -> Array:
    return result[..., index]


def _mask_inaccurate(backend: Backend, result: Array, tolerance: float) -> Array:
    is_estimate = np.arange(len(ResultField)) != ResultField.ERROR
    return backend.xp.where(_exceeds_tolerance(result, tolerance)[..., None] & is_estimate, np.nan, result)


def _exceeds_tolerance(result: Array, tolerance: float) -> Array:
    # A NaN integrand is reported elsewhere, and only if its execution is not rejected.
    return (result[..., ResultField.ERROR] > tolerance) & (result[..., ResultField.LOG_MASS] < inf)
