"""The static properties of each site, from an abstract trace of an analysis, and which sites are data.

NumPyro also marks a fixed parameter or a reparameterizer's factor as observed.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.primitives import Messenger, apply_stack

from .._compat import is_replayed_by_control_flow
from ..diagnostics.errors import ModelError
from ..distributions.table import RowMetadata
from ..ir.ops import Array
from .dataflow import find_dependencies
from .levels import Levels
from .sites import PresetHandler, Site, SiteEncoding, get_value, is_discrete

type _Condition = Mapping[str, object] | Callable[[Site], object]
"""The `data` or `condition_fn` of a `condition` handler. The `data` may also be a DataFrame or Series."""
type _SiteEvaluator = Callable[[Array, dict[str, Array]], dict[str, jax.Array]]
"""Maps a position and values for some sites to each site's log-probability, or value if deterministic."""


@dataclass
class SiteMetadata:
    """The properties of a site that hold no tracer. `assign_roles` corrects `is_data` and `is_result`."""

    type: str
    is_data: bool
    is_result: bool
    """Whether a fit reports the site's value."""
    is_factor: bool
    is_broadcast: bool
    has_labels: bool
    preset: PresetHandler | None
    plates: dict[int, str]
    event_dim: int
    levels: Levels | None
    data: object
    index: pd.Index | None
    tables: tuple[RowMetadata, ...]
    signature: tuple[object, ...] = ()
    """The properties that must be equal in every branch."""
    unconstrained_shape: tuple[int, ...] | None = None
    """The unconstrained shape of a continuous parameter, or None for any other site."""
    is_improper: bool = False
    is_imputed: bool = False
    """Whether the site represents the discrete responses that `obs_mask` marks as missing."""
    placeholder: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Zeros with the shape and dtype of the value, if the site is imputed or set by `condition`."""

    @property
    def is_fixed(self) -> bool:
        return self.preset is not None and not self.is_data

    @property
    def is_standardized(self) -> bool:
        return self.levels is not None and self.levels.is_standardized

    @classmethod
    def from_site(cls, site: Site) -> SiteMetadata:
        is_observed, value = site.get("is_observed", False), get_value(site)
        encoding, options = site.get("encoding", SiteEncoding(None, None)), site.get("infer", {})
        leaves = jax.tree.leaves(value) if site["type"] == "deterministic" else []
        metadata = cls(
            type=site["type"],
            is_data=is_observed,
            is_result=len(leaves) == 1 and leaves[0] is value and not isinstance(value, str),
            is_factor=options.get("is_auxiliary", False),
            is_broadcast="is_broadcast" in site,
            has_labels=encoding.labels is not None,
            preset=site.get("preset"),
            plates={frame.dim: frame.name for frame in site.get("cond_indep_stack", ())},
            event_dim=site["fn"].event_dim if site["type"] == "sample" else 0,
            levels=options.get("levels"),
            data=encoding.data,
            index=encoding.index,
            tables=encoding.tables,
        )
        if metadata.preset == "condition":
            metadata.placeholder = np.zeros(jnp.shape(value), jnp.result_type(value))
        elif _is_latent(site) and is_discrete(site["fn"]):
            metadata.is_imputed, metadata.placeholder = True, np.zeros(site["fn"].shape(), int)
        elif _is_latent(site):
            metadata.is_result, metadata.is_improper = True, _is_improper(site)
            metadata.unconstrained_shape = dist.biject_to(site["fn"].support).inverse_shape(jnp.shape(value))
        value_shape = jnp.shape(value) if metadata.is_result or "encoding" in site else None
        factor_shape = site["fn"].batch_shape if metadata.is_factor else None
        metadata.signature = site["type"], is_observed, metadata.is_result, value_shape, factor_shape
        return metadata


def _is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"] and "preset" not in site


def _is_improper(site: Site) -> bool:
    """Return whether the prior's density may not integrate to 1."""
    types = (dist.ImproperUniform, dist.MaskedDistribution)
    leaves = jax.tree.leaves(site["fn"], is_leaf=lambda node: isinstance(node, types))
    return site["scale"] is not None or any(isinstance(leaf, types) for leaf in leaves)


def is_imputation_site(name: str, site_names: Container[str]) -> bool:
    """Return whether `name` is the site that `obs_mask` creates for the missing responses."""
    return name.endswith("_unobserved") and name.removesuffix("unobserved") + "observed" in site_names


def get_feasible_value(earlier_sites: Container[str], site: Site) -> jax.Array | np.ndarray | None:
    """Return a value in the support of a latent site, without sampling it, or None for any other site."""
    if not _is_latent(site):
        return None
    if not is_discrete(site["fn"]):
        transform = dist.biject_to(site["fn"].support)
        return transform(jnp.zeros(transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))))
    if is_imputation_site(site["name"], earlier_sites):
        return np.zeros(site["fn"].shape(), int)
    raise ModelError(
        f"Site {site['name']!r} is discrete and not observed, so gradients cannot fit it. If it is "
        "data, check that obs= is not None. Only a single finite value is summed out, or one for each "
        "label from per(). Move anything else into an @infer model."
    )


