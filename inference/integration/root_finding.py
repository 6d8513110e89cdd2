"""Differentiable numerical root finding, for quantiles and for steps that cannot be solved symbolically."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.graph import get_current_graph
from ..ir.indexing import reshape, unflatten_axes
from ..ir.node import Node, make_aval
from ..ir.ops import Array, Backend, Op
from ..ir.subgraph import Subgraph
from ..ir.variables import create_variable
from ..sum_product.log_weights import LogWeight, to_node
from .chunking import get_batch_size, map_chunks
from .rules import BOUND_COUNT, IntegrationBounds, LobattoRule
from .variable import IntegrationVariable

_GRID_SIZE = 64
_MAX_CROSSINGS = 4
_SECANT_STEPS = 10
_SECTION_COUNT = 4


def find_zero_crossings(function: Node, variable: IntegrationVariable) -> Node:
    """Return the first `_MAX_CROSSINGS` zeros of `function` at which it changes sign, padded with NaN."""
    assert isinstance(variable.rule, LobattoRule)
    graph = get_current_graph()
    if function.shape:
        element_axis = graph.create_unique_axis("element", function.size)
        function = unflatten_axes(reshape(function, (function.size,)), (element_axis,))
    subgraph, arguments = Subgraph.from_outputs([function], [variable.node])
    op, aval = Op(_CrossingFinder(subgraph, variable.rule)), make_aval((_MAX_CROSSINGS,), graph.float_dtype)
    return graph.apply_op(op, [*variable.bounds, *arguments], aval)


def find_quantile(cdf: Callable[[Node], LogWeight], probability: Node) -> Node:
    """Return the smallest value at which the nondecreasing function `cdf` reaches `probability`."""
    variable = create_variable("a quantile", float)
    subgraph, arguments = Subgraph.from_outputs([to_node(cdf(variable))], [variable])
    op = Op(_QuantileFinder(subgraph))
    return get_current_graph().apply_op(op, [probability, *arguments], variable.aval)


class _SecantState(NamedTuple):
    previous: Array
    current: Array
    previous_residual: Array
    residual: Array


@dataclass(frozen=True)
class _CrossingFinder:
    """Scans a grid for changes of sign, and refines each by the secant method."""

    function: Subgraph
    rule: LobattoRule

    def __call__(self, backend: Backend, *inputs: Array) -> Array:
        return _find_batched_roots(backend, self, inputs, chunk_size=2**9)

    def compute_residuals(
        self, xp: ModuleType, points: Array, inputs: list[Array], has_tangent: bool = False
    ) -> Array:
        arguments = [array[None] for array in inputs[BOUND_COUNT:]]
        (residuals,) = self.function.evaluate_arrays(xp, [points, *arguments], has_tangent)
        return xp.broadcast_to(residuals, points.shape)

    def find_roots(self, xp: ModuleType, inputs: list[Array]) -> Array:
        bounds = self.rule.transform_bounds(xp, IntegrationBounds(*inputs[:BOUND_COUNT]))
        breakpoints = xp.broadcast_to(bounds.low, (1, get_batch_size(inputs)))
        start, end = self.rule.compute_edges(xp, breakpoints, bounds)[:2]
        fractions = np.linspace(1e-6, 1 - 1e-6, _GRID_SIZE, dtype=start.dtype)[:, None]
        grid = self.rule.map_to_variable(xp, start + (end - start) * fractions, bounds)
        residuals = self.compute_residuals(xp, grid, inputs)
        left, right = residuals[:-1], residuals[1:]
        has_crossing = ((left > 0) != (right > 0)) & xp.isfinite(right - left)
        indices = xp.argsort(~has_crossing, 0, stable=True)[:_MAX_CROSSINGS]
        ends = [xp.take_along_axis(array, indices, 0) for array in (grid[:-1], grid[1:], left, right)]
        state = initial_state = _SecantState(*ends)

        def take_secant_step(_: object, state: _SecantState) -> _SecantState:
            previous, current, previous_residual, residual = state
            change = xp.where(residual == previous_residual, np.inf, residual - previous_residual)
            point = current - residual * (current - previous) / change
            point = xp.clip(point, initial_state.previous, initial_state.current)
            return _SecantState(current, point, residual, self.compute_residuals(xp, point, inputs))

        if xp is np:
            for step in range(_SECANT_STEPS):
                state = take_secant_step(step, state)
        else:
            state = lax.fori_loop(0, _SECANT_STEPS, take_secant_step, state)
        # At a discontinuity, the function changes sign without approaching 0.
        is_root = abs(state.residual) < 1e-5 * abs(initial_state.residual - initial_state.previous_residual)
        return xp.where(xp.take_along_axis(has_crossing, indices, 0) & is_root, state.current, np.nan)


class _Bracket(NamedTuple):
    ends: Array
    residuals: Array


@dataclass(frozen=True)
class _QuantileFinder:
    """Subdivides a bracket on an arcsinh scale, which is spaced like floats and so needs no initial guess."""

    cdf: Subgraph

    def __call__(self, backend: Backend, *inputs: Array) -> Array:
        return _find_batched_roots(backend, self, inputs, chunk_size=2**12)[..., 0]

    def compute_residuals(
        self, xp: ModuleType, points: Array, inputs: list[Array], has_tangent: bool = False
    ) -> Array:
        (cdf,) = self.cdf.evaluate_arrays(xp, [points, *[array[None] for array in inputs[1:]]], has_tangent)
        return xp.broadcast_to(cdf - inputs[0], points.shape)

    def find_roots(self, xp: ModuleType, inputs: list[Array]) -> Array:
        probability, finfo = inputs[0], np.finfo(inputs[0].dtype)
        fractions = np.arange(_SECTION_COUNT + 1, dtype=finfo.dtype)[:, None] / _SECTION_COUNT
        unit, tolerance = float(finfo.tiny) ** 0.2, 1e-4 * xp.minimum(probability, 1 - probability)

        def is_too_wide(bracket: _Bracket) -> Array:
            ends, residuals = bracket
            is_divisible = ends[1] - ends[0] > 4 * finfo.eps * abs(ends[1]) + 1e-12
            return (is_divisible & (residuals[1] - residuals[0] > tolerance)).any()

        def narrow_bracket(bracket: _Bracket) -> _Bracket:
            grid = bracket.ends[0] * (1 - fractions) + bracket.ends[1] * fractions
            interior = self.compute_residuals(xp, unit * xp.sinh(grid[1:-1]), inputs)
            residuals = xp.concatenate([bracket.residuals[:1], interior, bracket.residuals[1:]])
            indices = (interior < 0).sum(0) + np.arange(2)[:, None]
            return _Bracket(xp.take_along_axis(grid, indices, 0), xp.take_along_axis(residuals, indices, 0))

        signs = xp.broadcast_to(np.array([[-1], [1]], finfo.dtype), (2, get_batch_size(inputs)))
        bracket = _Bracket(signs * -1.5 * float(np.log(unit)), (signs + 1) / 2 - probability)
        if xp is np:
            while is_too_wide(bracket):
                bracket = narrow_bracket(bracket)
        else:
            bracket = lax.while_loop(is_too_wide, narrow_bracket, bracket)
        (low, high), residuals = unit * xp.sinh(bracket.ends), bracket.residuals
        return (low + (high - low) * residuals[0] / (residuals[0] - residuals[1]))[None]


type _RootFinder = _CrossingFinder | _QuantileFinder
"""An operation whose `find_roots` returns the roots along axis 0, and the batch along axis 1."""


def _find_batched_roots(
    backend: Backend, finder: _RootFinder, inputs: Sequence[Array], chunk_size: int
) -> Array:
    find_roots = partial(finder.find_roots, np) if backend.xp is np else partial(_find_roots_with_jax, finder)
    return map_chunks(backend, lambda flat_inputs: find_roots(flat_inputs).T, inputs, chunk_size)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _find_roots_with_jax(finder: _RootFinder, inputs: list[Array]) -> Array:
    return finder.find_roots(jnp, inputs)


@_find_roots_with_jax.defjvp
def _compute_jvp(
    finder: _RootFinder, primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Array, Array]:
    """Differentiate the roots by the implicit function theorem."""
    roots = _find_roots_with_jax(finder, *primals)
    compute_residuals = partial(finder.compute_residuals, jnp, has_tangent=True)
    points = jnp.where(jnp.isnan(roots), 0, roots)
    _, slope = jax.jvp(lambda points: compute_residuals(points, *primals), [points], [jnp.ones_like(roots)])
    _, residual_tangent = jax.jvp(partial(compute_residuals, points), primals, tangents)
    return roots, residual_tangent * jnp.where(jnp.isfinite(roots / slope), -1 / slope, 0)
