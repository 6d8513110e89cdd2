"""Tests whether a panel's points resolve the operands of an integrand's nonlinear operations.

A narrow peak above a constant floor does not affect the integrand at distant points. Before the floor is
added or the exponential is taken, the same peak is a smooth operand whose slopes locate it from any distance.

Arrays have a panel's points along axis 0, operands along axis 1, and the batch along the last axis.
"""

from enum import Enum, auto
from math import inf
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..ir.ops import Array

_LOG_MAX_GAIN = 1e3
"""The assumed bound on the log weight that one unresolved operand adds. It stops refinement in far tails."""
_LOG_MAX_PERIODIC_GAIN = 10.0
"""The counterpart of `_LOG_MAX_GAIN` for a periodic operand, which has infinitely many peaks."""
_MAX_OPERAND_CHANGE = 6.0
"""The amount by which a resolved operand may exceed its values at the points."""


class Feature(Enum):
    """The behavior of an operand that makes the gap between two adjacent points unresolved."""

    STEP = auto()
    """The integer operands change by more than 1 in total, so a window could lie between their steps."""
    LOOKUP = auto()
    """The gap skips a value of an integer variable, at which the operand may be arbitrary."""
    PHASE = auto()
    """The operand, an angle, advances by over a quarter of a period."""
    ZERO = auto()
    """The operand may reach 0 and return: a threshold that is barely exceeded, or a pole."""
    PEAK = auto()
    """The operand, which is on a log scale, may have a sharp maximum."""
    RAMP = auto()
    """The operand of a saturating function may have a sharp extremum, or crosses 0 steeply."""


REPEATING_FEATURES = (Feature.STEP, Feature.LOOKUP, Feature.PHASE)


class OperandKind(NamedTuple):
    feature: Feature
    is_periodic: bool = False
    """Whether the operand is computed from a periodic function of the variable."""


class MonitoringOptions(NamedTuple):
    kinds: tuple[OperandKind, ...] = ()
    has_end_probes: bool = False
    """Whether a panel has an extra point next to each end, for operands that may have a kink there."""
    is_strict: bool = False
    """Whether to resolve kinks and steep ramps finely enough for a derivative."""


class OperandValues(NamedTuple):
    """The monitored operands at the points of a panel."""

    log_step_envelope: Array
    """The log of the factors that have no unlocated steps and are not periodic."""
    log_envelope: Array
    """The log of the factors that have no monitored operands."""
    by_kind: dict[OperandKind, Array]


def bound_unresolved_mass(
    xp: ModuleType,
    operands: OperandValues,
    log_weights: Array,
    gaps: Array,
    log_lengths: Array,
    monitoring: MonitoringOptions,
) -> Array:
    """Return the log of the largest mass that may lie undetected between two adjacent points.

    `gaps` are the distances between the points, in any unit. `log_lengths` are the logs of those distances in
    the measure of `log_weights`, or −inf to exempt a gap.
    """
    masks = {
        kind: _find_unresolved_gaps(xp, kind.feature, values, gaps[:, None], monitoring.is_strict)
        for kind, values in operands.by_kind.items()
    }
    if xp is np and not any(mask.any() for mask in masks.values()):
        return np.full(log_weights.shape[1:], -inf)
    log_ratios = log_weights - operands.log_step_envelope
    max_log_ratio = xp.where(xp.isfinite(log_ratios), log_ratios, -inf).max(0)
    log_step_heights = operands.log_step_envelope + xp.where(max_log_ratio > -inf, max_log_ratio, 0)
    log_peak_heights = xp.where(log_weights > -inf, log_weights, operands.log_envelope)
    is_aliased = masks.get(OperandKind(Feature.PHASE), False)
    log_mass = xp.full_like(log_lengths, -inf)
    for kind, is_unresolved in masks.items():
        if kind.feature in REPEATING_FEATURES:
            log_heights, log_gain = log_step_heights, 0.0
        elif kind.is_periodic:
            log_heights, log_gain = log_step_heights, xp.where(is_aliased, 0.0, _LOG_MAX_PERIODIC_GAIN)
        else:
            log_heights, log_gain = log_peak_heights, _LOG_MAX_GAIN * (9 + operands.by_kind[kind].shape[1])
        log_bound = xp.maximum(log_heights[1:], log_heights[:-1]) + log_lengths + log_gain
        log_mass = xp.maximum(log_mass, xp.where(is_unresolved & (log_bound < inf), log_bound, -inf))
    return log_mass.max(0)


