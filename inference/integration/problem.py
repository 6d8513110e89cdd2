"""The static description of an integral, and the evaluation of its integrand on arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, pairwise
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.dtypes import canonicalize_dtype

from ..ir.ops import Array, Op
from ..ir.subgraph import Subgraph, SubgraphInstruction
from .chunking import get_batch_size, select_batch
from .resolution import Feature, MonitoringOptions, OperandKind, OperandValues
from .rules import (
    BOUND_COUNT,
    ArrayBounds,
    Integrand,
    IntegrandValues,
    IntegrationBounds,
    PanelValues,
    QuadratureRule,
)

if TYPE_CHECKING:
    from .cumulative import CumulativeTable

_CHUNK_ELEMENTS = 2**15
"""The number of elements that are evaluated together, so that a chunk fits in the CPU cache."""


class DiscontinuityStatus(IntEnum):
    """Whether the breakpoints include the steps and kinks that a parameter can move, from best to worst."""

    LOCATED = 0
    UNLOCATED_KINKS = 1
    """The breakpoints include all steps, but perhaps not all kinks, which are steps in the derivative."""
    SEARCHED_STEPS = 2
    """The breakpoints probably include all steps, some of which were located numerically."""
    UNLOCATED_STEPS = 3


class ResultField(IntEnum):
    """The indices along the last axis of an integral's result."""

    LOG_MASS = 0
    MEAN = 1
    ERROR = 2


class InputGroups[T](NamedTuple):
    """The inputs of an integral's operation, in their order."""

    bounds: IntegrationBounds[T]
    breakpoints: Sequence[T]
    arguments: Sequence[T]
    """The integrand's inputs other than the variable."""
    step_arguments: Sequence[T]
    """The inputs of `Factorization.steps` other than the variable."""
    smooth_inputs: Sequence[T]
    """The inputs of `Factorization.smooth_factor`."""
    exported_operands: Sequence[T]
    """The operands that enclosing integrals monitor. This integral does not read them."""


class BatchInputs(NamedTuple):
    """The flat inputs of a batch of integrals, with transformed bounds."""

    bounds: ArrayBounds
    breakpoints: Array
    """Indexed by breakpoint and by integral."""
    arguments: Sequence[Array]

    def select_integrals(self, indices: Array) -> BatchInputs:
        bounds = IntegrationBounds(*select_batch(self.bounds, indices))
        return BatchInputs(bounds, self.breakpoints[:, indices], select_batch(self.arguments, indices))


@dataclass(frozen=True)
class Factorization:
    """An integrand as a step function times a smooth factor that depends on no enclosing variable."""

    steps: Subgraph
    """Maps the variable to a log weight that is constant between the integral's breakpoints."""
    smooth_factor: QuadratureProblem
    tables: dict[tuple[bytes, ...], CumulativeTable] = field(default_factory=dict, compare=False)
    """The antiderivatives of `smooth_factor`, by the contents of its inputs."""


