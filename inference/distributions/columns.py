"""Columns with one cell for each row: lists, arrays, pandas objects, and the parameters of `per`."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeIs, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import apply_stack

from ..diagnostics.errors import ModelError, abbreviate_value
from ..ir.ops import Array
from ..sum_product.log_weights import NUMBER_TYPES
from .equality import compute_equality_key, compute_fingerprint
from .values import ARRAY_TYPES, is_varying

if TYPE_CHECKING:
    import pandas as pd

type PandasData = pd.Series | pd.DataFrame


def is_pandas(data: object) -> TypeIs[PandasData]:
    """Return whether `data` is a Series or DataFrame, without importing pandas."""
    return hasattr(data, "iloc")


def get_pandas_index(data: object) -> pd.Index | None:
    return data.index if is_pandas(data) else None


def is_scalar(cell: object) -> bool:
    return isinstance(cell, NUMBER_TYPES) or getattr(cell, "shape", None) == ()


def convert_to_array(column: object) -> Array:
    """Return a numeric array if the cells of `column` are numbers of one type, or else an object array."""
    if is_varying(column):
        return column
    cells = cast("Collection[object]", column)
    if hasattr(column, "to_numpy") or isinstance(column, ARRAY_TYPES):
        array = np.array(column)
        if array.dtype.kind in "biuf":
            return array
        if array.ndim != 1:
            return array.astype(object)
        cells = list(cells) if hasattr(column, "to_numpy") else array.tolist()
    if any(isinstance(cell, jax.Array) for cell in cells) and all(map(is_scalar, cells)):
        return jnp.array(cells)
    types = set(map(type, cells))
    # A subclass of Python's numbers, such as an `IntEnum`, may have attributes that an array would lose.
    if len(types) == 1 and (types <= {bool, int, float} or issubclass(types.pop(), (np.number, np.bool_))):
        return np.array(cells)
    return np.fromiter(cells, object, len(cells))


def convert_to_column(description: str, column: object) -> Array:
    """Return `convert_to_array(column)`. Raise if `column` is not a sequence or has missing values."""
    is_sequence = hasattr(column, "__len__") and not isinstance(column, (str, Mapping, set))
    if not is_sequence or getattr(column, "ndim", 1) == 0:
        raise ModelError(
            f"{description} is {abbreviate_value(column)}, not a list or column with a value for each row."
        )
    array = convert_to_array(column)
    if not is_varying(array):
        check_no_missing_values(description, column, array)
    return array


def widen_dtype(array: Array) -> Array:
    """Cast numbers to 64 bits, so that the storage type of a column never affects arithmetic."""
    kind = getattr(array.dtype, "kind", "O")
    if kind not in "iuf":
        return array
    if is_varying(array):
        dtype = jnp.result_type(float if kind == "f" else int)
        return array if array.dtype == dtype else array.astype(dtype)
    if kind == "f":
        return np.asarray(array, float)
    return np.asarray(array, np.int64 if array.max(initial=0).item() < 2**63 else object)


def check_no_missing_values(
    description: str, column: object, array: Array, mask: Array | bool = True
) -> None:
    """Raise an error if `array`, converted from `column`, has a missing value where `mask` is true."""
    if array.dtype == object:
        is_missing = np.array([*map(_is_missing, array.ravel())], bool).reshape(array.shape)
    else:
        is_missing = array != array
    is_invalid = is_missing & mask
    if is_invalid.any():
        raise ModelError(
            f"{description} has a missing value, {describe_invalid_cell(column, array, is_invalid)}. "
            "Fill it in, or drop such rows, as with trials.dropna(). If it was a label such as "
            '"null" or "NA", read the file with keep_default_na=False.'
        )


def is_all_missing(data: object) -> bool:
    """Return whether `data` is a nonempty column of missing values, as the responses of a design are."""
    if isinstance(data, jax.Array) or not (isinstance(data, list) or getattr(data, "ndim", 0)):
        return False
    cells = data if isinstance(data, list) else np.asarray(data).ravel()
    return len(cells) > 0 and all(map(_is_missing, cells))


def _is_missing(cell: object) -> bool:
    if isinstance(cell, (float, np.floating)):
        return bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def describe_invalid_cell(column: object, array: Array, is_invalid: Array) -> str:
    """Describe the first invalid cell of `array` and its row, by the pandas index of `column` if any."""
    indices = np.argwhere(is_invalid)
    first_index = tuple(indices[0].tolist())
    cell = np.broadcast_to(array, is_invalid.shape)[first_index]
    text = abbreviate_value(cell.item() if isinstance(cell, np.generic) else cell)
    if not first_index:
        return text
    row = first_index[0]
    label = column.index[row] if is_pandas(column) and len(column) == len(is_invalid) else row
    return f"{text} in row {label}" + (f" (and {len(indices) - 1:,} more)" if len(indices) > 1 else "")


def get_row_labels(index: pd.Index | None, row_count: int) -> pd.Index | np.ndarray:
    """Return `index` if it identifies `row_count` rows, and otherwise the row numbers."""
    if index is not None and index.is_unique and len(index) == row_count:
        return index
    return np.arange(row_count)


def factorize_cells[T](cells: Iterable[T]) -> tuple[np.ndarray, list[T]]:
    """Return codes and unique cells as `pandas.factorize` does, for cells that need not be hashable."""
    levels: dict[Hashable, tuple[int, T]] = {}
    codes = [levels.setdefault(compute_equality_key(cell), (len(levels), cell))[0] for cell in cells]
    return np.array(codes, int), [cell for _, cell in levels.values()]


def factorize_objects[T](
    objects: Sequence[T], compute_key: Callable[[T], Hashable] = compute_fingerprint
) -> tuple[np.ndarray, list[T]]:
    """Return codes and unique objects, where only objects that no code can distinguish have equal codes."""
    levels: dict[Hashable, tuple[int, T]] = {}
    codes_by_id = {
        object_id: levels.setdefault(compute_key(item), (len(levels), item))[0]
        for object_id, item in dict(zip(map(id, objects), objects, strict=True)).items()
    }
    codes = np.fromiter(map(codes_by_id.__getitem__, map(id, objects)), int, len(objects))
    return codes, [item for _, item in levels.values()]


class ColumnOrigin(NamedTuple):
    """The column of group labels for which `per` created a column of parameters."""

    name: str
    labels: object
    codes: np.ndarray
    """The index of each row's label among the unique labels."""


