"""A model's function with one set of arguments."""

from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Signature, signature
from types import CodeType
from typing import TYPE_CHECKING

from ..diagnostics.errors import abbreviate_value
from ..ir.graph import get_current_graph
from ..memoization.snapshots import Snapshot

if TYPE_CHECKING:
    from .protocols import InferenceAlgorithm

type ModelCode = int
"""Identifies a model across its calls: the id of its code object, whose own hash is slow, or of its class."""


@dataclass(eq=False, slots=True)
class ModelCall:
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    algorithm: "InferenceAlgorithm"
    snapshots: Sequence[Snapshot] = ()
    """The state of the objects that callers have created and that this call can reach."""

    @property
    def code(self) -> ModelCode:
        return id(getattr(self.function, "__code__", None) or type(self.function))

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def bind_arguments(self) -> Mapping[str, object]:
        return get_signature(self.function).bind(*self.args, **self.kwargs).arguments

    def format_call(self) -> str:
        """Return the call as source text, with abbreviated arguments."""
        code: CodeType | None = getattr(self.function, "__code__", None)
        names = code.co_varnames[hasattr(self.function, "__self__") : code.co_argcount] if code else ()
        named = [*zip(names, self.args, strict=False), *self.kwargs.items()]
        with get_current_graph().use_symbolic_repr():
            texts = [f"{name}={abbreviate_value(value)}" for name, value in named]
            texts[len(names) : len(names)] = map(abbreviate_value, self.args[len(names) :])
        return f"{self.name}({', '.join(texts)})"


def get_signature(function: Callable[..., object]) -> Signature:
    """Return the signature without evaluating annotations, which may refer to undefined names."""
    return signature(function, annotation_format=Format.FORWARDREF)
