"""Draws as ArviZ data with labelled coordinates. This is the format of saved fits, which must stay readable.

The groups are built with xarray, since `az.from_dict` shares one set of coordinates among them and adds a
timestamp.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
import xarray as xr

from ..diagnostics.errors import ModelError
from ..distributions.alignment import align_to_index, check_row_order
from ..distributions.columns import convert_to_array, get_row_labels
from ..distributions.values import is_varying
from ..ir.ops import Array
from .density import Density
from .levels import (
    Levels,
    combine_columns,
    factorize_labels,
    serialize_label,
    to_netcdf_labels,
    to_netcdf_name,
)

_SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True)
class PointwiseLayout:
    """How the terms of all sites form the one log-likelihood variable that `az.loo` expects."""

    sites: list[str]
    name: str
    dim: str
    coords: xr.Coordinates
    is_observed: np.ndarray
    """Whether each index along `dim` has an observation. Other indices are omitted from the fit."""
    group_indices: np.ndarray | None = None
    """The index along `dim` to which each term is added, or None if each term has its own."""

    def flatten_terms(self, terms: Mapping[str, Array]) -> np.ndarray:
        flat_terms = np.concatenate([np.zeros(0), *(np.asarray(terms[site]).ravel() for site in self.sites)])
        return flat_terms if self.group_indices is None else np.bincount(self.group_indices, flat_terms)


def create_pointwise_layout(density: Density, leave_out: object) -> PointwiseLayout:
    terms = jax.eval_shape(density.sample_discrete_posterior, np.zeros(density.size)).log_likelihood
    sites = [site for site in density.sites if site in terms]
    # A scalar factor beside per-trial terms is not a trial that could be left out.
    sites = [site for site in sites if terms[site].ndim or not density.sites[site].is_factor] or sites
    mask = density.compute_observation_mask({site: terms[site].shape for site in sites})
    row_labels = {site: get_row_labels(density.sites[site].index, terms[site].size) for site in sites}
    name = to_netcdf_name(sites[0]) if len(sites) == 1 else "observations"
    sizes = {site: terms[site].size for site in sites}
    if leave_out is not None:
        group_indices, levels = _group_by_column(density, leave_out, sizes)
    elif any(group.label_indices for group in density.discrete_groups):
        group_indices, levels = _group_by_discrete_parameters(density, row_labels)
    else:
        dim = "trial_" if name == "trial" else "trial"
        trials = to_netcdf_labels(row_labels[sites[0]]) if len(sites) == 1 else np.arange(len(mask))
        coords = xr.Coordinates({dim: trials})
        if len(sites) > 1:
            labels = to_netcdf_labels([label for site in sites for label in row_labels[site].tolist()])
            coords = coords.assign(site=(dim, np.repeat(sites, list(sizes.values()))), row=(dim, labels))
        return PointwiseLayout(sites, name, dim, coords, mask)
    dim = to_netcdf_name(levels.name or "group")
    dim = f"{dim}_" if dim == name else dim
    coords = xr.Coordinates({dim: to_netcdf_labels(levels.labels)})
    return PointwiseLayout(sites, name, dim, coords, np.bincount(group_indices, mask) > 0, group_indices)


def _group_by_column(density: Density, leave_out: object, sizes: dict[str, int]) -> tuple[np.ndarray, Levels]:
    """Return each term's index among the labels of `leave_out`, given the number of terms at each site."""
    column, _ = combine_columns("leave_out", leave_out)
    for site in sizes:
        check_row_order("leave_out", column, density.sites[site].tables)
    _, column_levels = factorize_labels("leave_out", column)
    indexes = [density.sites[site].index for site in sizes]
    if set(sizes.values()) != {len(convert_to_array(column))}:
        # The column covers all sites together, each of which may take some rows of one table.
        known = [index for index in indexes if index is not None]
        joint_index = known[0].append(known[1:]) if known and len(known) == len(indexes) else None
        if isinstance(column, (pd.Series, pd.DataFrame)) and joint_index is not None:
            has_same_rows = column.index.is_unique and set(joint_index) == set(column.index)
            column = column.loc[joint_index] if has_same_rows else column
        indexes = [joint_index]
    parts = [convert_to_array(align_to_index("leave_out", column, index, {})) for index in indexes]
    term_labels = [label for part in parts for label in part.tolist()]
    group_indices, levels = factorize_labels("leave_out", term_labels)
    if len(group_indices) != sum(sizes.values()):
        raise ModelError(
            f"leave_out has {len(group_indices)} rows, but the observed sites have {sizes}. Give one label "
            "for each."
        )
    by_site = dict(zip(sizes, np.split(group_indices, np.cumsum([*sizes.values()])[:-1]), strict=True))
    for group in density.discrete_groups:
        pairs: set[tuple[int, int]] = set()
        for site, label_indices in group.label_indices.items():
            pairs.update(zip(label_indices.flat, by_site[site], strict=True))
        if len(pairs) > len(dict(pairs)):
            raise ModelError(
                f"leave_out splits rows that share the discrete parameter {group.levels.site!r}, which is "
                "summed out over them jointly. Leave out its own labels (the default) or larger groups."
            )
    return group_indices, levels._replace(name=column_levels.name)


