"""Quadrature rules: the points and weights of one panel of an integral or of an unbounded sum.

Arrays have a panel's points along axis 0, and the batch of integrals along axis 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf, log
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from ..ir.node import Node
from ..ir.ops import Array
from .resolution import MonitoringOptions, OperandValues, bound_subgrid_mass, bound_unresolved_mass

_LOBATTO_SIZE = 21
_ABSCISSAS = np.r_[-1, legendre.Legendre.basis(_LOBATTO_SIZE - 1).deriv().roots().real, 1]
_UNIT_ABSCISSAS = (_ABSCISSAS + 1) / 2
TO_LEGENDRE = np.linalg.inv(legendre.legvander(_ABSCISSAS, _LOBATTO_SIZE - 1))
"""Maps values at the abscissas to the Legendre coefficients of their interpolant."""
_MIN_FLOAT_COUNT = 2**11
"""A panel that spans fewer floats than this is too narrow to resolve a peak."""
_SLICE_COUNT = 2**12
_SCALE_MULTIPLIER = 4.0
_TAIL_SCALES = 6.0
"""Beyond this many scales from the center, an integrand that has already decayed may overflow."""
_SUM_SIZE = 64
"""A panel of up to this many integers is summed exactly."""


class IntegrationBounds[T = Node](NamedTuple):
    """The bounds of a variable, and the approximate location and scale of its prior."""

    low: T
    high: T
    center: T
    scale: T


type ArrayBounds = IntegrationBounds[Array]
BOUND_COUNT = len(IntegrationBounds._fields)


class IntegrandValues(NamedTuple):
    log_weights: Array
    errors: Array
    """The error estimates of inner integrals."""
    values: Array | None
    """The quantity whose mean is requested."""
    operands: OperandValues | None


class Integrand(NamedTuple):
    """A batch of integrands, with the bounds, breakpoints and monitoring options that a rule requires."""

    evaluate: Callable[[Array], IntegrandValues]
    bounds: ArrayBounds
    breakpoints: Array
    monitoring: MonitoringOptions


class PanelValues(NamedTuple):
    log_weights: Array
    """The log of the integrand, times the Jacobian of the rule's change of variables."""
    errors: Array
    values: Array | None
    log_lost_mass: Array
    """The log of the mass that overflow or extrapolation may have lost."""
    log_unresolved_mass: Array
    """The log of the mass that the monitored operands allow between points. +inf ends the refinement."""


