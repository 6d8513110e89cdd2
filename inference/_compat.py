"""All patches and private APIs of JAX and NumPyro. No patch affects another thread."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np
from jax._src.core import trace_state_strong_ref
from jax.stages import Lowered
from jax.typing import ArrayLike
from numpyro import primitives
from numpyro._typing import Message
from numpyro.distributions import (
    BernoulliProbs,
    CategoricalProbs,
    Distribution,
    MaskedDistribution,
    Normal,
    Unit,
)
from numpyro.distributions.distribution import COERCIONS, DistributionMeta
from numpyro.primitives import Messenger

type IndexFunction = Callable[..., jax.Array]

BOOL_INVERSION_MESSAGE = "Bitwise inversion"
"""The start of Python's deprecation warning for `~True`."""
_HANDLER_STACK_MODULES = (
    "numpyro.primitives",
    "numpyro.handlers",
    "numpyro.contrib.control_flow.cond",
    "numpyro.contrib.control_flow.scan",
)
_CONCRETE_ARRAY_TYPE = next(cls for cls in jax.Array.__subclasses__() if cls.__name__ == "ArrayImpl")
_EMPTY_SAMPLE = np.empty(0)

get_current_trace: Callable[[], object] = partial(getattr, trace_state_strong_ref, "value")
"""Equivalent to JAX's `find_top_trace`, without its three Python frames. Each site calls it."""


def get_mask(distribution: MaskedDistribution) -> ArrayLike:
    return distribution._mask


def is_in_support(distribution: Distribution, value: ArrayLike) -> ArrayLike:
    """Return the elementwise mask with which `distribution.log_prob` validates `value`."""
    return distribution._validate_sample(value)


def is_in_scan_body(site: Mapping[str, object]) -> bool:
    """Whether a sample message comes from the body of NumPyro's `scan`."""
    infer_options = site.get("infer")
    return isinstance(infer_options, Mapping) and "_scan_current_index" in infer_options


def is_replayed_by_control_flow(site: Mapping[str, object]) -> bool:
    """Whether NumPyro's `scan` or `cond` is sending a site again, after running its body."""
    return bool(site.get("_control_flow_done"))


def get_constant_arguments(lowered: Lowered) -> list[ArrayLike]:
    """Return the large constants that JAX passes as hidden arguments, and omits from a program's text."""
    return list(lowered._lowering.const_args)


class TracedOperation(NamedTuple):
    """The application of a primitive that produced a tracer."""

    primitive_name: str
    params: Mapping[str, object]
    inputs: Sequence[object]
    output_index: int


def get_traced_operation(tracer: object) -> TracedOperation | None:
    """Return the operation that produced a tracer of `jit`, or None for an input or any other value."""
    equation = getattr(tracer, "parent", None)
    if not equation:
        return None
    output_index = equation.outvars.index(attrgetter("val")(tracer))
    return TracedOperation(equation.primitive.name, equation.params, equation.in_tracers, output_index)


def unwrap_tracer(tracer: object) -> list[object] | None:
    """Return the primal and nonzero tangent of a tracer, or the constant that it wraps. Otherwise None."""
    if hasattr(tracer, "tangent"):
        return [part for part in attrgetter("primal", "tangent")(tracer) if hasattr(part, "dtype")]
    constant = attrgetter("get_const")(tracer)() if hasattr(tracer, "parent") else None
    return None if constant is None else [constant]


class _ThreadLocalStack(threading.local):
    """A stack of NumPyro handlers for each thread. The properties delegate without a Python frame."""

    def __init__(self) -> None:
        self.handlers: list[Messenger] = []

    __len__ = property(attrgetter("handlers.__len__"))
    __iter__ = property(attrgetter("handlers.__iter__"))
    __reversed__ = property(attrgetter("handlers.__reversed__"))
    __getitem__ = property(attrgetter("handlers.__getitem__"))
    append = property(attrgetter("handlers.append"))
    pop = property(attrgetter("handlers.pop"))
    index = property(attrgetter("handlers.index"))


_HANDLER_STACK = _ThreadLocalStack()


def make_handler_stack_thread_local() -> None:
    """Replace NumPyro's one list of handlers, in which a model would intercept the sites of every thread."""
    namespaces = [vars(import_module(name)) for name in _HANDLER_STACK_MODULES]
    _HANDLER_STACK.handlers = list(namespaces[0]["_PYRO_STACK"])
    for namespace in namespaces:
        namespace["_PYRO_STACK"] = _HANDLER_STACK


def _restrict_to_thread[**P, R](replacement: Callable[P, R], original: Callable[P, R]) -> Callable[P, R]:
    """Return a function that is `replacement` in the current thread, and `original` in every other."""
    thread_id = threading.get_ident()

    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (replacement if threading.get_ident() == thread_id else original)(*args, **kwargs)

    return dispatch_call


