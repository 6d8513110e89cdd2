"""The events that inference reports to its observers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from ..distributions.choice import Choice
from ..distributions.measure import Measure
from ..sum_product.log_weights import LogWeight
from .calls import ModelCall
from .choice_points import ChoicePoint
from .results import ExecutionResult, NeedsConcreteValues

if TYPE_CHECKING:
    from .enumerator import Enumerator
    from .execution import Execution, Site


class Observer(Protocol):
    """A listener for inference events. It may abort inference by raising, but never changes a result."""

    def on_call_start(self, call: ModelCall) -> None:
        """Inference begins for a call that is not in the cache."""

    def on_call_end(self, call: ModelCall, measure: Measure | None) -> None:
        """Inference has ended for that call. `measure` is None if it raised."""

    def on_call_result(self, call: ModelCall, choice: Choice) -> None:
        """A model call returns to its caller, whether or not it was cached."""

    def on_execution_start(self, enumerator: "Enumerator") -> None:
        """An execution is about to begin, or to be repeated after a fallback."""

    def on_site(self, site: "Site", value: object, execution: "Execution") -> None:
        """A latent `sample` site has received its value."""

    def on_deterministic(self, name: str, value: object, execution: "Execution") -> None:
        """The model has recorded a `deterministic` site."""

    def on_factor(self, name: str, log_factors: Sequence[LogWeight], execution: "Execution") -> None:
        """A prior, an observation or a condition has added `log_factors`."""

    def on_rejection(self, name: str, execution: "Execution") -> None:
        """The site or condition `name` has given the execution probability 0."""

    def on_choice_point(self, choice_point: ChoicePoint, execution: "Execution") -> None:
        """A site was reached for the first time with the current earlier choices."""

    def on_fallback(
        self, points: Sequence[ChoicePoint], request: NeedsConcreteValues, call: ModelCall
    ) -> None:
        """These choice points of `call` change to a slower enumeration mode."""

    def on_execution_end(self, result: ExecutionResult, enumerator: "Enumerator") -> None:
        """An execution has ended and will not be repeated."""

    def on_size_estimate(self, execution_count: float, enumerator: "Enumerator") -> None:
        """Random executions predict that the call has `execution_count` executions in total."""


_EVENT_NAMES = [name for name in vars(Observer) if name.startswith("on_")]


class ObserverGroup:
    """For each event, the methods that handle it. An event without a handler costs one empty loop."""

    on_call_start: list[Callable[[ModelCall], None]]
    on_call_end: list[Callable[[ModelCall, Measure | None], None]]
    on_call_result: list[Callable[[ModelCall, Choice], None]]
    on_execution_start: list[Callable[["Enumerator"], None]]
    on_site: list[Callable[["Site", object, "Execution"], None]]
    on_deterministic: list[Callable[[str, object, "Execution"], None]]
    on_factor: list[Callable[[str, Sequence[LogWeight], "Execution"], None]]
    on_rejection: list[Callable[[str, "Execution"], None]]
    on_choice_point: list[Callable[[ChoicePoint, "Execution"], None]]
    on_fallback: list[Callable[[Sequence[ChoicePoint], NeedsConcreteValues, ModelCall], None]]
    on_execution_end: list[Callable[[ExecutionResult, "Enumerator"], None]]
    on_size_estimate: list[Callable[[float, "Enumerator"], None]]

    def __init__(self, observers: Iterable[Observer] = ()) -> None:
        vars(self).update({name: [] for name in _EVENT_NAMES})
        for observer in observers:
            self.add_observer(observer)

    def add_observer(self, observer: Observer) -> None:
        for name in _EVENT_NAMES:
            if getattr(type(observer), name) is not getattr(Observer, name):
                getattr(self, name).append(getattr(observer, name))

    @contextmanager
    def attach_observers(self, *observers: Observer) -> Iterator[None]:
        """Add `observers` for the duration of the context."""
        for observer in observers:
            self.add_observer(observer)
        try:
            yield
        finally:
            for handlers in vars(self).values():
                handlers[:] = [handler for handler in handlers if handler.__self__ not in observers]
