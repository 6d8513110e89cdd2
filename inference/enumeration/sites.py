"""Latent sites within an execution: each finite site becomes a choice point, whose option is its value."""

import math
from types import NoneType

import numpy as np
from numpyro.distributions import Distribution, Independent

from ..diagnostics.errors import ModelError, limits, make_limit_error
from ..distributions.arguments import has_listed_values
from ..distributions.choice import Choice, get_arguments, get_finite_measure, refine_choice
from ..distributions.domain import Domain
from ..distributions.equality import compute_structural_key
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.introspection import find_captured_nodes
from ..distributions.labels import LabelTable, request_concrete_values
from ..distributions.scalars import SCALAR_TYPES
from ..distributions.sites import convert_to_choice, is_enumerable, select_batch_element, stack_batch_values
from ..distributions.values import copy_value, get_children
from ..ir.axes import Axis, get_axis_sizes
from ..ir.indexing import take
from ..ir.node import Node
from ..ir.ops import ERROR_MASKED
from ..sum_product.elimination import make_delta_factor
from ..sum_product.log_weights import LOG_ZERO, multiply_weights
from .choice_points import (
    ChoicePoint,
    EnumerationMode,
    Option,
    ParallelOption,
    list_options,
    make_replay_error,
)
from .execution import Execution, ExecutionRejected, Site

_MAX_UNIQUE_FRACTION = 0.75
_FLOAT_TYPE = frozenset([float])


def sample_latent_site(site: Site, execution: Execution) -> object:
    """Return the value of `site` in `execution`, and add its prior to the weight."""
    points, depth, distribution = execution.enumerator.choice_points, execution.depth, site.distribution
    if depth < len(points) and points[depth].name == site.name:
        point = points[depth]
        if execution.log_weight != point.prefix_log_weight:
            _check_prefix_weight(point, execution)
    else:
        if isinstance(distribution, Choice):
            distribution = site.distribution = refine_choice(distribution)
        for handler in execution.enumerator.policy.site_handlers:
            if handler.supports_distribution(distribution):
                return handler.sample_site(site, execution)
        if not is_enumerable(distribution):
            return _delegate_site(site, execution)
        base = distribution
        if isinstance(distribution, Independent) and distribution.event_shape:
            base = distribution.base_dist
        choice, shape = convert_to_choice(site.name, base), base.batch_shape
        if shape:
            return _sample_batch(site, choice, shape, execution)
        point = _push_choice_point(site.name, choice, execution)
    execution.depth += 1
    value, log_weight = point.options[point.option_index]
    is_observed = execution.observers.on_factor or execution.graph.error_mask_message
    if point.has_constant_weights and site.scale is None and not is_observed:
        execution.log_weight += float(log_weight + point.log_scale)
    else:
        value = _add_option_weight(point, site, execution)
        if point.domain:
            return _make_domain_label(point.domain, distribution, value, execution)
    if point.measure is None:
        value = point.find_listed_value(distribution, value)
    if type(value) in SCALAR_TYPES:
        return value
    value = copy_value(value) if point.measure else value
    environment = execution.enumerator.context.state.environment
    if environment.writes and (point.measure or get_children(value)):
        execution.value_snapshots += environment.find_snapshots([value])
    return value


def _make_domain_label(
    first_domain: Domain[object], distribution: Distribution, index: object, execution: Execution
) -> object:
    """Return the value at `index` of this execution's own domain, whose items may be new objects."""
    arguments = get_arguments(distribution) if isinstance(distribution, Choice) else None
    domain = arguments.values if arguments else None
    if type(domain) is not Domain:
        request_concrete_values([index])
    if id(domain) not in execution.enumerator.context.state.environment.search.initial_objects:
        is_replayed = domain is first_domain or compute_structural_key(domain) == compute_structural_key(
            first_domain
        )
        if not is_replayed or next(find_captured_nodes(domain), None) is not None:
            request_concrete_values([index])
    return LabelTable(domain).decode_index(index)