class LatentColumn:
    """A discrete parameter's column, stored as traced indices because JAX cannot trace labels."""

    def __init__(
        self,
        site_name: str,
        values: Sequence[object] = (),
        indices: Array | int = 0,
        origin: ColumnOrigin | None = None,
    ) -> None:
        self.site_name, self.values, self.origin = site_name, values, origin
        self.indices = indices
        """An index into `values` for each row, or one for all rows."""

    def raise_usage_error(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise ModelError(
            f"The discrete parameter {self.site_name!r} is summed out, so it may only be a column of over(), "
            f"as in agent.over({{**rows, {self.site_name!r}: per(...)}}). Test it or compute with it in the "
            "agent."
        )

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __hash__ = __getitem__ = raise_usage_error
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = raise_usage_error
    __rtruediv__ = __neg__ = __pow__ = __rpow__ = __index__ = __len__ = __str__ = raise_usage_error
    __array__ = raise_usage_error
    __jax_array__ = property(raise_usage_error)  # JAX raises its own error if it finds a method.


def resolve_column_origin(column: object, origin: ColumnOrigin | None = None) -> ColumnOrigin | None:
    """Register or look up the `origin` of `column` in NumPyro's handlers, since a tracer cannot store it."""
    if isinstance(column, LatentColumn):
        return column.origin
    if not isinstance(column, jax.Array):
        return None
    message = {"type": "origin", "fn": lambda: None, "args": (), "kwargs": {}, "column": column}
    return apply_stack(message | {"value": origin})["value"]
