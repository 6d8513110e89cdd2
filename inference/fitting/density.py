"""The posterior density of an analysis, as a function of its unconstrained continuous parameters."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.stages import Traced

from ..diagnostics.errors import ModelError
from ..ir.ops import Array
from .analysis import BoundAnalysis, compute_scaled_log_prob
from .dataflow import find_dependencies, find_possible_rows
from .discrete import Assignment, Branch, DiscreteGroup, check_same_sites, find_discrete_groups
from .levels import Levels
from .observed import create_nonfinite_site_error
from .prior_range import PriorRange, estimate_prior_range
from .programs import compile_function
from .responses import ResponseData, Responses
from .sites import Analysis, get_observation_mask, get_value

type SiteArrays = dict[str, jax.Array]


class DensityTerms(NamedTuple):
    energy: jax.Array
    """The negative log posterior density of the unconstrained parameters, up to a constant."""
    log_prior: jax.Array
    log_likelihood: SiteArrays
    """A term for each observation, by site. Factors are included."""
    values: SiteArrays
    """The constrained parameters and the deterministic sites."""
    log_prior_by_site: SiteArrays
    """The terms of one branch's log prior, including those of its scalar discrete parameters."""


class _Scores[Leaf](NamedTuple):
    """The outputs of one branch, for one assignment of the discrete parameters."""

    log_probs: dict[str, Leaf]
    log_jacobians: list[Leaf]
    values: dict[str, Leaf]
    logits: dict[str, Leaf]
    masks: dict[str, Leaf]
    """Whether each term is an observation, for the sites that have an observation mask."""
    possible_rows: list[Leaf]


class _MarginalTerms(NamedTuple):
    terms: DensityTerms
    log_weight: jax.Array
    """The branch's log prior probability plus its log-likelihood."""
    log_joints: list[jax.Array]
    """`DiscreteGroup.compute_log_joint` of each group."""


