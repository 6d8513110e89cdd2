"""`Choice`, the public wrapper of a `Measure`, and the engine's accessors for its state."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints, kl_divergence
from numpyro.distributions.batch_util import promote_batch_shape

from .._compat import UncoercedDistributionMeta
from ..compiler.evaluation import run_in_graph
from ..diagnostics.errors import ModelError
from ..ir.graph import is_recording
from ..ir.node import Node
from ..sum_product.log_weights import LogWeight, to_log_weight, to_node
from .alignment import align_column, find_shared_index
from .arguments import (
    ChoiceArguments,
    freeze_arguments,
    has_listed_values,
    make_argmax_measure,
    make_cached_measure,
    make_label_list_measure,
    make_measure,
    make_ragged_measure,
)
from .columnar import ColumnarValues
from .columns import get_pandas_index
from .counts import Counts
from .finite_measure import ErrorEstimate, FiniteMeasure
from .labels import VectorizedLabel
from .lapses import Lapse, add_lapse
from .marginals import check_fields, get_field_names, select_fields
from .measure import Measure, build_measure
from .overrides import find_overrides
from .pushforward import map_entries, map_values, query_numbers
from .queries import (
    check_query,
    compute_error,
    compute_kl_divergence,
    compute_log_prob,
    compute_prob,
    find_converged_answer,
    read_precomputed_measure,
    transform_measure,
)
from .selection import index_measure
from .summaries import compute_entropy, compute_mean, compute_once
from .support import Support
from .table import RowMetadata

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class _AnyValue(constraints.Constraint):
    """Accepts every value, because a value outside the support has probability 0."""

    is_discrete = True

    def __call__(self, x: object) -> np.ndarray:
        return np.ones(getattr(x, "shape", ()), bool)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {})


class _LazySource(NamedTuple):
    build_measure: Callable[[], Measure]
    compute_mean: Callable[[], LogWeight]


type PushforwardModel = Callable[[Choice, Callable[..., object]], Choice]

_pushforward_models: list[PushforwardModel] = []
register_pushforward_model = _pushforward_models.append
"""Installs the model that applies a function to infinitely many values, which requires inference."""


class Choice(Distribution, metaclass=UncoercedDistributionMeta):
    """A NumPyro distribution over any values except None. Every model returns a `Choice`.

    In a model, a list, tuple or range is enumerated sequentially, and an array or `Domain` in parallel.

    A `Choice` is not iterable, and comparing it with a value by `==` or `!=` is an error: sample a value, or
    use `prob`. NumPyro's `kl_divergence(p, q)` accepts two instances of `Choice`.

    Args:
        values: A sequence or array. The weights of equal values are added.
        weights: A non-negative number for each value, with any sum; uniform by default. Leading dimensions
            make a batch, which has one distribution for each row.
        logits: The logs of the weights, as an alternative to `weights`.

    >>> weather = Choice(["rain", "sun", "rain"], [1, 2, 1])
    >>> weather
    value  probability
    rain      0.500000
    sun       0.500000
    >>> print(weather.prob("snow"))
    0.0
    """

    has_enumerate_support = True
    support: constraints.Constraint = _AnyValue()  # pyright: ignore[reportIncompatibleMethodOverride]
    _event_shape = ()
    _validate_args = False
    _is_finite = True
    _is_precomputed = False
    """Whether this is an inexact result from outside any model. Its error passes to its readers."""
    _arguments: ChoiceArguments | None = None
    """In a model, the measure is built on first use from `_arguments` or, if that is None, from `_source`."""
    _source: _LazySource | None = None
    _refine: Callable[[], Choice] | None = None
    _lapse: Lapse | None = None
    _log_evidence: jax.Array | None = None
    _field_name: Hashable = "value"

    def __init__(self, values: Iterable[object], weights: object = None, *, logits: object = None) -> None:
        if type(values) is VectorizedLabel:
            self._stored_measure = build_measure(partial(make_label_list_measure, values, weights, logits))
            return
        arguments = freeze_arguments(values, weights, logits)
        # A model constructs its choices in each execution, mostly to replay a value, which needs no measure.
        if is_recording():
            self._arguments = arguments
            return
        self._stored_measure = build_measure(partial(make_measure, arguments))
        numbers = logits if weights is None else weights
        index = get_pandas_index(numbers) if getattr(numbers, "ndim", 0) == 2 else None
        if index is not None:
            self._measure.rows = RowMetadata(index=index)

    @classmethod
    def from_rows(cls, options: Sequence[Sequence[object]], logits: object) -> Choice:
        """Return a batch in which each row has its own values.

        Args:
            options: The values of each row.
            logits: The log weights of each row, padded at the end to equal length with arbitrary numbers.

        >>> Choice.from_rows([["a", "b"], ["b"]], np.zeros((2, 2))).probs.tolist()
        [[0.5, 0.5], [0.0, 1.0]]
        """
        index = find_shared_index({"The column of options": options, "The table of logits": logits})
        measure = build_measure(partial(make_ragged_measure, options, logits))
        return wrap_measure(replace(measure, rows=RowMetadata(measure.support_indices, index=index)))

    @classmethod
    def best(cls, values: Iterable[object], utility: Callable[..., object] | object) -> Choice:
        """Return the uniform distribution over the values of greatest utility.

        Utilities that differ only by rounding error are tied. If all utilities are tiny and none is negative,
        as likelihoods can be, only a multiple of 2⁻⁵⁶ below 2⁻⁵⁰, such as `0.1 + 0.2 - 0.3`, ties with 0.

        Args:
            values: A sequence or array. A value that is listed twice counts once.
            utility: A function of the value, or a number for each value.

        >>> Choice.best(["a", "b", "c"], [0.3, 0.1 + 0.2, 0.2]).probs.tolist()
        [0.5, 0.5, 0.0]
        """
        return wrap_measure(build_measure(partial(make_argmax_measure, values, utility)))

    @property
    def _measure(self) -> Measure:
        return (
            read_precomputed_measure(self._stored_measure) if self._is_precomputed else self._stored_measure
        )

    @cached_property
    def _stored_measure(self) -> Measure:
        # If a model returned this Choice as a value, that model's graph may be closed.
        if self._source:
            return build_measure(self._source.build_measure)
        assert self._arguments is not None
        return build_measure(partial(make_cached_measure, self._arguments))

    def tree_flatten(self) -> tuple[tuple[Measure], tuple[()]]:
        """Return the children and the auxiliary data of this JAX pytree."""
        return (self._measure,), ()

    @classmethod
    def tree_unflatten(cls, aux_data: object, params: Sequence[Measure]) -> Self:
        """Return the `Choice` whose `tree_flatten` gave the children `params` and `aux_data`."""
        choice = cls.__new__(cls)
        choice._stored_measure = measure = params[0]
        if measure.error_estimate is not None:
            choice._is_precomputed = not is_recording()
        if not isinstance(measure, FiniteMeasure):
            choice._is_finite = choice.has_enumerate_support = False
            if measure.is_numeric and measure.is_continuous:
                choice.support = constraints.real
        return choice

    def __eq__(self, other: object) -> bool:
        if other is None or type(other) is object or isinstance(other, (Distribution, type)):
            return NotImplemented
        raise ModelError(
            "A Choice is a distribution, so it cannot be compared with a value by == or !=. Sample a value "
            "first, as in numpyro.sample('name', model()), or use prob(value)."
        )

    __hash__ = object.__hash__
    __iter__ = None  # Otherwise `for` and `in` would use `__getitem__`, and yield rows in place of values.

    def __getitem__(self, index: object) -> Choice:
        """Return the rows of a batch that `batch[index]` selects, by position as in NumPy.

        Args:
            index: An integer gives one distribution. A slice, list or mask gives a batch that keeps its row
                labels. In a model, `index` may be the value of a site.

        >>> Choice(["a", "b"], [[1, 1], [1, 0]])[1].probs.tolist()
        [1.0, 0.0]
        """
        selection = self._transform_measure(lambda measure: index_measure(measure, index))
        selection._field_name = self._field_name
        return selection

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., Choice], tuple[object, ...]]:
        return self.tree_unflatten, ((), [jax.tree.map(np.asarray, self._measure)])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of distributions, which is empty for a single distribution."""
        return () if self._arguments and has_listed_values(self._arguments) else self._measure.batch_shape

    @property
    def values(self) -> list[Any]:
        """A list of the values, in order of first appearance. A batch has the union of its rows' values.

        A rejected value may be omitted (if it came from a list) or kept with probability 0 (if it came from
        an array or a `Domain`), so pair `values` with `probs`, or use `prob`.

        Values that are traced, or that depend on an array site of a calling model, may repeat. The first
        occurrence then has all the probability.
        """
        return self._measure.to_finite().support.copy_values()

    @property
    def probs(self) -> jax.Array:
        """The probability of each of `values`, along the last dimension."""
        return self._measure.to_finite().compute_probs()

    @property
    @run_in_graph
    def logits(self) -> Node:
        """The log of `probs`, computed without underflow."""
        return self._measure.to_finite().compute_merged_log_probs()

    @property
    @run_in_graph
    def log_evidence(self) -> float | jax.Array:
        """The log of the total weight before normalization.

        For the result of a model, this is the log probability of the model's conditions and observations.

        >>> print(f"{np.exp(Choice(['a', 'b'], [1, 2]).log_evidence):.1f}")
        3.0
        """
        if self._log_evidence is not None:
            return self._log_evidence
        check_query(self._measure, "log_evidence")
        return to_log_weight(self._measure.log_normalizer)

    @property
    def error(self) -> jax.Array:
        """An estimate of each row's error from integrals, unbounded sums and sampling; 0 for a finite model.

        For a sampled result, `error` is the largest standard error of a probability or, if the values are
        continuous, of a mean in standard deviations. Either is NaN under a JAX transformation.
        """
        return compute_error(self._stored_measure)

    @property
    def effective_sample_size(self) -> jax.Array:
        """The number of independent draws that each row's samples are worth; infinite if none was sampled."""
        size = (self._measure.error_estimate or ErrorEstimate()).effective_sample_size
        return jnp.broadcast_to(np.inf if size is None else size, self.batch_shape)

    def log_prob(self, value: object, intermediates: object = None) -> jax.Array:
        """Return the log probability of `value`, or its log density if the distribution is continuous.

        Args:
            value: One value or many values, as for `prob`.
            intermediates: Unused; part of NumPyro's interface.
        """
        self._check_fields(value)
        return self._run_query(_compute_aligned_log_prob, value)

    def prob(self, value: object) -> jax.Array:
        """Return the probability of `value` under a discrete distribution.

        A value that is not among `values` has probability 0. Outside a model, a value that lacks the fields
        which all of `values` have is an error.

        Args:
            value: A tuple or a list is one value. An array or a pandas column is many values. A batch also
                accepts a list with one value for each row, unless the distribution has lists among its
                values; in that case, pass a pandas Series.

        >>> Choice([1, 2, 3], [1, 1, 2]).prob(np.array([3, 4])).tolist()
        [0.5, 0.0]
        >>> Choice(["a", "b"], [[1, 1], [1, 0]]).prob(["b", "a"]).tolist()
        [0.5, 1.0]
        """
        if self._measure.is_continuous:
            raise ModelError(
                "Each value of a continuous distribution has probability 0. Use log_prob() for the log of "
                "its density, or cdf() for the probability of a range."
            )
        check_query(self._measure, "prob")
        self._check_fields(value)
        return self._run_query(lambda choice: compute_prob(choice._measure, value))

    def cdf(self, value: object) -> jax.Array:
        """Return the probability of a number that is at most `value`.

        Args:
            value: A number, or a list, array or pandas column of numbers.

        >>> print(Choice([1, 2, 3, 4]).cdf(2), Choice([1, 2, 3, 4]).icdf(0.6))
        0.5 3.0
        """
        return self._query_numbers(lambda measure: measure.cdf(_align_numbers(self, value)))

    def icdf(self, q: object) -> jax.Array:
        """Return the least value whose `cdf` is at least `q`.

        Args:
            q: A probability, or a list, array or pandas column of probabilities.
        """
        return self._query_numbers(lambda measure: measure.icdf(_align_numbers(self, q)))

    def expectation(self, f: Callable[..., object] | None = None) -> jax.Array:
        """Return the mean of `f(value)`, skipping the values of probability 0.

        Args:
            f: Returns a number or an array; the identity by default. For a value of probability 0, `f` may
                return infinity or raise an exception.

        >>> print(Choice(["a", "an"]).expectation(len))
        1.5
        """
        if f is None and self._is_finite:
            return self._run_query(compute_cached_mean)
        return self._run_query(lambda choice: choice._measure.expectation(f))

    @property
    def mean(self) -> jax.Array:
        """The mean of the values, which must be numeric."""
        return self.expectation()

    @property
    def variance(self) -> jax.Array:
        """The variance of the values, elementwise if they are arrays."""
        return self._query_numbers(lambda measure: measure.variance())

    @property
    def mode(self) -> Any:
        """The most probable value, or the first such value in a tie."""
        check_query(self._measure, "mode")
        measure = self._measure.to_finite()
        return measure.support.take_values(measure.find_mode_indices())

    def entropy(self) -> jax.Array:
        """Return the entropy in nats, or the differential entropy if the values are continuous."""
        check_query(self._measure, "entropy")
        return self._run_query(lambda choice: compute_entropy(choice._measure))

    def sample(self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()) -> Any:
        """Return random values, of shape `sample_shape + batch_shape`.

        Args:
            key: A JAX random key.
            sample_shape: The shape of the independent draws from each row.
        """
        if key is None:
            raise ModelError(
                "A Choice was sampled outside any model, without a random key. Put @infer on the function to "
                "have its choices enumerated, or use numpyro.handlers.seed to draw at random."
            )
        return self._measure.sample(key, sample_shape)

    def enumerate_support(self, expand: bool = True) -> Any:
        """Return the values along a first dimension.

        Args:
            expand: Whether the batch dimensions have the sizes of `batch_shape`, and not size 1.
        """
        support, batch_shape = self._measure.to_finite().support, self.batch_shape
        indices = np.arange(support.size).reshape(-1, *[1] * len(batch_shape))
        expanded = np.broadcast_to(indices, (support.size, *batch_shape))
        return support.take_values(expanded if expand else indices)

    def expand(self, batch_shape: Sequence[int]) -> Choice:
        """Return this distribution with a larger batch.

        Args:
            batch_shape: The shape to which the batch is broadcast.
        """
        shape = tuple(batch_shape)
        if find_overrides(type(self)):
            return cast(Choice, super().expand(shape))
        if shape == self._measure.batch_shape:
            return self
        return self._transform_measure(lambda measure: measure.expand(shape))

    def marginal(self, field: Hashable | Callable[..., object], *more: Hashable) -> Choice:
        """Return the distribution of some fields of the values, or of a function of the values.

        Args:
            field: A key of dicts, a field of named tuples or dataclasses, an index into tuples, or a
                function of the value. A function is called once for each value, and may raise an exception
                for a value of probability 0.
            *more: Additional fields. With several fields, the result's values are dicts.

        >>> Choice([{"size": 1, "color": "red"}, {"size": 2, "color": "red"}]).marginal("size").values
        [1, 2]
        >>> Choice(["a", "an", "no", "all"]).marginal(len).probs.tolist()
        [0.25, 0.5, 0.25]
        """
        if callable(field) and not more and field not in get_field_names(self._measure.iterate_templates()):
            if self._is_finite:
                return self._transform_measure(lambda measure: map_values(measure.to_finite(), field))
            if self.batch_shape:
                raise ModelError(
                    "marginal(function) takes infinitely many values one row at a time: batch[row]."
                )
            return _pushforward_models[0](self, field)
        names = (field, *more)

        def create_marginal() -> Choice:
            marginal = self._transform_measure(partial(map_entries, transform=partial(select_fields, names)))
            marginal._field_name = "value" if more else field
            return marginal

        is_cached = is_recording() and self._is_finite
        return compute_once((self._measure, names), create_marginal) if is_cached else create_marginal()

    def with_lapse(self, rate: object, options: Sequence[object] | None = None) -> Choice:
        """Return the mixture of this distribution with a uniform distribution, which models random responses.

        Args:
            rate: The probability of the uniform distribution, for all rows or for each.
            options: The values of the uniform distribution, for all rows. The default is each row's own
                support, including the values that the model rejected. To find those, the model runs again
                without stopping at `require`, and errors in rejected executions are ignored. For Boolean
                values, the default is both True and False. `options` is required if the values come from
                samples, or from an unbounded loop or recursion.

        >>> Choice(["a", "b"], [1, 0]).with_lapse(0.5).probs.tolist()
        [0.75, 0.25]
        """
        base = self._measure.to_finite()
        rate = align_column(base, rate, "The lapse rate")
        result = self._transform_measure(lambda measure: add_lapse(measure.to_finite(), rate, options))
        is_traced = get_finite_measure(result).support.is_traced
        if options is None and not (is_recording() or base.error_estimate or is_traced):
            result._lapse = Lapse(base, rate)
        return result

    def counts(self, total: object = None) -> Counts:
        """Return the multinomial distribution of how often each value occurs in independent trials.

        Use the result to observe counts in place of trials. Its `obs=` is a DataFrame or a dict, with a
        column for each value.

        Args:
            total: The number of trials, for all rows or for each. It is required only for sampling.

        >>> print(f"{Choice(['a', 'b']).counts().log_prob({'a': 1, 'b': 1}):.4f}")
        -0.6931
        """
        return Counts(self._measure.to_finite(), total)

    def to_frame(self) -> "pd.DataFrame":
        """Return a tidy DataFrame of the rows' columns, the value or its fields, and `probability`.

        A column of the rows that has the name of a field gets the prefix `given_`. For continuous values,
        the table has `density` on a grid.

        >>> Choice(["a", "b"]).to_frame().to_dict("list")
        {'value': ['a', 'b'], 'probability': [0.5, 0.5]}
        """
        from ..display.dispatch import convert_to_frame

        return convert_to_frame(self)

    def to_xarray(self) -> "xr.DataArray":
        """Return the probabilities as a DataArray, with a dimension for the rows and one for each field."""
        from ..display.dispatch import convert_to_xarray

        return convert_to_xarray(self)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the distribution.

        Labels get bars (the 30 most probable), numbers get a curve, and two fields get a heat map or
        contours. A batch gets grouped bars, curves or panels, or one heat map if it has eight rows or more.

        Args:
            ax: The Matplotlib axes to draw on; by default, the axes of a new figure.

        Returns:
            The axes, or the axes of the first panel.
        """
        from ..display.dispatch import plot_choice

        return plot_choice(self, ax)

    def plot_marginals(self) -> "Figure":
        """Return a new Matplotlib figure with the `plot` of each field's marginal, in up to 24 panels.

        Continuous samples of an array or a list get a panel for each element that all of them have.
        """
        from ..display.dispatch import plot_marginals

        return plot_marginals(self)

    def __repr__(self) -> str:
        from ..display.dispatch import format_text

        return format_text(self)

    def _repr_html_(self) -> str | None:
        from ..display.dispatch import format_html

        return format_html(self)

    def _check_fields(self, value: object) -> None:
        # In a model, the result of another call may have the fields of `value`.
        if not is_recording():
            check_fields(value, self._measure.iterate_templates())

    def _transform_measure(self, transform: Callable[[Measure], Measure]) -> Choice:
        """Return a plain `Choice` of the transformed measure, with the same error and refinement."""
        measure, refine = transform_measure(self._measure, transform), self._refine
        return wrap_measure(measure, refine and (lambda: refine()._transform_measure(transform)))

    def _run_query(self, query: Callable[..., object], *args: object) -> jax.Array:
        """Return `query(self, *args)`. A truncated result is refined until two consecutive answers agree."""
        if self._refine is None or is_recording():
            return _call_query(query, self._refine() if self._refine else self, *args)
        return find_converged_answer(
            (_call_query(query, choice, *args), choice._measure.error_estimate)
            for choice in self._iterate_refinements()
        )

    def _query_numbers(self, query: Callable[[Measure], LogWeight]) -> jax.Array:
        return self._run_query(lambda choice: query_numbers(choice._measure, query))

    def _iterate_refinements(self) -> Iterator[Choice]:
        yield self
        if self._refine:
            yield from self._refine()._iterate_refinements()


_call_query: Callable[..., jax.Array] = run_in_graph(operator.call)


def _compute_aligned_log_prob(choice: Choice, value: object) -> LogWeight:
    return compute_log_prob(choice._measure, align_column(choice._measure, value))


def _align_numbers(choice: Choice, numbers: object) -> Node:
    numbers = align_column(choice._measure, numbers)
    return to_node(jnp.array(numbers) if isinstance(numbers, (list, tuple)) else numbers)


def compute_cached_mean(choice: Choice) -> LogWeight:
    """Return the mean of the finite `choice`, without building its measure if it is lazy."""
    source = choice._source
    return compute_once(choice, source.compute_mean) if source else compute_mean(choice._measure)


@kl_divergence.register(Choice, Choice)  # pyright: ignore[reportFunctionMemberAccess]
def _compute_kl_divergence(p: Choice, q: Choice) -> jax.Array:
    if has_finite_support(p):
        return compute_kl_divergence(get_finite_measure(p), get_finite_measure(q))
    if p.batch_shape or q.batch_shape:
        raise ModelError("kl_divergence() takes distributions with infinitely many values one at a time.")
    return p.expectation(lambda value: p.log_prob(value) - q.log_prob(value))


# After `scan`, NumPyro recomputes the batch shape. A measure derives its own from `log_weights`.
promote_batch_shape.register(Choice, lambda choice: choice)


def wrap_measure(measure: Measure, refine: Callable[[], Choice] | None = None) -> Choice:
    """Return the `Choice` of `measure`. `refine` recomputes a truncated `measure` at a greater depth."""
    choice = Choice.tree_unflatten((), (measure,))
    choice._refine = refine
    return choice


def get_measure(choice: Choice | Counts) -> Measure:
    return choice.measure if isinstance(choice, Counts) else choice._measure


def get_finite_measure(choice: Choice | Counts) -> FiniteMeasure:
    """Return the measure that `choice` wraps, or raise a `ModelError` if its support is infinite."""
    return get_measure(choice).to_finite()


get_arguments: Callable[[Choice], ChoiceArguments | None] = operator.attrgetter("_arguments")
"""Returns the constructor's arguments, if the `Choice` was made in a model. This builds no measure."""


