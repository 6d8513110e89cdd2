"""Values for an analysis's parameters: the draws of a fit, known values, or draws from the prior."""

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import xarray as xr
from jax.typing import ArrayLike
from numpyro.distributions import ImproperUniform

from .._compat import is_in_scan_body, is_replayed_by_control_flow
from ..diagnostics.errors import ModelError, abbreviate_value
from ..distributions.alignment import is_default_index
from ..distributions.columns import convert_to_array, factorize_cells
from ..distributions.likelihoods import unwrap_distribution
from ..distributions.support import Support
from .discrete import DiscreteParameter
from .levels import Cell, Levels, serialize_label, to_netcdf_name
from .reporting import check_counts
from .sites import SampleHandler, Site, is_discrete

type Posterior = xr.DataTree | xr.Dataset | Mapping[str, object] | None
"""A fit or its `posterior` group, a dict of draws or of known values, or None for the prior."""


class ParameterValues(NamedTuple):
    values: np.ndarray
    """The first axis indexes the draws, or has size 1 for a known value."""
    is_new: np.ndarray | np.bool_ = np.False_
    """For a parameter from `per`, which labels have no value."""


class SampleDimensionsFound(Exception):
    """Every array in a dict has `ndim` leading dimensions that its site lacks, so the dict holds draws."""

    def __init__(self, ndim: int) -> None:
        self.ndim = ndim


class Draws:
    """`count` evenly spaced draws of `posterior`, or all of them if `count` is None."""

    def __init__(self, posterior: Posterior, count: int | None) -> None:
        if count is not None:
            check_counts(draws=count)
        if posterior is not None and not isinstance(posterior, Mapping):
            raise ModelError(
                f"The posterior is {abbreviate_value(posterior)}. After the model, give a fit, a dict of "
                "known values, or None for the prior, and then the model's arguments."
            )
        self._count = count
        self.known_values: dict[str, object] = {}
        self.used_names: set[str] = set()
        is_known_values = isinstance(posterior, dict) and "posterior" not in posterior
        self.is_fitted = posterior is not None and not is_known_values
        if self.is_fitted:
            group = cast(Mapping[str, object], posterior).get("posterior", posterior)
            self._select_draws(cast(xr.DataTree | xr.Dataset, group))
        else:
            items = (posterior or {}).items()
            self.known_values = {to_netcdf_name(str(name)): value for name, value in items}
            self.dataset, self.index = xr.Dataset(), pd.DataFrame({"chain": 0, "draw": range(count or 1)})
            for _, value in items:
                # The values from `optimize` hold a formula's coding, as a posterior does.
                self.dataset.attrs |= value.attrs if isinstance(value, (pd.Series, pd.DataFrame)) else {}

    def _select_draws(self, group: xr.DataTree | xr.Dataset) -> None:
        stacked_draws = _stack_draws(group)
        total_count = stacked_draws.sizes["_sample"]
        indices = np.linspace(0, total_count - 1, min(self._count or total_count, total_count)).astype(int)
        self.dataset = stacked_draws.isel(_sample=indices).transpose("_sample", ...)
        self.index = pd.DataFrame({name: self.dataset[name].to_numpy() for name in ("chain", "draw")})

    def reinterpret_as_draws(self, sample_ndim: int) -> None:
        """Treat the known values as draws, by chain and draw if `sample_ndim` is 2."""
        variables = {}
        for name, value in self.known_values.items():
            array = np.asarray(value) if sample_ndim == 2 else np.asarray(value)[None]
            variables[name] = ["chain", "draw", *(f"{name}_dim_{i}" for i in range(array.ndim - 2))], array
        dataset = xr.Dataset(variables)
        self._select_draws(
            dataset.assign_coords({dim: range(dataset.sizes[dim]) for dim in ("chain", "draw")})
        )
        self.known_values, self.is_fitted = {}, True

    def _check_for_sample_dimensions(self, name: str, shape: tuple[int, ...]) -> None:
        shapes = {
            key: value.shape if isinstance(value, (np.ndarray, jax.Array)) else ()
            for key, value in self.known_values.items()
        }
        ndim = len(shapes[name]) - len(shape)
        if ndim in (1, 2) and len({value_shape[:ndim] for value_shape in shapes.values()}) == 1:
            raise SampleDimensionsFound(ndim)

    def has_values(self, name: str) -> bool:
        return to_netcdf_name(name) in self.known_values or to_netcdf_name(name) in self.dataset.data_vars

    def find_drawn_vectors(self) -> list[str]:
        """Return the names whose values, if they belong to a vector site, are draws and not known values."""
        values = self.known_values | {str(name): draws for name, draws in self.dataset.data_vars.items()}
        return [name for name, value in values.items() if getattr(value, "ndim", 0) > 1]

    def is_listed(self, name: str, attribute: Literal["parameters", "fixed"]) -> bool:
        """Return whether the fit's `attribute` lists `name`. Attributes are preserved by slicing."""
        return to_netcdf_name(name) in json.loads(self.dataset.attrs.get(attribute, "[]"))

    def get_values(
        self, name: str, levels: Levels | None, shape: tuple[int, ...] | None = None
    ) -> ParameterValues | None:
        """Return a parameter's values, or None if it has none. `shape` is None for a discrete parameter."""
        name = to_netcdf_name(name)
        if name in self.known_values:
            self.used_names.add(name)
            if shape is not None:
                self._check_for_sample_dimensions(name, shape)
            return _broadcast_known_value(name, self.known_values[name], levels, shape)
        if not self.has_values(name):
            if self.is_listed(name, "parameters"):
                raise ModelError(f"{name!r} was dropped from the posterior. Pass all fitted parameters.")
            return None
        draws = self.dataset[name]
        if not levels:
            return ParameterValues(draws.to_numpy())
        if draws.ndim <= len(shape or [0]):
            raise ModelError(f"{name!r} has no label dimension. Select with a list, as in sel(who=[7]).")
        draws = _align_exhaustive_axes(draws, levels)
        indices = _find_label_indices(draws, levels, is_external="inference_library" in self.dataset.attrs)
        return ParameterValues(draws.to_numpy()[:, indices], indices < 0)


