"""Cache keys of nested calls.

Two keys are equal if the function, the arguments and their reachable state are equal at the time of the
call. So a list that was mutated between calls changes the key, and a lambda that each execution recreates
does not. An object that existed before the outermost call is traversed once, while no state has changed.

Vectorized values are keyed by their data, regardless of their axis names, and so are the results of other
models. Only the weights of a `Choice` are rounded.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType

import jax
import numpy as np

from ..distributions.choice import (
    Choice,
    get_arguments,
    get_field_name,
    get_finite_measure,
    is_plain_choice,
    is_truncated,
)
from ..distributions.columnar import ColumnarValues
from ..distributions.equality import Fingerprinter, IdentityKey, compute_equality_key
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.labels import LabelTable, VectorizedLabel, split_label
from ..distributions.values import ATOMIC_TYPES
from ..ir.axes import ROW_LEVEL, Axes, Axis
from ..ir.graph import compute_content_key
from ..ir.node import Node
from ..ir.ops import ERROR_MASKED
from ..ir.rewrites import exceeds_float_range
from ..sum_product.log_weights import NUMBER_TYPES
from .environment import Environment
from .reachability import find_objects
from .snapshots import Snapshot
from .value_snapshots import FrameSnapshot, IteratorSnapshot

_MAX_IMMUTABLE_KEYS = 2**16
_MAX_UNCACHED_LENGTH = 8
_LOG_WEIGHT_RESOLUTION = 2.0**-40


@dataclass(slots=True)
class CallKey:
    """The cache key of one call, and the axes and state that were found while building the key."""

    canonical_key: Hashable
    """Equal for calls that differ at most in the names of their `axes`."""
    axes: Axes = ()
    """The axes that the call varies along, in the order in which `canonical_key` numbers them."""
    has_complete_axes: bool = True
    """False if an opaque object or a latent variable may hide further axes."""
    computed_nodes: Sequence[Node] = ()
    """The untraced nodes in the arguments that vary, except for the values of one site."""
    changed_snapshots: Sequence[Snapshot] = ()
    """The snapshots of the environment whose targets differ from their initial state."""
    new_state_roots: Sequence[object] = ()
    """The roots from which `Environment.find_snapshots` finds the state that the model has created."""


class CacheKeyBuilder(Fingerprinter):
    """Builds the keys of one outermost call. Subkeys are wrapped in frozensets, which cache their hashes."""

    def __init__(self, environment: Environment) -> None:
        super().__init__()
        self._environment = environment
        self._initial_objects = environment.search.initial_objects
        self._initial_keys: dict[int, Hashable] = {}
        self._immutable_keys: dict[int, tuple[Hashable, object]] = {}
        """By id, the key of a value, and the value itself so that its id is not reused."""
        self._summary = environment.summary
        """What the code may do, on which `_immutable_keys` depend."""
        self._tracks_identity = self._summary.may_test_identity
        self._start_key([])

    def _start_key(self, changed_snapshots: list[Snapshot]) -> None:
        self._mutable_value_count = 0
        """The number of keyed values that are not immutable. While it is 0, the fields below are empty."""
        self.ancestor_ids = []
        self._changed_snapshots = changed_snapshots
        self._new_objects: list[object] = []
        """The functions and objects that the model has created. They may refer to each other."""
        self._new_object_indices: dict[int, int] = {}
        self._has_new_state = False
        self._axis_indices: dict[Axis, int] = {}
        self._has_complete_axes = True
        self._computed_nodes: list[Node] = []
        self._container_indices: dict[int, int] = {}
        """For code that uses `is`, the order in which new containers were first visited."""

    def build_call_key(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> CallKey:
        changed_snapshots: list[Snapshot] = []
        current_snapshots: list[Snapshot] = []
        for snapshot in self._environment.mutable_snapshots:
            current = snapshot.refresh_state()
            if current is not snapshot:
                changed_snapshots.append(snapshot)
                current_snapshots.append(current)
        if self._mutable_value_count or changed_snapshots or self._changed_snapshots:
            self._start_key(changed_snapshots)
        if self._summary is not self._environment.search.summary:
            self._summary = self._environment.search.summary
            self._tracks_identity = self._summary.may_test_identity
            self._immutable_keys.clear()
        function_key = id(function) if id(function) in self._initial_objects else self.compute_key(function)
        kwargs_key = (*kwargs, self.compute_items_key(kwargs.values())) if kwargs else None
        key = function_key, self.compute_items_key(args), kwargs_key
        if not (self._mutable_value_count or changed_snapshots):
            return CallKey(key)
        if changed_snapshots or self._new_objects:
            key = key, self._compute_state_key(current_snapshots)
        roots: list[object] = []
        if self._has_new_state:
            references = [item for current in current_snapshots for item in current.get_references()]
            roots = [function, *args, *kwargs.values(), *references]
        axes = tuple(self._axis_indices)
        return CallKey(key, axes, self._has_complete_axes, self._computed_nodes, changed_snapshots, roots)

    def get_changed_state(self) -> object:
        """Return the name of a variable, or else a container, that had changed at the latest call."""
        return next((snapshot.variable_name or snapshot.target for snapshot in self._changed_snapshots), None)

    def _compute_state_key(self, current_snapshots: Sequence[Snapshot]) -> Hashable:
        parts: list[Hashable] = [*map(id, self._changed_snapshots)]
        parts += map(self._compute_snapshot_key, current_snapshots)
        for value in self._new_objects:  # The loop appends the new objects that it finds.
            snapshots, references = self._environment.search.get_contents(value)
            parts.append((self.compute_items_key(references), *map(self._compute_snapshot_key, snapshots)))
        return tuple(parts)

    def _compute_snapshot_key(self, snapshot: Snapshot) -> Hashable:
        if isinstance(snapshot, FrameSnapshot):
            return compute_equality_key(snapshot.saved), self.compute_items_key([*snapshot.get_references()])
        if isinstance(snapshot, IteratorSnapshot):
            return IdentityKey(snapshot)
        return self.compute_key(snapshot.saved)

    def compute_key(self, value: object) -> Hashable:
        value_type = type(value)
        if value_type in ATOMIC_TYPES:
            return value if value_type is str else (value_type, value)
        if type(value) is tuple and len(value) <= _MAX_UNCACHED_LENGTH and not self._tracks_identity:
            types = tuple(map(type, value))
            if ATOMIC_TYPES.issuperset(types):
                return types, value
        value_id = id(value)
        if value_id in self._immutable_keys and not self._tracks_identity:
            return self._immutable_keys[value_id][0]
        is_initial = value_id in self._initial_objects and not self._changed_snapshots
        if is_initial and value_id in self._initial_keys:
            self._mutable_value_count += 1
            return self._initial_keys[value_id]
        if type(value) is tuple and not self._tracks_identity:
            key = self._compute_tuple_key(value)
        else:
            self._mutable_value_count += 1
            if type(value) is Node:
                return self._compute_node_key(value.handle.get_node() if value.handle else value)
            if type(value) is VectorizedLabel:
                return VectorizedLabel, *map(self.compute_key, split_label(value))
            if type(value) is LabelTable:
                return LabelTable, self.compute_key(value.values)
            key = frozenset(
                [self.compute_container_key(value) if type(value) is dict else super().compute_key(value)]
            )
        if is_initial:
            self._initial_keys[value_id] = key
        return key

    def _compute_tuple_key(self, value: tuple[object, ...]) -> Hashable:
        mutable_value_count = self._mutable_value_count
        key = frozenset([(tuple, self.compute_items_key(value), None)])
        if self._mutable_value_count == mutable_value_count:
            self._remember_key(value, key)
        return key

    def _remember_key(self, value: object, key: Hashable) -> None:
        if len(self._immutable_keys) > _MAX_IMMUTABLE_KEYS:
            self._immutable_keys.clear()
        self._immutable_keys[id(value)] = key, value

    def _compute_node_key(self, node: Node) -> Hashable:
        is_constant = not node.axes and node.op is not ERROR_MASKED
        if is_constant and node.data is not None and not exceeds_float_range(node):
            return Node, node.aval, compute_content_key(node.data)
        if node.variables or not node.axes:
            self._has_complete_axes &= not node.variables
            return frozenset([(Node, node.id)])
        self._record_computed_node(node)
        indices = self._axis_indices
        axes = [
            axis if axis.level == ROW_LEVEL else indices.setdefault(axis, len(indices)) for axis in node.axes
        ]
        return node.canonical_node.id, node.aval, node.op is ERROR_MASKED, *axes

    def _record_computed_node(self, value: object) -> None:
        if type(value) is Node and len(value.axes) > (0 if value.op else 1) and not value.is_traced:
            self._computed_nodes.append(value)

    def compute_container_key(self, value: object) -> Hashable:
        is_initial, is_tuple = id(value) in self._initial_objects, type(value) is tuple
        if not is_tuple and (self._changed_snapshots or not is_initial):
            self._has_new_state = True
        if not self._tracks_identity or (is_tuple and not is_initial):
            return super().compute_container_key(value)
        indices = self._container_indices
        identity = id(value) if is_initial else indices.setdefault(id(value), len(indices))
        return identity, super().compute_container_key(value)

    def compute_reference_key(self, value: object) -> Hashable:
        if id(value) in self._initial_objects:
            return id(value)
        if isinstance(value, (jax.Array, IdentityKey)):
            return value if type(value) is IdentityKey else IdentityKey(value)
        if is_plain_choice(value) and not self._tracks_identity:
            choice_key = self._compute_choice_key(value)
            if choice_key:
                return choice_key
        if id(value) not in self._new_object_indices:
            self._new_object_indices[id(value)], self._has_new_state = len(self._new_objects), True
            self._new_objects.append(value)
        identity = _compute_identity_key(value)
        self._has_complete_axes &= type(identity) is not IdentityKey
        return self._new_object_indices[id(value)], identity

    def _compute_choice_key(self, choice: Choice) -> Hashable:
        """Return a key by value, or None if the weights vary or the values of probability 0 may matter."""
        arguments = get_arguments(choice)
        if arguments:
            values, weights, logits = arguments
            numbers = _get_constant_array(logits if weights is None else weights)
            if numbers is None:
                return None
            weights_key = _compute_weights_key(numbers if weights is None else np.log(numbers))
            return Choice, self.compute_key(values), weights is None, weights_key
        measure = get_finite_measure(choice)
        for log_weight in measure.log_weights if type(measure.log_weights) is list else [measure.log_weights]:
            self._record_computed_node(log_weight)
        is_pruned = bool(measure.compute_full_support)
        if measure.rows or measure.support.is_traced or is_truncated(choice) or measure.error_estimate:
            return None
        if is_pruned and self._environment.may_use_lapses:
            return None
        log_weights, log_scale, log_normalizer = map(
            _get_constant_array, (measure.log_weights, measure.log_scale, measure.log_normalizer)
        )
        if log_weights is None or log_scale is None or log_normalizer is None or measure.batch_shape:
            return None
        entries = [
            (ColumnarValues, entry.template, entry.columns) if type(entry) is ColumnarValues else entry
            for entry in measure.support.entries
        ]
        support_key = self.compute_items_key(entries), self.compute_key(get_field_name(choice)), is_pruned
        weights_key = _compute_weights_key(np.append(log_weights + log_scale, log_normalizer))
        key = FiniteMeasure, support_key, weights_key
        # A measure returns copies of its containers, so only other objects can change.
        if not find_objects(entries):
            self._remember_key(choice, frozenset([key]))
        return key


def _get_constant_array(numbers: object) -> np.ndarray | None:
    if type(numbers) is Node:
        return None if numbers.axes else numbers.data
    if type(numbers) is list or type(numbers) is tuple:
        return np.array(numbers, float) if all(isinstance(item, NUMBER_TYPES) for item in numbers) else None
    return np.asarray(numbers) if isinstance(numbers, (np.ndarray, float)) else None


def _compute_weights_key(log_weights: np.ndarray) -> Hashable:
    """Return a key of the rounded `log_weights`. Different rounding only causes a cache miss."""
    return compute_content_key(np.rint(np.asarray(log_weights, float) / _LOG_WEIGHT_RESOLUTION) + 0.0)


def _compute_identity_key(value: object) -> Hashable:
    """Return the part of a model-created object's key that does not depend on its contents."""
    if type(value) is FunctionType:
        return value.__code__, id(value.__globals__)
    if type(value) in (MethodType, partial) or (isinstance(value, Choice) and get_arguments(value)):
        return type(value)
    return IdentityKey(value)
