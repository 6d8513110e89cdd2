"""`Domain`, and the columns that it marks for vectorization."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Self, SupportsIndex, overload

import numpy as np

from ..diagnostics.errors import ModelError, abbreviate_value
from .columns import convert_to_column, describe_invalid_cell, factorize_objects, is_pandas
from .support import Support
from .values import FrozenList, is_varying, split_varying_leaves

if TYPE_CHECKING:
    import pandas as pd

_ENCODED_ATTRIBUTE = "gricean.is_encoded"


class Domain[T](FrozenList[T]):
    """A tuple of any values, which `Choice` enumerates in parallel. The results are those of a list.

    A sampled value stays vectorized through `==`, `!=`, `domain.index`, `@tabulate` functions, the arguments
    of nested models, `log_prob`, `obs=` and `return`. Any other use makes its site sequential.

    Args:
        values: A sequence or array.

    >>> import numpyro
    >>> from gricean.inference import Choice, infer, require
    >>> WORDS = Domain(["none", "some", "all"])
    >>> @infer
    ... def speaker():
    ...     word = numpyro.sample("word", Choice(WORDS))
    ...     require(word != "none")
    ...     return word
    >>> print(speaker().prob("some"))
    0.5
    """

    __slots__ = ()

    def __new__(cls, values: Iterable[T]) -> Self:
        if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
            raise ModelError(
                f"Domain takes a list of values, not {abbreviate_value(values)}. Put a single value in "
                "brackets, and write Domain(list(d)) for the keys of a dict."
            )
        to_list = getattr(values, "tolist", None) if getattr(values, "ndim", 0) == 1 else None
        is_traced = bool(is_varying(values))
        return super().__new__(cls, to_list() if to_list and not is_traced else values)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Domain[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | Domain[T]:
        return Domain(super().__getitem__(index)) if type(index) is slice else super().__getitem__(index)

    def __add__[U](self, other: Sequence[U]) -> Domain[T | U]:
        return Domain([*self, *other]) if isinstance(other, (list, tuple)) else NotImplemented

    def __radd__[U](self, other: Sequence[U]) -> Domain[T | U]:
        return Domain([*other, *self]) if isinstance(other, (list, tuple)) else NotImplemented

    def __repr__(self) -> str:
        return f"Domain({list(self)!r})"

    def encode(self, column: "Sequence[object] | np.ndarray | pd.Series") -> "np.ndarray | pd.Series":
        """Return a copy of `column` that `over` vectorizes, so that one call of the model covers all rows.

        Args:
            column: In each cell, a value of this domain or a list of them. The model chooses from such a
                list with `Choice(cell)`. The lists may differ in length. Each row of a DataFrame is one list.

        >>> import numpyro
        >>> from gricean.inference import Choice, infer
        >>> speaker = infer(lambda alternatives: numpyro.sample("word", Choice(alternatives)))
        >>> column = Domain(["a", "b", "c"]).encode([["a", "b"], ["c"]])
        >>> speaker.over({"alternatives": column}).prob("a").tolist()
        [0.5, 0.0]
        """
        cells = np.asarray(convert_to_column("The column given to encode()", column))
        if cells.ndim > 1 or cells.dtype != object:
            cells = np.fromiter(cells.tolist(), object, len(cells))
        support = Support([split_varying_leaves(value)[0] for value in self])
        rows = [cell if _is_label_list(cell, support) else [cell] for cell in cells]
        codes, values = factorize_objects([*chain.from_iterable(rows)])
        for code, value in enumerate(values):
            if not _contains_value(support, value):
                row_indices = np.repeat(np.arange(len(rows)), [*map(len, rows)])[codes == code]
                cell = describe_invalid_cell(column, cells, np.isin(np.arange(len(rows)), row_indices))
                problem = f"{abbreviate_value(value)} is not a value of the domain. The column has {cell}."
                raise ModelError(f"{problem} {support.suggest_value(value)}".strip())
        if not is_pandas(column):
            return cells.view(_EncodedArray)
        first_column = column if column.ndim == 1 else column.iloc[:, 0]
        series = type(first_column)(cells, column.index, object, first_column.name)
        series.attrs[_ENCODED_ATTRIBUTE] = True
        return series


class _EncodedArray(np.ndarray):
    """An object array from `Domain.encode`. Its slices have the same class."""


def _is_label_list(cell: object, support: Support) -> bool:
    if isinstance(cell, np.ndarray):
        return not support.event_dim
    if not isinstance(cell, (list, tuple)):
        return False
    return support.is_batch(cell) or (
        not _contains_value(support, cell) and any(_contains_value(support, item) for item in cell)
    )


def _contains_value(support: Support, value: object) -> bool:
    return support.find_index(split_varying_leaves(value)[0]) >= 0


def is_encoded(column: object) -> bool:
    return _ENCODED_ATTRIBUTE in column.attrs if is_pandas(column) else type(column) is _EncodedArray