@dataclass(frozen=True)
class LobattoRule:
    """Gauss–Lobatto panels, whose points include their ends, so no feature can lie between two panels.

    There are two changes of variables. The unconstrained coordinate u is the variable itself, or the log of
    its distance from a bound at which the density may be singular. The panel coordinate t runs from −1 to 1
    as u runs over the real line. The methods expect `bounds` from `transform_bounds`.
    """

    is_low_singular: bool = False
    is_high_singular: bool = False
    min_inset: float = 1e-9
    """The fraction by which a panel's end points are inset, to be on the panel's side of a discontinuity."""
    tail_scales: float = _TAIL_SCALES
    size = _LOBATTO_SIZE
    max_inset = 1 / 512
    dtype = float

    def _unconstrain_value(self, xp: ModuleType, value: Array, bounds: ArrayBounds) -> Array:
        def compute_log(distance: Array) -> Array:
            return xp.where(distance > 0, xp.log(xp.where(distance > 0, distance, 1)), -inf)

        if not self.is_high_singular:
            return compute_log(value - bounds.low) if self.is_low_singular else value
        log_low_distance = compute_log(value - bounds.low) if self.is_low_singular else 0
        return log_low_distance - compute_log(bounds.high - value)

    def _constrain_value(self, xp: ModuleType, u: Array, bounds: ArrayBounds) -> tuple[Array, Array | float]:
        """Return the variable's value at `u`, and the log of its derivative."""
        if self.is_low_singular and self.is_high_singular:
            width, odds = bounds.high - bounds.low, xp.exp(-abs(u))
            distance = width * odds / (1 + odds)
            value = xp.where(u < 0, bounds.low + distance, bounds.high - distance)
            return value, xp.log(width) - abs(u) - 2 * xp.log1p(odds)
        if self.is_low_singular:
            return bounds.low + xp.exp(u), u
        return (bounds.high - xp.exp(-u), -u) if self.is_high_singular else (u, 0.0)

    def _decompactify_value(self, t: Array, bounds: ArrayBounds) -> Array:
        return bounds.center + _SCALE_MULTIPLIER * bounds.scale * t / ((1 - t) * (1 + t))

    def map_to_variable(self, xp: ModuleType, t: Array, bounds: ArrayBounds) -> Array:
        return self._constrain_value(xp, self._decompactify_value(t, bounds), bounds)[0]

    def map_to_panel(self, xp: ModuleType, value: Array, bounds: ArrayBounds) -> Array:
        """Invert `map_to_variable`. NaN maps to −1."""
        u = self._unconstrain_value(xp, value, bounds)
        offset = (u - bounds.center) / (_SCALE_MULTIPLIER * bounds.scale)
        is_finite = abs(offset) < 1e15
        safe_offset = xp.where(is_finite, offset, 0)
        t = 2 * safe_offset / (1 + xp.sqrt(1 + 4 * safe_offset**2))
        return xp.where(is_finite, t, xp.where(offset > 0, 1, -1))

    def transform_bounds(self, xp: ModuleType, bounds: ArrayBounds) -> ArrayBounds:
        """Return `bounds` with a finite center and a positive scale, both in u."""
        center, scale = self._unconstrain_value(xp, bounds.center, bounds), bounds.scale
        if self.is_low_singular or self.is_high_singular:
            scale = xp.minimum(scale * xp.exp(-self._constrain_value(xp, center, bounds)[1]), 3)
        is_valid = xp.isfinite(center) & xp.isfinite(scale) & (scale > 0)
        center = xp.where(xp.isfinite(center), center, 0)
        return bounds._replace(center=center, scale=xp.where(is_valid, scale, 1))

    def compute_edges(self, xp: ModuleType, breakpoints: Array, bounds: ArrayBounds) -> Array:
        """Return t at the bounds, the breakpoints and the midpoint of a wide gap, padded with t[0]."""
        ends = xp.stack(xp.broadcast_arrays(bounds.low, bounds.high, breakpoints[0]))[:2]
        t = self.map_to_panel(xp, xp.concatenate([ends, breakpoints]), bounds)
        # With a NaN bound the integrand must still be evaluated, so that the result is NaN too.
        t = xp.where(xp.isnan(bounds.high - bounds.low) & (np.arange(len(t)) == 1)[:, None], 1, t)
        left, right = xp.where(t < 0, t, -1).max(0), xp.where(t >= 0, t, 1).min(0)
        inner_edges = xp.concatenate([t[2:], xp.where(right - left > 1.25, (left + right) / 2, t[0])[None]])
        return xp.concatenate(
            [t[:2], xp.where((inner_edges > t[0]) & (inner_edges < t[1]), inner_edges, t[0])]
        )

    def compute_midpoint(self, xp: ModuleType, start: Array, end: Array) -> Array:
        return (start + end) / 2

    def evaluate_panel(self, xp: ModuleType, integrand: Integrand, start: Array, end: Array) -> PanelValues:
        bounds, monitoring = integrand.bounds, integrand.monitoring
        width, eps = end - start, float(np.finfo(start.dtype).eps)
        fractions, rule_indices = _UNIT_ABSCISSAS, slice(None)
        if monitoring.has_end_probes:
            fractions = np.insert(fractions, [1, self.size - 1], [eps**0.4, 1 - eps**0.4])
            rule_indices = np.r_[0, 2 : self.size, self.size + 1]
        float_spacing = eps * abs(bounds.center) / (_SCALE_MULTIPLIER * bounds.scale)
        inset = xp.clip(
            xp.maximum(512 * eps, 2 * float_spacing), self.min_inset * width, self.max_inset * width
        )
        t = start + xp.clip(width * fractions.astype(start.dtype)[:, None], inset, width - inset)
        if monitoring.has_end_probes:
            point_indices = np.arange(len(t))[:, None]
            t = t + inset * (point_indices == 1) - inset * (point_indices == self.size)
        u = self._decompactify_value(t, bounds)
        log_jacobians = xp.log(
            _SCALE_MULTIPLIER * bounds.scale * width * (1 + t * t) / ((1 - t) * (1 + t)) ** 2
        )
        (log_weights, errors, values, operands), log_misfits = self._evaluate_unconstrained(xp, integrand, u)
        distances = abs(u - bounds.center)
        is_lost = (~(log_weights < inf) & (distances > self.tail_scales * bounds.scale)) | ~(
            log_jacobians < inf
        )
        log_weights = xp.where(is_lost, -inf, log_weights)
        log_lost_mass = xp.where(is_lost.any(0), log_weights.max(0) + xp.log(bounds.scale), -inf)
        log_unresolved = xp.full_like(log_lost_mass, -inf)
        if operands:
            gaps = np.diff(fractions).astype(start.dtype)[:, None]
            log_lengths = xp.minimum(log_jacobians[1:], log_jacobians[:-1]) + np.log(gaps)
            # Rounding noise dominates an operand in tiny gaps, and very far from the center.
            min_gap = eps**0.75 + 16 * float_spacing
            is_near = xp.minimum(distances[1:], distances[:-1]) < bounds.scale / eps**0.4
            log_lengths = xp.where(is_near & (gaps * width > min_gap), log_lengths, -inf)
            log_unresolved = bound_unresolved_mass(xp, operands, log_weights, gaps, log_lengths, monitoring)
            # `bound_unresolved_mass` does not cover peaks within the inset or in exempt gaps.
            min_width = _MIN_FLOAT_COUNT * (eps + float_spacing)
            if self.is_low_singular or self.is_high_singular:
                points, log_slopes = self._constrain_value(xp, u, bounds)
                spacings = xp.nan_to_num(eps * abs(points) * width * xp.exp(-log_slopes - log_jacobians))
                min_width = min_width + _MIN_FLOAT_COUNT * spacings.min(0)
            by_kind = {kind: array[rule_indices] for kind, array in operands.by_kind.items()}
            is_tiny, margin = width < 256 * min_gap + min_width, (inset + min_gap) / width
            rule_operands, rule_gaps = operands._replace(by_kind=by_kind), self.compute_gaps(xp, start, end)
            log_subgrid = bound_subgrid_mass(xp, rule_operands, log_weights, rule_gaps, margin, is_tiny)
            # A panel under `min_width / 4` is between nearly equal breakpoints. Neighbors detect its peak.
            has_peak = (log_subgrid > -inf) & is_near.any(0) & (width > min_width / 4)
            log_subgrid = xp.where(width < min_width, inf, log_subgrid)
            log_unresolved = xp.maximum(log_unresolved, xp.where(has_peak, log_subgrid, -inf))
        log_weights = xp.where(is_lost, -inf, log_weights + log_jacobians)
        # In a window that spans few floats, the rounding of its edges is the main error.
        rounding_error = (eps * abs(start) + float_spacing) / width
        is_window = (rounding_error > eps**0.3) & (abs(log_weights[0] - log_weights[-1]) < eps**0.6)
        log_rounding_mass = xp.where(is_window, log_weights[0] + xp.log(rounding_error), -inf)
        log_lost_mass = xp.maximum(log_lost_mass, log_rounding_mass)
        if log_misfits is not None:
            log_errors = xp.where(log_weights > -inf, log_weights + log_misfits, -inf)
            log_lost_mass = xp.maximum(log_lost_mass, log_errors.max(0))
        log_weights, values = log_weights[rule_indices], None if values is None else values[rule_indices]
        return PanelValues(log_weights, errors[rule_indices], values, log_lost_mass, log_unresolved)

    def _evaluate_unconstrained(
        self, xp: ModuleType, integrand: Integrand, u: Array
    ) -> tuple[IntegrandValues, Array | None]:
        """Return the integrand in u, and the log of the relative error of any extrapolation.

        Where floats cannot distinguish a point from a singular bound, the integrand is extrapolated as a
        power of the distance. That region contains a sixth of the mass of Beta(1, 0.05).
        """
        if not (self.is_low_singular or self.is_high_singular):
            return integrand.evaluate(u), None
        bounds, breakpoints, finfo = integrand.bounds, integrand.breakpoints, np.finfo(u.dtype)
        is_inside = (breakpoints > bounds.low) & (breakpoints < bounds.high)
        breakpoints = self._unconstrain_value(xp, breakpoints, bounds)

        def compute_cutoff(bound: Array, is_singular: bool, sign: int) -> Array | float:
            if not is_singular:
                return log(finfo.max) / 3
            unit = bounds.high - bounds.low if self.is_low_singular and self.is_high_singular else 1
            min_distance = xp.maximum(abs(bound) / unit * float(finfo.eps) ** 0.5, float(finfo.tiny) ** 0.3)
            return xp.maximum(-xp.log(min_distance), xp.where(is_inside, sign * breakpoints + 3, -inf).max(0))

        min_u = -compute_cutoff(bounds.low, self.is_low_singular, -1)
        max_u = compute_cutoff(bounds.high, self.is_high_singular, 1)
        is_above, clipped_u = u[-1] > max_u, xp.clip(u, min_u, max_u)
        # Three probes, one unit apart from the cutoff inward, give the slope and the curvature there.
        probe_offsets = xp.where(is_above, -1, 1) * np.arange(3, dtype=u.dtype)[:, None]
        probes = xp.where(is_above, max_u, min_u) + probe_offsets
        points, log_jacobians = self._constrain_value(xp, xp.concatenate([clipped_u, probes]), bounds)
        log_weights, errors, values, operands = integrand.evaluate(points)
        log_weights, excess = log_weights + log_jacobians, abs(u - clipped_u)

        def extrapolate_linearly(array: Array) -> Array:
            return array[:-3] + xp.where(xp.isfinite(array[-3:]).all(0), array[-3] - array[-2], 0) * excess

        curvature = abs(log_weights[-3] - 2 * log_weights[-2] + log_weights[-1])
        curvature = xp.where(xp.isfinite(log_weights[-3:]).all(0), curvature, 0)
        log_misfits = xp.where(excess > 0, xp.log(xp.minimum(curvature, 1) / self.size), -inf)
        operands = operands and OperandValues(
            extrapolate_linearly(operands.log_step_envelope + log_jacobians),
            extrapolate_linearly(operands.log_envelope + log_jacobians),
            {kind: array[:-3] for kind, array in operands.by_kind.items()},
        )
        values = None if values is None else extrapolate_linearly(values)
        return IntegrandValues(extrapolate_linearly(log_weights), errors[:-3], values, operands), log_misfits

    def get_weights(self, dtype: np.dtype) -> np.ndarray:
        return TO_LEGENDRE[0].astype(dtype)[:, None]

    def get_null_weights(self, dtype: np.dtype) -> np.ndarray:
        """Return a null rule, whose sum vanishes for polynomials of low degree and so estimates an error."""
        return TO_LEGENDRE[-2:].sum(0).astype(dtype)[:, None] / 2

    def estimate_error(self, xp: ModuleType, heights: Array, start: Array, end: Array) -> Array:
        """Return a bound on the error from a step or a kink. A smooth integrand's error is far smaller."""
        return abs(TO_LEGENDRE[-3:].astype(heights.dtype) @ heights).max(0) / 2

    def compute_gaps(self, xp: ModuleType, start: Array, end: Array) -> Array:
        return np.diff(_UNIT_ABSCISSAS).astype(start.dtype)[:, None]

    @staticmethod
    @cache
    def get_cumulative_weights() -> np.ndarray:
        """Return, for each edge of a panel's equal slices, the weights of the integral up to that edge."""
        vandermonde = legendre.legvander(np.linspace(-1, 1, _SLICE_COUNT + 1), _LOBATTO_SIZE)
        return vandermonde @ legendre.legint(TO_LEGENDRE, lbnd=-1) / 2

    def locate_slice(
        self, xp: ModuleType, start: Array, end: Array, index: Array, bounds: ArrayBounds
    ) -> Array:
        """Return the variable's value at a fractional `index` into the slices of a panel."""
        return self.map_to_variable(xp, start + (end - start) * index / _SLICE_COUNT, bounds)


