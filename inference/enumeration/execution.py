"""One run of a model's function, and the weight that it accumulates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from ..diagnostics.errors import ModelError
from ..diagnostics.source_locations import get_current_line, get_current_location
from ..distributions.values import iterate_leaves
from ..ir.axes import Axes
from ..ir.error_masks import get_error_mask
from ..ir.lazy_stacks import get_elements
from ..ir.node import Node, has_variables
from ..memoization.snapshots import Snapshot
from ..sum_product.elimination import eliminate_variables, is_delta_factor, is_possible
from ..sum_product.log_weights import (
    LOG_ZERO,
    LogWeight,
    is_never_finite,
    multiply_elements,
    multiply_weights,
    split_factors,
    temper,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from .choice_points import ChoicePoint
from .results import LatentVariable

if TYPE_CHECKING:
    from .enumerator import Enumerator


class ExecutionRejected(BaseException):
    """Unwinds a model's function. It does not inherit from `Exception`, so user code does not catch it."""


@dataclass(slots=True)
class Site:
    """A NumPyro `sample` site."""

    name: str
    distribution: Distribution
    scale: ArrayLike | None = None
    observed_value: object = None


class Execution:
    """One run of a model's function, whose weight is the product of `log_weight` and `log_factors`."""

    def __init__(self, enumerator: "Enumerator") -> None:
        self.enumerator, self.graph, self.observers = enumerator, enumerator.graph, enumerator.observers
        self.prunes = enumerator.prunes
        self.depth = 0
        """The number of visited choice points."""
        self.site_counts: dict[str, int] = {}
        """The number of visited sites with each name or, for unnamed sites, at each source location."""
        self.axes: Axes = ()
        self.latent_variables: tuple[LatentVariable, ...] = ()
        self.path_conditions: dict[int, object] = {}
        """By node id, the values that Python has received for nodes with variables."""
        self.log_weight = 0.0
        self.log_factors: list[LogWeight] = []
        self.invalid_factors: list[tuple[str, LogWeight, str]] = []
        """The site name, value and source line of each factor that is NaN or +inf at some position."""
        self.nonfinite_log_weight: LogWeight | None = None
        """The total weight, if the execution was rejected because that can only be -inf or NaN."""
        self.value_snapshots: list[Snapshot] = []
        """Snapshots of the sampled values, which later executions may sample too."""
        self.observed_site: Site | None = None
        """The site whose likelihood is being added."""
        self.truncated_site_name: str | None = None

    def create_site_name(self) -> str:
        """Return a name for an unnamed site, which is unique in this execution and equal in its replays."""
        # This method, the handler, its dispatcher and NumPyro's primitive are always on the stack.
        location = get_current_location(library_frame_count=4)
        count = self.site_counts[location] = self.site_counts.get(location, 0) + 1
        return location if count == 1 else f"{location} #{count}"

    def get_next_choice_point(self) -> ChoicePoint | None:
        """Return the choice point that the execution must replay next, if any is left."""
        points = self.enumerator.choice_points
        return points[self.depth] if self.depth < len(points) else None

    def get_visited_choice_points(self) -> list[ChoicePoint]:
        return self.enumerator.choice_points[: self.depth]

    def add_log_factor(self, name: str, log_factor: LogWeight, scale: ArrayLike | None = None) -> None:
        """Multiply the weight by all elements of `log_factor`, each raised to the power `scale`."""
        if type(log_factor) is float and scale is None and math.isfinite(log_factor):
            self.log_weight += log_factor
            for notify in self.observers.on_factor:
                notify(name, (log_factor,), self)
            return
        if scale is not None:
            log_factor = to_log_weight(temper(log_factor, scale))
        elements = get_elements(log_factor) if type(log_factor) is Node else [log_factor]
        factors = [factor for element in elements for factor in split_factors(multiply_elements(element))]
        for notify in self.observers.on_factor:
            notify(name, factors, self)
        for factor in factors:
            upper_bound = self._append_factor(factor)
            if upper_bound == LOG_ZERO:
                self.reject_execution(name)
            elif not upper_bound < math.inf:
                self.invalid_factors.append((name, factor, get_current_line()))

    def _append_factor(self, factor: LogWeight) -> float:
        """Return the maximum of `factor` if that is known, and otherwise 0."""
        if not isinstance(factor, Node):
            if self.log_weight != LOG_ZERO:
                self.log_weight += factor
            return factor
        self.log_factors.append(factor)
        if factor.is_traced and self.prunes and is_never_finite(factor):
            # An untraced call ends here too, and both must have the same support.
            self.nonfinite_log_weight = self.compute_log_mass()
            return LOG_ZERO
        return 0.0 if factor.data is None else factor.data.max()

    def add_condition(self, is_satisfied: bool) -> None:
        for notify in self.observers.on_factor:
            notify("require", (0.0 if is_satisfied else LOG_ZERO,), self)
        if not is_satisfied:
            self.reject_execution("require")

    def add_error_masks(self, name: str, value: object) -> None:
        """Make the weight NaN wherever `value` comes from an invalid operation, such as a bad index."""
        for _, leaf in iterate_leaves(value):
            mask = get_error_mask(leaf)
            if mask is not None:
                self.add_log_factor(name, to_log_weight(jnp.where(mask.any(), math.nan, 0.0)))

    def reject_execution(self, name: str) -> None:
        """Give the execution probability 0, and end it if it `prunes`."""
        self.log_weight = LOG_ZERO
        for notify in self.observers.on_rejection:
            notify(name, self)
        if self.prunes:
            raise ExecutionRejected

    def compute_log_mass(self, *extra_factors: LogWeight) -> LogWeight:
        """Return the product of `log_factors` and `extra_factors`, with all latent sites eliminated."""
        return multiply_weights(self._eliminate_sites([*self.log_factors, *extra_factors], self.axes))

    def is_possible(self, eliminates_variables: bool = True) -> bool | None:
        """Return whether the weight is nonzero anywhere, or None if that depends on a traced value."""
        if self.log_weight == LOG_ZERO:
            return False
        factors = self.log_factors
        if self.latent_variables and eliminates_variables:
            factors = self._eliminate_sites(factors, ())
        return is_possible([self.log_weight, *factors])

    def _eliminate_sites(self, log_factors: Sequence[LogWeight], axes: Axes) -> list[LogWeight]:
        if not self.latent_variables:
            return eliminate_variables(log_factors, axes)
        eliminator = self.enumerator.context.eliminator
        return eliminator.eliminate_variables(log_factors, axes, self.latent_variables)

    def check_invalid_factors(self) -> None:
        """Raise for a NaN or +inf at a position that neither this execution nor a caller has rejected."""
        executions = [enumerator.execution for enumerator in self.enumerator.context.call_stack]
        if any(execution.log_weight == LOG_ZERO for execution in executions):
            return
        masks = [
            factor if is_delta_factor(factor) else to_log_indicator(factor != LOG_ZERO)
            for execution in executions
            for factor in execution.log_factors
            if not has_variables(factor)
        ]
        for name, factor, source_line in self.invalid_factors:
            if not is_possible([to_log_indicator(~(to_node(factor) < math.inf)), *masks]):
                continue
            if self.graph.error_mask_message:
                problem = f"{name!r} has no valid number in an execution that is not ruled out."
                raise ModelError(f"{problem} {self.graph.error_mask_message}", source_line)
            raise ModelError(
                f"Site {name!r} gives a log weight of NaN or +inf to an execution that is not ruled out. "
                "If that is 0 * -inf, write temper(log_prob, alpha) for alpha * log_prob, or use "
                "expectation(), which skips values of probability 0. Otherwise look for a negative weight, "
                "0 / 0 or a distribution's parameter that is out of range.",
                source_line,
            )
