"""Discrete parameters: substituting their values, and summing them out.

A scalar finite site splits the analysis into branches, each of which is traced separately. A parameter from
`per` is summed out for all labels at once, by assigning each value to every label in turn. That is exact if
each term of the likelihood depends on the value of one label only, which `find_discrete_groups` checks.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from .._compat import is_in_scan_body
from ..diagnostics.errors import ModelError
from ..distributions.choice import Choice
from ..distributions.columns import LatentColumn, convert_to_array
from ..distributions.equality import compute_fingerprint
from ..distributions.values import is_varying
from ..ir.ops import Array
from .groups import convert_finite_prior
from .levels import Levels
from .sites import SampleHandler, Site

_MAX_BRANCHES = 1000
_RANDOM_ASSIGNMENT_COUNT = 16

type Branch = dict[str, int]
"""The index of each scalar discrete parameter's value. The empty dict is the first branch."""
type Assignment = Mapping[str, Array]
"""For each discrete parameter from `per`, the index of each label's value, or one index for all labels."""


class DiscreteParameter(NamedTuple):
    options: list[object]
    levels: Levels | None
    """The labels of a parameter from `per`, or None for a scalar parameter."""
    row_codes: list[np.ndarray]

    @property
    def option_array(self) -> np.ndarray:
        is_numeric = {*map(type, self.options)} <= {int, float}
        return np.asarray(self.options if is_numeric else convert_to_array(self.options))


class SubstituteDiscrete(SampleHandler):
    """Sets the values of discrete parameters, and hides them from outer handlers.

    Args:
        branch: The indices for scalar parameters.
        select_indices: Called with each parameter's name, `DiscreteParameter` and prior logits. For a
            parameter from `per`, it returns the option indices.
        is_response: Whether the scalar finite site with this name is not a parameter.
    """

    def __init__(
        self,
        branch: Branch,
        select_indices: Callable[[str, DiscreteParameter, jax.Array], Array],
        is_response: Callable[[str], bool],
    ) -> None:
        super().__init__()
        self.branch, self.select_indices, self.is_response = branch, select_indices, is_response
        self.parameters: dict[str, DiscreteParameter] = {}
        self.logits: dict[str, jax.Array] = {}

    def process_site(self, site: Site) -> None:
        name, fn, grouped = site["name"], site["fn"], site.get("grouped_parameter")
        is_scalar = not grouped and fn.has_enumerate_support and not fn.shape()
        if is_scalar and site["value"] is not None and not is_varying(site["value"]):
            site["preset_label"] = site["value"]
        if site["value"] is not None or site["scale"] is not None or is_in_scan_body(site):
            return
        if grouped and isinstance(grouped.prior, Choice):
            prior, levels, row_codes = grouped.prior, site["infer"].get("levels"), grouped.row_codes
        elif is_scalar and not name.endswith("_unobserved") and not self.is_response(name):
            prior, levels, row_codes = convert_finite_prior(name, fn), None, []
        else:
            return
        # The user's own `encode_labels` may have replaced the labels with codes.
        labels = site["encoding"].labels if "encoding" in site else None
        options = labels.copy_values() if labels else prior.values
        self.parameters[name], self.logits[name] = DiscreteParameter(options, levels, row_codes), prior.logits
        indices = self.select_indices(name, self.parameters[name], self.logits[name])
        if levels:
            site.update(value=LatentColumn(name, indices=indices), stop=True)
        else:
            site.update(value=options[self.branch.get(name, 0) % len(options)], stop=True)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if "preset_label" in msg and "preset" in msg:
            msg["value"] = msg["preset_label"]  # The analysis receives a fixed label, not its code.


def enumerate_branches(trace_branch: Callable[[Branch], dict[str, DiscreteParameter]]) -> list[Branch]:
    """Call `trace_branch`, which returns the discrete parameters, for each branch. Return the branches."""
    parameters = trace_branch({})
    sizes = {name: len(parameter.options) for name, parameter in parameters.items() if not parameter.levels}
    if math.prod(sizes.values()) > _MAX_BRANCHES:
        raise ModelError(
            f"The sites {', '.join(map(repr, sizes))} have {math.prod(sizes.values()):,} combinations of "
            f"values, and the analysis is run for each, up to {_MAX_BRANCHES:,}. For a value for each "
            "participant or item, use per(). For responses to simulate, give obs= a column of None."
        )

    def get_signatures(parameters: dict[str, DiscreteParameter]) -> dict[str, object]:
        return {name: (parameter.options, parameter.levels) for name, parameter in parameters.items()}

    combinations = itertools.product(*map(range, sizes.values()))
    branches = [dict(zip(sizes, indices, strict=True)) for indices in combinations]
    for branch in branches[1:]:
        check_same_sites(parameters, branch, get_signatures(parameters), get_signatures(trace_branch(branch)))
    return branches


def check_same_sites(
    parameters: Mapping[str, DiscreteParameter],
    branch: Branch,
    expected: Mapping[str, object],
    actual: Mapping[str, object],
) -> None:
    """Raise an error if a site's signature in `branch` differs from that in the first branch."""
    for site in {**expected, **actual}:
        if compute_fingerprint(expected.get(site)) != compute_fingerprint(actual.get(site)):
            changed = {name: parameters[name].options[index] for name, index in branch.items() if index}
            values = [f"{name!r} is {option!r}" for name, option in changed.items()]
            raise ModelError(
                f"The model cannot be summed out, as site {site!r} is missing, new or of another shape or "
                f"range when {', '.join(values)}. Every branch needs the same sites, so sample it before the "
                "`if`, or fit the branches separately and compare them with marginal_likelihood()."
            )


