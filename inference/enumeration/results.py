"""The result types of one execution of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, final

from ..distributions.values import KeyPath
from ..ir.axes import Axes, Axis
from ..ir.node import Node
from ..sum_product.log_weights import LogWeight


class LatentVariable(Protocol):
    """A latent site with no axis. An extension's `SiteHandler` adds it, and its `Eliminator` removes it."""

    @property
    def node(self) -> Node: ...


class Returned(NamedTuple):
    """A return value with its weight, which is the product of `log_weight` and `log_factors`."""

    template: object
    varying_leaves: dict[KeyPath, Node]
    """The nodes that complete `template` to the return value."""
    axes: Axes
    """The axes of the model's own sites along which the value varies."""
    log_weight: float
    log_factors: Sequence[LogWeight]
    pending_variables: Sequence[LatentVariable] = ()
    pending_axes: Axes = ()
    """The axes that, like `pending_variables`, are eliminated from `log_factors` only at aggregation."""


class Rejected(NamedTuple):
    """The execution has probability 0."""

    log_weight: LogWeight | None = None
    """A traced weight that can only be -inf or NaN. It enters the normalizer, which propagates the NaN."""


@final
class Truncated(NamedTuple):
    """The execution was stopped at a site because it had made too many choices."""

    site_name: str


@final
class NeedsConcreteValues(NamedTuple):
    """The execution must be repeated with some vectorized sites enumerated sequentially."""

    axes: tuple[Axis | int, ...]
    """The axes, and the ids of the variables, whose values Python requested."""
    cause: BaseException | None


class Failed(NamedTuple):
    """The function raised, and only traced values determine whether the execution has probability 0."""

    error: Exception
    log_weight: LogWeight
    """NaN wherever the execution is possible."""


type ExecutionResult = Returned | Rejected | Truncated | NeedsConcreteValues | Failed
