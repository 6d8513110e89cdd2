"""The nodes of a graph, which are also the JAX tracers that a model's code computes with."""

# Unlike other tracers, a node is hashable and converts to concrete values, so its overrides have other types.
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false

import operator
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import numpy as np
from jax.core import ShapedArray, Tracer, eval_context
from jax.typing import DTypeLike

from ..diagnostics.errors import ModelError
from .axes import Axes, align_dims, count_positions, get_axis_sizes
from .ops import ERROR_MASKED, Array, Backend, Op, Shape

if TYPE_CHECKING:
    from .graph import Graph
    from .in_place import ArrayHandle

type Converter[T] = Callable[[Any], T]
"""A function of a concrete value, which is a Python number or an array."""

NO_VARIABLES: frozenset[int] = frozenset()
_node_ids = count()


class Node(Tracer):
    """An immutable value that holds one array of type `aval` for each position along its `axes`.

    In user code, a node behaves as one JAX array. `operators.py` adds the arithmetic and indexing methods.
    """

    __slots__ = "axes broadcast_axes data duplicate_of element_count graph handle id inputs is_traced jax_value op variables".split()  # noqa: E501, SIM905

    aval: ShapedArray
    _trace = property(operator.attrgetter("graph"))

    def __init__(self, graph: Graph, aval: ShapedArray, axes: Axes, op: Op | None = None) -> None:
        self.graph, self.aval, self.axes, self.op = graph, aval, axes, op
        self.id = next(_node_ids)
        """Greater than the ids of its inputs, so that sorting by id gives a topological order."""
        self.element_count = count_positions(axes) * prod(aval.shape)
        self.inputs: Sequence[Node] = ()
        self.broadcast_axes = axes
        """The axes over which the inputs are broadcast."""
        self.data: np.ndarray | None = None
        """The value, axes first, once it is evaluated. It may have a higher precision than `dtype`."""
        self.jax_value: jax.Array | None = None
        """The value of a graph input that is not converted to NumPy."""
        self.is_traced = False
        """Whether the node depends on a variable or on an opaque input, such as an outer trace's tracer."""
        self.variables = NO_VARIABLES
        """The ids of the variables that the node depends on (see `variables.py`)."""
        self.handle: ArrayHandle | None = None
        """The identity of the mutable NumPy array that the node represents (see `in_place.py`)."""
        self.duplicate_of: Node | None = None
        """An earlier node with the same data, and other axis names or another type."""

    @property
    def canonical_node(self) -> Node:
        return self if self.duplicate_of is None else self.duplicate_of

    @property
    def unmasked(self) -> Node:
        """The node without its error mask."""
        return self.inputs[0] if self.op is ERROR_MASKED else self

    @property
    def work_size(self) -> int:
        return max(self.element_count, count_positions(self.broadcast_axes))

    def get_concrete_value(self) -> np.ndarray:
        """Return `data`, and evaluate it if necessary. The node must not be traced."""
        if self.op is ERROR_MASKED:
            self.inputs[1].concretize_value(np.any)
            raise ModelError(self.graph.error_mask_message)
        if self.data is None:
            with eval_context():
                self.data = np.asarray(self.graph.evaluate_nodes([self])[0])
        return self.data

    def constant_fold(self) -> np.ndarray:
        """Evaluate the operation with NumPy. Every input must have its `data`."""
        op, axes, rank = self.op, self.broadcast_axes, len(self.broadcast_axes)
        assert op is not None
        ndim = len(self.aval.shape) if op.is_pointwise else 0
        arrays = [node.data for node in self.inputs if node.data is not None]
        if op.is_variadic and not axes:
            pairs = zip(self.inputs, arrays, strict=True)
            arrays = [np.concatenate([array if node.axes else array[None] for node, array in pairs])]
        else:
            for index, node in enumerate(self.inputs):
                if ndim or node.axes != axes:
                    arrays[index] = node.align_data(axes, ndim)
            if op.is_variadic:
                arrays = [np.stack(np.broadcast_arrays(*arrays), rank)]
        result = np.asarray(op.run(Backend(np, rank), *arrays, *op.params))
        shape = get_axis_sizes(self.axes) + self.aval.shape
        return result if result.shape == shape else np.broadcast_to(result, shape)

    def align_data(self, axes: Axes, ndim: int = 0) -> np.ndarray:
        """Return the concrete value, with a leading dimension for each of `axes`."""
        return align_dims(self.get_concrete_value(), [*map(axes.index, self.axes)], len(axes), ndim)

    def concretize_value[T](self, convert: Converter[T]) -> T:
        """Return `convert` of the node's single value. With axes, raise `ConcretizationRequired`."""
        if self.handle:
            return self.handle.get_node().concretize_value(convert)
        if self.axes or self.is_traced:
            return self.graph.concretize_node(self, convert)
        data = self.get_concrete_value()
        return convert(data if self.aval.shape else data.item())

    def __bool__(self) -> bool:
        return self.concretize_value(bool)

    def __int__(self) -> int:
        return self.concretize_value(int)

    def __float__(self) -> float:
        return self.concretize_value(float)

    def __index__(self) -> int:
        return self.concretize_value(operator.index)

    def __hash__(self) -> int:
        return self.concretize_value(hash)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.concretize_value(lambda value: np.array(value, dtype or self.dtype))

    def tolist(self) -> object:
        return np.asarray(self).tolist()

    def item(self, *index: int) -> Any:
        return np.asarray(self).item(*index)

    def __format__(self, spec: str) -> str:
        if self.is_traced and not self.variables:
            raise make_tracer_format_error()
        return self.concretize_value(lambda value: format(value, spec))

    def __repr__(self) -> str:
        if (self.variables or (self.axes and not self.is_traced)) and self.graph.uses_symbolic_repr:
            names = [self.graph.display_names[source] for source in (*self.variables, *self.axes)]
            return f"<varies with {', '.join(names)}>"
        is_integer_variable = self.variables and self.dtype.kind == "i" and not self.shape
        return (
            f"Tracer<{self.aval}>"
            if self.is_traced and not is_integer_variable
            else self.concretize_value(repr)
        )

    def to_concrete_value(self) -> Array | None:
        if self.axes:
            self.graph.last_queried_axes = self.axes
        lowered = self.full_lower()
        return None if lowered is self else lowered

    def full_lower(self) -> Array:
        """Return a constant as a NumPy array, because it may outlive its graph, for example in a cache."""
        if self.axes or self.is_traced or self.op is ERROR_MASKED:
            return self
        return np.asarray(self.get_concrete_value(), self.dtype)


def has_variables(value: object) -> TypeGuard[Node]:
    return type(value) is Node and bool(value.variables)


def get_axes(value: object) -> Axes:
    return value.axes if type(value) is Node else ()


@cache
def make_aval(shape: Shape, dtype: DTypeLike) -> ShapedArray:
    return ShapedArray(shape, dtype)


def make_tracer_format_error() -> ModelError:
    return ModelError(
        "A label was made from the text of a traced value, which does not contain its number. "
        "Choose from a list of plain Python values, as in Choice([1, 2, 3]), and make the label from those. "
        "For a line that is only printed or logged, write print(x) or {x!r}, without a format."
    )