def _sample_batch(site: Site, choice: Choice, shape: tuple[int, ...], execution: Execution) -> object:
    elements = (
        Site(f"{site.name}{list(index)}", select_batch_element(choice, index), site.scale)
        for index in np.ndindex(shape)
    )
    return stack_batch_values([sample_latent_site(element, execution) for element in elements], shape)


def _choose_unweighted_option(name: str, options: range | np.ndarray, execution: Execution) -> object:
    """Return one of `options`, each with weight 1. The parentheses mark the site as the engine's own."""
    site = Site(f"({name})", Choice(options))
    value = sample_latent_site(site, execution)
    execution.add_log_factor(site.name, math.log(len(options)))
    return value


def choose_branch(name: str, count: int, execution: Execution) -> int:
    """Return an index below `count`, each with weight 1."""
    index = _choose_unweighted_option(name, range(count), execution)
    assert isinstance(index, int)
    return index


def _delegate_site(site: Site, execution: Execution) -> object:
    for handler in execution.enumerator.context.extensions.load_site_handlers():
        if handler.supports_distribution(site.distribution):
            return handler.sample_site(site, execution)
    raise ModelError(
        f"Site {site.name!r} cannot be enumerated, and no site handler supports "
        f"{type(site.distribution).__name__}. Use a distribution with finite support."
    )


def _check_prefix_weight(point: ChoicePoint, execution: Execution) -> None:
    """Raise for a replay that reaches `point` with another `log_weight`, unless factors may explain that."""
    if not execution.invalid_factors and len(execution.log_factors) == point.prefix_factor_count:
        raise make_replay_error(f"had another weight at site {point.name!r}")


def _add_option_weight(point: ChoicePoint, site: Site, execution: Execution) -> object:
    """Add the prior of the current option as a log factor, and return the option's value."""
    if execution.graph.error_mask_message and type(site.distribution) is Choice:
        arguments = get_arguments(site.distribution)
        execution.add_error_masks(site.name, arguments and arguments.values)
    value, log_weight = point.options[point.option_index]
    if type(value) is ParallelOption:
        value, log_weight = _vectorize_option(point, value, execution)
    execution.add_log_factor(site.name, multiply_weights([log_weight, point.log_scale]), site.scale)
    return value


def _vectorize_option(point: ChoicePoint, option: ParallelOption, execution: Execution) -> Option:
    assert point.measure is not None
    new_axis = execution.graph.create_axis(point.name, option.values.size)
    axis = point.axis = point.axis if type(point.axis) is Axis else new_axis
    execution.axes += (axis,)
    if point.vectorized_option is None:
        values = option.values.vectorize_values(axis)
        point.vectorized_option = values, point.measure.get_log_weights_along(axis, option.start_index)
    return point.vectorized_option


def _push_choice_point(name: str, choice: Choice, execution: Execution) -> ChoicePoint:
    enumerator = execution.enumerator
    context, policy = enumerator.context, enumerator.policy
    points = enumerator.choice_points
    depth_limit = min(limits.sites, limits.choices, policy.max_depth or math.inf)
    if execution.depth < len(points) or execution.depth >= depth_limit:
        _check_depth(name, execution)
    mode = context.fallback.get_mode(enumerator.code, name)
    arguments = get_arguments(choice)
    if mode is not EnumerationMode.PARALLEL and (arguments is None or not has_listed_values(arguments)):
        context.execution_counter.check_limit(get_finite_measure(choice).support.size, name)
    allows_labels = not (mode or policy.minimum_mode) and context.allows_labels
    domain, source = None, choice
    if allows_labels and arguments and type(arguments.values) is Domain and _can_vectorize(arguments.values):
        domain = arguments.values
        source = Choice(np.arange(len(domain)), arguments.weights, logits=arguments.logits)
    values, log_weights, log_scale, measure = list_options(
        source, max(mode, policy.minimum_mode), allows_labels
    )
    options = [*zip(values, log_weights, strict=True)]
    is_constant = type(log_scale) is float and _FLOAT_TYPE.issuperset(map(type, log_weights))
    is_constant = is_constant and math.isfinite(sum(log_weights) + log_scale)
    if execution.prunes and not is_constant:
        # Each would cost an execution up to this site, and most options of a maximizing agent are impossible.
        options = [option for option in options if type(option[1]) is Node or option[1] != LOG_ZERO]
    if len(options) < len(values) or (measure and _may_lack_values(measure, execution)):
        enumerator.has_pruned = True
    if not options:
        execution.reject_execution(name)
        raise ExecutionRejected
    prefix = len(enumerator.results), execution.log_weight, len(execution.log_factors)
    point = ChoicePoint(name, choice, options, log_scale, measure, mode, *prefix, domain=domain)
    point.has_constant_weights = is_constant and ParallelOption not in map(type, values)
    if mode is EnumerationMode.PYTHON_SCALARS and point.has_array_values:
        context.fallback.prepare_python_scalars()
    if policy.select_option:
        point.option_index = policy.select_option(point, execution)
    point.branch_count = (points[-1].branch_count if points else 0) + (len(point.options) > 1)
    points.append(point)
    for notify in execution.observers.on_choice_point:
        notify(point, execution)
    return point


