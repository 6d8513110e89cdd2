"""The states of an iteration: pytrees of arrays and `Choice`s, whose shapes and supports may differ."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError, abbreviate_value
from ..distributions.choice import Choice, get_finite_measure, wrap_measure
from ..distributions.deduplication import deduplicate_entries
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.measure import raise_missing_support
from ..ir.ops import Array
from .convergence import get_array_module


def _is_choice(value: object) -> bool:
    return isinstance(value, Choice)


def _map_states[T](function: Callable[..., object], *states: T) -> T:
    return jax.tree.map(function, *states, is_leaf=_is_choice)


def copy_state[T](state: T) -> T:
    return _map_states(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, state)


def align_states[T](old: T, new: T) -> tuple[T, T]:
    """Return equivalent states with the same supports, shapes and dtypes."""
    structure, new_structure = (jax.tree.structure(state, _is_choice) for state in (old, new))
    if structure != new_structure:
        raise ModelError(f"step must keep the state's structure {structure}, but returned {new_structure}.")
    pairs = _map_states(_align_leaves, old, new)
    return _map_states(lambda _, pair: pair[0], old, pairs), _map_states(lambda _, pair: pair[1], old, pairs)


def _align_leaves(old: object, new: object) -> tuple[object, object]:
    if isinstance(old, Choice) and isinstance(new, Choice):
        old_measure, new_measure = align_states(*_align_supports(old, new))
        return wrap_measure(old_measure), wrap_measure(new_measure)
    xp = get_array_module(old, new)
    try:
        dtype = jnp.result_type(old, new)
        return tuple(xp.broadcast_arrays(xp.asarray(old, dtype), xp.asarray(new, dtype)))
    except (TypeError, ValueError) as error:
        raise ModelError(
            "Each leaf of the state must remain a Choice, or numbers of one shape, but step mapped "
            f"{abbreviate_value(old)} to {abbreviate_value(new)}."
        ) from error


def _align_supports(old: Choice, new: Choice) -> list[FiniteMeasure]:
    """Return dense measures on the union of both supports, which starts with the values of `old`."""
    first, second = get_finite_measure(old), get_finite_measure(new)
    if first.support.is_traced or second.support.is_traced:
        raise TypeError("The weights of a Choice in the state may be traced, but its values may not.")
    support, indices = first.support, np.tile(np.arange(first.support.size), 2)
    if support != second.support:
        support, merged_indices = deduplicate_entries([*first.support.entries, *second.support.entries])
        indices = np.arange(support.size) if merged_indices is None else merged_indices
    has_other_options = any(
        measure.compute_full_support
        or measure.support_indices is not None
        or measure.support.size < support.size
        for measure in (first, second)
    )
    rows = second.rows and replace(second.rows, support_indices=None, inverse_indices=None)
    measures = []
    for choice, own_indices in zip((old, new), np.split(indices, [first.support.size]), strict=True):
        measure, logits, columns = get_finite_measure(choice), choice.logits, np.full(support.size, -1)
        columns[own_indices], xp = np.arange(len(own_indices)), get_array_module(logits)
        padded_logits = xp.concatenate([xp.asarray(logits), np.full((*choice.batch_shape, 1), -np.inf)], -1)
        aligned_measure = FiniteMeasure(
            support,
            padded_logits[..., columns],
            log_normalizer=measure.log_normalizer,
            rows=rows,
            compute_full_support=raise_missing_support if has_other_options else None,
            error_estimate=second.error_estimate or first.error_estimate,
        )
        measures.append(aligned_measure)
    return measures


def get_layout(state: object) -> list[object]:
    """Return all that `align_states` may change about an aligned `state`."""
    choices = filter(_is_choice, jax.tree.leaves(state, _is_choice))
    flags = [bool(get_finite_measure(choice).compute_full_support) for choice in choices]
    return [*flags, *[(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]]


def extract_monitored_values(state: object) -> Array:
    """Return the numbers and the probabilities of an aligned `state` as one vector of floats."""
    xp = get_array_module(*jax.tree.leaves(state))
    leaves = jax.tree.leaves(state, _is_choice)
    arrays = [_compute_positive_probs(leaf) if isinstance(leaf, Choice) else leaf for leaf in leaves]
    return 1.0 * xp.concatenate([array.ravel() for array in arrays])


def _compute_positive_probs(choice: Choice) -> Array:
    """Return the probabilities, compressed where they would underflow so that their growth is visible."""
    xp = get_array_module(*jax.tree.leaves(choice))
    log_probs = xp.asarray(get_finite_measure(choice).log_weights)
    threshold = float(np.log(np.finfo(log_probs.dtype).tiny)) / 2
    return xp.exp(xp.maximum(log_probs, threshold)) * (threshold / xp.minimum(log_probs, threshold))
