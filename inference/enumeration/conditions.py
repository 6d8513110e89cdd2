"""`require`, the hard condition of a model."""

from collections.abc import Collection, Iterator

import numpy as np
from numpyro.distributions import Distribution

from ..diagnostics.errors import ModelError
from ..distributions.values import ARRAY_TYPES, is_varying, iterate_leaves
from ..ir.variables import check_equality_test
from ..sum_product.log_weights import NUMBER_TYPES, to_log_indicator
from .context import find_current_context


def require(condition: object) -> None:
    """Give the current execution of a model probability 0 unless `condition` holds.

    Args:
        condition: A truth value, or an array whose elements must all be true.

    >>> import numpyro
    >>> from gricean.inference import Choice, infer
    >>> @infer
    ... def even_face():
    ...     face = numpyro.sample("face", Choice([1, 2, 3, 4]))
    ...     require(face % 2 == 0)
    ...     return face
    >>> print(even_face().prob(2))
    0.5
    """
    context = find_current_context()
    if not (context and context.call_stack):
        raise ModelError(
            "require() was called outside a model. Put @infer on the function that calls it, and call it "
            "directly, not within jit, vmap, JAX's control flow or a @tabulate function."
        )
    enumerator = context.call_stack[-1]
    execution = enumerator.execution
    if enumerator.hidden_site_check:
        enumerator.hidden_site_check.observe_site("require")
    if isinstance(condition, (np.bool_, np.ndarray)) and not condition.ndim:
        condition = bool(condition)
    if type(condition) is bool:
        return execution.add_condition(condition)
    if hasattr(condition, "to_numpy"):
        condition = np.asarray(condition, bool)
    if isinstance(condition, ARRAY_TYPES):
        check_equality_test(condition)
        execution.add_log_factor("require", to_log_indicator(condition))
        if execution.graph.error_mask_message:
            execution.add_error_masks("require", condition)
    elif condition is None:
        raise ModelError("require() needs true or false, not None. Is a `return` missing?")
    elif isinstance(condition, Distribution):
        raise ModelError("require() needs true or false, not a distribution. Sample it with numpyro.sample.")
    elif callable(condition):
        raise ModelError("require() needs true or false, not a function. Is a call missing?")
    elif _is_collection_of_conditions(condition):
        raise ModelError(
            f"require() needs true or false, not a {type(condition).__name__} of them. Write "
            "require(all(...)) or require(any(...)), or compare its length with 0."
        )
    else:
        execution.add_condition(bool(condition))


def _is_collection_of_conditions(value: object) -> bool:
    """Return whether `value` holds only truth values. Other collections are tested for emptiness."""
    if isinstance(value, str) or not isinstance(value, Collection):
        return isinstance(value, Iterator)
    leaves = [leaf for _, leaf in iterate_leaves(value if isinstance(value, dict) else list(value))]
    if not leaves or not all(isinstance(leaf, (*NUMBER_TYPES, *ARRAY_TYPES)) for leaf in leaves):
        return False
    if any(is_varying(leaf) or np.asarray(leaf).dtype == bool for leaf in leaves):
        return True
    minima = {np.asarray(leaf).min() for leaf in leaves}
    return isinstance(value, (list, tuple)) and len(leaves) > 1 and minima in ({0}, {0, 1})
