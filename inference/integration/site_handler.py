"""Decomposes a latent site that the kernel cannot enumerate into finite sites and integration variables."""

from contextlib import suppress
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike, DTypeLike
from numpyro.distributions import transforms
from numpyro.distributions.discrete import ZeroInflatedProbs

from ..diagnostics.errors import ModelError
from ..distributions import normalization
from ..distributions.choice import Choice, get_finite_measure, get_measure, has_finite_support
from ..distributions.likelihoods import compute_site_log_prob
from ..distributions.overrides import is_unmodified
from ..distributions.sites import convert_to_choice, is_enumerable, select_batch_element, stack_batch_values
from ..distributions.values import iterate_leaves
from ..enumeration.choice_points import EnumerationMode
from ..enumeration.execution import Execution, Site
from ..enumeration.sites import choose_branch, sample_latent_site
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import stack, take
from ..ir.node import Node, has_variables
from ..ir.ops import Array
from ..ir.variables import create_variable
from ..sum_product.log_weights import (
    LogWeight,
    compute_log_weight,
    invert_weight,
    multiply_weights,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from ..truncation import get_deepening
from .branches import find_count_ids
from .integrals import integrate_factors
from .piecewise import PiecewiseMeasure
from .rules import IntegrationBounds, LobattoRule, QuadratureRule, SummationRule
from .variable import IntegrationVariable, mark_normalized_prior

type BatchIndex = tuple[int, ...]

_MAX_DIRICHLET_SIZE = 4
_BOUNDED_DENSITY_TYPES = (
    *(dist.Uniform, dist.HalfNormal, dist.HalfCauchy, dist.Exponential),
    *(dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution, dist.TwoSidedTruncatedDistribution),
)
"""Distributions whose densities are finite at the boundaries of their supports."""
_DIFFERENCE_STEP = 1 / 64
"""The step, in units of the base distribution's scale, over which a transform's derivative is estimated."""


class _SiteVariables(dict[tuple[int, str, DTypeLike], Node]):
    """Variables by call depth, site name and dtype. Executions reuse them, and so share nested calls."""


class IntegrationSiteHandler:
    def supports_distribution(self, distribution: dist.Distribution) -> bool:
        return not is_enumerable(distribution)

    def sample_site(self, site: Site, execution: Execution) -> object:
        distribution = site.distribution
        base = normalization.unwrap_latent(site.name, distribution)
        batch_shape = distribution.shape()[: len(distribution.shape()) - base.event_dim]
        if is_unmodified(base, dist.Delta):
            log_density = jnp.broadcast_to(vars(base)["log_density"], batch_shape)
            execution.add_log_factor(site.name, to_log_weight(log_density), site.scale)
            value = jnp.broadcast_to(base.v, distribution.shape())
        elif site.scale is None:
            value = _sample_array(execution, site.name, base, (), batch_shape)
        else:
            raise ModelError(
                f"Latent site {site.name!r} is continuous, unbounded or compound, so it cannot be masked or "
                "scaled. Sample it outside the handler, and put the extra weight in a factor."
            )
        if execution.enumerator.context.fallback.minimum_mode is not EnumerationMode.PARALLEL:
            _require_concrete_counts(value)
        return value


def _require_concrete_counts(value: object) -> None:
    for _, leaf in iterate_leaves(value):
        count_ids = find_count_ids(leaf) if has_variables(leaf) else ()
        if count_ids:
            raise ConcretizationRequired(count_ids)


def _sample_array(
    execution: Execution, name: str, base: dist.Distribution, prefix: BatchIndex, shape: tuple[int, ...]
) -> object:
    """Sample the elements whose batch index is `prefix` followed by an index into `shape`."""
    if not shape:
        return _sample_element(execution, name, base, prefix)
    values = [
        _sample_element(execution, f"{name}{list(index)}", base, prefix + index)
        for index in np.ndindex(shape)
    ]
    return stack_batch_values(values, shape)


def _select_element[T: ArrayLike](array: T, index: BatchIndex, event_dim: int = 0) -> T | Node:
    """Return element `index` of `array`, whose batch dimensions broadcast to the batch shape."""
    shape = np.shape(array)[: np.ndim(array) - event_dim]
    if not shape:
        return array
    graph = get_current_graph()
    return take(graph.lift_value(array), *map(graph.make_constant, _clip_index(index, shape)))


def _select_log_weight(log_probs: ArrayLike, index: BatchIndex) -> LogWeight:
    return to_log_weight(_select_element(log_probs, index))


def _clip_index(index: BatchIndex, shape: tuple[int, ...]) -> BatchIndex:
    """Return the index into `shape` that broadcasting maps `index` to."""
    return tuple(min(i, size - 1) for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))


