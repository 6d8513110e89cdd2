"""An analysis bound to its arguments: its sites, parameters and branches, found by tracing it."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer.util import potential_energy

from ..diagnostics.errors import ModelError
from ..diagnostics.source_locations import get_current_line, get_raising_frame
from ..distributions.choice import Choice, compute_observed_log_prob
from ..distributions.support import LOOKUP_OBSERVER
from ..distributions.values import iterate_leaves
from ..ir.ops import Array
from .discrete import (
    Assignment,
    Branch,
    DiscreteParameter,
    SubstituteDiscrete,
    check_same_sites,
    enumerate_branches,
)
from .labels import encode_labels
from .responses import ObserveSimulated, ResponseData, Responses
from .site_metadata import SiteMetadata, assign_roles, get_feasible_value
from .sites import Analysis, Site, find_components, get_value, is_discrete, trace_sites


class BranchTrace(NamedTuple):
    sites: dict[str, Site]
    """Every site but the discrete parameters, and the factors that NumPyro adds for Jacobians."""
    logits: dict[str, jax.Array]
    """The priors of the discrete parameters."""


class BoundAnalysis:
    """Runs `model(*args, **kwargs)`, with any `responses` in place of its data.

    A *position* is a vector of the unconstrained values of all continuous parameters.
    """

    def __init__(
        self,
        model: Analysis,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        responses: Mapping[str, Responses],
    ) -> None:
        if hasattr(model, "over"):  # `api.Model` is in a higher layer.
            raise ModelError(
                "An @infer model has no parameter to fit. Write a plain NumPyro function that samples the "
                "parameters, calls the model with them and observes the data."
            )
        self.call_model, self.responses = partial(model, *args, **kwargs), responses
        self.data: ResponseData = {name: site.value[0] for name, site in responses.items()}
        self.encoder = encode_labels(allow_blank_data=bool(responses))
        self.encoder_lock = threading.RLock()
        """The encoder holds the state of one run, and the threads of `recover` share an analysis."""
        self.sites: dict[str, SiteMetadata] = {}
        self.discrete: dict[str, DiscreteParameter] = {}
        with _record_lookups() as lookups, _explain_table_errors([*args, *kwargs.values()]):
            self.branches = enumerate_branches(self._trace_metadata)
        shapes = {name: site.unconstrained_shape for name, site in self.sites.items()}
        self.parameter_shapes = {name: shape for name, shape in shapes.items() if shape is not None}
        if not self.parameter_shapes and not self.discrete:
            raise ModelError(
                'The model has no parameter to fit. Give it one, as in numpyro.sample("alpha", prior).'
            )
        self.size = sum(map(math.prod, self.parameter_shapes.values()))
        self.imputed_values = {name: site.placeholder for name, site in self.sites.items() if site.is_imputed}
        levels = {name: parameter.levels for name, parameter in self.discrete.items() if parameter.levels}
        self.first_assignment = dict.fromkeys(levels, np.zeros((), int))
        self.first_label_assignment = {name: np.zeros(len(levels[name].labels), int) for name in levels}
        self.test_positions = np.random.default_rng(0).uniform(-2, 2, (3, self.size))
        # These two checks need concrete values.
        if not responses and any(lookup.missing_values is None for lookup in lookups):
            for branch in self.branches:
                _check_lookups(partial(self._trace_position, branch), self.test_positions[0])
        if any(parameter.has_unchecked_prior for parameter in self.encoder.parameters.values()):
            self._trace_position({}, self.test_positions[0])
        assign_roles(self.sites, self._evaluate_sites, np.zeros(self.size))

    def _run_model(self, substitute_discrete: SubstituteDiscrete, data: ResponseData | None = None) -> None:
        observe_simulated = ObserveSimulated(self.responses, data or self.data)
        with self.encoder_lock, observe_simulated, self.encoder, substitute_discrete:
            self.call_model()

    def _create_handler(self, branch: Branch, assignment: Assignment | None = None) -> SubstituteDiscrete:
        def select_indices(name: str, *_: object) -> Array:
            return assignment[name] if assignment and name in assignment else jnp.zeros((), int)

        return SubstituteDiscrete(branch, select_indices, self.responses.__contains__)

    def _trace_metadata(self, branch: Branch) -> dict[str, DiscreteParameter]:
        sites: dict[str, SiteMetadata] = {}
        handler = self._create_handler(branch)

        def record_metadata(data: ResponseData) -> None:
            with handlers.trace() as trace:
                model = handlers.substitute(self._run_model, substitute_fn=partial(get_feasible_value, trace))
                handlers.seed(model, 0)(handler, data)
            sites.update({name: SiteMetadata.from_site(cast(Site, site)) for name, site in trace.items()})

        self.encoder.trace_until_labels_converge(lambda: jax.eval_shape(record_metadata, self.data))
        for levels in [site.levels for site in sites.values() if site.levels]:
            # Reparameterization makes the original site deterministic, without its labels.
            if levels.site in sites:
                sites[levels.site].levels = levels
        if not branch:
            self.sites, self.discrete = sites, handler.parameters
        expected = {name: site.signature for name, site in self.sites.items()}
        check_same_sites(self.discrete, branch, expected, {name: sites[name].signature for name in sites})
        return handler.parameters

    def trace_branch(
        self,
        branch: Branch,
        params: Mapping[str, Array],
        assignment: Assignment | None = None,
        data: ResponseData | None = None,
        fixed_values: Mapping[str, Array] | None = None,
    ) -> BranchTrace:
        """Run the analysis at the unconstrained `params`."""
        handler = self._create_handler(branch, assignment or self.first_assignment)
        values = {**self.imputed_values, **(fixed_values or {})}
        model = handlers.substitute(self._run_model, cast(dict[str, jax.Array], values))
        # The probabilities of a missing response sum to 1, so its site has no term.
        model = handlers.block(model, hide=list(self.imputed_values))
        sites = trace_sites(lambda: potential_energy(model, (handler, data), {}, params))
        return BranchTrace(sites, handler.logits)

    def run_branch(
        self, branch: Branch, select_indices: Callable[[str, DiscreteParameter, jax.Array], Array]
    ) -> None:
        """Run the analysis under the caller's handlers, which supply its continuous parameters."""
        model = handlers.substitute(self._run_model, cast(dict[str, jax.Array], self.imputed_values))
        model(SubstituteDiscrete(branch, select_indices, self.responses.__contains__))

    def _trace_position(self, branch: Branch, position: Array) -> BranchTrace:
        return self.trace_branch(branch, self.unflatten_position(position))

    def _evaluate_sites(self, position: Array, fixed_values: dict[str, Array]) -> dict[str, jax.Array]:
        sites, logits = self.trace_branch({}, self.unflatten_position(position), fixed_values=fixed_values)
        return logits | {
            name: compute_scaled_log_prob(site) if site["type"] == "sample" else get_value(site)
            for name, site in sites.items()
            if name in self.sites and (site["type"] == "sample" or self.sites[name].is_result)
        }

    def unflatten_position[T: Array](self, position: T) -> dict[str, T]:
        """Split `position` by parameter. The inverse of `ravel_pytree` would compile for NumPy input."""
        params, start = {}, 0
        for name, shape in self.parameter_shapes.items():
            params[name] = position[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return params

    def unconstrain_values(self, values: Mapping[str, Array]) -> jax.Array:
        """Return the position at which the continuous parameters have these constrained `values`."""
        values = {**self.imputed_values, **{name: values[name] for name in self.parameter_shapes}}
        model = handlers.substitute(handlers.seed(self._run_model, 0), cast(dict[str, jax.Array], values))
        trace = trace_sites(partial(model, self._create_handler({})))
        sites = [trace[name] for name in self.parameter_shapes]
        return ravel_pytree([dist.biject_to(site["fn"].support).inv(site["value"]) for site in sites])[0]


@contextmanager
def _explain_table_errors(arguments: list[object]) -> Iterator[None]:
    tables = [cast(pd.DataFrame, argument) for argument in arguments if hasattr(argument, "columns")]
    if any(len(table) == 0 for table in tables):
        raise ModelError("The table of data is empty. Check the filter or the file that it came from.")
    try:
        yield
    except KeyError as error:
        # The raising frame selects only the message: an error is raised in both cases.
        if not tables or not get_raising_frame(error).f_globals.get("__name__", "").startswith("pandas."):
            raise
        columns = ", ".join(repr(column) for table in tables for column in table.columns)
        raise ModelError(
            f"The model asks for a column that is missing: {error.args[0]}. The columns are {columns}."
        ) from error


def compute_scaled_log_prob(site: Site) -> jax.Array:
    """Return a sample site's terms of the log density."""
    fn, value = site["fn"], get_value(site)
    log_prob = compute_observed_log_prob(fn, value) if isinstance(fn, Choice) else fn.log_prob(value)
    log_prob = jnp.asarray(log_prob)
    if find_components(fn) and is_discrete(fn):
        # For huge logits, rounding could give a large positive value, which an optimizer would then find.
        log_prob = jnp.where(log_prob > 1, 0.0, log_prob)
    return log_prob if site["scale"] is None else log_prob * site["scale"]


class _Lookup(NamedTuple):
    source_line: str
    missing_values: list[float] | None
    """The floats that are not in the support, or None if they are traced."""


@contextmanager
def _record_lookups() -> Iterator[list[_Lookup]]:
    """Record each lookup of floats in a `Choice`, by this thread, that fails or may fail."""
    lookups: list[_Lookup] = []

    def record_lookup(value: object, is_missing: bool) -> None:
        for _, leaf in iterate_leaves(value):
            if isinstance(leaf, float) or getattr(getattr(leaf, "dtype", None), "kind", "") == "f":
                missing_values = np.ravel(cast(ArrayLike, leaf)).tolist() if is_missing else None
                lookups.append(_Lookup(get_current_line(), missing_values))

    with LOOKUP_OBSERVER.set(record_lookup):
        yield lookups


def _check_lookups(run_analysis: Callable[[np.ndarray], object], position: np.ndarray) -> None:
    """Raise an error if a failed lookup's value differs between `position` and a position near it.

    The value is then fitted, and almost surely has probability 0 in a finite grid.
    """
    runs: list[list[_Lookup]] = []
    for offset in (0, 1e-4):
        # The failed lookup may give an inner model zero evidence.
        with _record_lookups() as lookups, suppress(ModelError):
            run_analysis(position + offset)
        runs.append(lookups)
    for first, second in zip(*runs, strict=False):
        if first.source_line == second.source_line and first.missing_values != second.missing_values:
            raise ModelError(
                "A fitted value is looked up among the values of a Choice. It is almost never exactly on "
                "that grid, so its probability is 0. Sample it from the grid instead, as in "
                'numpyro.sample("x", Choice(grid)), or interpolate, as in jnp.interp(x, grid, choice.probs).'
                f"\n    {first.source_line}"
            )