def get_field_name(choice: Choice) -> Hashable:
    """Return the name under which values without fields are displayed."""
    return choice._field_name


def has_finite_support(choice: Choice) -> bool:
    return choice._is_finite


def is_plain_choice(value: object) -> TypeGuard[Choice]:
    """Return whether `value` is a `Choice` with a finite support, and not an instance of a subclass."""
    return type(value) is Choice and value._is_finite


def is_truncated(choice: Choice) -> bool:
    return choice._refine is not None


def refine_choice(choice: Choice) -> Choice:
    """Return `choice` at the running model's depth if it is truncated, and otherwise `choice` itself."""
    return choice._refine() if choice._refine else choice


def create_lazy_choice(build: Callable[[], Measure], compute_mean: Callable[[], LogWeight]) -> Choice:
    """Return the `Choice` of the finite measure `build()`. A query of only its mean never calls `build`."""
    choice = Choice.__new__(Choice)
    choice._source = _LazySource(build, compute_mean)
    return choice


def is_lazy_choice(choice: Choice) -> bool:
    return choice._source is not None


def compute_observed_log_prob(choice: Choice, value: object) -> jax.Array:
    """Return `choice.log_prob(value)` for aligned data, using a fast path if `choice` has a lapse."""
    if choice._lapse:
        return choice._lapse.score_values(get_finite_measure(choice), value)
    return choice.log_prob(value)


def encode_choice(choice: Choice, labels: Support) -> Choice:
    """Return the distribution of the index that the value of `choice` has in `labels`."""

    def encode_measure(measure: FiniteMeasure) -> FiniteMeasure:
        values = measure.support
        indices = range(values.size) if values is labels else [*map(labels.find_index, values.values)]
        support = Support([ColumnarValues.from_columns(None, {(): np.array(indices, int)})])
        return replace(measure, support=support, compute_full_support=None)

    encoded = wrap_measure(encode_measure(get_finite_measure(choice)))
    encoded._lapse = choice._lapse and Lapse(encode_measure(choice._lapse.base), choice._lapse.rate)
    return encoded


def bind_log_evidence(choice: Choice, log_evidence: jax.Array) -> None:
    """Make `choice.log_evidence` return `log_evidence`. Call this before user code receives `choice`."""
    choice._log_evidence = log_evidence
