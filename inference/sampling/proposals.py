"""The distribution from which the option of a finite site is drawn."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from types import NoneType
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from ..distributions.arguments import ChoiceArguments, FrozenSequence, compute_listed_log_weights
from ..distributions.expectations import has_no_nodes
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.table import stack_log_weights
from ..ir.axes import Axes
from ..ir.node import Node
from ..sum_product.log_weights import PLAIN_NUMBER_TYPES, LogWeight, multiply_weights, to_node
from .particles import OptionTable, check_axes


class Proposal(NamedTuple):
    table: OptionTable
    log_priors: Node | np.ndarray | None = None
    """The site's log probabilities, if they are traced or invalid, so that `table` is uniform instead."""


_MEASURE_PROPOSALS: WeakKeyDictionary[FiniteMeasure, Proposal] = WeakKeyDictionary()


def create_list_proposal(arguments: ChoiceArguments, axes: Axes) -> Proposal:
    values, weights, logits = arguments
    numbers = logits if weights is None else weights
    is_plain = numbers is None or (
        type(numbers) is tuple and PLAIN_NUMBER_TYPES.issuperset(map(type, numbers))
    )
    if is_plain and (type(values) is range or NoneType not in map(type, values)):
        return _create_plain_proposal(len(values), cast(Hashable, weights), cast(Hashable, logits))
    return _create_listed_proposal(*compute_listed_log_weights(arguments), axes)


def create_measure_proposal(measure: FiniteMeasure, axes: Axes) -> Proposal:
    proposal = _MEASURE_PROPOSALS.get(measure)
    if proposal is None:
        if isinstance(measure.log_weights, list):
            proposal = _create_listed_proposal(measure.log_weights, measure.log_scale, axes)
        else:
            proposal = _create_node_proposal(measure.compute_log_probs(), axes)
        if proposal.log_priors is None and type(proposal.table.log_probs) is list:
            _MEASURE_PROPOSALS[measure] = proposal
    return proposal


@lru_cache(maxsize=256)
def _create_plain_proposal(
    option_count: int, weights: FrozenSequence | None, logits: FrozenSequence | None
) -> Proposal:
    arguments = ChoiceArguments(range(option_count), weights, logits)
    return _create_listed_proposal(*compute_listed_log_weights(arguments), ())


def _create_listed_proposal(log_weights: Sequence[LogWeight], log_scale: LogWeight, axes: Axes) -> Proposal:
    if has_no_nodes(log_weights) and isinstance(log_scale, float):
        return _create_array_proposal(np.add(log_weights, log_scale))
    return _create_node_proposal(to_node(multiply_weights([stack_log_weights(log_weights), log_scale])), axes)


def _create_node_proposal(log_priors: Node, axes: Axes) -> Proposal:
    check_axes(log_priors, axes)
    if log_priors.is_traced:
        return _create_plain_proposal(len(log_priors), None, None)._replace(log_priors=log_priors)
    return _create_array_proposal(log_priors.get_concrete_value())


def _create_array_proposal(log_priors: np.ndarray) -> Proposal:
    is_valid = np.isfinite(log_priors.max(-1, keepdims=True))
    if is_valid.all():
        return Proposal(OptionTable.from_array(log_priors))
    return Proposal(
        OptionTable.from_array(np.where(is_valid, log_priors, -np.log(log_priors.shape[-1]))), log_priors
    )