def _sample_element(execution: Execution, name: str, wrapped: dist.Distribution, index: BatchIndex) -> object:
    distribution = normalization.unwrap_latent(name, wrapped)
    reinterpreted_shape = wrapped.event_shape[: wrapped.event_dim - distribution.event_dim]
    if reinterpreted_shape:
        return _sample_array(execution, name, distribution, index, reinterpreted_shape)
    if isinstance(distribution, Choice) and not has_finite_support(distribution):
        return _sample_piecewise(execution, name, distribution, index)
    if is_unmodified(distribution, dist.Delta):
        execution.add_log_factor(name, _select_log_weight(vars(distribution)["log_density"], index))
        return _select_element(distribution.v, index, distribution.event_dim)
    if is_enumerable(distribution):
        choice = convert_to_choice(name, distribution)
        element = select_batch_element(choice, _clip_index(index, choice.batch_shape))
        return sample_latent_site(Site(f"{name} (base)", element), execution)
    if is_unmodified(distribution, dist.Dirichlet) and distribution.event_shape[0] <= _MAX_DIRICHLET_SIZE:
        concentration = cast(Array, distribution.concentration)
        return _sample_dirichlet(execution, name, _select_element(concentration, index, 1))
    is_compound = normalization.is_compound(distribution)
    if is_compound and isinstance(distribution, normalization.MIXTURE_TYPES):
        return _sample_mixture(execution, name, distribution, index)
    if distribution.event_shape:
        raise ModelError(
            f"Site {name!r} cannot be integrated: {type(distribution).__name__} has values of shape "
            f"{distribution.event_shape}. Use single numbers or a Dirichlet of up to {_MAX_DIRICHLET_SIZE} "
            "parts, or sample it in a plain NumPyro function, pass it to the model as an argument, and use "
            "fit()."
        )
    if not is_compound:
        return _sample_variable(execution, name, distribution, index)
    if isinstance(distribution, normalization.GATED_TYPES):
        return _sample_gated_distribution(execution, name, distribution, index)
    if isinstance(distribution, normalization.CENSORED_TYPES):
        # Only observations are censored.
        return _sample_element(execution, name, distribution.base_dist, index)
    assert isinstance(distribution, dist.TransformedDistribution)
    value = cast(ArrayLike, _sample_element(execution, name, distribution.base_dist, index))
    for transform in normalization.flatten_transforms(distribution.transforms):
        value = _apply_transform(transform, value, index)
    return value


def _apply_transform(transform: transforms.Transform, value: ArrayLike, index: BatchIndex) -> ArrayLike:
    """Transform one element of a batch, in a form that can be inverted to find the result's density."""
    if type(transform) is transforms.AffineTransform:
        return _select_element(transform.loc, index) + _select_element(transform.scale, index) * value
    if type(transform) is transforms.SigmoidTransform:
        return jax.nn.sigmoid(value * 1.0)  # NumPyro's version clips, which has no inverse.
    return _select_element(transform(value), index)