class _BranchDensity:
    """The density of one branch. It traces the analysis once for each shape of `Assignment`."""

    def __init__(self, analysis: BoundAnalysis, branch: Branch) -> None:
        self.analysis, self.branch = analysis, branch
        self._jitted_scores = jax.jit(self._trace_scores)
        params, assignment = analysis.unflatten_position(np.zeros(analysis.size)), analysis.first_assignment
        traced = self._jitted_scores.trace(params, assignment, analysis.data)
        sources = zip([*sorted(params), *sorted(assignment)], traced.jaxpr.jaxpr.invars, strict=False)
        dependencies = find_dependencies(traced.jaxpr.jaxpr, sources)
        self.dependencies: _Scores[set[str]] = traced.out_tree.unflatten(dependencies)
        """The parameters that each output depends on."""
        self.constants: dict[str, jax.Array] = {}
        """The arrays that the jaxprs close over. As arguments, they let other data reuse a program."""
        self._score_shared_indices = self._score_label_indices = self._extract_constants(traced)
        if assignment:
            traced = self._jitted_scores.trace(params, analysis.first_label_assignment, analysis.data)
            self._score_label_indices = self._extract_constants(traced)

    def _extract_constants(self, traced: Traced) -> Callable[..., _Scores[jax.Array]]:
        """Add to `constants`, and return `traced` with a first argument that supplies their values."""
        (constants, run_jaxpr), start = traced.closure_convert(), len(self.constants)
        names = [f"constant {start + i} of branch {[*self.branch.values()]}" for i in range(len(constants))]
        self.constants.update(zip(names, jax.device_put(constants), strict=True))
        run_jaxpr = jax.jit(run_jaxpr)
        return lambda data, *args: run_jaxpr([data[name] for name in names], *args)

    def _trace_scores(
        self, params: SiteArrays, assignment: Assignment, data: ResponseData
    ) -> _Scores[jax.Array]:
        metadata = self.analysis.sites

        def run_analysis() -> tuple[_Scores[jax.Array], list[jax.Array]]:
            trace, logits = self.analysis.trace_branch(self.branch, params, assignment, data)
            scores = _Scores[jax.Array]({}, [], {}, logits, {}, [])
            for name, site in trace.items():
                if name in metadata and metadata[name].is_result:
                    scores.values[name] = get_value(site)
                if site["type"] == "sample" and name not in metadata:
                    scores.log_jacobians.append(compute_scaled_log_prob(site).sum())
                elif site["type"] == "sample":
                    scores.log_probs[name] = compute_scaled_log_prob(site)
                    mask = get_observation_mask(site) if metadata[name].is_data else True
                    if mask is not True:
                        scores.masks[name] = jnp.asarray(mask)
            return scores, [terms for name, terms in scores.log_probs.items() if metadata[name].is_data]

        scores, possible_rows = find_possible_rows(run_analysis)
        return scores._replace(possible_rows=possible_rows)

    def compute_scores(
        self, position: Array, data: ResponseData | None = None, assignment: Assignment | None = None
    ) -> _Scores[jax.Array]:
        params = self.analysis.unflatten_position(position)
        assignment = {**self.analysis.first_assignment, **(assignment or {})}
        if self.analysis.responses or not data:
            return self._jitted_scores(params, assignment, data or self.analysis.data)
        is_by_label = any(map(np.ndim, assignment.values()))
        score = self._score_label_indices if is_by_label else self._score_shared_indices
        return score(data, params, assignment, {})

    def compute_constant_masks(self) -> dict[str, np.ndarray]:
        names = [name for name, parameters in self.dependencies.masks.items() if not parameters]
        if not names:
            return {}
        args = np.zeros(self.analysis.size), self.analysis.data or self.constants
        masks = compile_function(lambda *args: self.compute_scores(*args).masks, *args)(*args)
        return {name: np.asarray(masks[name]) for name in names}

    def marginalize_groups(
        self, groups: list[DiscreteGroup], position: Array, data: ResponseData | None
    ) -> _MarginalTerms:
        """Sum out the parameters in `groups`. Each row needs nonzero evidence for some combination."""
        scores = self.compute_scores(position, data)
        log_probs, possible_rows, log_joints = dict(scores.log_probs), scores.possible_rows, []
        for group in groups:
            batch = jax.vmap(partial(self.compute_scores, position, data))(group.combinations)
            pairs = zip(possible_rows, batch.possible_rows, strict=True)
            possible_rows = [rows | batch_rows.any(0) for rows, batch_rows in pairs]
            log_joints.append(group.compute_log_joint(batch.log_probs, scores.logits))
            log_probs |= group.marginalize_terms(log_joints[-1])
        log_indicator = sum(jnp.where(jnp.all(rows), 0.0, -jnp.inf) for rows in possible_rows)
        data_sites = [name for name in log_probs if self.analysis.sites[name].is_data]
        log_likelihood = {name: log_probs.pop(name) + log_indicator for name in data_sites}
        branch_log_probs = {name: scores.logits[name][index] for name, index in self.branch.items()}
        log_prior_by_site = {name: terms.sum() for name, terms in log_probs.items()} | branch_log_probs
        log_branch_prior = sum(branch_log_probs.values())
        log_prior, log_total = sum_terms(log_probs), sum_terms(log_likelihood)
        energy = -(sum(scores.log_jacobians) + log_prior + log_branch_prior + log_total)
        terms = DensityTerms(energy, log_prior, log_likelihood, scores.values, log_prior_by_site)
        return _MarginalTerms(terms, log_branch_prior + log_total, log_joints)


