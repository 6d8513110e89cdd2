"""Validates the arguments of the constructors of `Choice`, and converts them to a measure."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from functools import reduce
from itertools import islice
from types import NoneType
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..compiler.evaluation import ErrorPolicy
from ..diagnostics.errors import (
    SAMPLING_ADVICE,
    LimitError,
    ModelError,
    abbreviate_value,
    limits,
    make_limit_error,
    suggest_literal_eval,
)
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate, pad_index_lists
from ..ir.node import Node
from ..ir.ops import Array, Backend, Op
from ..sum_product.log_weights import (
    LOG_ZERO,
    PLAIN_NUMBER_TYPES,
    LogWeight,
    compute_log_weight,
    multiply_weights,
    normalize_log_weights,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from ..sum_product.reductions import sum_equal_entries
from .alignment import has_row_numbers, is_default_index
from .columnar import ColumnarValues, make_entry
from .columns import factorize_cells, is_pandas, is_scalar
from .deduplication import deduplicate_entries, merge_weighted_entries
from .domain import Domain
from .equality import compute_fingerprint
from .expectations import ResultChunk, evaluate_on_support, has_no_nodes, stack_chunk
from .finite_measure import FiniteMeasure
from .label_supports import VaryingLabelSupport, index_label_lists, make_label_entry
from .labels import LabelTable, VectorizedLabel, concretize_label, split_label
from .rounding import compute_argmax_mask
from .support import Support
from .table import LogWeights, RowMetadata, stack_log_weights
from .values import ARRAY_TYPES, check_no_tracer_text, is_flat_value, is_varying, split_varying_leaves

if TYPE_CHECKING:
    import pandas as pd

type FrozenSequence = tuple[object, ...] | range | Array
type WeightsName = Literal["weights", "logits"]

_LISTED_TYPES = frozenset([tuple, range, Domain])
_MAX_CACHED_MEASURES = 256
_NONE_ADVICE = 'NumPyro reads obs=None as "not observed", so use a label such as "silence".'


class ChoiceArguments(NamedTuple):
    values: FrozenSequence
    weights: FrozenSequence | None
    logits: FrozenSequence | None


class _LabelListCache(dict[LabelTable, tuple[Support, np.ndarray] | None]):
    """Per-graph cache of `index_label_lists`."""


def freeze_arguments(values: object, weights: object, logits: object) -> ChoiceArguments:
    """Return the arguments of `Choice` as copies that the caller cannot mutate."""
    # This runs at each site of each execution, and `tuple.__new__` is faster than the constructor.
    frozen_items = tuple(values) if type(values) is list else _freeze_sequence("values", values)
    if weights is None and logits is None:
        return tuple.__new__(ChoiceArguments, (frozen_items, None, None))
    if weights is not None and logits is not None:
        raise ModelError("Choice was given both weights and logits. Give one of them.")
    name, numbers = ("logits", logits) if weights is None else ("weights", weights)
    if type(numbers) is list and numbers and type(numbers[0]) in PLAIN_NUMBER_TYPES:
        numbers = tuple(numbers)
    else:
        numbers = _freeze_sequence(name, _align_weights(name, numbers, frozen_items, original_values=values))
    fields = (frozen_items, None, numbers) if weights is None else (frozen_items, numbers, None)
    return tuple.__new__(ChoiceArguments, fields)


def _freeze_sequence(name: str, items: object) -> FrozenSequence:
    if type(items) is list or type(items) is tuple:
        return tuple(items)
    if type(items) is range or (type(items) is Domain and name == "values"):
        return items
    if isinstance(items, Mapping):
        raise ModelError(
            f"Choice was given a dict as its {name}. For its keys, write Choice(list(d)); "
            "for its keys with weights, Choice(list(d), list(d.values()))."
        )
    if to_numpy := getattr(items, "to_numpy", None):
        items = to_numpy()
    if isinstance(items, (str, bytes)) or not isinstance(items, Iterable) or getattr(items, "ndim", 1) == 0:
        raise ModelError(
            f"The {name} of a Choice must be a list or an array, not {abbreviate_value(items)}. "
            + (suggest_literal_eval(items) or "Put it in brackets.")
        )
    if isinstance(items, np.ndarray):
        return items.copy() if items.dtype.kind in "biuf" else tuple(items.tolist())
    if isinstance(items, jax.Array):
        return items
    # An iterator has no length, and may exhaust the memory well before `limits.paths`.
    max_count = limits.paths if isinstance(items, Sized) else limits.paths // 10
    frozen_items = tuple(islice(items, max_count + 1))
    if len(frozen_items) > max_count:
        raise LimitError(
            f"Choice was given more than {max_count:,} {name} by {abbreviate_value(items)}. Choose each part "
            f"of a value at a site of its own. {SAMPLING_ADVICE} To proceed regardless, pass a list."
        )
    return frozen_items


def _align_weights(name: str, weights: object, values: FrozenSequence, original_values: object) -> object:
    """Return pandas or xarray `weights` in the order of `values`, if their labels are those values."""
    if type(weights) is list or type(weights) is tuple:
        if weights and is_pandas(weights[0]):
            return [np.asarray(_align_weights(name, row, values, original_values)) for row in weights]
        return weights
    index = _get_last_index(weights)
    if index is None or is_varying(values) or len(index) != len(values):
        return weights
    if is_pandas(original_values) and index.equals(original_values.index):
        return weights
    labels = (index.get_level_values(0) if index.nlevels == 1 else index).tolist()
    listed_values = np.asarray(values).tolist() if isinstance(values, ARRAY_TYPES) else values
    value_labels = [split_varying_leaves(value)[0] for value in listed_values]
    order = [*map(Support(labels).find_index, value_labels)]
    is_vector, series_name = getattr(weights, "ndim", 1) == 1, getattr(weights, "name", None)
    # Unnamed integer labels may be row numbers, except in the result of `value_counts`.
    may_number_rows = is_vector and has_row_numbers(index) and series_name not in ("count", "proportion")
    # The labels 0, 1, 2, ... are values too, unless they are the default index of a table.
    is_unlabelled = is_default_index(index) and may_number_rows == is_vector
    if sorted(order) != [*range(len(order))]:
        is_positional = may_number_rows or is_default_index(index) or max(order) < 0 or labels == value_labels
    elif may_number_rows or is_unlabelled:
        is_from_table = hasattr(index, "step") and (not is_vector or series_name is not None)
        is_positional = (is_unlabelled and is_from_table) or order == sorted(order)
    else:
        return np.asarray(weights)[..., order]
    if not is_positional or (is_pandas(original_values) and is_vector):
        raise ModelError(
            f"Choice was given the values {abbreviate_value(value_labels)}, but {name} labelled "
            f"{abbreviate_value(labels)}. If those number a table's rows, write {name}.to_numpy(). "
            f"To pair them by label, {name}.reindex(values)."
        )
    return weights


def _get_last_index(data: object) -> pd.Index | None:
    """Return the labels of the last dimension of pandas or xarray data."""
    if is_pandas(data):
        return data.axes[-1]
    dims = getattr(data, "dims", ()) if hasattr(data, "to_numpy") else ()
    return getattr(data, "indexes", {}).get(dims[-1]) if dims else None


def has_listed_values(arguments: ChoiceArguments) -> bool:
    """Return whether the values are a Python sequence, with one weight for each."""
    values, weights, logits = arguments
    if type(values) not in _LISTED_TYPES:
        return False
    numbers = logits if weights is None else weights
    if type(numbers) is tuple and numbers:
        return type(numbers[0]) in PLAIN_NUMBER_TYPES or np.ndim(cast(ArrayLike, numbers[0])) == 0
    return numbers is None or np.ndim(cast(ArrayLike, numbers)) == 1


def make_measure(arguments: ChoiceArguments) -> FiniteMeasure:
    values, log_weights = arguments.values, _validate_arguments(arguments)
    is_array = isinstance(values, ARRAY_TYPES)
    entries = [ColumnarValues.from_columns(None, {(): values})] if is_array else [*map(make_entry, values)]
    measure = FiniteMeasure.from_log_weights(*merge_weighted_entries(entries, log_weights))
    if type(values) is Domain and not measure.support.columnar_entries:
        measure.support.vectorized_entries = [make_label_entry(tuple(measure.support.entries))]
    if arguments.weights is None and arguments.logits is None:
        measure.log_normalizer = 0.0
        return measure
    graph, log_total = get_current_graph(), measure.log_normalizer
    may_raise = graph.is_eager and not graph.get_state(ErrorPolicy).defer_errors
    if may_raise and np.any(getattr(log_total, "data", log_total) == LOG_ZERO):
        raise ModelError("Every weight of a Choice is 0. At least one value must be possible.")
    return measure


def make_label_list_measure(label: VectorizedLabel, weights: object, logits: object) -> FiniteMeasure:
    """Return the measure of `Choice(label, ...)`, where each value of `label` is a list."""
    graph, (table, index) = get_current_graph(), split_label(label)
    cache = graph.get_state(_LabelListCache)
    if table not in cache:
        cache[table] = index_label_lists(table, deduplicate_entries)
    union, table_indices = cache[table] or concretize_label(label)
    indices, is_uniform = table_indices[index.get_concrete_value()], weights is None and logits is None
    if (indices < 0).any():
        if not is_uniform:
            concretize_label(label)
        # A shorter list is padded with its first value, at weight 0.
        logits = to_log_indicator(graph.make_constant(indices >= 0, index.axes))
        indices = np.where(indices < 0, indices[..., :1], indices)
    measure = make_measure(freeze_arguments(np.arange(indices.shape[-1]), weights, logits))
    measure.support = VaryingLabelSupport(union, graph.make_constant(indices, index.axes))
    measure.log_normalizer = 0.0 if is_uniform else measure.log_normalizer
    return measure


class _MeasureCache(dict[Hashable, FiniteMeasure]):
    """The measures that one graph has built from lists of plain values and weights."""


def make_cached_measure(arguments: ChoiceArguments) -> FiniteMeasure:
    """Return `make_measure(arguments)`. A model tends to score values under equal lists in each execution."""
    if not all(items is None or type(items) is range or is_flat_value(items) for items in arguments):
        return make_measure(arguments)
    cache, key = get_current_graph().get_state(_MeasureCache), compute_fingerprint(tuple(arguments))
    if key not in cache:
        if len(cache) >= _MAX_CACHED_MEASURES:
            cache.clear()
        cache[key] = make_measure(arguments)
    return cache[key]


def compute_listed_log_weights(arguments: ChoiceArguments) -> tuple[list[LogWeight], LogWeight]:
    """Return the log weight of each listed value, without merging equal ones, and their log scale."""
    log_weights = _validate_arguments(arguments)
    if arguments.weights is None and arguments.logits is None and isinstance(log_weights, list):
        return log_weights, -math.log(len(log_weights))
    if isinstance(log_weights, list):
        return normalize_log_weights(log_weights)[:2]
    measure = FiniteMeasure.from_log_weights(Support([]), log_weights)
    return [*map(measure.get_log_weight, range(len(arguments.values)))], measure.log_scale


def _validate_arguments(arguments: ChoiceArguments) -> LogWeights:
    """Return the log weights of `arguments`: a list if the values are listed and the weights are scalars."""
    values, weights, logits = arguments
    name, numbers = ("logits", logits) if weights is None else ("weights", weights)
    count, is_listed = len(values), type(values) in _LISTED_TYPES
    if count == 0:
        raise ModelError("Choice was given no values. To reject such an execution, use require() first.")
    if is_listed and count > limits.paths:
        advice = "An array is enumerated in parallel; use np.arange."
        raise make_limit_error("paths", f"A Choice lists {count:,} values", advice)
    if type(values) is tuple or type(values) is Domain:
        if NoneType in map(type, values):
            raise ModelError(f"Choice was given None as a value. {_NONE_ADVICE}")
        if not get_current_graph().is_eager:
            check_no_tracer_text(values)
    if numbers is None:
        zeros: list[LogWeight] = [0.0]
        return zeros * count if is_listed else np.zeros(count)
    log_weights = _convert_to_log_weights(name, numbers)
    length = len(log_weights) if isinstance(log_weights, list) else log_weights.shape[-1]
    if length != count:
        raise ModelError(f"Choice was given {count} values but {length} {name}. Give one for each value.")
    _check_weights(name, numbers, log_weights)
    if isinstance(log_weights, list):
        return log_weights if is_listed else stack_log_weights(log_weights)
    if is_listed and log_weights.ndim == 1 and not is_varying(log_weights):
        return log_weights.get_concrete_value().tolist()
    return log_weights


def _convert_to_log_weights(name: WeightsName, numbers: FrozenSequence | None) -> list[LogWeight] | Node:
    convert = to_log_weight if name == "logits" else compute_log_weight
    try:
        if type(numbers) is tuple:
            if PLAIN_NUMBER_TYPES.issuperset(map(type, numbers)) or all(map(is_scalar, numbers)):
                return [*map(convert, numbers)]
            if any(map(is_varying, jax.tree.leaves(numbers))):
                numbers = jnp.array(numbers)
        return to_node(convert(numbers))
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"A Choice's {name} must be numbers, one for each value, not {abbreviate_value(numbers)}."
        ) from error


def _check_weights(name: WeightsName, numbers: FrozenSequence, log_weights: list[LogWeight] | Node) -> None:
    """Validate concrete weights. Varying weights are validated at the site, where rejections are known."""
    if isinstance(log_weights, list):
        if has_no_nodes(log_weights) and sum(log_weights) < math.inf:
            return
        floats = [(index, item) for index, item in enumerate(log_weights) if isinstance(item, float)]
        invalid_indices = [[index] for index, log_weight in floats if not log_weight < math.inf]
    elif is_varying(log_weights):
        return
    else:
        invalid_indices = np.argwhere(~(log_weights.get_concrete_value() < math.inf)).tolist()
    if invalid_indices:
        number = float(reduce(lambda items, index: items[index], invalid_indices[0], cast(Array, numbers)))
        rule = "finite or -inf" if name == "logits" else "finite, and not negative or NaN"
        hint = " For numbers on the log scale, use logits=." if name == "weights" and number < 0 else ""
        text = "NaN" if math.isnan(number) else number
        raise ModelError(
            f"Choice was given {name}{invalid_indices[0]} = {text}, but {name} must be {rule}.{hint}"
        )


def make_ragged_measure(options: Sequence[Sequence[object]], logits: object) -> FiniteMeasure:
    """Return the batch in which each row has its own `options`, some of which may be equal."""
    codes, values = factorize_cells(split_varying_leaves(value)[0] for row in options for value in row)
    support, inverse_indices = deduplicate_entries(values)
    flat_indices = iter((codes if inverse_indices is None else inverse_indices[codes]).tolist())
    rows = [list(islice(flat_indices, len(row))) for row in options]
    if isinstance(logits, list) and len({*map(np.shape, logits)}) > 1:
        raise ModelError("The rows of logits differ in length. Pad them at the end, with any numbers.")
    indices, log_weights = pad_index_lists(rows), to_node(logits)
    if any(value is None for value in values):
        raise ModelError(f"A row has None among its options. {_NONE_ADVICE}")
    if not all(rows) or log_weights.shape != indices.shape:
        shapes = f"{indices.shape}, not {log_weights.shape}"
        raise ModelError(f"Each row needs at least one option, and logits the shape {shapes}.")
    if any(len(set(row)) < len(row) for row in rows):
        # A value that a row lists twice has both weights in its first column.
        is_equal = (indices[:, :, None] == indices[:, None, :]) & (indices >= 0)[:, None, :]
        log_weights = sum_equal_entries(log_weights, is_equal)
        indices = np.where(is_equal.argmax(-1) == np.arange(indices.shape[1]), indices, -1)
    log_weights = to_node(multiply_weights([log_weights, to_log_indicator(indices >= 0)]))
    return FiniteMeasure.from_log_weights(support, log_weights, RowMetadata(indices))


def make_argmax_measure(values: Iterable[object], utility: object) -> FiniteMeasure:
    """Return the uniform distribution over the `values` of greatest `utility`."""
    arguments = freeze_arguments(values, None, None if callable(utility) else utility)
    if callable(utility):
        uniform_measure = make_measure(arguments)
        log_weights = _select_best_results(evaluate_on_support(utility, uniform_measure), uniform_measure)
        measure = FiniteMeasure.from_log_weights(uniform_measure.support, log_weights)
    else:
        utilities = stack_chunk(_convert_to_log_weights("logits", arguments.logits))
        measure = make_measure(arguments._replace(logits=_make_argmax_indicator(utilities)))
    if measure.support.is_traced or measure.support.size < len(arguments.values):
        # A value that is listed twice counts once.
        log_probs = measure.compute_merged_log_probs()
        log_weights = jnp.where(log_probs > LOG_ZERO, 0.0, log_probs)
        measure = FiniteMeasure.from_log_weights(measure.support, log_weights)
    log_total = measure.log_normalizer
    if type(log_total) is Node and not is_varying(log_total):
        log_total = log_total.get_concrete_value()
    if type(log_total) is not Node and np.isnan(np.asarray(log_total)).any():
        raise ModelError("Choice.best() was given a utility of NaN, so no value is the best.")
    measure.log_normalizer = to_node(np.zeros(measure.batch_shape)) if measure.batch_shape else 0.0
    return measure


def _select_best_results(chunks: list[ResultChunk], uniform_measure: FiniteMeasure) -> LogWeights:
    utilities = None if uniform_measure.support.columnar_entries else chunks[0]
    if isinstance(utilities, list) and has_no_nodes(utilities) and math.isfinite(sum(utilities)):
        return np.where(compute_argmax_mask(np, np.array(utilities)), 0.0, LOG_ZERO).tolist()
    arrays = [*map(stack_chunk, chunks)]
    if any(array.ndim > 1 for array in arrays):
        raise ModelError("Choice.best() needs a utility that returns one number for each value.")
    return _make_argmax_indicator(concatenate(arrays))


def _make_argmax_indicator(utilities: Node) -> Node:
    if utilities.variables:
        # Integration finds breakpoints only in comparisons.
        return to_node(to_log_indicator((utilities[..., None] >= utilities[..., None, :]).all(-1)))
    return get_current_graph().apply_op(Op(_evaluate_argmax_indicator), [utilities], utilities.aval)


def _evaluate_argmax_indicator(backend: Backend, utilities: Array) -> Array:
    xp = backend.xp
    log_weights = xp.where(compute_argmax_mask(xp, backend.stop_gradient(utilities)), 0.0, LOG_ZERO)
    return xp.where(xp.isnan(utilities), np.nan, log_weights)
