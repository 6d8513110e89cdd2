"""Verifies, by class or numerically, that a latent site's `log_prob` is its sampler's normalized density."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.discrete import ZeroInflatedProbs

from .._compat import get_mask
from ..diagnostics.errors import ModelError
from ..ir.graph import get_current_graph
from ..ir.node import Node
from ..ir.ops import Backend, Op
from ..sum_product.log_weights import LogWeight, to_log_weight, to_node
from ..sum_product.reductions import sum_last_dimension
from .choice import Choice
from .overrides import find_defining_class, find_overrides, is_library_class
from .validation import is_always_true

WRAPPER_TYPES = (dist.ExpandedDistribution, dist.MaskedDistribution, dist.Independent)
MIXTURE_TYPES = (dist.MixtureSameFamily, dist.MixtureGeneral)
GATED_TYPES = (ZeroInflatedProbs, dist.HurdleProbs)
CENSORED_TYPES = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)


def unwrap_latent(name: str, distribution: Distribution) -> Distribution:
    """Return `distribution` without wrappers. Raise an error if its sampler and `log_prob` disagree."""
    while isinstance(distribution, WRAPPER_TYPES) and not find_overrides(type(distribution)):
        if isinstance(distribution, dist.MaskedDistribution) and not is_always_true(get_mask(distribution)):
            raise ModelError(
                f"Latent site {name!r} cannot be masked: its sampler ignores the mask and its log_prob does "
                "not. Sample it outside the mask. For a flat prior, use a uniform distribution."
            )
        distribution = distribution.base_dist
    for part in _iterate_nested_distributions(distribution):
        if _overrides_only_sampler(type(part)):
            raise ModelError(
                f"{type(part).__name__} at latent site {name!r} overrides sample but inherits log_prob, "
                "which is what exact inference reads. Override log_prob too, or sample from the base class "
                "and transform the value in the model."
            )
    return distribution


def _iterate_nested_distributions(distribution: Distribution) -> Iterator[Distribution]:
    """Yield `distribution` and the distributions that it wraps."""
    yield distribution
    base = vars(distribution).get("base_dist")
    if isinstance(base, Distribution):
        yield from _iterate_nested_distributions(base)


def _overrides_only_sampler(cls: type) -> bool:
    if "sample" not in find_overrides(cls):
        return False
    density_class, sampler_class = (find_defining_class(cls, name) for name in ("log_prob", "sample"))
    defines_sampler = find_defining_class(density_class, "sample") is not Distribution
    return defines_sampler and cls.__mro__.index(sampler_class) < cls.__mro__.index(density_class)


def is_compound(distribution: Distribution) -> bool:
    """Return whether a latent site must be decomposed as its sampler is, since it may have no density."""
    if not find_overrides(type(distribution)) <= {"support", "cdf", "icdf"}:
        return False
    if isinstance(distribution, GATED_TYPES):
        base = distribution.base_dist
        return not (base.is_discrete and is_normalized(base) and contains_zero(base))
    if isinstance(distribution, dist.TransformedDistribution):
        return not _has_transformed_density(distribution)
    return isinstance(distribution, (*MIXTURE_TYPES, *CENSORED_TYPES))


def contains_zero(distribution: Distribution) -> bool:
    """Return whether 0 is known to be in the support of every element of `distribution`."""
    return distribution.support is not None and is_always_true(distribution.support(0))


def _has_transformed_density(distribution: dist.TransformedDistribution) -> bool:
    """Return whether the change of variables in `log_prob` holds on the whole support."""
    library_class = next(filter(is_library_class, type(distribution).__mro__))
    if library_class not in (dist.TransformedDistribution, dist.FoldedDistribution):
        return True
    if not is_normalized(distribution.base_dist):
        return False
    support = distribution.base_dist.support
    if library_class is dist.FoldedDistribution:
        return support is constraints.real and len(distribution.transforms) == 1
    steps = flatten_transforms(distribution.transforms)
    for transform in steps:
        is_bijection = is_library_class(type(transform)) and type(transform) is not transforms.AbsTransform
        if not is_bijection or transform.domain is not support:
            return False
        support = transform.codomain
    # An affine map of the base keeps the integration range centered on the mass.
    return any(type(transform) is not transforms.AffineTransform for transform in steps)


def flatten_transforms(steps: Sequence[transforms.Transform]) -> list[transforms.Transform]:
    """Return `steps` with each `ComposeTransform` replaced by its parts."""
    flat_steps = []
    for step in steps:
        flat_steps += flatten_transforms(step.parts) if type(step) is transforms.ComposeTransform else [step]
    return flat_steps


def is_normalized(distribution: Distribution) -> bool:
    """Return whether `log_prob` is known to sum or integrate to 1 between the bounds of the support."""
    excluded_types = (dist.ImproperUniform, dist.MaskedDistribution, dist.Delta, Choice)
    return not any(
        find_overrides(type(part)) or isinstance(part, excluded_types) or is_compound(part)
        for part in _iterate_nested_distributions(distribution)
    )


def requires_normalization_check(distribution: Distribution) -> bool:
    """Return whether a latent site may have mass that its `log_prob` and `support` do not account for."""
    if isinstance(distribution, dist.ImproperUniform):
        return "log_prob" in find_overrides(type(distribution))
    return not is_normalized(distribution)


def check_normalization(name: str, distribution: Distribution, log_total: LogWeight) -> LogWeight:
    """Return a log factor of 0 where `log_total` is 0 within the tolerance, and of NaN elsewhere.

    The factor is an error only on executions that are not rejected. If every element is NaN, raise now.
    """
    graph, log_total = get_current_graph(), to_node(log_total)
    tolerance = max(graph.options.tolerance, 1000 * float(jnp.finfo(graph.float_dtype).eps))
    if not log_total.is_traced and (abs(log_total.get_concrete_value()) > tolerance).all():
        raise ModelError(
            f"The log_prob of {type(distribution).__name__} at latent site {name!r} has a total probability "
            f"of {np.exp(log_total.get_concrete_value().flat[0]):.6g} over its support, not 1. Write a point "
            "mass as a Delta in a mixture, declare the whole support, and move unnormalized weights to "
            "numpyro.factor."
        )
    op = Op(_mask_unnormalized_total, (tolerance,), is_pointwise=True)
    return to_log_weight(graph.apply_op(op, [log_total], log_total.aval))


def mask_unnormalized_rows(name: str, distribution: Distribution, log_probs: Node) -> Node:
    """Apply `check_normalization` along the last dimension of `log_probs`, if `distribution` requires it."""
    if not requires_normalization_check(distribution):
        return log_probs
    log_factor = check_normalization(name, distribution, sum_last_dimension(log_probs))
    return to_node(log_probs + to_node(log_factor)[..., None])


def _mask_unnormalized_total(backend: Backend, log_total: np.ndarray, tolerance: float) -> np.ndarray:
    return backend.xp.where(abs(backend.stop_gradient(log_total)) <= tolerance, 0.0, np.nan)
