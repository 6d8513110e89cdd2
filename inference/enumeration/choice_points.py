"""A finite latent site on the backtracking stack: its options, its enumeration mode, and its fallbacks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from .._compat import forbid_bool_inversion
from ..diagnostics.errors import ModelError
from ..distributions.arguments import compute_listed_log_weights, has_listed_values
from ..distributions.choice import Choice, get_arguments, get_finite_measure
from ..distributions.columnar import ColumnarValues
from ..distributions.domain import Domain
from ..distributions.equality import compute_structural_key
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.scalars import wrap_scalar
from ..distributions.support import Support
from ..distributions.values import is_flat_value
from ..ir.axes import Axis
from ..ir.graph import Graph
from ..sum_product.log_weights import LogWeight
from .calls import ModelCode

if TYPE_CHECKING:
    from .enumerator import Enumerator


class EnumerationMode(IntEnum):
    """How a model receives the values of an array. Each mode is the fallback of the one before."""

    PARALLEL = 0
    """In parallel, as a node with an axis."""
    NUMPY_SCALARS = 1
    """Sequentially, as the scalars of `wrap_scalar`, for which `~(x > 0)` and `1 / x` follow JAX."""
    PYTHON_SCALARS = 2


class ParallelOption(NamedTuple):
    """An option whose values are enumerated in parallel, along one axis."""

    values: ColumnarValues
    start_index: int
    """The support index of the first value."""


type Option = tuple[object, LogWeight]
"""A value and its unnormalized log weight. For `Choice(list)`, the value is an index into the list."""


@dataclass(eq=False)
class ChoicePoint:
    name: str
    choice: Choice
    options: list[Option]
    log_scale: LogWeight
    """The factor that normalizes the weights of `options`."""
    measure: FiniteMeasure | None
    """None for `Choice(list)`, for which no measure is built."""
    mode: EnumerationMode
    result_count: int
    """The enumerator's result count at the first visit of the site. A fallback discards later ones."""
    prefix_log_weight: float
    prefix_factor_count: int
    """The execution's weight and number of factors on arrival, which each replay must reproduce."""
    option_index: int = 0
    axis: Axis | int | None = None
    """The axis, or the id of the variable, that represents the current option."""
    vectorized_option: Option | None = None
    """The nodes of the current `ParallelOption`, which replays reuse."""
    is_infinite_option: bool = False
    """Whether the current option represents infinitely many values, so that it has no sequential fallback."""
    has_constant_weights: bool = False
    """Whether all options are sequential, and their log weights are finite floats."""
    branch_count: int = 0
    """The number of choice points with several options, up to and including this one."""

    domain: Domain[object] | None = None
    """For a parallel `Choice(domain)`, whose `measure` is that of an index."""

    def __post_init__(self) -> None:
        arguments = None if self.measure else get_arguments(self.choice)
        values = arguments.values if arguments else ()
        self.listed_values = self._structural_keys = values
        if isinstance(values, tuple) and not is_flat_value(tuple(values)):
            self._structural_keys = [*map(compute_structural_key, values)]

    @property
    def has_array_values(self) -> bool:
        return self.measure is not None and (
            type(self.axis) is Axis or bool(self.measure.support.columnar_entries)
        )

    def get_option_value(self, option: Option) -> object:
        value, _ = option
        return self.listed_values[value] if self.measure is None and type(value) is int else value

    def find_listed_value(self, distribution: object, index: object) -> object:
        """Return option `index` from this execution's own list, whose items may be new or reordered."""
        assert type(index) is int
        arguments = get_arguments(distribution) if isinstance(distribution, Choice) else None
        values = arguments.values if arguments else ()
        if len(values) == len(self.listed_values):
            value = values[index]
            if value is self.listed_values[index]:
                return value
            expected_key = self._structural_keys[index]
            if compute_structural_key(value) == expected_key:
                return value
            keys = [*map(compute_structural_key, values)]
            if keys.count(expected_key) == 1:
                return values[keys.index(expected_key)]
        raise make_replay_error(f"had other options at site {self.name!r}")