class MarkPresetSites(Messenger):
    """Marks the sites whose value comes from the user's own `condition` or `substitute` handler."""

    def __enter__(self) -> None:
        self.substitutions_outside_plates: list[tuple[str, _Condition]] = []
        super().__enter__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate":
            self._collect_conditions()
        elif msg["type"] not in ("sample", "param") or msg["value"] is None:
            return
        elif msg.get("is_observed"):
            if any(_is_set_by(condition, cast(Site, msg)) for condition in self._collect_conditions()):
                msg["preset"] = "condition"
        elif not is_replayed_by_control_flow(msg):
            msg["preset"] = "substitute"

    def _collect_conditions(self) -> list[_Condition]:
        """Return the active conditions. A plate raises for `control_flow`, so plates use a saved list."""
        substitutions: list[tuple[str, _Condition]] = []
        kwargs = {"rng_key": None, "substitute_stack": substitutions}
        try:
            apply_stack({"type": "control_flow", "value": (), "kwargs": kwargs})
            self.substitutions_outside_plates = substitutions
        except NotImplementedError:
            substitutions += self.substitutions_outside_plates
        return [condition for handler_name, condition in substitutions if handler_name == "condition"]


def _is_set_by(condition: _Condition, site: Site) -> bool:
    if callable(condition):
        return condition(site) is not None
    # An outer `scope` may have prefixed the name.
    return site["name"] in condition or any(
        site["name"].endswith(name) and value is site["value"] for name, value in condition.items()
    )


def assign_roles(sites: dict[str, SiteMetadata], evaluate_sites: _SiteEvaluator, position: Array) -> None:
    """Correct `is_data` and `is_result` of each site, and reject sites that cannot be fitted."""
    # NumPyro's reparameterizers name their sites after the site that they make deterministic.
    deterministic_sites = [name for name, site in sites.items() if site.type == "deterministic"]
    patterns = "{}_centered", "{}_factor", "_{}_log_prob"
    reparam_sites = {pattern.format(name) for name in deterministic_sites for pattern in patterns}
    for name, site in sites.items():
        if site.type == "param" and name not in reparam_sites and not site.preset:
            raise ModelError(
                f"numpyro.param({name!r}) would stay at its starting value. To fit it, give it a prior with "
                "numpyro.sample; optimize(use_priors=False) takes only the bounds from that."
            )
        if site.is_factor and name in reparam_sites:
            site.is_data = False
        if site.is_imputed:
            sites[name.removesuffix("_unobserved")].is_result = False
    for index, (name, site) in enumerate(sites.items()):
        if site.is_imputed and _find_edges(evaluate_sites, position, name, site.placeholder).has_children:
            raise ModelError(
                f"Other sites depend on the responses that obs_mask marks as missing at {name!r}, and "
                "gradients cannot fit those. Move that part into an @infer model, which sums them out."
            )
        if site.preset == "condition" and site.has_labels:
            # A jaxpr omits the uses of a label, so a scalar label is a parameter if a data site follows.
            has_later_data = any(later.is_data and not later.preset for later in [*sites.values()][index:])
            site.is_data = not site.levels and not (site.placeholder.ndim == 0 and has_later_data)
        elif site.preset == "condition":
            edges = _find_edges(evaluate_sites, position, name, site.placeholder, deterministic_sites)
            if all(edges) and all(other.preset for other in sites.values() if other.is_data):
                raise ModelError(
                    f"Site {name!r} is set by condition, and could be data or a fixed parameter. Give data "
                    "with obs=, and keep condition for parameters."
                )
            site.is_data = not edges.has_children
        if site.is_data and site.is_broadcast:
            raise ModelError(f"Site {name!r} has one observation for several rows. Give one for each row.")


class _SiteDependencies(NamedTuple):
    has_parents: bool
    """Whether the site depends on a parameter."""
    has_children: bool
    """Whether another site depends on the site's value."""


def _find_edges(
    evaluate_sites: _SiteEvaluator,
    position: Array,
    name: str,
    value: Array,
    ignored_sites: Container[str] = (),
) -> _SiteDependencies:
    try:
        traced = jax.jit(evaluate_sites).trace(position, {name: value})
    except jax.errors.JAXTypeError, jax.errors.JAXIndexError, ModelError:
        return _SiteDependencies(False, True)  # The analysis needs a concrete value.
    sources = zip(("position", "value"), traced.jaxpr.jaxpr.invars, strict=True)
    dependencies = traced.out_tree.unflatten(find_dependencies(traced.jaxpr.jaxpr, sources))
    children = [site for site, keys in dependencies.items() if "value" in keys and site not in ignored_sites]
    return _SiteDependencies(
        "position" in dependencies.get(name, ()), any(child != name for child in children)
    )
