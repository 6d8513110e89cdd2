"""The distinct labels of a grouping column, such as participants, and their form in NetCDF files."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from ..diagnostics.errors import ModelError
from ..display.frames import create_label_series
from ..distributions.alignment import find_shared_index
from ..distributions.columns import convert_to_array, convert_to_column, factorize_cells
from ..distributions.values import is_varying, split_varying_leaves


class Levels(NamedTuple):
    """The distinct labels of the column `name`, for the parameter `site`."""

    name: str | None
    labels: list[object]
    site: str | None = None
    columns: list[object] | None = None
    """The names of the columns, if each label is a `Cell`."""
    inner_axes: tuple[Levels, ...] = ()
    """The labels of the site's other axes, if they have any."""
    is_exhaustive: bool = False
    """Whether a fit must have exactly these labels. Otherwise, a new label draws from the prior."""
    is_standardized: bool = False
    """Whether the site holds the standard normal values of non-centered effects, whose prior is fixed."""
    attributes: Mapping[str, str] | None = None
    """Metadata for the attributes of the posterior."""

    @property
    def dimension_name(self) -> str:
        """A name with a checksum of the labels, since `az.from_numpyro` keeps names but no coordinates."""
        checksum = zlib.crc32(repr([*map(serialize_label, self.labels)]).encode())
        return f"{self.name or self.site}_labels_{checksum:08x}"


class Cell(tuple[object, ...]):
    """One row's labels in several columns: a cell of a factorial design."""

    def __str__(self) -> str:
        return ", ".join(map(serialize_label, self))


def serialize_label(label: object) -> str:
    """Return `label` as saved in a fit. 7, 7.0 and "7" give the same text, whatever a column's dtype."""
    label = label if type(label) is Cell else split_varying_leaves(label)[0]
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def combine_columns(description: str, columns: object) -> tuple[object, list[object] | None]:
    """Return a DataFrame or list of Series as `Cell`s and column names, or else `columns` and None."""
    if isinstance(columns, pd.DataFrame):
        columns = [column for _, column in columns.items()]
    if not (isinstance(columns, list) and columns and all(isinstance(item, pd.Series) for item in columns)):
        return columns, None
    if len(columns) == 1:
        return columns[0], None
    names: list[object] = [column.name for column in columns]
    described = {f"{description}, in {column.name!r},": column for column in columns}
    rows = zip(*[convert_to_column(*item).tolist() for item in described.items()], strict=True)
    cells = create_label_series([*map(Cell, rows)]).set_axis(find_shared_index(described, defines_rows=False))
    return cells.rename("_".join(map(str, names))), names


def factorize_labels(
    description: str, column: object, extra_labels: Sequence[object] = ()
) -> tuple[np.ndarray, Levels]:
    """Return each row's index among the labels of `column` and `extra_labels`, sorted if comparable."""
    cells = convert_to_column(description, column)
    if is_varying(cells) or cells.ndim != 1 or not len(cells):
        raise ModelError(f"{description} must be one column of plain labels, not traced and not empty.")
    codes, labels = factorize_cells([*extra_labels, *cells.tolist()])
    if len({*map(serialize_label, labels)}) < len(labels):
        raise ModelError(f"{description} has labels that differ only in type, like 7 and '7'. Use one type.")
    order = list(range(len(labels)))
    with suppress(TypeError):
        order = sorted(order, key=lambda index: cast(str, labels[index]))  # Any comparable type.
    name = getattr(column, "name", None)
    levels = Levels(name if isinstance(name, str) else None, [labels[index] for index in order])
    return np.argsort(order)[codes[len(extra_labels) :]], levels


def to_netcdf_name(name: str) -> str:
    """Return `name` without the slashes of `handlers.scope`, which are group separators in NetCDF."""
    return name.replace("/", ".")


def to_netcdf_labels(labels: object) -> np.ndarray:
    """Return `labels` as an array of numbers or strings."""
    cells = np.asarray(convert_to_array(labels))
    if cells.dtype != object:
        return cells
    return np.array([serialize_label(cell) for cell in cells.flat]).reshape(cells.shape)
