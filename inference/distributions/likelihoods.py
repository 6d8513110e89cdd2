"""Scores a value under a NumPyro distribution, with one rule for each class whose `log_prob` is inexact.

NumPyro clamps zero probabilities, and does not always check the support. Here an impossible value has a
log-probability of exactly −inf.
"""

import math
from collections.abc import Callable
from functools import lru_cache, singledispatch
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.discrete import ZeroInflatedProbs

from .._compat import get_mask, is_in_support
from ..diagnostics.errors import ModelError
from ..ir.node import Node, has_variables
from ..ir.ops import Array
from ..ir.rewrites import exceeds_float_range
from ..ir.variables import check_not_continuous
from ..sum_product.log_weights import (
    NUMBER_TYPES,
    LogWeight,
    compute_log_weight,
    multiply_weights,
    normalize_log_weights,
    raise_to_power,
    sum_weights,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from .alignment import align_column
from .choice import Choice, get_finite_measure, get_measure, refine_choice, wrap_measure
from .columns import convert_to_array
from .counts import Counts, compute_log_factorial
from .finite_measure import FiniteMeasure
from .labels import VectorizedLabel
from .normalization import WRAPPER_TYPES, contains_zero, flatten_transforms, mask_unnormalized_rows
from .overrides import find_defining_class, find_overrides, is_library_class
from .plain_likelihoods import compute_plain_log_prob
from .queries import compute_log_prob
from .rounding import compute_match_mask
from .support import make_integer_support
from .validation import get_unmasked_parameter
from .values import ATOMIC_TYPES

_MAX_CACHED_WEIGHTS = 64


def compute_log_likelihood(name: str, distribution: Distribution, value: object) -> LogWeight:
    """Score the observations at site `name`. One value may broadcast over all rows, but an array may not."""
    if (log_prob := compute_plain_log_prob(distribution, value)) is not None:
        return log_prob
    log_prob = _find_scoring_rule(type(distribution))(distribution, value, name)
    if isinstance(log_prob, Node) and log_prob.size > 1 and not isinstance(distribution, dist.Unit):
        base = unwrap_distribution(distribution)
        shape = getattr(convert_observations(base, value), "shape", ())
        measure = get_measure(base) if isinstance(base, Choice) else None
        value_ndim = measure.support.event_dim if isinstance(measure, FiniteMeasure) else 0
        batch_ndim = len(shape) - distribution.event_dim - value_ndim
        if batch_ndim > 0 and log_prob.size > math.prod(shape[:batch_ndim]):
            raise ModelError(
                f"The data at site {name!r} have shape {shape}, but the model predicts {distribution.shape()}"
                ", so each would count many times. Give one value for each row, as in obs=trials['said']."
            )
    return log_prob


def compute_site_log_prob(name: str, distribution: Distribution, value: object) -> LogWeight:
    return _find_scoring_rule(type(distribution))(distribution, value, name)


def tabulate_log_probs(name: str, distribution: Distribution, values: Array) -> Node:
    """Return the log-probability of each of `values`, along a dimension after the batch dimensions."""
    batch_shape = distribution.batch_shape
    values = values.reshape(len(values), *[1] * len(batch_shape), *distribution.event_shape)
    log_probs = to_node(compute_site_log_prob(name, distribution, values))
    return to_node(jnp.moveaxis(jnp.broadcast_to(log_probs, (len(values), *batch_shape)), 0, -1))


def unwrap_distribution(distribution: Distribution) -> Distribution:
    """Return `distribution` without the wrappers that plates, masks and `to_event` add."""
    while isinstance(distribution, WRAPPER_TYPES) and not find_overrides(type(distribution)):
        distribution = distribution.base_dist
    return distribution


def convert_observations(distribution: Distribution, value: object) -> object:
    """Return `value` as an array or an aligned column if it is a batch, and otherwise unchanged."""
    if type(value) in ATOMIC_TYPES or (type(value) is VectorizedLabel and type(distribution) is Choice):
        return value
    if not isinstance(distribution, Choice):
        return convert_to_numeric(value)
    measure = get_measure(distribution)
    if not isinstance(measure, FiniteMeasure):
        return convert_to_numeric(align_column(measure, value)) if measure.is_numeric else value
    if measure.support.is_batch(value) and value:
        return convert_to_array(value)
    return align_column(measure, value)


def convert_to_numeric(value: object) -> ArrayLike:
    to_numpy = getattr(value, "to_numpy", None)
    value = to_numpy() if to_numpy else value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.astype(float)
    return jnp.array(value) if isinstance(value, (list, tuple)) else cast(ArrayLike, value)


def create_category_choice(distribution: Distribution) -> Choice:
    """Return the `Choice` of an index, for a categorical distribution or one trial of a multinomial."""
    if isinstance(distribution, (dist.CategoricalLogits, dist.MultinomialLogits)):
        logits = vars(distribution)["logits"]
        return Choice(np.arange(jnp.shape(logits)[-1]), logits=logits)
    weights = get_unmasked_parameter(distribution, "probs")  # At a site, they need not sum to 1.
    data = _get_plain_vector(weights)
    if data is not None and (choice := create_plain_category_choice(*data.tolist())):
        return choice
    return Choice(np.arange(jnp.shape(weights)[-1]), weights)


def _get_plain_vector(weights: object) -> np.ndarray | None:
    """Return the data of `weights`, if that is a short vector that can substitute for it."""
    if type(weights) is Node:
        if weights.axes or weights.data is None or exceeds_float_range(weights):
            return None
        weights = weights.data
    if type(weights) is np.ndarray and weights.ndim == 1 and weights.size <= _MAX_CACHED_WEIGHTS:
        return weights
    return None


def convert_plain_bernoulli(distribution: Distribution) -> Choice | None:
    """Return the `Choice` of a Bernoulli distribution whose probability is a valid plain number."""
    prob = distribution.probs if type(distribution) is dist.BernoulliProbs else None
    return (
        create_plain_category_choice(1 - float(prob), float(prob)) if isinstance(prob, NUMBER_TYPES) else None
    )


@lru_cache(maxsize=1024)
def create_plain_category_choice(*weights: float) -> Choice | None:
    """Return the `Choice` of an index without using a graph, or None if the `weights` are invalid."""
    log_probs, _, log_total = normalize_log_weights([*map(compute_log_weight, weights)])
    if not math.isfinite(log_total):
        return None
    return wrap_measure(FiniteMeasure(make_integer_support(0, len(weights) - 1), log_probs, 0.0, log_total))


@lru_cache(maxsize=1024)
def _find_scoring_rule(cls: type) -> Callable[..., LogWeight]:
    return _score_user_class if find_overrides(cls) else _score_value.dispatch(cls)


@singledispatch
def _score_value(distribution: Distribution, value: object, name: str) -> LogWeight:
    return _score_within_support(distribution, _validate_observation(distribution, value, name))


def _validate_observation(distribution: Distribution, value: object, name: str) -> ArrayLike:
    """Return `value` as numbers. Raise an error if it is continuous, and `distribution` has point masses."""
    numbers = convert_to_numeric(value)
    if has_variables(numbers) and (isinstance(distribution, dist.Delta) or _is_discrete(distribution)):
        check_not_continuous([numbers], f"observed at site {name!r}, which has only exact values")
    return numbers


def _score_within_support(distribution: Distribution, value: ArrayLike) -> LogWeight:
    log_indicator = to_log_indicator(is_in_support(distribution, value))
    return multiply_weights([log_indicator, to_log_weight(distribution.log_prob(value))])


def _score_user_class(distribution: Distribution, value: object, name: str) -> LogWeight:
    """Score `value` under a class with overrides, which invalidate the rule of its library base class."""
    cls, observations = type(distribution), cast(ArrayLike, convert_observations(distribution, value))
    if has_variables(observations) and _is_discrete(distribution):
        check_not_continuous([observations], f"observed from {cls.__name__}, which has only exact values")
    support_class = find_defining_class(cls, "support")
    inherits_support = is_library_class(support_class) and support_class is not Distribution
    if inherits_support and "log_prob" in find_overrides(cls):
        # The new density may extend past the base class's support, as an outlier model's does.
        return to_log_weight(distribution.log_prob(observations))
    return _score_within_support(distribution, observations)


@_score_value.register
def _score_factor(factor: dist.Unit, value: object, name: str) -> LogWeight:
    return to_log_weight(factor.log_factor)


@_score_value.register
def _score_choice(choice: Choice, value: object, name: str) -> LogWeight:
    choice = refine_choice(choice)
    return compute_log_prob(get_measure(choice), convert_observations(choice, value))


@_score_value.register
def _score_counts(counts: Counts, value: object, name: str) -> LogWeight:
    return to_log_weight(counts.log_prob(value))


@_score_value.register
def _score_masked_distribution(masked: dist.MaskedDistribution, value: object, name: str) -> LogWeight:
    log_prob = compute_site_log_prob(name, masked.base_dist, value)
    return to_log_weight(jnp.where(get_mask(masked), log_prob, 0.0))


@_score_value.register
def _score_reshaped_distribution(
    wrapper: dist.ExpandedDistribution | dist.Independent, value: object, name: str
) -> LogWeight:
    log_probs = to_node(compute_site_log_prob(name, wrapper.base_dist, value))
    shape = (wrapper if isinstance(wrapper, dist.ExpandedDistribution) else wrapper.base_dist).batch_shape
    log_probs = jnp.broadcast_to(log_probs, np.broadcast_shapes(log_probs.shape, shape))
    reinterpreted_dims = range(len(wrapper.batch_shape) - len(shape), 0)
    return to_log_weight(log_probs.sum(tuple(reinterpreted_dims)))


@_score_value.register
def _score_delta(delta: dist.Delta, value: object, name: str) -> LogWeight:
    numbers = _validate_observation(delta, value, name)
    check_not_continuous([delta.v], f"observed exactly at site {name!r}")
    return _score_within_support(delta, numbers)


@_score_value.register
def _score_categorical(
    categorical: dist.CategoricalProbs | dist.CategoricalLogits, value: object, name: str
) -> LogWeight:
    return compute_log_prob(get_measure(create_category_choice(categorical)), convert_to_numeric(value))


@_score_value.register
def _score_multinomial(
    multinomial: dist.MultinomialProbs | dist.MultinomialLogits, value: object, name: str
) -> LogWeight:
    counts = _validate_observation(multinomial, value, name)
    return to_log_weight(create_category_choice(multinomial).counts(multinomial.total_count).log_prob(counts))


@_score_value.register
def _score_binomial(
    binomial: dist.BernoulliProbs | dist.BernoulliLogits | dist.BinomialProbs | dist.BinomialLogits,
    value: object,
    name: str,
) -> LogWeight:
    choice = convert_plain_bernoulli(binomial)
    if choice and isinstance(value, NUMBER_TYPES) and value in (0, 1):
        return get_finite_measure(choice).get_log_weight(int(value))
    successes, trials = _validate_observation(binomial, value, name), getattr(binomial, "total_count", 1)
    if isinstance(binomial, (dist.BernoulliLogits, dist.BinomialLogits)):
        logits = to_log_weight(binomial.logits)
        log_success = to_log_weight(-sum_weights([0.0, to_log_weight(-logits)]))
        log_failure = to_log_weight(-sum_weights([0.0, logits]))
    else:
        prob = cast(Array, binomial.probs)
        log_success, log_failure = compute_log_weight(prob), compute_log_weight(1 - prob)
        if isinstance(log_success, float) and not 0 <= prob <= 1:
            log_success = log_failure = np.nan
    xp = jnp if isinstance(successes, jax.Array) or isinstance(trials, jax.Array) else np
    trials, successes = xp.asarray(trials, float), xp.asarray(successes, float)
    is_valid = (successes >= 0) & ~(successes > trials) & (successes == xp.floor(successes))
    failures = trials - successes
    log_factors = [to_log_indicator(is_valid)]
    log_factors += raise_to_power(log_success, successes), raise_to_power(log_failure, failures)
    if hasattr(binomial, "total_count"):
        log_permutations = compute_log_factorial(trials) - compute_log_factorial(successes)
        log_factors.append(to_log_weight(log_permutations - compute_log_factorial(failures)))
    return multiply_weights(log_factors)


@_score_value.register
def _score_gated_distribution(
    gated: ZeroInflatedProbs | dist.HurdleProbs, value: object, name: str
) -> LogWeight:
    numbers = _validate_observation(gated, value, name)
    log_prob = _score_within_support(gated, numbers)
    if contains_zero(gated):
        return log_prob
    # NumPyro reports the base's support, and therefore rejects the zeros that the gate adds.
    is_added_zero = jnp.logical_and(numbers == 0, jnp.logical_not(is_in_support(gated, 0)))
    return to_log_weight(jnp.where(is_added_zero, compute_log_weight(gated.gate), log_prob))


@_score_value.register
def _score_mixture(
    mixture: dist.MixtureGeneral | dist.MixtureSameFamily, value: object, name: str
) -> LogWeight:
    """Score components separately if NumPyro would apply a Jacobian to a mass, or assume a shared support."""
    is_general = isinstance(mixture, dist.MixtureGeneral)
    components = mixture.component_distributions if is_general else [mixture.component_distribution]
    shares_support = all(component.support is components[0].support for component in components[1:])
    if shares_support and not any(_is_transformed_discrete(unwrap_distribution(part)) for part in components):
        return _score_within_support(mixture, _validate_observation(mixture, value, name))
    mixing, indices = mixture.mixing_distribution, np.arange(mixture.mixture_size)
    log_weights = mask_unnormalized_rows(name, mixing, tabulate_log_probs(name, mixing, indices))
    if is_general:
        log_probs = [compute_site_log_prob(name, component, value) for component in components]
    else:
        numbers = jnp.expand_dims(convert_to_numeric(value), -1)
        stacked_log_probs = to_node(compute_site_log_prob(name, components[0], numbers))
        log_probs = [to_log_weight(stacked_log_probs[..., index]) for index in indices.tolist()]
    columns = [to_log_weight(log_weights[..., index]) for index in indices.tolist()]
    return sum_weights([*map(multiply_weights, zip(columns, log_probs, strict=True))])


@_score_value.register
def _score_transformed_distribution(
    transformed: dist.TransformedDistribution, value: object, name: str
) -> LogWeight:
    """For a discrete base, sum the mass of the preimages. NumPyro would apply a Jacobian, as to a density."""
    numbers = _validate_observation(transformed, value, name)
    if not _is_transformed_discrete(transformed):
        return _score_within_support(transformed, numbers)
    check_not_continuous([numbers], f"observed at site {name!r}, which has only exact values")
    log_masses = []
    for preimage, is_valid in _find_preimages(flatten_transforms(transformed.transforms), numbers):
        # The inverse adds rounding error, so an integer is recognized by its image.
        image = transforms.ComposeTransform(transformed.transforms)(jnp.rint(preimage))
        is_integer = compute_match_mask(jnp.expand_dims(image, -1), numbers, is_merged=True)[..., 0]
        base_value = jnp.where(is_integer, jnp.rint(preimage), preimage)
        log_mass = compute_site_log_prob(name, transformed.base_dist, base_value)
        log_indicator = to_log_indicator(is_valid & (jnp.isfinite(preimage) | jnp.isnan(numbers)))
        log_masses.append(multiply_weights([log_mass, log_indicator]))
    return sum_weights(log_masses)


def _find_preimages(
    steps: list[transforms.Transform], value: ArrayLike
) -> list[tuple[ArrayLike, Array | bool]]:
    """Return each branch of the inverse of `steps` at `value`, with a mask of where that branch exists."""
    if not steps:
        return [(value, True)]
    preimages = []
    for image, is_valid in _find_preimages(steps[1:], value):
        if isinstance(steps[0], transforms.AbsTransform):
            preimages.append((image, is_valid & jnp.greater_equal(image, 0)))
            preimages.append((jnp.negative(image), is_valid & jnp.greater(image, 0)))
        else:
            preimages.append((steps[0].inv(image), is_valid))
    return preimages


def _is_discrete(distribution: Distribution) -> bool:
    support = distribution.support
    return support is not None and not constraints.is_dependent(support) and distribution.is_discrete


def _is_transformed_discrete(distribution: Distribution) -> bool:
    is_transformed = isinstance(distribution, dist.TransformedDistribution)
    return is_transformed and _is_discrete(distribution.base_dist) and not distribution.event_shape