def bound_subgrid_mass(
    xp: ModuleType, operands: OperandValues, log_weights: Array, gaps: Array, margin: Array, is_tiny: Array
) -> Array:
    """Return the log of the mass that may lie in a peak where `bound_unresolved_mass` does not apply.

    That region is within `margin` of a panel's ends, or the whole panel if `is_tiny`. `gaps` are the
    distances between the points, which are symmetric, in the unit of `margin`.
    """
    has_peak = xp.zeros_like(is_tiny)
    for kind, values in operands.by_kind.items():
        if kind.feature in REPEATING_FEATURES:
            continue
        heights = values if kind.feature is Feature.PEAK else -abs(values)
        ends = heights[np.array([[0, -1], [1, -2], [2, -3]])]
        outer_slope, inner_slope = (ends[0] - ends[1]) / gaps[0], (ends[1] - ends[2]) / gaps[1]
        # A slope that grows toward the end is due to a step or a logarithmic pole.
        is_peak = (_may_reach_zero(xp, outer_slope * margin, ends[0]) & (outer_slope < 2 * inner_slope)).any(
            0
        )
        if xp is not np or is_tiny.any():
            maximum = heights.max(0)
            is_isolated = (~_may_reach_zero(xp, maximum - heights, maximum)).sum(0) <= 2
            is_step = (heights < heights.min(0) + 1).sum(0) > 2
            if kind.feature is not Feature.PEAK:
                is_step |= ((values > 0).sum(0) > 2) & ((values < 0).sum(0) > 2)
            is_peak = xp.where(is_tiny, is_isolated & ~is_step, is_peak)
        has_peak |= is_peak.any(0)
    log_heights = xp.where(log_weights > -inf, log_weights, operands.log_envelope).max(0)
    return xp.where(has_peak & (log_heights < inf), log_heights + 10 * _LOG_MAX_GAIN, -inf)


def _may_reach_zero(xp: ModuleType, change: Array, value: Array) -> Array:
    """Return whether an operand's `change` exceeds rounding noise, and may bring its `value` near 0."""
    return change > _MAX_OPERAND_CHANGE + xp.maximum(1e-3 * abs(value), abs(value) / 4 - 10 * _LOG_MAX_GAIN)


def _find_unresolved_gaps(
    xp: ModuleType, feature: Feature, values: Array, gaps: Array, is_strict: bool
) -> Array:
    left, right = values[:-1], values[1:]
    changes = right - left
    if feature is Feature.STEP:
        return abs(changes).sum(1) > 1
    if feature is Feature.LOOKUP:
        return xp.ones_like(changes[:, 0], bool)
    if feature is Feature.PHASE:
        return (abs(changes) > np.pi / 2).any(1)
    # Secants from both neighboring gaps bound an operand that is concave or convex there. At the ends of the
    # panel, the slope of a parabola replaces the missing secant.
    slopes = changes / gaps
    slopes = xp.where(xp.isfinite(slopes), slopes, 0)
    first_slope, last_slope = (
        slopes[outer] + (slopes[outer] - slopes[inner]) * (gaps[outer] / (gaps[outer] + gaps[inner]))
        for outer, inner in [(0, 1), (-1, -2)]
    )
    slopes = xp.concatenate([first_slope[None], slopes, last_slope[None]])
    from_left, from_right = left + slopes[:-2] * gaps, right - slopes[2:] * gaps
    max_change, margin = (1.0, 10.0) if is_strict else (_MAX_OPERAND_CHANGE, 0.0)
    high, upper_bound = xp.maximum(left, right), xp.minimum(from_left, from_right)
    if feature is Feature.PEAK:
        return (upper_bound - high > max_change).any(1)
    low, lower_bound = xp.minimum(left, right), xp.maximum(from_left, from_right)
    if feature is Feature.ZERO:
        return (((low > 0) & (lower_bound < 0)) | ((high < 0) & (upper_bound > 0))).any(1)
    is_steep = (low < margin) & (high > -margin) & (high - low > 2 * max_change) & (high - low < inf)
    return (is_steep | (upper_bound - high > max_change) | (low - lower_bound > max_change)).any(1)
