"""NumPyro's site messages, with the keys that this package adds, and the structure of their distributions."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict, TypeIs, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import CondIndepStackFrame, Messenger

from .._compat import get_mask
from ..distributions.choice import Choice, get_finite_measure, get_measure, has_finite_support
from ..distributions.counts import Counts
from ..distributions.deduplication import deduplicate_entries
from ..distributions.support import Support
from ..distributions.table import RowMetadata
from ..ir.ops import Array
from .levels import Levels

type Analysis = Callable[..., object]
"""A NumPyro model that samples parameters, calls `@infer` models and observes data."""
type PresetHandler = Literal["condition", "substitute"]
type Component = Choice | Counts
type Mask = Array | bool


@jax.tree_util.register_static
@dataclass(eq=False)
class SiteEncoding:
    """A site's data before `encode_labels` converted them to numbers."""

    data: object
    labels: Support | None
    """The values that the codes represent."""
    index: pd.Index | None = None
    tables: tuple[RowMetadata, ...] = ()
    """If `index` is None, the rows passed to `over` before the site, from which it may be computed."""


@dataclass(eq=False)
class GroupedParameter:
    """The state of one name given to `per`, during one run of an analysis."""

    labels: list[object] = field(default_factory=list)
    prior: Distribution | None = None
    values: Array = field(default_factory=lambda: np.zeros(0))
    row_codes: list[np.ndarray] = field(default_factory=list)
    """For each call of `per`, the index of each row's label."""
    has_unchecked_prior: bool = False
    """Whether a second prior was traced, and so could not be compared with the first."""


class InferOptions(TypedDict, total=False):
    is_auxiliary: bool
    block_plates: Container[str]
    event_dims: list[str]
    levels: Levels


class Site(TypedDict):
    """A sample site. Other sites in a trace have a `type`, a `name` and a `value`."""

    type: str
    name: str
    fn: Distribution
    value: object
    kwargs: dict[str, tuple[int, ...]]
    scale: Array | float | None
    is_observed: bool
    infer: InferOptions
    cond_indep_stack: list[CondIndepStackFrame]
    stop: NotRequired[bool]
    # NumPyro defines the keys above, and this package those below.
    encoding: NotRequired[SiteEncoding]
    grouped_parameter: NotRequired[GroupedParameter]
    preset: NotRequired[PresetHandler]
    """The user's handler that set the value."""
    preset_label: NotRequired[object]
    """The value of a finite site before encoding."""
    is_broadcast: NotRequired[bool]
    """One preset number was broadcast to the shape of the site."""
    is_blank: NotRequired[bool]
    """All observations are missing, as in a design to simulate."""
    is_parameter: NotRequired[bool]
    """The posterior or the known values identify the site as a parameter."""


class SampleHandler(Messenger):
    """A handler that receives sample sites as `Site`s."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            self.process_site(cast(Site, msg))

    def process_site(self, site: Site) -> None:
        raise NotImplementedError


def trace_sites(run_analysis: Callable[[], object]) -> dict[str, Site]:
    return cast(dict[str, Site], handlers.trace(run_analysis).get_trace())


def get_value(site: Site) -> jax.Array:
    """Return the value of a site that has been encoded, and so is numeric."""
    return cast(jax.Array, site["value"])


def is_component(node: object) -> TypeIs[Component]:
    return isinstance(node, (Choice, Counts))


def find_components(fn: dist.Distribution) -> list[Component]:
    """Return `[fn]` if it is a `Choice` or `Counts`, and otherwise its nested components, as in a mixture."""
    return [*filter(is_component, jax.tree.leaves(fn, is_leaf=is_component))]


def find_counts(fn: dist.Distribution) -> list[Counts]:
    return [component for component in find_components(fn) if isinstance(component, Counts)]


def find_rows(fn: dist.Distribution) -> list[RowMetadata]:
    """Return the rows of each component that is a batch."""
    return [*filter(None, (get_measure(component).rows for component in find_components(fn)))]


def find_row_indexes(fn: dist.Distribution) -> list[pd.Index]:
    return [rows.index for rows in find_rows(fn) if rows.index is not None]


def merge_supports(fn: dist.Distribution) -> Support | None:
    """Return the union of the finite components' supports, or None if there is no such component."""
    supports = [
        get_finite_measure(component).support
        for component in find_components(fn)
        if isinstance(component, Counts) or has_finite_support(component)
    ]
    if len(supports) > 1:
        return deduplicate_entries([entry for support in supports for entry in support.entries])[0]
    return supports[0] if supports else None


def is_discrete(fn: dist.Distribution) -> bool:
    return fn.support is not None and fn.support.is_discrete


def split_mask(fn: dist.Distribution) -> tuple[dist.Distribution, Mask]:
    """Return `fn` without its outer masks, and their conjunction."""
    if isinstance(fn, dist.MaskedDistribution):
        unmasked_fn, mask = split_mask(fn.base_dist)
        return unmasked_fn, mask & cast(Mask, get_mask(fn))
    if isinstance(fn, dist.ExpandedDistribution) and isinstance(fn.base_dist, dist.MaskedDistribution):
        unmasked_fn, mask = split_mask(fn.base_dist)
        return unmasked_fn.expand(fn.batch_shape), mask
    return fn, True


def get_observation_mask(site: Site) -> Mask:
    """Return False for each term of a sample site that is masked, has a scale of 0, or counts no trials."""
    mask = _get_distribution_mask(site["fn"])
    if site["scale"] is not None:
        mask = mask & (site["scale"] != 0)
    if site["fn"].event_dim == 1 and find_counts(site["fn"]):
        mask = mask & (get_value(site).sum(-1) > 0)
    return mask


def _get_distribution_mask(fn: dist.Distribution) -> Mask:
    if isinstance(fn, dist.MaskedDistribution):
        return jnp.logical_and(get_mask(fn), _get_distribution_mask(fn.base_dist))
    if isinstance(fn, dist.ExpandedDistribution):
        return _get_distribution_mask(fn.base_dist)
    if isinstance(fn, dist.Independent):
        mask = _get_distribution_mask(fn.base_dist)
        if mask is True:
            return True
        return jnp.broadcast_to(mask, fn.base_dist.batch_shape).reshape(*fn.batch_shape, -1).any(-1)
    return getattr(fn, "total_count", 1) != 0