@dataclass(frozen=True)
class SummationRule:
    """Half-open panels of integers. A panel too long to sum exactly has its mass as its error estimate."""

    size = _SUM_SIZE
    max_inset = 0
    dtype = int

    def transform_bounds(self, xp: ModuleType, bounds: ArrayBounds) -> ArrayBounds:
        return bounds._replace(center=xp.where(xp.isfinite(bounds.center), bounds.center, 0))

    def compute_edges(self, xp: ModuleType, breakpoints: Array, bounds: ArrayBounds) -> Array:
        max_integer = 0.25 / float(np.finfo(breakpoints.dtype).eps) ** 0.75
        low, high, central_start, _ = xp.broadcast_arrays(
            bounds.low, bounds.high + 1, bounds.center - self.size // 2, breakpoints[0]
        )
        ends = xp.clip(xp.stack([low, high]), -max_integer, max_integer)
        inner_edges = [central_start[None], central_start[None] + self.size, breakpoints, breakpoints + 1]
        inner_edges = xp.floor(xp.concatenate(inner_edges) + 1e-9)
        return xp.concatenate(
            [ends, xp.where((inner_edges > ends[0]) & (inner_edges < ends[1]), inner_edges, ends[0])]
        )

    def compute_midpoint(self, xp: ModuleType, start: Array, end: Array) -> Array:
        half_width = self.size * xp.ceil((end - start) / (2 * self.size))
        return start + xp.minimum(half_width, xp.maximum(abs(start), self.size))

    def _compute_offsets(self, xp: ModuleType, start: Array, end: Array) -> Array:
        """Return consecutive offsets for a short panel, and geometrically spaced ones for a long panel."""
        indices = np.arange(self.size, dtype=start.dtype)[:, None]
        growth = xp.maximum(end - start - self.size + 1, 1)
        return indices + xp.floor(growth ** (indices / (self.size - 1))) - 1

    def evaluate_panel(self, xp: ModuleType, integrand: Integrand, start: Array, end: Array) -> PanelValues:
        bounds, monitoring = integrand.bounds, integrand.monitoring
        points, rule_indices = start + self._compute_offsets(xp, start, end), slice(None)
        log_counts = xp.log(xp.concatenate([self.compute_gaps(xp, start, end), xp.ones_like(points[:1])]))
        if monitoring.kinds:
            # An extra point next to the end gives the operands' slopes there.
            points = xp.concatenate([points[:-1], xp.maximum(points[-1:] - 1, points[-2:-1]), points[-1:]])
            rule_indices = np.r_[: self.size - 1, self.size]
        log_weights, errors, values, operands = integrand.evaluate(xp.minimum(points, end - 1))
        is_tail = abs(points - bounds.center) > _TAIL_SCALES * bounds.scale + self.size
        is_lost = is_tail & ~(log_weights < inf)
        log_weights = xp.where(is_lost | (points >= end), -inf, log_weights)
        log_lost_mass = xp.where(is_lost.any(0), log_weights.max(0), -inf)
        log_unresolved = xp.full_like(log_lost_mass, -inf)
        if operands:
            gaps = points[1:] - points[:-1]
            log_lengths = xp.where(gaps > 1, xp.log(gaps), -inf)
            log_unresolved = bound_unresolved_mass(xp, operands, log_weights, gaps, log_lengths, monitoring)
        log_weights = log_weights[rule_indices] + log_counts
        values = None if values is None else values[rule_indices]
        return PanelValues(log_weights, errors[rule_indices], values, log_lost_mass, log_unresolved)

    def get_weights(self, dtype: np.dtype) -> int:
        return 1

    def estimate_error(self, xp: ModuleType, heights: Array, start: Array, end: Array) -> Array:
        return xp.where(end - start > self.size, abs(heights).sum(0), 0)

    def compute_gaps(self, xp: ModuleType, start: Array, end: Array) -> Array:
        return xp.diff(self._compute_offsets(xp, start, end), axis=0)

    def get_cumulative_weights(self) -> np.ndarray:
        return np.tri(self.size + 1, self.size, -1)

    def locate_slice(
        self, xp: ModuleType, start: Array, end: Array, index: Array, bounds: ArrayBounds
    ) -> Array:
        return xp.minimum(start + xp.floor(index), end - 1)


type QuadratureRule = LobattoRule | SummationRule