@contextmanager
def _patch_function(owner: object, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    """Replace the function `name` of the class or module `owner`, for the current thread."""
    original = getattr(owner, name)
    setattr(owner, name, _restrict_to_thread(replacement, original))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def patch_validation(
    validate_args: Callable[..., None], validate_sample: Callable[[Distribution, ArrayLike], ArrayLike]
) -> Iterator[None]:
    """Replace the methods with which every distribution checks its parameters and its samples."""
    with (
        _patch_function(Distribution, "validate_args", validate_args),
        _patch_function(Distribution, "_validate_sample", validate_sample),
    ):
        yield


def patch_masked_observe(replacement: Callable[..., object]) -> AbstractContextManager[None]:
    """Handle `numpyro.sample(..., obs_mask=...)` with `replacement(name, fn, obs, obs_mask, **kwargs)`."""
    return _patch_function(primitives, "_masked_observe", replacement)


def patch_array_indexing(wrap: Callable[[IndexFunction], IndexFunction]) -> AbstractContextManager[None]:
    """Replace `__getitem__` of concrete JAX arrays with `wrap(original)`. JAX has no hook for an index."""
    return _patch_function(_CONCRETE_ARRAY_TYPE, "__getitem__", wrap(_CONCRETE_ARRAY_TYPE.__getitem__))


@contextmanager
def use_direct_dispatch(handler_type: type[Messenger]) -> Iterator[None]:
    """Send a sample message straight to an innermost handler of `handler_type`, which must stop it.

    `apply_stack` has the same effect, but its loops take a fifth of the time of a simple site.
    """
    apply_stack, stack = primitives.apply_stack, _HANDLER_STACK

    def dispatch_message(message: Message) -> Message:
        if message["type"] == "sample" and type(handler := stack.handlers[-1]) is handler_type:
            handler.process_message(message)
            return message
        return apply_stack(message)

    primitives.apply_stack = dispatch_message
    try:
        yield
    finally:
        primitives.apply_stack = apply_stack


class _LightweightUnit(Unit):
    def sample(self, key: object, sample_shape: tuple[int, ...] = ()) -> np.ndarray:
        return _EMPTY_SAMPLE


def _construct_unit(log_factor: object) -> Distribution:
    """Return a `Unit` whose sample, unlike NumPyro's, allocates no JAX array."""
    unit = object.__new__(_LightweightUnit)
    unit.log_factor = cast(ArrayLike, log_factor)
    unit._batch_shape, unit._event_shape = getattr(log_factor, "shape", ()), (0,)
    return unit


def _construct_bernoulli(probs: object) -> Distribution | None:
    if not (isinstance(probs, float) and 0 <= float(probs) <= 1):
        return None
    bernoulli = object.__new__(BernoulliProbs)
    bernoulli.probs, bernoulli._batch_shape, bernoulli._event_shape = probs, (), ()
    return bernoulli


def _construct_categorical(probs: object) -> Distribution | None:
    if type(probs) is not np.ndarray or probs.ndim != 1 or probs.dtype != float:
        return None
    numbers = probs.tolist()
    if not (abs(sum(numbers) - 1) < 1e-9 and min(numbers) >= 0):
        return None
    categorical = object.__new__(CategoricalProbs)
    categorical.probs, categorical._batch_shape, categorical._event_shape = probs, (), ()
    return categorical


def _construct_normal(loc: object = 0.0, scale: object = 1.0) -> Distribution | None:
    if not (isinstance(loc, (int, float)) and isinstance(scale, (int, float))):
        return None
    if not (math.isfinite(loc) and 0 < float(scale) < math.inf):
        return None
    normal = object.__new__(Normal)
    normal.loc, normal.scale, normal._batch_shape, normal._event_shape = loc, scale, (), ()
    return normal


_LIGHTWEIGHT_CONSTRUCTORS: dict[tuple[type, int], Callable[..., Distribution | None]] = {
    (Unit, 1): _construct_unit,
    (BernoulliProbs, 1): _construct_bernoulli,
    (CategoricalProbs, 1): _construct_categorical,
    (Normal, 0): _construct_normal,
    (Normal, 2): _construct_normal,
}
"""The constructor for each class and number of positional arguments. It returns None if it does not apply."""


@contextmanager
def use_lightweight_constructors() -> Iterator[None]:
    """Construct factors, and the commonest distributions with valid plain parameters, without calling JAX.

    Their constructors would dominate the time of an execution. NumPyro's `COERCIONS` may supply the instance
    whenever a distribution is constructed.
    """
    thread_id = threading.get_ident()

    def construct_distribution(
        cls: type, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> Distribution | None:
        construct = _LIGHTWEIGHT_CONSTRUCTORS.get((cls, len(args)))
        if construct and threading.get_ident() == thread_id:
            return construct(*args) if not kwargs or kwargs == {"validate_args": None} else None
        return None

    COERCIONS.append(construct_distribution)
    try:
        yield
    finally:
        COERCIONS.remove(construct_distribution)


class UncoercedDistributionMeta(DistributionMeta):
    """The metaclass of a distribution whose construction skips the Python loop over `COERCIONS`."""

    if not TYPE_CHECKING:
        __call__ = type.__call__


@contextmanager
def forbid_bool_inversion() -> Iterator[None]:
    """Raise Python's warning for `~True` as an exception, in the current thread."""
    matches = _restrict_to_thread(lambda cls, category: True, lambda cls, category: False)
    metaclass = type("ThreadMatcher", (type,), {"__subclasscheck__": matches})
    warnings.filterwarnings("error", BOOL_INVERSION_MESSAGE, metaclass("InThread", (Warning,), {}))
    entry = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            cast(list[object], warnings.filters).remove(entry)