def list_options(
    choice: Choice, mode: EnumerationMode, allows_labels: bool
) -> tuple[Sequence[object], Sequence[LogWeight], LogWeight, FiniteMeasure | None]:
    """Return the option values and log weights, `log_scale` and `measure` for an unbatched `choice`."""
    arguments = get_arguments(choice)
    if arguments and has_listed_values(arguments):
        values = arguments.values
        if type(values) is range or len(set(map(id, values))) == len(values):
            return range(len(values)), *compute_listed_log_weights(arguments), None
    measure = get_finite_measure(choice)
    support = measure.support
    if allows_labels and support.vectorized_entries:
        support = Support(support.vectorized_entries)
    if not support.columnar_entries:
        return support.entries, measure.list_log_weights(), measure.log_scale, measure
    values, log_weights = [], []
    for start, entry in support.enumerate_entries():
        if type(entry) is not ColumnarValues:
            values.append(entry)
            log_weights.append(measure.get_log_weight(start))
        elif mode is EnumerationMode.PARALLEL and entry.size > 1 and fits_jax_dtypes(entry):
            values.append(ParallelOption(entry, start))
            log_weights.append(0.0)
        else:
            values += entry.list_values(None if mode is EnumerationMode.PYTHON_SCALARS else wrap_scalar)
            log_weights += measure.list_log_weights(start, start + entry.size)
    return values, log_weights, measure.log_scale, measure


def fits_jax_dtypes(values: ColumnarValues) -> bool:
    """Return False if single precision would overflow an integer, or lose a very small or large float."""
    columns = values.columns.values()
    return all(_fits_jax_dtype(column) for column in columns if isinstance(column, np.ndarray))


def _fits_jax_dtype(column: np.ndarray) -> bool:
    dtype = jax.dtypes.canonicalize_dtype(column.dtype)
    if dtype == column.dtype:
        return True
    if dtype.kind != "f":
        return bool((column.astype(dtype) == column).all())
    magnitudes = abs(column[np.isfinite(column) & (column != 0)])
    return bool(((magnitudes >= np.finfo(dtype).tiny) & (magnitudes <= np.finfo(dtype).max)).all())


def estimate_completed_fraction(choice_points: Sequence[ChoicePoint]) -> float:
    """Return the fraction of executions up to and including the current one, if their tree is balanced."""
    completed, subtree_fraction = 0.0, 1.0
    for point in choice_points:
        subtree_fraction /= len(point.options)
        completed += subtree_fraction * point.option_index
    return completed + subtree_fraction


def make_replay_error(difference: str) -> ModelError:
    return ModelError(
        f"Run again with the same choices, the model {difference}. All its randomness must come from "
        "numpyro.sample, and it must not depend on how often it has run, as through a cache or a counter."
    )


class FallbackState:
    """The sites whose values a model cannot use as nodes. Each keeps its mode for all calls in a context."""

    def __init__(self, graph: Graph) -> None:
        self.minimum_mode = EnumerationMode.PARALLEL
        """The initial mode of every site. Code that tests types needs sequential values."""
        self.non_vectorizable_points: set[ChoicePoint] = set()
        """Choice points that may have caused an error, and that their enumerators are about to demote."""
        self._graph = graph
        self._modes: dict[tuple[ModelCode, str], EnumerationMode] = {}
        self._uses_python_scalars = False

    def get_mode(self, code: ModelCode, site_name: str) -> EnumerationMode:
        return self._modes.get((code, site_name), self.minimum_mode)

    def is_demoted(self, code: ModelCode, site_name: str) -> bool:
        return (code, site_name) in self._modes

    def demote_choice_points(self, code: ModelCode, points: Sequence[ChoicePoint]) -> None:
        for point in points:
            self._modes[code, point.name] = EnumerationMode(min(point.mode + 1, max(EnumerationMode)))
        self.non_vectorizable_points.difference_update(points)

    def mark_non_vectorizable(self, call_stack: Sequence["Enumerator"]) -> bool:
        """Mark the array sites that may have caused an error, and return whether any can be demoted."""
        candidates = [
            point
            for enumerator in call_stack
            for point in enumerator.execution.get_visited_choice_points()
            if point.has_array_values and point.mode < EnumerationMode.PYTHON_SCALARS
        ]
        if candidates:
            queried_axes, self._graph.last_queried_axes = self._graph.last_queried_axes, ()
            queried_points = [point for point in candidates if point.axis in queried_axes]
            self.non_vectorizable_points.update(queried_points or candidates)
        return bool(candidates)

    def discard_requests(self) -> None:
        """Discard the fallbacks that an abandoned attempt requested."""
        self._graph.required_axes = ()
        self.non_vectorizable_points.clear()

    @contextmanager
    def preserve_modes(self) -> Iterator[None]:
        """Undo the demotions within the block, which probes a model with arguments that may be invalid."""
        modes = dict(self._modes)
        try:
            yield
        finally:
            self._modes = modes

    def prepare_python_scalars(self) -> None:
        """Make `~True` an error from now on. It is -2 in Python, and False for the scalars of an array."""
        if not self._uses_python_scalars:
            self._uses_python_scalars = True
            self._graph.exit_stack.enter_context(forbid_bool_inversion())