def _may_lack_values(measure: FiniteMeasure, execution: Execution) -> bool:
    """Without pruning, only truncation and sampling lose values, so that a lapse cannot find them."""
    if measure.compute_full_support is None:
        return False
    estimate = measure.error_estimate
    is_partial = estimate is not None and bool(estimate.approximation or estimate.min_log_prob is not None)
    return execution.prunes or is_partial or execution.enumerator.context.errors.has_truncated


def _can_vectorize(domain: Domain[object]) -> bool:
    return len(domain) > 1 and NoneType not in map(type, domain)


def _check_depth(name: str, execution: Execution) -> None:
    """Truncate the execution or raise if it may not add the choice point `name`."""
    expected_point, max_depth = execution.get_next_choice_point(), execution.enumerator.policy.max_depth
    if expected_point:
        raise make_replay_error(f"reached site {name!r} instead of {expected_point.name!r}")
    branch_count = execution.enumerator.choice_points[-1].branch_count if execution.depth else 0
    has_too_many_branches = branch_count >= limits.choices
    has_too_many_sites = execution.depth >= limits.sites
    if max_depth:
        is_truncated = execution.depth >= max_depth and not has_too_many_branches
    else:
        is_truncated = has_too_many_branches and not has_too_many_sites
    if is_truncated:
        execution.truncated_site_name = name
        raise ExecutionRejected
    if has_too_many_branches or has_too_many_sites:
        raise make_limit_error(
            "sites" if has_too_many_sites else "choices",
            f"One execution keeps making choices, the latest at site {name!r}",
            "Exact inference needs every execution to end: give the loop or recursion a maximum length.",
        )


def introduce_auxiliary_variable(node: Node, execution: Execution) -> Node:
    """Return `node` as a new site that a delta factor determines, so that its sites can be eliminated.

    A running total or state then has one axis over its unique values. If that saves little, return `node`.
    """
    graph = execution.graph
    own_axes = [axis for axis in node.axes if axis in execution.axes]
    # Within `expectation`, an axis is open that the execution does not keep.
    if graph.level != execution.enumerator.level + len(execution.axes) or not own_axes:
        return node
    is_small_integer = node.dtype.kind == "i" and node.element_count <= graph.tuning.max_auxiliary_elements
    is_affordable = node.data is not None or is_small_integer
    if node.is_traced or node.shape or node.op is ERROR_MASKED or not is_affordable:
        return node
    values, inverse_indices = np.unique(node.get_concrete_value(), return_inverse=True)
    if len(values) > _MAX_UNIQUE_FRACTION * math.prod(get_axis_sizes(own_axes)):
        return node
    index = graph.lift_value(
        _choose_unweighted_option(f"total {execution.depth}", np.arange(len(values)), execution)
    )
    graph.compressed_axes.update(index.axes)
    expected_index = graph.make_constant(inverse_indices.reshape(get_axis_sizes(node.axes)), node.axes)
    execution.add_log_factor("total", make_delta_factor(expected_index, index))
    return take(graph.make_constant(values, aval=node.aval.update(shape=values.shape)), index)