class Density:
    """The posterior density of `model(*args, **kwargs)`, with its discrete parameters summed out.

    With `responses`, their first draw replaces the model's data, and a `data` argument selects another draw.
    """

    def __init__(
        self,
        model: Analysis,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        responses: Mapping[str, Responses] | None = None,
    ) -> None:
        self.analysis = analysis = BoundAnalysis(model, args, kwargs, responses or {})
        self.sites, self.discrete, self.branches = analysis.sites, analysis.discrete, analysis.branches
        self.size, self.parameter_shapes = analysis.size, analysis.parameter_shapes
        self.indices = analysis.unflatten_position(np.arange(self.size))
        """Each parameter's indices in a position."""
        self.result_sites = [*(name for name, site in self.sites.items() if site.is_result), *self.discrete]
        self.fixed_sites = [name for name, site in self.sites.items() if site.is_fixed]
        self._branch_densities = [_BranchDensity(analysis, branch) for branch in self.branches]
        self.data: ResponseData = analysis.data or {
            name: constant for branch in self._branch_densities for name, constant in branch.constants.items()
        }
        """The arguments that hold the data: the simulated responses if any, or else the traced constants."""
        self.likelihood_parameters = [*filter(self._affects_likelihood, sorted(self.parameter_shapes))]
        """The continuous parameters that affect the likelihood, and not only other parameters' priors."""
        self.discrete_groups = self._group_discrete_parameters()
        self.compute_terms = jax.jit(self._compute_terms)

    @property
    def is_inexact(self) -> bool:
        return self.analysis.encoder.is_inexact

    def get_levels(self, name: str) -> Levels | None:
        return self.discrete[name].levels if name in self.discrete else self.sites[name].levels

    def decode_value(self, name: str, value: np.ndarray) -> np.ndarray:
        """Return a site's `value`, with a discrete parameter's options in place of their indices."""
        if name not in self.discrete:
            return value
        return self.discrete[name].option_array[value.ravel()].reshape(value.shape)

    @cached_property
    def prior_range(self) -> PriorRange:
        return estimate_prior_range(partial(self.analysis.trace_branch, {}), self.indices)

    @cached_property
    def prior_draws(self) -> np.ndarray:
        """Positions from the approximate marginal priors. They do not depend on a fit's seed."""
        probabilities = np.tile((np.arange(512)[:, None] + 0.5) / 512, self.size)
        return self.prior_range.compute_quantiles(np.random.default_rng(0).permuted(probabilities, axis=0))

    def _find_children(self, parameter: str) -> list[str]:
        """Return the sample sites and discrete parameters whose log-probability depends on `parameter`."""
        branches = [branch.dependencies for branch in self._branch_densities]
        items = [item for branch in branches for item in (branch.log_probs | branch.logits).items()]
        return [*dict.fromkeys(name for name, parameters in items if parameter in parameters)]

    def find_reweighted_parameters(self) -> set[str]:
        """Return the continuous parameters whose prior differs from what their sites would sample.

        A site may be improper, or be an ancestor of a fixed parameter or of a reparameterizer's factor.
        """
        ancestors: set[str] = set()
        for name, site in reversed(self.sites.items()):
            if name in ancestors or not (site.is_data or name in self.parameter_shapes):
                for branch in self._branch_densities:
                    ancestors |= branch.dependencies.log_probs.get(name, set())
        return ancestors | {name for name, site in self.sites.items() if site.is_improper}

    def _affects_likelihood(self, parameter: str) -> bool:
        children = self._find_children(parameter)
        return any(name in self.discrete or self.sites[name].is_data for name in children)

    def _group_discrete_parameters(self) -> list[DiscreteGroup]:
        positions = self.analysis.test_positions
        dependent_sites = {name: self._find_children(name) for name in self.analysis.first_assignment}
        for name, sites in dependent_sites.items():
            priors = [site for site in sites if site in self.discrete or not self.sites[site].is_data]
            if priors:
                raise ModelError(
                    f"The discrete parameter {name!r} cannot be summed out, as the prior of {priors[0]!r} "
                    "depends on it. Sample a parameter for each of its values, and let the agent pick one."
                )

        def constrain_position(position: Array, data: ResponseData) -> list[SiteArrays]:
            branch_values = [
                branch.compute_scores(position, data).values for branch in self._branch_densities
            ]
            return [{name: values[name] for name in self.parameter_shapes} for values in branch_values]

        def compute_log_probs(
            position: Array, assignment: Assignment, data: ResponseData
        ) -> dict[str, list[jax.Array]]:
            scores = [branch.compute_scores(position, data, assignment) for branch in self._branch_densities]
            names = chain.from_iterable(dependent_sites.values())
            return {name: [branch.log_probs[name] for branch in scores] for name in names}

        if len(self.branches) > 1:
            # A position must map to the same constrained values in every branch.
            args = positions[0], self.data
            expected, *other_branch_values = compile_function(constrain_position, *args)(*args)
            for branch, actual in zip(self.branches[1:], other_branch_values, strict=True):
                is_equal = {name: np.allclose(value, actual[name]) for name, value in expected.items()}
                check_same_sites(self.discrete, branch, dict.fromkeys(expected, True), is_equal)
        if not dependent_sites:
            return []
        zeros = self.analysis.first_label_assignment
        program = compile_function(compute_log_probs, positions[0], zeros, self.data)
        return find_discrete_groups(
            self.discrete, dependent_sites, lambda *args: program(*args, self.data), positions
        )

    def compute_observation_mask(self, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        """Return whether each term is an observation, concatenated over the sites and shapes in `shapes`.

        A term is an observation if any branch observes it, or if its mask depends on the parameters.
        """
        is_observed = {name: np.zeros(shape, bool) for name, shape in shapes.items()}
        for branch in self._branch_densities:
            masks = branch.compute_constant_masks()
            for name in shapes:
                is_observed[name] |= masks.get(name, True)
        return np.concatenate([np.zeros(0, bool), *map(np.ravel, is_observed.values())])

    def compute_fixed_log_probs(self, position: Array, data: ResponseData) -> dict[str, list[jax.Array]]:
        """Return the log prior of each fixed parameter, in each branch."""
        branches = [branch.compute_scores(position, data).log_probs for branch in self._branch_densities]
        names = [name for name in self.fixed_sites if name in branches[0]]
        return {name: [log_probs[name].sum() for log_probs in branches] for name in names}

    def _compute_terms(self, position: Array, data: ResponseData | None = None) -> DensityTerms:
        groups = self.discrete_groups
        marginals = [branch.marginalize_groups(groups, position, data) for branch in self._branch_densities]
        if len(marginals) == 1:
            return marginals[0].terms
        terms = _stack_terms([marginal.terms for marginal in marginals])
        log_weights = jnp.stack([marginal.log_weight for marginal in marginals])
        energy, log_likelihood = -logsumexp(-terms.energy), logsumexp(log_weights)
        log_prior = logsumexp(log_weights + terms.log_prior) - log_likelihood
        return DensityTerms(energy, log_prior, {"": log_likelihood}, marginals[0].terms.values, {})

    def sample_discrete_posterior(
        self, position: Array, key: jax.Array | None = None, data: ResponseData | None = None
    ) -> DensityTerms:
        """Return the terms, with the discrete parameters drawn given `position`, or their mode if no `key`.

        `values` holds their indices. Parameters from `per` stay summed out of the other terms.
        """
        if not self.discrete:
            return self.compute_terms(position, data or self.data)

        def select_index(logits: jax.Array, stream: int) -> jax.Array:
            if key is None:
                return logits.argmax(-1)
            return jax.random.categorical(jax.random.fold_in(key, stream), logits)

        branch_terms = []
        for density in self._branch_densities:
            marginal, assignment = density.marginalize_groups(self.discrete_groups, position, data), {}
            for index, group in enumerate(self.discrete_groups):
                combination = select_index(marginal.log_joints[index], index + 1)
                for name, indices in group.combinations.items():
                    assignment[name] = jnp.asarray(indices)[combination]
            values = density.compute_scores(position, data, assignment).values | assignment
            values |= {name: jnp.asarray(index) for name, index in density.branch.items()}
            branch_terms.append(marginal.terms._replace(values=values))
        terms = _stack_terms(branch_terms)
        branch_index = select_index(-terms.energy, 0)
        return jax.tree.map(lambda leaf: leaf[branch_index], terms)

    def diagnose_nonfinite(self, position: Array, data: ResponseData) -> ModelError:
        """Return the error for a non-finite density. Inner models run eagerly, and may raise their own."""
        position = jnp.asarray(position)
        values = jax.device_get(self.sample_discrete_posterior(position, data=data).values)
        branch = {name: int(values[name]) for name in self.branches[0]}
        assignment = {name: values[name] for name in self.analysis.first_assignment}
        params = self.analysis.unflatten_position(position)
        trace = self.analysis.trace_branch(branch, params, assignment, data)
        for name, site in trace.sites.items():
            if name in self.sites and site["type"] == "sample":
                log_prob = np.asarray(compute_scaled_log_prob(site))
                if not np.isfinite(log_prob).all():
                    return create_nonfinite_site_error(site, log_prob)
        return ModelError(
            "The model's gradient is not finite at any of the starting points. Outside @infer models, look "
            "for the log or square root of 0, and write temper(log_prob, alpha) for alpha * log_prob."
        )


def sum_terms(terms: Mapping[str, Array]) -> jax.Array:
    return cast(jax.Array, sum(array.sum() for array in terms.values()))


def _stack_terms(terms: list[DensityTerms]) -> DensityTerms:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *terms)