class DiscreteGroup(NamedTuple):
    """Discrete parameters from `per` that share labels and sites, and so are summed out jointly."""

    combinations: dict[str, np.ndarray]
    """Each parameter's index in every combination of their values."""
    levels: Levels
    label_indices: dict[str, np.ndarray]
    """For each site that depends on the parameters, the label of each term."""

    def compute_log_joint(
        self, log_probs: Mapping[str, jax.Array], logits: Mapping[str, jax.Array]
    ) -> jax.Array:
        """Return log p(data, values), of shape (label, combination), from `log_probs` by combination."""
        log_prior = sum(logits[name][indices] for name, indices in self.combinations.items())
        log_joint = jnp.broadcast_to(log_prior, (len(self.levels.labels), np.size(log_prior)))
        for site, labels in self.label_indices.items():
            terms = log_probs[site].reshape(-1, labels.size).T
            log_joint += jax.ops.segment_sum(terms, labels.ravel(), len(log_joint))
        return log_joint

    def marginalize_terms(self, log_joint: jax.Array) -> dict[str, jax.Array]:
        """Return each site's terms: a label's marginal log-likelihood in its first term, and 0 elsewhere."""
        log_marginal, assigned_labels, terms = logsumexp(log_joint, 1), np.zeros(0, int), {}
        for site, label_indices in self.label_indices.items():
            labels, first_terms = np.unique(label_indices, return_index=True)
            is_new, assigned_labels = ~np.isin(labels, assigned_labels), np.union1d(labels, assigned_labels)
            flat_terms = jnp.zeros(label_indices.size).at[first_terms[is_new]]
            terms[site] = flat_terms.set(log_marginal[labels[is_new]]).reshape(label_indices.shape)
        return terms


def find_discrete_groups(
    parameters: Mapping[str, DiscreteParameter],
    dependent_sites: Mapping[str, list[str]],
    compute_log_probs: Callable[[np.ndarray, Assignment], dict[str, list[jax.Array]]],
    positions: np.ndarray,
) -> list[DiscreteGroup]:
    """Group the discrete parameters from `per`, and check numerically that they can be summed out.

    Args:
        parameters: All discrete parameters.
        dependent_sites: For each parameter from `per`, the sites that depend on it.
        compute_log_probs: Returns those sites' terms in every branch, for a position and an assignment.
        positions: The values of the continuous parameters at which to check.
    """
    components: list[list[str]] = []
    for name, sites in dependent_sites.items():
        neighbors = {other for other in dependent_sites if {*sites} & {*dependent_sites[other]}}
        linked_components = [names for names in components if neighbors.intersection(names)]
        components = [names for names in components if names not in linked_components]
        components.append([*itertools.chain(*linked_components), name])
    levels = {name: parameter.levels for name, parameter in parameters.items() if parameter.levels}
    zeros = {name: np.zeros(len(levels[name].labels), int) for name in levels}
    rng, groups = np.random.default_rng(0), []
    for names in components:
        row_codes, label_count = parameters[names[0]].row_codes, len(zeros[names[0]])
        for name in names[1:]:
            code_pairs = itertools.product(row_codes, parameters[name].row_codes)
            if len(zeros[name]) != label_count or not any(np.array_equal(*pair) for pair in code_pairs):
                raise ModelError(
                    f"The discrete parameters {names[0]!r} and {name!r} cannot be summed out, as they affect "
                    "one response but their groupings are crossed or nested. Give both the same column, "
                    "or make one of them continuous."
                )
        sizes = [len(parameters[name].options) for name in names]
        combinations = dict(zip(names, np.indices(sizes).reshape(len(names), -1), strict=True))
        # A probe has a combination for each label. The constant probes come first, in order.
        constant_probes = np.arange(math.prod(sizes)).repeat(label_count).reshape(-1, label_count)
        random_probes = rng.integers(math.prod(sizes), size=(_RANDOM_ASSIGNMENT_COUNT, label_count))
        probes = np.vstack([constant_probes, random_probes])
        assignments = [zeros | {name: combinations[name][probe] for name in names} for probe in probes]
        results = [compute_log_probs(position, indices) for indices in assignments for position in positions]
        label_indices = {}
        for site in dict.fromkeys(site for name in names for site in dependent_sites[name]):
            shape = len(probes), -1, *results[0][site][0].shape
            terms = np.reshape([result[site] for result in results], shape)
            label_indices[site] = _find_label_indices(terms, probes, row_codes)
            if label_indices[site] is None:
                raise ModelError(
                    f"The discrete parameter {' and '.join(map(repr, names))} cannot be summed out, as the "
                    f"terms of site {site!r} do not each depend on one label's value alone. Keep one term "
                    "for each row given to per(): do not add rows up, reorder them or let one affect another."
                )
        groups.append(DiscreteGroup(combinations, levels[names[0]], label_indices))
    return groups


def _find_label_indices(
    terms: np.ndarray, probes: np.ndarray, row_codes: list[np.ndarray]
) -> np.ndarray | None:
    """Return for each term the index of the one label whose combination determines it, or None."""
    shape, tolerance = terms.shape[2:], 1e3 * np.finfo(terms.dtype).eps
    for codes, axis in itertools.product(row_codes, reversed(range(len(shape)))):
        if len(codes) == shape[axis]:
            label_indices = np.broadcast_to(codes.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
            expected = np.take_along_axis(terms, probes[:, None, label_indices], 0)
            if np.allclose(terms, expected, tolerance, tolerance, equal_nan=True):
                return label_indices
    return None
