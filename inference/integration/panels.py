"""Estimates the mass, the mean and the error of single panels, and of a mesh of panels.

A mesh's arrays have its panels along axis 0, and the batch of integrals along axis 1.
"""

from math import inf
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax.dtypes import canonicalize_dtype

from ..ir.ops import Array
from .problem import BatchInputs, QuadratureProblem
from .rules import PanelValues, QuadratureRule

_MIN_MASS_FRACTION = 1e-4


class PanelEstimate(NamedTuple):
    log_mass: Array
    log_error: Array
    """+inf for a panel that has yet to be evaluated."""
    mean: Array
    deviation: Array
    """The mean absolute deviation from `mean`."""
    mean_error: Array
    inherited_error: Array
    """The mean error estimate of the inner integrals."""
    log_unresolved_mass: Array


class Mesh(NamedTuple):
    """The panels of a batch of integrals, padded with panels of width 0."""

    start: Array
    end: Array
    estimates: PanelEstimate


class MeshEstimate(NamedTuple):
    result: Array
    """Indexed by integral and by `ResultField`."""
    log_panel_errors: Array
    """The log of each panel's contribution to the relative error."""
    is_finished: Array
    """Whether the error is within the tolerance, or bisection cannot reduce it to the tolerance."""


def create_mesh(xp: ModuleType, start: Array, end: Array) -> Mesh:
    """Return a mesh of panels that have yet to be evaluated."""
    return Mesh(start, end, create_pending_estimate(xp, end > start))


def create_pending_estimate(xp: ModuleType, is_used: Array) -> PanelEstimate:
    dtype = canonicalize_dtype(float)
    log_mass, log_unresolved = (xp.full(is_used.shape, -inf, dtype) for _ in range(2))
    mean, deviation, mean_error, inherited_error = (xp.zeros(is_used.shape, dtype) for _ in range(4))
    log_error = xp.where(is_used, inf, -inf).astype(dtype)
    return PanelEstimate(log_mass, log_error, mean, deviation, mean_error, inherited_error, log_unresolved)


def estimate_panel(
    xp: ModuleType, problem: QuadratureProblem, inputs: BatchInputs, start: Array, end: Array
) -> PanelEstimate:
    return summarize_panel(xp, problem.rule, problem.evaluate_panel(xp, inputs, start, end), start, end)


def summarize_panel(
    xp: ModuleType, rule: QuadratureRule, panel: PanelValues, start: Array, end: Array
) -> PanelEstimate:
    log_scale = panel.log_weights.max(0)
    log_scale = xp.where(log_scale == -inf, 0, log_scale)
    heights = xp.exp(panel.log_weights - log_scale)
    masses = rule.get_weights(heights.dtype) * heights
    mass = masses.sum(0)
    log_mass, normalizer = xp.log(mass) + log_scale, xp.where(mass > 0, mass, 1)
    error = rule.estimate_error(xp, heights, start, end)
    log_peak = _bound_log_concave_peak(
        xp, panel.log_weights, rule.compute_gaps(xp, start, end), rule.max_inset
    )
    log_error = xp.maximum(xp.log(error) + log_scale, panel.log_lost_mass)
    log_error = xp.maximum(log_error, xp.where((error > 0) & (log_peak > log_scale + 1), log_peak, -inf))
    inherited_error = xp.where(masses > 0, masses * panel.errors, 0).sum(0) / normalizer
    if panel.values is None:
        mean = deviation = mean_error = xp.zeros_like(mass)
    else:
        # As in a finite sum, an infinite value contributes at any positive weight.
        mean = xp.where(masses > 0, masses * panel.values, 0).sum(0) / normalizer
        residuals = xp.where((masses > 0) & xp.isfinite(mean), panel.values - mean, 0)
        deviation = (masses * abs(residuals)).sum(0) / normalizer
        mean_error = rule.estimate_error(xp, heights * residuals, start, end) / normalizer
    log_unresolved = panel.log_unresolved_mass
    return PanelEstimate(log_mass, log_error, mean, deviation, mean_error, inherited_error, log_unresolved)


def _bound_log_concave_peak(xp: ModuleType, log_weights: Array, gaps: Array, inset: float) -> Array:
    """Return an upper bound on concave `log_weights` over a panel, which detects a peak from its tails."""
    slopes = (log_weights[1:] - log_weights[:-1]) / gaps
    slopes, unbounded = xp.where(xp.isfinite(slopes), slopes, 0), xp.full_like(log_weights[:1], inf)
    gaps = np.concatenate([gaps[:1] + inset, gaps[1:-1], gaps[-1:] + inset]) if inset else gaps
    from_left = xp.concatenate([unbounded, log_weights[1:-1] + xp.maximum(slopes[:-1], 0) * gaps[1:]])
    from_right = xp.concatenate([log_weights[1:-1] - xp.minimum(slopes[1:], 0) * gaps[:-1], unbounded])
    return xp.minimum(from_left, from_right).max(0)


def combine_panels(xp: ModuleType, problem: QuadratureProblem, panels: PanelEstimate) -> MeshEstimate:
    log_scale = panels.log_mass.max(0)
    masses = xp.exp(panels.log_mass - xp.where(log_scale == -inf, 0, log_scale))
    mass = masses.sum(0)
    log_mass, fractions = xp.log(mass) + log_scale, masses / xp.where(mass > 0, mass, 1)
    log_normalizer = xp.where(mass > 0, log_mass, 0)
    log_errors = xp.where(panels.log_error > -inf, panels.log_error - log_normalizer, -inf)
    if problem.monitoring.kinds:
        log_errors = xp.maximum(log_errors, xp.minimum(panels.log_unresolved_mass - log_normalizer, 0))
    mean = xp.zeros_like(mass)
    if problem.has_mean:
        mean, finfo = xp.where(fractions > 0, fractions * panels.mean, 0).sum(0), np.finfo(mean.dtype)
        residuals = xp.where((fractions > 0) & xp.isfinite(mean), abs(panels.mean - mean), 0)
        noise = float(finfo.eps) ** 0.6 * abs(mean) + float(finfo.tiny)
        deviation = (fractions * xp.maximum(residuals, panels.deviation)).sum(0)
        unit = deviation + xp.where(noise < inf, noise, inf)
        log_mean_errors = xp.log(fractions * panels.mean_error / unit)
        log_errors = xp.maximum(log_errors + xp.log1p(residuals / unit), log_mean_errors)
    error = xp.exp(xp.minimum(log_errors, 0)).sum(0)
    inherited_error = xp.where(fractions > 0, fractions * panels.inherited_error, 0).sum(0)
    result = xp.stack([log_mass, mean, error + inherited_error], -1)
    if problem.monitoring.is_strict and problem.may_miss_breakpoints:
        # A kink's error is quadratic in its panel's mass fraction, but the error of its derivative is linear.
        log_errors = log_errors + 2 - xp.log(xp.maximum(fractions, _MIN_MASS_FRACTION))
        error = xp.exp(xp.minimum(log_errors, 0)).sum(0)
    is_finished = ~(error > problem.local_tolerance)
    if problem.monitoring.kinds:
        is_finished |= (panels.log_unresolved_mass == inf).any(0)
    return MeshEstimate(result, log_errors, is_finished)