def _choose_variable(execution: Execution, name: str, dtype: DTypeLike) -> Node | int:
    """Return the variable of a site or, for a count in sequential mode, one of its values.

    The last option of such a count is the variable itself, restricted to values of at least the option index.
    """
    context = execution.enumerator.context
    variables, key = execution.graph.get_state(_SiteVariables), (len(context.call_stack), name, dtype)
    if key not in variables:
        variables[key] = create_variable(name, dtype)
    variable = variables[key]
    if dtype is float:
        return variable
    replayed_point = execution.get_next_choice_point()
    if replayed_point:
        enumerated_count = len(replayed_point.options) - 1
    elif context.fallback.is_demoted(execution.enumerator.code, f"({name})"):
        enumerated_count = get_deepening(context).max_depth
    else:
        enumerated_count = 0
    value = choose_branch(name, enumerated_count + 1, execution)
    if value < enumerated_count:
        return value
    point = execution.get_visited_choice_points()[-1]
    point.axis, point.is_infinite_option = variable.id, enumerated_count > 0
    if enumerated_count:
        execution.add_log_factor(name, to_log_indicator(variable >= enumerated_count))
    return variable


def _sample_variable(
    execution: Execution, name: str, distribution: dist.Distribution, index: BatchIndex
) -> Node | int:
    """Add an integration variable, with the density of one element of `distribution`."""
    rule = _select_quadrature_rule(distribution)
    value = _choose_variable(execution, name, rule.dtype)
    if distribution.is_discrete:
        log_prob = _select_log_weight(compute_site_log_prob(name, distribution, value), index)
    else:
        log_prob = _select_log_weight(distribution.log_prob(value), index)
    if has_variables(value):
        bounds = [to_node(_select_element(bound, index)) for bound in _compute_prior_bounds(distribution)]
        variable = IntegrationVariable.from_node(value, IntegrationBounds(*bounds), rule)
        if normalization.requires_normalization_check(distribution):
            log_total = multiply_weights(integrate_factors([log_prob], (), [variable]))
            check = normalization.check_normalization(name, distribution, log_total)
            execution.add_log_factor(f"{name} (whose log_prob must integrate to 1)", check)
        elif not isinstance(distribution, dist.ImproperUniform):
            log_prob = mark_normalized_prior(log_prob, value)
        execution.latent_variables += (variable,)
    execution.add_log_factor(name, log_prob)
    return value


def _sample_gated_distribution(
    execution: Execution, name: str, distribution: ZeroInflatedProbs | dist.HurdleProbs, index: BatchIndex
) -> object:
    """Sample a zero-inflated or hurdle distribution: 0 if the gate is 1, and otherwise from `base_dist`."""
    fields, base = vars(distribution), distribution.base_dist
    has_logits = "gate_logits" in fields
    gate = dist.Bernoulli(logits=fields["gate_logits"]) if has_logits else dist.Bernoulli(fields["gate"])
    is_zero = choose_branch(f"the gate of {name}", 2, execution)
    execution.add_log_factor(name, _select_log_weight(compute_site_log_prob(name, gate, is_zero), index))
    if is_zero:
        return 0 if distribution.is_discrete else 0.0
    value = _sample_element(execution, name, base, index)
    if isinstance(distribution, dist.HurdleProbs) and distribution.is_discrete:
        log_prob_zero = to_node(_select_element(compute_site_log_prob(name, base, 0), index))
        log_scale = invert_weight(compute_log_weight(-jnp.expm1(log_prob_zero)))
        execution.add_log_factor(name, multiply_weights([to_log_indicator(value != 0), log_scale]))
    return value


def _sample_mixture(
    execution: Execution, name: str, mixture: dist.MixtureSameFamily | dist.MixtureGeneral, index: BatchIndex
) -> object:
    component = choose_branch(f"the component of {name}", mixture.mixture_size, execution)
    log_probs = get_finite_measure(convert_to_choice(name, mixture.mixing_distribution)).compute_log_probs()
    log_prob = take(to_node(_select_element(log_probs, index, 1)), execution.graph.make_constant(component))
    execution.add_log_factor(name, to_log_weight(log_prob))
    if isinstance(mixture, dist.MixtureSameFamily):
        return _sample_element(execution, name, mixture.component_distribution, (*index, component))
    return _sample_element(execution, name, mixture.component_distributions[component], index)


