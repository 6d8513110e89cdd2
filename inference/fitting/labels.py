"""`encode_labels`: the handler that converts an analysis's data to numbers, and holds the state of `per`."""

from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from ..diagnostics.errors import ModelError
from ..distributions.alignment import align_to_index, is_default_index
from ..distributions.choice import Choice, encode_choice, get_measure
from ..distributions.columns import ColumnOrigin, get_pandas_index, is_all_missing, is_scalar
from ..distributions.overrides import find_overrides
from ..distributions.support import Support
from ..distributions.table import RowMetadata
from ..distributions.values import is_varying
from .groups import NewLabelsError, tabulate_distribution
from .observed import IMPOSSIBLE_ROW_MESSAGE, align_data, check_shape, convert_columns, encode_data
from .site_metadata import MarkPresetSites
from .sites import (
    Analysis,
    GroupedParameter,
    Site,
    SiteEncoding,
    find_counts,
    find_row_indexes,
    is_component,
    merge_supports,
    split_mask,
)


class encode_labels(MarkPresetSites):
    """A NumPyro handler that converts the labels at a `Choice` site to their indices in its `values`.

    Sites with only numeric values are not encoded. Missing and unknown observations are errors.

    Args:
        fn: The analysis, to be used with NumPyro's or ArviZ's own tools.
        allow_blank_data: Whether a site whose observations are all missing becomes unobserved.

    >>> import numpyro
    >>> def model():
    ...     numpyro.sample("said", Choice(["some", "all"]), obs=["all", "all", "some"])
    >>> print(numpyro.handlers.trace(encode_labels(model)).get_trace()["said"]["value"])
    [1 1 0]
    """

    def __init__(self, fn: Analysis | None = None, *, allow_blank_data: bool = False) -> None:
        super().__init__(fn)
        self.allow_blank_data = allow_blank_data
        self.known_labels: dict[str, list[object]] = {}
        """For each parameter that `per` uses in several tables, the union of their labels."""
        self.is_inexact = False
        """Whether a model that was called is integrated or truncated, and so may return NaN."""

    def trace_until_labels_converge[T](self, trace_analysis: Callable[[], T]) -> T:
        """Trace repeatedly until `per` has recorded all labels of each name, and return the last result.

        Args:
            trace_analysis: Runs the analysis under this handler.
        """
        while True:
            try:
                return trace_analysis()
            except jax.errors.TracerArrayConversionError as error:
                raise ModelError(
                    "NumPy or pandas was given a parameter, whose value is traced. Use jnp functions, and "
                    'turn a column into an array first, as in slope * trials["x"].to_numpy().'
                ) from error
            except TypeError as error:
                # JAX has no exception type for an argument that is not an array.
                if "<class 'pandas." not in str(error):
                    raise
                raise ModelError(
                    "JAX was given pandas data, as obs_mask or as an argument of a jnp function or of a "
                    "distribution. Take the column from the table of the rows, and pass an array, as in "
                    'trials["x"].to_numpy().'
                ) from error
            except NewLabelsError as error:
                for name, parameter in self.parameters.items():
                    if parameter is error.parameter:
                        self.known_labels[name] = error.labels

    def __enter__(self) -> None:
        self.parameters: dict[str, GroupedParameter] = {}
        self.site_indexes: list[pd.Index] = []
        self.tables: list[RowMetadata] = []
        """The metadata of the rows passed to `over` in this run."""
        self.origins: dict[int, tuple[object, ColumnOrigin | None]] = {}
        """Each array from `per` and its origin, by `id`. The reference keeps the `id` from being reused."""
        super().__enter__()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        origins, self.origins = self.origins, {}
        super().__exit__(exc_type, exc_value, traceback)
        for _, origin in origins.values():
            if origin and exc_type is None:
                self._check_origin_order(origin)

    def process_message(self, msg: dict[str, Any]) -> None:
        super().process_message(msg)
        match msg["type"]:
            case "origin":
                _, msg["value"] = self.origins.setdefault(id(msg["column"]), (msg["column"], msg["value"]))
            case "rows":
                self.tables.append(msg["value"])
            case "unchecked":
                self.is_inexact |= bool(get_measure(msg["value"]).error_estimate)
            case "per":
                # This runs after every `scope` has prefixed the name, and only for the outermost encoder.
                msg["fn"] = lambda: self._get_parameter(msg.pop("name"))
            case "sample" if "encoding" not in msg and not msg["infer"].get("is_auxiliary"):
                self._encode_site(cast(Site, msg))

    def _get_parameter(self, name: str) -> GroupedParameter:
        return self.parameters.setdefault(name, GroupedParameter(self.known_labels.get(name, [])))

    def _encode_site(self, site: Site) -> None:
        convert_columns(site, self.tables)
        (fn, mask), data = split_mask(site["fn"]), site["value"]
        description, support = f"The data at site {site['name']!r}", merge_supports(fn)
        if support is not None and not support.size:
            raise ModelError(f"At site {site['name']!r}, {IMPOSSIBLE_ROW_MESSAGE}")
        labels = support if support and not support.is_numeric else None
        encoding = site["encoding"] = SiteEncoding(None, labels)
        if "preset" in site and is_scalar(data) and fn.shape():
            # One number may fix all of a plate's parameters.
            site["is_broadcast"] = True
            data = (jnp if is_varying(data) else np).broadcast_to(cast(ArrayLike, data), fn.shape())
        if self.allow_blank_data and is_all_missing(data):
            data_shape = () if find_counts(fn) else np.shape(cast(ArrayLike, data))
            batch_shape = data_shape[: max(len(data_shape) - fn.event_dim, 0)] or fn.batch_shape
            check_shape(description, fn, batch_shape, fn.batch_shape)
            data = align_data(description, fn, data, True, self.tables)
            site["fn"] = site["fn"].expand(np.broadcast_shapes(batch_shape, site["fn"].batch_shape))
            site.update(value=None, is_observed=False, is_blank=True)
        elif data is not None:
            # A mask or a scale has no index, so it cannot be reordered with the data.
            reorder = mask is True and not np.ndim(cast(ArrayLike, site["scale"]))
            data = encoding.data = align_data(description, fn, data, reorder, self.tables)
            value = site["value"] = encode_data(description, fn, data, True if is_varying(mask) else mask)
            if hasattr(value, "shape") or is_scalar(value):
                shape = np.shape(cast(ArrayLike, value))
                batch_ndim = len(shape) - (support.event_dim if support else 0)
                check_shape(description, site["fn"], shape[:batch_ndim], site["fn"].shape())
        self._record_index(encoding, find_row_indexes(fn), data)
        if is_varying(site["value"]):
            encoding.labels = None
        if encoding.labels and not find_counts(fn):
            encode = partial(_encode_component, encoding.labels)
            site["fn"] = jax.tree.map(encode, site["fn"], is_leaf=is_component)

    def _record_index(self, encoding: SiteEncoding, row_indexes: list[pd.Index], data: object) -> None:
        columns = data.values() if isinstance(data, dict) else [data]
        indexes = row_indexes + [index for index in map(get_pandas_index, columns) if index is not None]
        if indexes:
            self.site_indexes.append(indexes[0])
            encoding.index = indexes[0 if is_default_index(indexes[-1]) else -1]
        else:
            encoding.tables = tuple(self.tables)

    def _check_origin_order(self, origin: ColumnOrigin) -> None:
        """Check that a `per` column has some site's row order, since arithmetic on `per` drops the index."""
        index = get_pandas_index(origin.labels)
        if index is None or any(map(index.equals, self.site_indexes)):
            return
        for site_index in self.site_indexes:
            if len(site_index) == len(index) and index.isin(site_index).all():
                description = f"The column {origin.name!r} given to per() or to a formula"
                align_to_index(description, origin.labels, site_index, {}, reorder=False)


def _encode_component(labels: Support, component: object) -> object:
    if not isinstance(component, Choice):
        return component
    if find_overrides(type(component)):
        component = tabulate_distribution(type(component).__name__, component)
    return encode_choice(component, labels)
