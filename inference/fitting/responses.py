"""Simulated responses, and their substitution for an analysis's data."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..diagnostics.errors import ModelError
from ..distributions.counts import Counts
from ..distributions.equality import compute_equality_key
from ..distributions.support import Support
from ..distributions.table import RowMetadata
from ..ir.ops import Array
from .sites import SampleHandler, Site, SiteEncoding, find_counts, find_rows, get_value, split_mask

type ResponseData = Mapping[str, Array]
"""One simulated data set: the encoded responses of each site."""
type _Table = pd.DataFrame | Mapping[Hashable, pd.Series | Array]


@dataclass
class Responses:
    """One site's responses. The first axis of each array indexes the draws."""

    index: pd.Index | None
    labels: list[object] | None
    """The values that the codes, or the columns of counts, represent."""
    is_counts: bool
    columns: dict[Hashable, pd.Series | Array]
    """The columns passed to `over`, and the data column. They identify the row order without an index."""
    tables: tuple[RowMetadata, ...]
    """If `index` is None, the rows from which the site may be computed."""
    value: np.ndarray = field(default_factory=lambda: np.zeros(0))
    observed: np.ndarray | None = None
    log_prob: np.ndarray | None = None
    mask: np.ndarray | None = None

    @classmethod
    def from_site(cls, site: Site) -> Responses:
        """Return the layout of an encoded site's responses, without any draws."""
        encoding, counts = site.get("encoding", SiteEncoding(None, None)), find_counts(site["fn"])
        support = counts[0].measure.support if counts else encoding.labels
        columns: dict[Hashable, pd.Series | Array] = {}
        for rows in find_rows(site["fn"]):
            columns |= rows.columns
        if isinstance(encoding.data, pd.Series):
            columns[encoding.data.name] = encoding.data
        labels = support.copy_values() if support else None
        return cls(encoding.index, labels, bool(counts), columns, encoding.tables)

    def is_reordered(self, paired_rows: _Table, source_table: _Table) -> bool:
        """Return whether a column's cells all come from `source_table`, but differ from `paired_rows`."""
        for name in [name for name in self.columns if name in source_table]:
            tables = self.columns, paired_rows, source_table
            cells, paired, source = (_compute_keys(table[name]) for table in tables)
            if cells != paired and Counter(cells) <= Counter(source):
                return True
        return False

    def recode_values(self, values: Array, labels: list[object] | None) -> Array:
        """Return the codes or counts `values` re-encoded for `labels`. A response not in `labels` is −1."""
        if labels is None or self.labels is None:
            return values
        xp = jnp if isinstance(values, jax.Array) else np
        indices = [*map(Support(labels).find_index, self.labels)]
        if indices == [*range(len(labels))]:
            return values
        if not self.is_counts:
            return xp.asarray(indices)[values]
        counts = values @ np.equal.outer(indices, range(len(labels))).astype(int)
        return xp.where(counts.sum(-1, keepdims=True) == values.sum(-1, keepdims=True), counts, -1)


def _compute_keys(column: pd.Series | pd.DataFrame | Array) -> list[Hashable]:
    return [compute_equality_key(cell) for cell in column.tolist() if pd.isna(cell) is not True]


def resample_site(site: Site, key: jax.Array | None) -> jax.Array:
    """Return new responses with the shape of the observations of `site`. Counts keep their totals."""

    def set_total(node: object) -> object:
        return Counts(node.measure, get_value(site).sum(-1)) if isinstance(node, Counts) else node

    fn, _ = split_mask(site["fn"])
    if find_counts(fn):
        fn = jax.tree.map(set_total, fn, is_leaf=lambda node: isinstance(node, Counts))
    return jnp.asarray(fn.expand(jnp.shape(site["fn"].log_prob(get_value(site)))).sample(key))


class ObserveSimulated(SampleHandler):
    """Observes `data`, one draw of `responses`, in place of the sites' own data."""

    def __init__(self, responses: Mapping[str, Responses], data: ResponseData) -> None:
        super().__init__()
        self.responses, self.data = responses, data

    def process_site(self, site: Site) -> None:
        name = site["name"]
        if name not in self.responses or "encoding" not in site:
            return
        simulated, expected = self.responses[name], Responses.from_site(site)
        if (
            not (simulated.index is None or expected.index is None or simulated.index.equals(expected.index))
            or expected.is_reordered(simulated.columns, simulated.columns)
            or simulated.is_counts != expected.is_counts
            or (simulated.labels is None) != (expected.labels is None)
        ):
            raise ModelError(
                f"Site {name!r} has other rows or another kind of response than in the analysis that "
                "simulates. Give both the same rows, in the same order."
            )
        site.update(value=simulated.recode_values(self.data[name], expected.labels), is_observed=True)
        site["encoding"].data = None