def _sample_dirichlet(execution: Execution, name: str, concentration: Array) -> Node:
    """Use the stick-breaking construction: each part is a Beta fraction of the remainder."""
    parts, remainder = [], 1.0
    for i in range(len(concentration) - 1):
        beta = dist.Beta(concentration[i], concentration[i + 1 :].sum())
        fraction = _sample_variable(execution, f"{name}[{i}]", beta, ())
        parts.append(remainder * fraction)
        remainder = remainder * (1 - fraction)
    return stack([*map(to_node, [*parts, remainder])])


def _sample_piecewise(execution: Execution, name: str, choice: Choice, index: BatchIndex) -> object:
    """Sample from another model's result, whose integration variables are added to `execution`."""
    measure = get_measure(choice)
    assert isinstance(measure, PiecewiseMeasure)
    group, row = measure.row_locations[index[len(index) - len(measure.batch_shape) :]].tolist()
    components = measure.component_groups[group]
    branch = choose_branch(f"the branch of {name}", len(components), execution)
    closed_component = components[branch].select_row(execution.graph.make_constant(row))
    inner_sites = closed_component.structure.sites
    names = iter(f"{name}: {inner_name}" if len(inner_sites) > 1 else name for inner_name, _ in inner_sites)
    component = closed_component.instantiate_component(
        lambda _, dtype: _choose_variable(execution, next(names), dtype)
    )
    execution.latent_variables += tuple(component.integration_variables)
    for log_factor in component.log_factors:
        execution.add_log_factor(name, log_factor)
    return component.value


def _select_quadrature_rule(distribution: dist.Distribution) -> QuadratureRule:
    if distribution.is_discrete:
        return SummationRule()
    bounds = [to_node(bound).data for bound in _get_support_bounds(distribution)]
    may_be_finite = [bound is None or bool(np.isfinite(bound).all()) for bound in bounds]
    may_be_singular = not isinstance(distribution, _BOUNDED_DENSITY_TYPES)
    is_low_singular, is_high_singular = (is_finite and may_be_singular for is_finite in may_be_finite)
    return LobattoRule(is_low_singular, is_high_singular)


def _compute_prior_bounds(distribution: dist.Distribution) -> tuple[ArrayLike, ...]:
    """Return the fields of `IntegrationBounds`, each of which broadcasts to the batch shape."""
    low, high = _get_support_bounds(distribution)
    center, scale = _estimate_center_and_scale(distribution)
    return low, high, jnp.clip(center, low, high) if hasattr(distribution, "base_dist") else center, scale


def _get_support_bounds(distribution: dist.Distribution) -> tuple[ArrayLike, ArrayLike]:
    support = distribution.support
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _estimate_center_and_scale(distribution: dist.Distribution) -> tuple[ArrayLike, ArrayLike]:
    """Return an approximate location and scale. They affect only run time, unless the density is flat."""
    if isinstance(distribution, dist.TransformedDistribution):
        center, scale = map(to_node, _estimate_center_and_scale(distribution.base_dist))
        transform = transforms.ComposeTransform(distribution.transforms)
        difference = jnp.subtract(transform(center + scale * _DIFFERENCE_STEP), transform(center))
        return transform(center), abs(difference) / _DIFFERENCE_STEP
    base = getattr(distribution, "base_dist", None)
    if base is not None and not distribution.is_discrete:
        return _estimate_center_and_scale(base)
    has_location = hasattr(distribution, "loc") or isinstance(distribution, _BOUNDED_DENSITY_TYPES)
    if has_location and "scale" in vars(distribution):
        return getattr(distribution, "loc", 0.0), vars(distribution)["scale"]
    with suppress(NotImplementedError):
        return distribution.mean, distribution.variance**0.5
    return np.nan, np.nan
