"""Vectorized labels: Python values that vary along named axes, stored as indices into a table.

Every use of a `VectorizedLabel` requests its concrete value, including `isinstance`. Code that supports
labels must therefore test `type(value)` first, and all other code falls back to sequential enumeration.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, SupportsIndex, cast

from ..diagnostics.errors import ModelError
from ..ir.graph import ConcretizationRequired
from ..ir.node import Node, get_axes

_BINARY_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER_OPERATORS = (
    "bool hash len iter next reversed contains getitem setitem delitem setattr delattr dir call enter exit "
    "str format bytes fspath int float complex index round trunc floor ceil neg pos abs invert lt le gt ge"
)


@dataclass(frozen=True, eq=False, slots=True)
class LabelTable:
    """The values that label indices select. In a template, it marks a leaf whose column holds indices."""

    values: tuple[object, ...]

    def __eq__(self, other: object) -> bool:
        return type(other) is LabelTable and self.values is other.values

    def __hash__(self) -> int:
        return id(self.values)

    def decode_index(self, index: object) -> object:
        if type(index) is Node and index.axes:
            return VectorizedLabel(self, index)
        return self.values[cast(SupportsIndex, index)]


class VectorizedLabel:
    """`table.values[index]` for an untraced `index` with axes. `tabulated_functions.py` adds == and !=."""

    __slots__ = ("_parts",)

    def __init__(self, table: LabelTable, index: Node) -> None:
        object.__setattr__(self, "_parts", (table, index))

    def __getattribute__(self, name: str) -> object:
        if split_label(self)[1].graph.is_closed:
            return object.__getattribute__(self, name)
        concretize_label(self)

    def __repr__(self) -> str:
        graph, axes = split_label(self)[1].graph, split_label(self)[1].axes
        if not (graph.uses_symbolic_repr or graph.is_closed):
            concretize_label(self)
        return f"<varies with {', '.join(graph.display_names[axis] for axis in axes)}>"


def split_label(label: VectorizedLabel) -> tuple[LabelTable, Node]:
    return object.__getattribute__(label, "_parts")


def concretize_label(label: VectorizedLabel, *_args: object, **_kwargs: object) -> NoReturn:
    request_concrete_values([split_label(label)[1]])


def request_concrete_values(arrays: Sequence[object]) -> NoReturn:
    """Make the sites on which the nodes among `arrays` depend fall back to sequential enumeration."""
    graph = next(array.graph for array in arrays if type(array) is Node)
    if graph.is_closed:
        raise ModelError("A vectorized value of a Domain was used outside its model. Return it instead.")
    axes = tuple(axis for array in arrays for axis in get_axes(array))
    graph.required_axes += axes
    raise ConcretizationRequired(axes)


for _name in [*_OTHER_OPERATORS.split(), *_BINARY_OPERATORS.split()]:
    setattr(VectorizedLabel, f"__{_name}__", concretize_label)
for _name in _BINARY_OPERATORS.split():
    setattr(VectorizedLabel, f"__r{_name}__", concretize_label)
