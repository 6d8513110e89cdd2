"""The priors of a linear predictor's parameters: the defaults, and the user's replacements."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from ...diagnostics.errors import ModelError, abbreviate_value
from ...distributions.values import is_varying
from ..sites import is_discrete
from .design import DesignMatrix


class PriorTable:
    """Looks up each parameter's prior in `priors`, and records the keys that would have applied."""

    def __init__(self, priors: Mapping[str, Distribution] | None) -> None:
        priors = {} if priors is None else priors
        if not isinstance(priors, Mapping):
            raise ModelError(f"priors must be a dict of distributions, not {abbreviate_value(priors)}.")
        for key, prior in priors.items():
            if not isinstance(prior, Distribution) or isinstance(prior, dist.Delta) or is_discrete(prior):
                raise ModelError(
                    f"priors[{key!r}] must be a continuous distribution, such as dist.Normal(0, 1), not "
                    f"{abbreviate_value(prior)}."
                )
        self.priors = priors
        self.valid_keys: dict[str, None] = {}

    def _find_key(self, keys: Sequence[str]) -> str | None:
        """Return the last of `keys` that has a prior. They are in order of increasing specificity."""
        self.valid_keys |= dict.fromkeys(keys)
        return next((key for key in reversed(keys) if key in self.priors), None)

    def _get_scalar_prior(self, keys: Sequence[str], default: Distribution) -> Distribution:
        key = self._find_key(keys)
        if key is None:
            return default
        if self.priors[key].shape():
            raise ModelError(
                f"priors[{key!r}] has the shape {self.priors[key].shape()}, but must be the distribution of "
                f"one number. Give each element its own key, such as {keys[-1]!r}."
            )
        return self.priors[key]

    def get_coefficient_prior(self, site_name: str, matrix: DesignMatrix) -> Distribution:
        intercept_prior, slope_prior, priors = dist.Normal(0.0, 2.5), dist.Normal(0.0, 1.0), []
        for term_name, label in zip(matrix.term_names, matrix.labels, strict=True):
            keys = _list_coefficient_keys(site_name, term_name, label)
            priors.append(
                self._get_scalar_prior(keys, intercept_prior if label == "Intercept" else slope_prior)
            )
        return _stack_priors(priors)

    def find_default_coefficients(self, site_name: str, matrix: DesignMatrix) -> list[bool]:
        """Return whether each coefficient has its default prior."""
        pairs = zip(matrix.term_names, matrix.labels, strict=True)
        return [self._find_key(_list_coefficient_keys(site_name, *pair)) is None for pair in pairs]

    def get_sd_prior(self, site_name: str, matrix: DesignMatrix) -> Distribution:
        default, priors = dist.HalfNormal(1.0), []
        for term_name, label in zip(matrix.term_names, matrix.labels, strict=True):
            keys = [site_name, f"{site_name}[{term_name}]", f"{site_name}[{label}]"]
            priors.append(self._get_scalar_prior(keys, default))
            # `ImproperUniform` wraps its support in an `independent` constraint.
            support = getattr(priors[-1].support, "base_constraint", priors[-1].support)
            lower_bound = getattr(support, "lower_bound", -np.inf)
            if not is_varying(lower_bound) and np.less(lower_bound, 0):
                raise ModelError(
                    f"priors[{self._find_key(keys)!r}] allows a negative standard deviation. Use a positive "
                    "distribution, such as dist.HalfNormal(1)."
                )
        return _stack_priors(priors)

    def get_lkj_concentration(self, site_name: str, dimension: int) -> jax.Array | float:
        if self._find_key([site_name]) is None:
            return 2.0
        prior = self.priors[site_name]
        if not isinstance(prior, (dist.LKJ, dist.LKJCholesky)) or prior.shape() != (dimension, dimension):
            raise ModelError(f"priors[{site_name!r}] must be dist.LKJ({dimension}, concentration).")
        return jnp.asarray(prior.concentration)

    def check_keys(self, predictor_name: str) -> None:
        for key in self.priors:
            if key not in self.valid_keys:
                names = [name for name in self.valid_keys if not name.endswith("]")]
                raise ModelError(
                    f"priors has the key {key!r}, which is no term or parameter of the formula for "
                    f"{predictor_name!r}. The keys are {', '.join(map(repr, names))}, and elements such as "
                    f"{[name for name in self.valid_keys if name.endswith(']')][-1]!r}."
                )


def _list_coefficient_keys(site_name: str, term_name: str, label: str) -> list[str]:
    return [site_name, term_name, f"{site_name}[{term_name}]", label, f"{site_name}[{label}]"]


def _stack_priors(priors: list[Distribution]) -> Distribution:
    """Return the distribution of a vector whose elements are independent, with these scalar `priors`."""
    runs = [[*run] for _, run in groupby(priors, id)]
    parts = [run[0].expand((len(run),)) for run in runs]
    return parts[0].to_event() if len(parts) == 1 else _Concatenated(parts)


class _Concatenated(Distribution):
    """The concatenation of independent `parts`, each of which is a one-dimensional batch of scalars."""

    pytree_data_fields = ("parts",)
    pytree_aux_fields = ("lengths",)

    def __init__(self, parts: list[Distribution]) -> None:
        self.parts, self.lengths = parts, tuple(part.batch_shape[0] for part in parts)
        super().__init__(event_shape=(sum(self.lengths),))

    @property
    def support(self) -> constraints.Constraint:
        supports = [cast(constraints.Constraint, part.support) for part in self.parts]
        if all(support is constraints.real for support in supports):
            return constraints.real_vector
        return constraints.independent(constraints.cat(supports, -1, self.lengths), 1)

    def sample(self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        pairs = zip(self.parts, jax.random.split(cast(jax.Array, key), len(self.parts)), strict=True)
        return jnp.concatenate([part.sample(part_key, sample_shape) for part, part_key in pairs], -1)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> jax.Array:
        pairs = zip(self.parts, jnp.split(value, np.cumsum(self.lengths[:-1]), -1), strict=True)
        return jnp.concatenate([part.log_prob(part_value) for part, part_value in pairs], -1).sum(-1)