@dataclass(frozen=True)
class QuadratureProblem:
    """An integral or an unbounded sum over one variable, without the values of its inputs."""

    integrand: Subgraph
    """Maps the variable to a log weight, its error, the value if `has_mean`, and any `OperandValues`."""
    rule: QuadratureRule
    breakpoint_count: int
    """The number of inputs that are arrays of breakpoints."""
    has_mean: bool
    tolerance: float
    discontinuity_status: DiscontinuityStatus
    site_names: tuple[str, ...] = field(compare=False)
    """The variable's site name, followed by the site names of the inner integrals."""
    monitoring: MonitoringOptions
    factorization: Factorization | None = None
    is_nested: bool = False
    """If true, an inaccurate derivative increases the error estimate. If false, the derivative is NaN."""
    has_deeper_sibling: bool = False
    """Whether a deeper integral in the same integrand takes nearly all of the run time."""

    @cached_property
    def depth(self) -> int:
        inner_problems = [get_problem(instruction.op) for instruction in self.integrand.instructions]
        return 1 + max([problem.depth for problem in inner_problems if problem], default=0)

    @cached_property
    def _unmonitored_integrand(self) -> Subgraph:
        def get_inputs(instruction: SubgraphInstruction) -> tuple[int, ...]:
            problem = get_problem(instruction.op)
            return instruction.inputs[: problem.input_count] if problem else instruction.inputs

        return self.integrand.prune_outputs(2 + self.has_mean, get_inputs)

    @property
    def may_miss_breakpoints(self) -> bool:
        return self.discontinuity_status is not DiscontinuityStatus.LOCATED

    @property
    def local_tolerance(self) -> float:
        """The tolerance for this integral's own error, excluding the error of its inner integrals."""
        return self.tolerance / 5

    @property
    def chunk_size(self) -> int:
        """The number of panels that are evaluated together."""
        return max(_CHUNK_ELEMENTS // (self.rule.size * self.integrand.max_element_count), 1)

    @property
    def panel_cost(self) -> float:
        """A panel's cost in points. A point counts once for every 16 elements that it computes."""
        return self.rule.size * max(self.integrand.max_element_count / 16, 1)

    @cached_property
    def _group_ends(self) -> list[int]:
        """The index after each of the `InputGroups`, except the exported operands."""
        factorization = self.factorization
        step_count = len(factorization.steps.inner_axes) - 1 if factorization else 0
        smooth_count = factorization.smooth_factor.input_count if factorization else 0
        argument_count = len(self.integrand.inner_axes) - 1
        return [*accumulate([BOUND_COUNT, self.breakpoint_count, argument_count, step_count, smooth_count])]

    @property
    def input_count(self) -> int:
        """The number of inputs before the exported operands."""
        return self._group_ends[-1]

    def get_max_bisections(self, batch_size: int, base_limit: int) -> int:
        has_steps = any(kind.feature is Feature.STEP for kind in self.monitoring.kinds)
        # Each unlocated step takes about twenty bisections.
        return min(max(2**15 // batch_size, 96), base_limit * (8 if has_steps else 1))

    def split_inputs[T](self, inputs: Sequence[T]) -> InputGroups[T]:
        groups = [inputs[start:end] for start, end in pairwise([*self._group_ends, len(inputs)])]
        return InputGroups(IntegrationBounds(*inputs[:BOUND_COUNT]), *groups)

    def prepare_inputs(self, xp: ModuleType, flat_inputs: Sequence[Array]) -> BatchInputs:
        groups, batch_size = self.split_inputs(flat_inputs), get_batch_size(flat_inputs)
        bounds = self.rule.transform_bounds(xp, groups.bounds)
        if xp is jnp:
            center, scale = lax.stop_gradient((bounds.center, bounds.scale))
            bounds = bounds._replace(center=center, scale=scale)
        blocks = [array.reshape(len(array), -1).T for array in groups.breakpoints] or [bounds.low[None]]
        breakpoints = xp.concatenate([xp.broadcast_to(block, (len(block), batch_size)) for block in blocks])
        return BatchInputs(bounds, breakpoints, groups.arguments)

    def evaluate_panel(
        self, xp: ModuleType, inputs: BatchInputs, start: Array, end: Array, has_tangent: bool = False
    ) -> PanelValues:
        """Evaluate one panel of each integral. With `has_tangent`, the operands are not monitored."""
        monitoring = MonitoringOptions() if has_tangent else self.monitoring
        subgraph = self.integrand if monitoring.kinds else self._unmonitored_integrand

        def evaluate_points(points: Array) -> IntegrandValues:
            points = points.astype(canonicalize_dtype(self.rule.dtype))
            arguments = [points, *[array[None] for array in inputs.arguments]]
            log_weights, errors, *outputs = (
                xp.broadcast_to(xp.asarray(output, start.dtype), points.shape + output.shape[2:])
                for output in subgraph.evaluate_arrays(xp, arguments, has_tangent)
            )
            values = outputs.pop(0) if self.has_mean else None
            if not monitoring.kinds:
                return IntegrandValues(log_weights, errors, values, None)
            log_step_envelope, log_envelope, *operands = outputs
            groups: dict[OperandKind, list[Array]] = {}
            for kind, operand in zip(monitoring.kinds, operands, strict=True):
                groups.setdefault(kind, []).append(operand.swapaxes(1, 2))
            by_kind = {kind: xp.concatenate(group, 1) for kind, group in groups.items()}
            operand_values = OperandValues(log_step_envelope, log_envelope, by_kind)
            return IntegrandValues(log_weights, errors, values, operand_values)

        integrand = Integrand(evaluate_points, inputs.bounds, inputs.breakpoints, monitoring)
        return self.rule.evaluate_panel(xp, integrand, start, end)


def get_problem(op: Op | None) -> QuadratureProblem | None:
    """Return the integral that `op` computes, or None if `op` is another operation."""
    return op.run if op and isinstance(op.run, QuadratureProblem) else None
