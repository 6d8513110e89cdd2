"""The `infer` decorator. This module alone connects the extensions to the kernel."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from pkgutil import resolve_name
from types import MethodType
from typing import TYPE_CHECKING, overload

import numpyro

from .diagnostics.errors import ModelError
from .distributions.choice import Choice, get_measure, register_pushforward_model, wrap_measure
from .distributions.measure import Measure
from .enumeration.calls import ModelCall
from .enumeration.context import InferenceContext, find_current_context, get_or_create_context
from .enumeration.enumerator import Enumerator, UnboundedRecursionError
from .enumeration.protocols import Eliminator, Extensions, InferenceAlgorithm, SiteHandler
from .enumeration.queries import Query, RowCall, evaluate_query
from .ir.graph import is_recording
from .ir.user_code import run_as_engine_code
from .options import DEFAULT_TOLERANCE, Options

if TYPE_CHECKING:
    import pandas as pd

    from .explanation.report import Explanation
    from .truncation import IterativeDeepening


def _load_site_handlers() -> Sequence[SiteHandler]:
    from .integration.site_handler import IntegrationSiteHandler

    return [IntegrationSiteHandler()]


def _load_eliminator() -> Eliminator:
    from .integration.eliminator import QuadratureEliminator

    return QuadratureEliminator()


def _load_deepening(context: InferenceContext) -> "IterativeDeepening":
    from .truncation import get_deepening

    return get_deepening(context)


def _resolve_sampled_measure(measure: Measure, context: InferenceContext) -> Measure:
    from .sampling.propagation import SamplingTracker

    return context.get_extension(SamplingTracker).resolve_precomputed_measure(measure)


class _DefaultAlgorithm:
    """Exhaustive enumeration, and iterative deepening for the models on which that does not terminate."""

    def infer_measure(self, call: ModelCall, context: InferenceContext) -> Measure:
        if call.code not in context.unbounded_models:
            try:
                return Enumerator(call, context).compute_measure()
            except UnboundedRecursionError:
                context.unbounded_models.add(call.code)
        return _load_deepening(context).infer_measure(call, context)


_DEFAULT_ALGORITHM = _DefaultAlgorithm()
_EXTENSIONS = Extensions(_load_site_handlers, _load_eliminator, _load_deepening, _resolve_sampled_measure)


@dataclass(frozen=True)
class _Settings:
    """Code inspection does not search this record, so it never mistakes `algorithm` for model code."""

    tolerance: float
    algorithm: InferenceAlgorithm | None


class Model[**P]:
    """A function marked with `@infer`. Calling it returns the distribution of its result, as a `Choice`.

    Args:
        function: A NumPyro function.
        tolerance: The largest accepted error of integrals and unbounded sums.
        algorithm: A replacement for exact inference, as described in docs/engine.md.
    """

    def __init__(
        self,
        function: Callable[P, object],
        tolerance: float = DEFAULT_TOLERANCE,
        algorithm: InferenceAlgorithm | None = None,
    ) -> None:
        self._function, self._settings = function, _Settings(tolerance, algorithm)
        update_wrapper(self, function, updated=())

    def _create_call(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> ModelCall:
        return ModelCall(self._function, args, kwargs, self._settings.algorithm or _DEFAULT_ALGORITHM)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Choice:
        context = find_current_context()
        if context and context.call_stack:
            return context.call_model(self._create_call(args, kwargs))
        return self._call_outermost(args, kwargs)

    @run_as_engine_code
    def _call_outermost(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Choice:
        if is_recording():
            context, call = get_or_create_context(_EXTENSIONS), self._create_call(args, kwargs)
            return wrap_measure(context.run_query([self], lambda _: get_measure(context.call_model(call))))
        return evaluate_query(self._create_query(args, kwargs))

    def _create_query(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Query:
        def call_model(context: InferenceContext) -> Measure:
            lifted_kwargs = {name: context.lift_tracer(value) for name, value in kwargs.items()}
            call = self._create_call(tuple(map(context.lift_tracer, args)), lifted_kwargs)
            return get_measure(context.call_model(call))

        return Query(
            lambda context: context.run_query([self, args, kwargs], call_model),
            lambda context, row: RowCall(self._create_call(args, kwargs)),
            Options(self._settings.tolerance),
            _EXTENSIONS,
        )

    @run_as_engine_code
    def over(self, rows: "pd.DataFrame | Mapping[str, object]", /, **shared: object) -> Choice:
        """Call the model for each row of a table.

        The model runs once for each distinct row of labels. A column of floats or of integer arrays reaches
        the model all at once, with 64 bits, like the values of an array site. So does a column from
        `Domain.encode`.

        Args:
            rows: A DataFrame, or a dict of equally long columns. Each column is named after an argument, and
                holds labels, whole contexts, numbers or traced values.
            **shared: Arguments that are the same for all rows. Passing a column here is an error.

        Returns:
            A batched `Choice`, with one distribution for each row.

        >>> import numpyro
        >>> @infer
        ... def die(sides):
        ...     return numpyro.sample("face", Choice(range(1, sides + 1)))
        >>> die.over({"sides": [2, 4, 2]}).prob(1).tolist()
        [0.5, 0.25, 0.5]
        """
        from .batching.over import Batch

        batch = Batch(self._create_call((), shared), rows)
        compute = partial(batch.run_query, roots=[self, shared])
        if is_recording():
            return wrap_measure(compute(get_or_create_context(_EXTENSIONS)))
        options = Options(self._settings.tolerance)
        return evaluate_query(Query(compute, batch.get_row_call, options, _EXTENSIONS))

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> "Explanation":
        """Call the model, and report the causes of its result and of its running time.

        Args:
            *args: The model's positional arguments, which must not be traced.
            **kwargs: The model's keyword arguments.

        Returns:
            The `Explanation` of the call, which prints as a report.

        >>> import numpyro
        >>> @infer
        ... def speaker():
        ...     word = numpyro.sample("word", Choice(["a", "long"]))
        ...     numpyro.factor("cost", -len(word))
        ...     return word
        >>> speaker.explain().table["cost"].round(6).tolist()
        [-1.0, -4.0]
        """
        from .explanation.report import explain_query

        return explain_query(self._create_query(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> "Model[...]":
        if instance is None:
            return self
        return Model(MethodType(self._function, instance), self._settings.tolerance, self._settings.algorithm)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        function = self._function
        if isinstance(function, MethodType):
            return getattr, (function.__self__, function.__name__)
        # Pickle finds a function by its qualified name, which refers to the model.
        with suppress(AttributeError, ImportError, ValueError):
            if resolve_name(f"{function.__module__}:{function.__qualname__}") is self:
                function.__qualname__ += ".__wrapped__"
        return Model, (function, self._settings.tolerance, self._settings.algorithm)

    def __repr__(self) -> str:
        return f"<model {getattr(self, '__name__', self._function)}>"


def _sample_function_value(choice: Choice, function: Callable[..., object]) -> object:
    numpyro.factor("evidence", choice.log_evidence)
    return function(numpyro.sample("value", choice))


register_pushforward_model(Model(_sample_function_value))


@overload
def infer[**P](
    function: Callable[P, object],
    *,
    tolerance: float = ...,
    samples: int | None = ...,
    method: str = ...,
    seed: int = ...,
) -> Model[P]: ...
@overload
def infer[**P](
    *, tolerance: float = ..., samples: int | None = ..., method: str = ..., seed: int = ...
) -> Callable[[Callable[P, object]], Model[P]]: ...
def infer(
    function: Callable[..., object] | None = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int | None = None,
    method: str = "importance",
    seed: int = 0,
) -> object:
    """Turn a NumPyro function into a `Model`, which returns the distribution of the function's result.

    Args:
        function: A function, method or lambda. Omit it to pass options, as in `@infer(tolerance=1e-7)`.
        tolerance: The largest accepted error of integrals and unbounded sums; 1e-5 by default. Finite models
            are exact.
        samples: If given, the result is approximated from this many samples, and reports its `error`.
        method: How to sample: `"importance"`, or `"mcmc"` for a posterior that the prior rarely reaches.
        seed: The seed from which each call's samples are drawn.

    Returns:
        The `Model` or, if `function` is omitted, a decorator that creates one.

    >>> import numpyro
    >>> from gricean.inference import require
    >>> @infer
    ... def two_coins():
    ...     first = numpyro.sample("first", Choice([0, 1]))
    ...     second = numpyro.sample("second", Choice([0, 1]))
    ...     require(first + second > 0)
    ...     return first
    >>> print(f"{two_coins().prob(1):.4f}")
    0.6667
    >>> @infer(samples=2_000)
    ... def has_ten_heads():
    ...     return sum(numpyro.sample(None, Choice(range(2))) for _ in range(19)) >= 10
    >>> print(abs(has_ten_heads().prob(True) - 0.5) < 0.05)
    True
    """
    options, algorithm = Options(tolerance), None
    if samples is not None:
        from .sampling.algorithm import Sampler

        algorithm = Sampler(samples, method, seed)
    elif method != "importance" or seed != 0:
        raise ModelError(f"method={method!r} and seed={seed!r} apply only to sampling. Add samples=10_000.")
    if function is None:
        return partial(infer, tolerance=tolerance, samples=samples, method=method, seed=seed)
    if not callable(function):
        raise TypeError("infer takes a function. Write @infer on the line before its `def`.")
    return Model(function, options.tolerance, algorithm)