def _group_by_discrete_parameters(
    density: Density, row_labels: dict[str, pd.Index | np.ndarray]
) -> tuple[np.ndarray, Levels]:
    """Return each term's group index and the groups: one per discrete label, or per row of other sites."""
    groups = {site: group for group in density.discrete_groups for site in group.label_indices}
    names = {group.levels.name or group.levels.site for group in groups.values()}
    has_one_grouping = len(names) == 1 and groups.keys() == row_labels.keys()
    term_labels = []
    for site in row_labels:
        prefix, labels = site, row_labels[site].tolist()
        if group := groups.get(site):
            prefix = group.levels.name or group.levels.site
            labels = [group.levels.labels[index] for index in group.label_indices[site].flat]
        if not has_one_grouping:
            labels = [f"{prefix} {serialize_label(label)}" for label in labels]
        term_labels += labels
    group_indices, levels = factorize_labels("The labels of the discrete parameters", term_labels)
    name = groups[next(iter(row_labels))].levels.name if has_one_grouping else None
    return group_indices, levels._replace(name=name)


def build_data_tree(
    density: Density,
    values: dict[str, np.ndarray],
    stats: dict[str, np.ndarray],
    layout: PointwiseLayout,
    log_likelihood: np.ndarray | None,
) -> xr.DataTree:
    chain_count, draw_count = stats["diverging"].shape
    coords = {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
    groups = {
        "posterior": _build_posterior(density, values).assign_coords(coords),
        "sample_stats": xr.Dataset({name: (_SAMPLE_DIMS, stat) for name, stat in stats.items()}, coords),
    }
    if "lp" in stats:
        # `marginal_likelihood` uses `last_lp` to detect a data mismatch, given only the posterior group.
        last_lp = [(*index, lp) for index, lp in np.ndenumerate(stats["lp"]) if index[1] >= draw_count - 25]
        groups["posterior"].attrs["last_lp"] = json.dumps(last_lp)
    if layout.is_observed.any():
        rows = {layout.dim: layout.is_observed}
        if log_likelihood is not None:
            variable = {layout.name: ((*_SAMPLE_DIMS, layout.dim), _perturb_constant_terms(log_likelihood))}
            groups["log_likelihood"] = xr.Dataset(variable, coords).assign_coords(layout.coords).isel(rows)
        groups["observed_data"] = _build_observed_data(density, layout).isel(rows, missing_dims="ignore")
    return xr.DataTree.from_dict(groups)


def add_prior_groups(
    data_tree: xr.DataTree, density: Density, draws: dict[str, np.ndarray], log_prior: dict[str, np.ndarray]
) -> None:
    """Add the groups `prior`, of `draws`, and `log_prior`, which has a term for each posterior draw."""
    posterior = data_tree["posterior"].to_dataset()
    coords = {dim: posterior[dim].to_numpy() for dim in _SAMPLE_DIMS}
    # As in brms, power-scaling leaves out `z`: scaling its prior would rescale the standard deviations.
    standardized = {name for name, site in density.sites.items() if site.is_standardized}
    log_prior = {name: terms for name, terms in log_prior.items() if name not in standardized}
    if log_prior:
        terms = _perturb_constant_terms(np.stack([*log_prior.values()], -1))
        variables = {to_netcdf_name(name): (_SAMPLE_DIMS, terms[..., i]) for i, name in enumerate(log_prior)}
        data_tree["log_prior"] = xr.Dataset(variables, coords)
    if draws:
        # Placeholders for the omitted sites give the others the same dimensions as in the posterior.
        omitted = [name for name in density.result_sites if name not in draws]
        placeholders = {name: np.zeros(posterior[to_netcdf_name(name)].shape, np.int8) for name in omitted}
        prior = _build_posterior(density, draws | placeholders).assign_coords(coords)
        names = [*map(to_netcdf_name, omitted)]
        data_tree["prior"] = prior.drop_vars(
            names + [f"{name}_code" for name in names if name in density.discrete], errors="ignore"
        )


def _perturb_constant_terms(log_likelihood: np.ndarray) -> np.ndarray:
    """Add relative noise of 1e-12 to the terms that no parameter affects, for which ArviZ would raise."""
    first_draw = log_likelihood[0, 0]
    magnitude = np.maximum(abs(first_draw), 1)
    is_constant = np.ptp(log_likelihood, (0, 1)) <= 16 * np.finfo(log_likelihood.dtype).eps * magnitude
    if not is_constant.any():
        return log_likelihood
    noise = np.random.default_rng(0).random((*log_likelihood.shape[:2], 1))
    return np.where(is_constant, first_draw - 1e-12 * magnitude * noise, log_likelihood)


def _build_posterior(density: Density, values: dict[str, np.ndarray]) -> xr.Dataset:
    variables, coords, non_numeric_names = {}, {}, []
    for name in filter(values.__contains__, density.result_sites):
        draws, netcdf_name, levels = values[name], to_netcdf_name(name), density.get_levels(name)
        if name in density.discrete:
            draws = to_netcdf_labels(density.discrete[name].option_array)[draws]
            non_numeric_names += [netcdf_name] if draws.dtype.kind in "Ub" else []
        dims = _get_dim_names(density, name, draws.ndim - len(_SAMPLE_DIMS))
        labels = [np.arange(size) for size in draws.shape[len(_SAMPLE_DIMS) :]]
        for axis, axis_levels in enumerate((levels, *levels.inner_axes) if levels else ()):
            dims[axis] = to_netcdf_name(axis_levels.name or f"{name}_label")
            labels[axis] = to_netcdf_labels(axis_levels.labels)
        for axis, dim in enumerate(dims):
            has_other_labels = dim in coords and not np.array_equal(coords[dim], labels[axis])
            if has_other_labels or dim in (*values, *_SAMPLE_DIMS):
                dims[axis] = f"{netcdf_name}_{dim}"
            coords[dims[axis]] = labels[axis]
        attrs = {"n_labels": len(labels[0])} if levels else {}
        variables[netcdf_name] = xr.Variable((*_SAMPLE_DIMS, *dims), draws, attrs)
    # ArviZ does arithmetic on every variable, so non-numeric draws become coordinates. It drops a posterior
    # without variables, so in that case the option indices are added as variables.
    if len(non_numeric_names) == len(variables):
        for name in density.discrete:
            netcdf_name = to_netcdf_name(name)
            variables[f"{netcdf_name}_code"] = xr.Variable(variables[netcdf_name].dims, values[name])
    # Slicing preserves attributes, so `predictions` can distinguish a new parameter from a dropped one.
    names = {"parameters": [*density.parameter_shapes, *density.discrete], "fixed": density.fixed_sites}
    attrs = {role: json.dumps([to_netcdf_name(site) for site in sites]) for role, sites in names.items()}
    for site in density.sites.values():
        attrs |= (site.levels and site.levels.attributes) or {}
    return xr.Dataset(variables, coords, attrs).set_coords(non_numeric_names)


def _get_dim_names(density: Density, name: str, ndim: int) -> list[str]:
    site = density.sites.get(name)
    # NumPyro numbers plates from the right of the batch shape, by negative indices.
    plates = {ndim - site.event_dim + dim: plate for dim, plate in site.plates.items()} if site else {}
    return [to_netcdf_name(plates.get(axis, f"{name}_dim_{axis}")) for axis in range(ndim)]


def _build_observed_data(density: Density, layout: PointwiseLayout) -> xr.Dataset:
    variables, coords = {}, {}
    for site in layout.sites:
        data, netcdf_name = density.sites[site].data, to_netcdf_name(site)
        is_column = isinstance(data, list) or getattr(data, "ndim", 0)
        if not is_column or any(map(is_varying, jax.tree.leaves(data))):
            continue
        cells = to_netcdf_labels(data)
        dims = [f"{netcdf_name}_dim_{axis}" for axis in range(cells.ndim)]
        if len(layout.sites) == 1 and layout.group_indices is None and len(cells) == len(layout.is_observed):
            dims[0] = layout.dim
            coords.update(layout.coords)
        if isinstance(data, pd.DataFrame):
            coords[dims[1]] = to_netcdf_labels(data.columns)
        variables[netcdf_name] = dims, cells
    return xr.Dataset(variables, coords)