def _stack_draws(group: xr.DataTree | xr.Dataset) -> xr.Dataset:
    """Return a `posterior` group with a single dimension, `_sample`, for its chains and draws."""
    dataset = group.to_dataset() if isinstance(group, xr.DataTree) else group
    if "draw" not in {*dataset.dims, *dataset.coords}:
        raise ModelError(
            "The posterior has no 'draw' coordinate, as after a mean over the draws. Pass the whole fit, or "
            "a dict of known values such as optimize(...).params."
        )
    parameters = json.loads(dataset.attrs.get("parameters", "[]"))
    dataset = dataset.reset_coords([name for name in parameters if name in dataset.coords])
    # `az.extract` stacks the two dimensions, and selecting one chain or draw drops its dimension.
    for dim in dataset.dims:
        if dim != "draw" and dataset["draw"].dims == (dim,):
            return dataset.reset_index(dim).rename({dim: "_sample"})
    dataset = dataset.expand_dims([dim for dim in ("chain", "draw") if dim not in dataset.dims])
    return dataset.stack(_sample=("chain", "draw"))


def _broadcast_known_value(
    name: str, value: object, levels: Levels | None, shape: tuple[int, ...] | None
) -> ParameterValues:
    """Return `value` broadcast to `shape`. For `per`, it may be a dict or Series keyed by label."""
    is_new = np.False_
    if isinstance(value, pd.DataFrame) and levels and levels.inner_axes:
        terms = levels.inner_axes[0].labels
        if {*value.columns} != {*terms}:
            raise ModelError(f"{name!r} needs the columns {terms}, not {abbreviate_value([*value.columns])}.")
        value = value[terms].T
    if isinstance(value, (Mapping, pd.Series, pd.DataFrame)):
        if levels:
            value, is_new = _select_by_label(name, dict(value.items()), levels)
        elif shape and (isinstance(value, Mapping) or not is_default_index(value.index)):
            raise ModelError(f"The elements of {name!r} have no labels. Give its value as a list, in order.")
    if shape is None:
        is_column = levels and (isinstance(value, list) or getattr(value, "ndim", 0))
        value = convert_to_array(value if is_column else [value])
        shape = (len(levels.labels) if levels else 1,)
    try:
        return ParameterValues(np.array(np.broadcast_to(cast(ArrayLike, value), shape))[None], is_new)
    except ValueError:
        raise ModelError(f"{name!r} needs the shape {shape}, not {abbreviate_value(value)}.") from None


def _select_by_label(
    name: str, values: dict[Hashable, object], levels: Levels
) -> tuple[list[object], np.ndarray]:
    """Return a value for each label in `levels`, and a mask of the labels that are missing from `values`."""
    keys = [Cell(cast(Cell, key)) if levels.columns else key for key in values]
    value_by_text = dict(zip(map(serialize_label, keys), values.values(), strict=True))
    texts = [*map(serialize_label, levels.labels)]
    is_new = np.array([text not in value_by_text for text in texts])
    # With other terms, a formula's coefficients have other meanings, as under another reference level.
    if is_new.all() or ((is_new.any() or levels.is_exhaustive) and value_by_text.keys() - texts):
        raise ModelError(
            f"The values of {name!r} are for {abbreviate_value([*value_by_text])}, not for "
            f"{abbreviate_value(levels.labels)}."
        )
    return [value_by_text.get(text, next(iter(value_by_text.values()))) for text in texts], is_new


def _align_exhaustive_axes(draws: xr.DataArray, levels: Levels) -> xr.DataArray:
    """Return `draws` in the order of each axis whose labels must equal the fitted ones."""
    for dim, axis in zip(draws.dims[1:], (levels, *levels.inner_axes), strict=False):
        # Draws from outside `fit` may have positions in place of labels.
        if axis.is_exhaustive and draws[dim].dtype.kind not in "iu":
            fitted_labels = draws[dim].to_numpy().tolist()
            if {*fitted_labels} != {*axis.labels}:
                raise ModelError(
                    f"{draws.name!r} was fitted for {abbreviate_value(fitted_labels)}, but the model needs "
                    f"{abbreviate_value(axis.labels)}. Pass the whole posterior, and the formula of the fit."
                )
            draws = draws.sel({dim: axis.labels})
    return draws


