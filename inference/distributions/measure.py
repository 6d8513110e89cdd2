"""The interface between inference algorithms and `Choice`, and the pytree form of a finite measure."""

from collections.abc import Callable, Iterator
from dataclasses import Field, replace
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, Self

import jax

from ..compiler.evaluation import evaluate_tree, open_graph
from ..diagnostics.errors import ModelError
from ..ir.graph import is_recording
from ..ir.node import Node
from ..ir.ops import Array
from ..ir.user_code import run_as_engine_code
from ..sum_product.log_weights import LogWeight
from .columnar import ColumnarValues
from .finite_measure import ErrorEstimate, FiniteMeasure
from .support import Support
from .table import LogWeights, RowMetadata


class Measure(Protocol):
    """The result of inference: a batch of normalized distributions, with a log normalizer and an error.

    An implementation is a dataclass and a JAX pytree, whose nodes become arrays when their graph is
    evaluated. It must not change once a `Choice` wraps it. All methods except `sample` run on a graph.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    log_normalizer: LogWeight
    error_estimate: ErrorEstimate | None
    """None if the result is exact."""
    rows: RowMetadata | None
    compute_full_support: Callable[[], Self] | None
    """If executions were rejected before returning: computes the measure that includes their values."""

    @property
    def batch_shape(self) -> tuple[int, ...]: ...

    @property
    def is_numeric(self) -> bool:
        """Whether the values are numbers or arrays, without containers or labels."""
        ...

    @property
    def is_continuous(self) -> bool:
        """Whether `log_prob` is a density."""
        ...

    def iterate_templates(self) -> Iterator[object]:
        """Yield the containers and labels of the values. Leaves that are stored in arrays are None."""
        ...

    def to_finite(self) -> FiniteMeasure:
        """Return the weighted list of all values, or raise a `ModelError` if there are infinitely many."""
        ...

    def expectation(self, function: Callable[[object], object] | None) -> LogWeight:
        """Return the mean of `function(value)`, or of the values if `function` is None."""
        ...

    def pushforward(self, transform: Callable[[object], object]) -> Measure:
        """Return the marginal that results from `transform`, which selects leaves of a support entry."""
        ...

    def select_rows(self, indices: Array) -> Measure:
        """Return the rows at `indices` in the flattened batch. The caller sets the fields above."""
        ...

    def log_prob(self, value: object) -> LogWeight: ...
    def variance(self) -> LogWeight: ...
    def entropy(self) -> LogWeight: ...
    def cdf(self, bound: Node) -> LogWeight: ...
    def icdf(self, level: Node) -> LogWeight: ...
    def sample(self, key: jax.Array, sample_shape: tuple[int, ...]) -> object: ...
    def expand(self, batch_shape: tuple[int, ...]) -> Self: ...


@run_as_engine_code
def build_measure[M: Measure](build: Callable[[], M]) -> M:
    """Call `build` on the running model's graph or, outside a model, evaluate its result on a new graph."""
    if is_recording():
        return build()
    with open_graph() as graph:
        measure = build()
        return replace(evaluate_tree(measure, graph), compute_full_support=measure.compute_full_support)


def raise_missing_support() -> NoReturn:
    """Raise a `ModelError`. This replaces the `compute_full_support` of a measure that was flattened."""
    raise ModelError(
        "This distribution has passed through a JAX transformation or a file, which discards the values that "
        "its model rejected. Call with_lapse() on it where the model is called."
    )


type _Children = tuple[LogWeights, LogWeight, list[list[Array]], ErrorEstimate | None]


class _SupportStructure:
    """A traced support without its columns. It compares by identity."""

    def __init__(self, support: Support) -> None:
        self.entries = [*map(_remove_columns, support.entries)]

    def restore_support(self, columns: list[list[Array]]) -> Support:
        remaining_columns = iter(columns)
        entries = [
            replace(entry, columns=dict(zip(entry.ndims or (), next(remaining_columns), strict=True)))
            if type(entry) is ColumnarValues
            else entry
            for entry in self.entries
        ]
        return Support(entries, is_traced=True)


def _remove_columns(entry: object) -> object:
    if type(entry) is not ColumnarValues:
        return entry
    ndims = entry.ndims or {path: column.ndim for path, column in entry.columns.items()}
    return replace(entry, columns={}, ndims={path: ndims[path] for path in entry.columns})


class _StaticFields(NamedTuple):
    support: Support | _SupportStructure
    rows: RowMetadata | None
    has_rejected_values: bool


def _flatten_measure(measure: FiniteMeasure) -> tuple[_Children, _StaticFields]:
    is_normalized = isinstance(measure.log_scale, float) and measure.log_scale == 0
    if isinstance(measure.log_weights, list) or not is_normalized:
        measure = build_measure(measure.normalize_weights)
    support, columns = measure.support, []
    if support.is_traced:
        columns = [[*entry.columns.values()] for entry in support.columnar_entries]
        support = _SupportStructure(support)
    children = measure.log_weights, measure.log_normalizer, columns, measure.error_estimate
    return children, _StaticFields(support, measure.rows, bool(measure.compute_full_support))


def _unflatten_measure(static: _StaticFields, children: _Children) -> FiniteMeasure:
    log_weights, log_normalizer, columns, error_estimate = children
    return FiniteMeasure(
        static.support if isinstance(static.support, Support) else static.support.restore_support(columns),
        log_weights,
        log_normalizer=log_normalizer,
        rows=static.rows,
        compute_full_support=raise_missing_support if static.has_rejected_values else None,
        error_estimate=error_estimate,
    )


# The registration lets a `Choice` be an argument or result of `jit` and `vmap`.
jax.tree_util.register_pytree_node(FiniteMeasure, _flatten_measure, _unflatten_measure)
