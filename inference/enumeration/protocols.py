"""The interfaces through which extensions plug into the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from numpyro.distributions import Distribution

from ..distributions.choice import Choice
from ..distributions.measure import Measure
from ..ir.axes import Axes
from ..ir.node import Node
from ..sum_product.log_weights import LogWeight
from .calls import ModelCall
from .results import LatentVariable, Returned

if TYPE_CHECKING:
    from .context import InferenceContext
    from .execution import Execution, Site

type MeasureFactory = Callable[["InferenceContext"], Measure]


class InferenceAlgorithm(Protocol):
    def infer_measure(self, call: ModelCall, context: "InferenceContext") -> Measure:
        """Return the distribution of the call's return value. The context caches it."""
        ...


class SiteHandler(Protocol):
    """Samples the latent sites that the kernel cannot enumerate."""

    def supports_distribution(self, distribution: Distribution) -> bool: ...

    def sample_site(self, site: "Site", execution: "Execution") -> object:
        """Return the value of `site`, and add its log factors and latent variables to `execution`."""
        ...


class Eliminator(Protocol):
    """Replaces the kernel's finite sums on a graph that has latent variables without an axis."""

    def eliminate_variables(
        self, log_factors: Sequence[LogWeight], axes: Axes, variables: Sequence[LatentVariable]
    ) -> list[LogWeight]:
        """Return the factors of the product after `axes` and `variables` are eliminated."""
        ...

    def resolve_value[T](self, node: Node, convert: Callable[[Any], T], execution: "Execution | None") -> T:
        """Return `convert` of one value of `node`, and add that path condition to `execution`."""
        ...

    def resolve_return_value(self, value: object, execution: "Execution") -> object:
        """Return `value` with concrete leaves in place of those that have only a few possible values."""
        ...

    def summarize_result(
        self,
        value: object,
        log_weight: float,
        log_factors: Sequence[LogWeight],
        axes: Axes,
        variables: Sequence[LatentVariable],
    ) -> Returned: ...

    def aggregate_executions(
        self, results: Sequence[Returned], failure_log_weights: Sequence[LogWeight], merges_values: bool
    ) -> Measure: ...


class Refiner(Protocol):
    """Recomputes an outermost result whose executions were truncated."""

    def refine_until_converged(self, measure: Measure, compute: MeasureFactory) -> Measure: ...

    def create_continuation(
        self, compute: MeasureFactory, evaluate: Callable[[MeasureFactory], Choice]
    ) -> Callable[[], Choice]:
        """Return a function that evaluates `compute` at a greater depth, for queries of rare values."""
        ...


@dataclass(frozen=True)
class Extensions:
    """The loaders of the extensions. They are called on demand, so a finite model imports no extension."""

    load_site_handlers: Callable[[], Sequence[SiteHandler]]
    load_eliminator: Callable[[], Eliminator]
    load_refiner: Callable[["InferenceContext"], Refiner]
    resolve_sampled_measure: Callable[[Measure, "InferenceContext"], Measure]
    """Makes the running call depend on a precomputed sampled result, and returns the version to use."""