def _find_label_indices(draws: xr.DataArray, levels: Levels, is_external: bool) -> np.ndarray:
    """Return each label's index among the fitted labels of `draws`, or −1 if it is new."""
    dim = str(draws.dims[1])
    coordinates, has_checksum = draws[dim].to_numpy(), re.search(r"_labels_[0-9a-f]{8}$", dim)
    is_range = np.array_equal(coordinates, np.arange(len(coordinates)))
    is_unnamed = is_external or dim not in draws.coords or dim.endswith("_dim_0")
    if (has_checksum and coordinates.dtype.kind in "iu") or (is_range and is_unnamed):
        is_checksum_wrong = has_checksum and dim != levels.dimension_name
        if len(coordinates) != len(levels.labels) or not is_range or is_checksum_wrong:
            raise ModelError(
                f"The posterior does not say whose each {draws.name!r} is, and these are not the labels that "
                f"were fitted. Use fit(), or give az.from_numpyro dims={{{draws.name!r}: ['who']}} and "
                "coords={'who': labels}, with the fitted labels sorted and as text."
            )
        return coordinates
    by_text = {serialize_label(label): index for index, label in enumerate(draws.indexes[dim])}
    labels = levels.labels
    indices = np.array([by_text.get(serialize_label(label), by_text.get(str(label), -1)) for label in labels])
    if (indices < 0).any() and len(coordinates) < draws.attrs.get("n_labels", 0):
        raise ModelError(
            f"The posterior has only some of the labels fitted for {draws.name!r}, and lacks "
            f"{abbreviate_value(labels[indices.argmin()])}. Pass the whole posterior, or omit those rows."
        )
    return indices


class SubstituteDraw(SampleHandler):
    """Substitutes one draw's parameter values. `per` matches by label, and samples new labels' priors."""

    def __init__(self, draws: Draws, draw_index: jax.Array) -> None:
        super().__init__()
        self.draws, self.draw_index = draws, draw_index
        self.discrete_indices: dict[str, jax.Array] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            # The sites within `scan` reach this handler only after `scan` returns.
            msg["kwargs"]["substitute_stack"].append(("substitute", self._get_value))
        super().process_message(msg)

    def process_site(self, site: Site) -> None:
        name, value = site["name"], self._get_value(site)
        is_in_fit = to_netcdf_name(name) in self.draws.dataset.data_vars
        if value is not None or ("preset" in site and (is_in_fit or self.draws.is_listed(name, "fixed"))):
            site["is_parameter"] = True
        if site["value"] is None:
            if value is None and type(unwrap_distribution(site["fn"])) is ImproperUniform:
                raise ModelError(f"{name!r} cannot be drawn from its improper prior. Give it a value.")
            site["value"] = value

    def _select_draw(self, values: np.ndarray) -> jax.Array:
        return jnp.asarray(values)[self.draw_index % len(values)]

    def _get_value(self, site: Site) -> jax.Array | None:
        if site["type"] != "sample" or site["is_observed"] or "is_blank" in site or "preset" in site:
            return None
        name, fn = site["name"], site["fn"]
        shape = fn.shape(site["kwargs"]["sample_shape"])
        if is_in_scan_body(site) or is_replayed_by_control_flow(site):
            shape = np.shape(cast(ArrayLike, self.draws.known_values.get(to_netcdf_name(name), 0)))
        parameter = self.draws.get_values(name, site["infer"].get("levels"), shape)
        if parameter is None:
            return None
        values, is_new = parameter
        value = self._select_draw(values if self.draws.is_fitted or is_discrete(fn) else values.astype(float))
        if not is_new.any():
            return value
        return jnp.where(is_new.reshape(-1, *[1] * (values.ndim - 2)), fn.sample(numpyro.prng_key()), value)

    def select_indices(self, name: str, parameter: DiscreteParameter, logits: jax.Array) -> jax.Array:
        """Return the index of a discrete parameter's value, for each label if it comes from `per`."""
        shape = (len(parameter.levels.labels),) if parameter.levels else ()
        indices = jax.random.categorical(cast(jax.Array, numpyro.prng_key()), logits, shape=shape)
        given_values = self.draws.get_values(name, parameter.levels)
        if given_values is not None:
            codes, values = factorize_cells(given_values.values.ravel().tolist())
            by_text = {serialize_label(option): index for index, option in enumerate(parameter.options)}
            find_index = Support(parameter.options).find_index
            option_indices = [by_text.get(serialize_label(value), find_index(value)) for value in values]
            if -1 in option_indices:
                raise ModelError(
                    f"{name!r} was given {abbreviate_value(values[option_indices.index(-1)])}, which is not "
                    f"among its values, {abbreviate_value(parameter.options)}."
                )
            given_indices = self._select_draw(np.take(option_indices, codes).reshape(-1, *shape))
            indices = jnp.where(given_values.is_new, indices, given_indices)
        self.discrete_indices[name] = indices
        return indices
