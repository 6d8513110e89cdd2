"""Splits an integrand into a step function of its variable and a smooth factor.

A log weight is represented as a step function plus a linear combination of smooth terms. The terms cancel in
a normalization, as a literal listener's prior density does in a speaker's choice among Boolean utterances.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ..ir.axes import get_axis_sizes
from ..ir.graph import get_current_graph
from ..ir.indexing import REARRANGING_FUNCTIONS, TAKE
from ..ir.node import Node
from ..ir.ops import ALIAS
from ..ir.primitives import COMPARISON_PRIMITIVES, LAYOUT_PRIMITIVES, get_primitive_name
from ..ir.variables import VALIDITY_CHECK, find_ancestors, find_continuous_ids
from ..sum_product import log_weights
from ..sum_product.log_sum_exp import compute_logsumexp
from .graph_queries import is_log_sum, solve_equation

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
_COPYING_PRIMITIVES = {*LAYOUT_PRIMITIVES, "convert_element_type", "concatenate", "stack"}


class _Term(NamedTuple):
    multiplicity: int
    """0 for a term that has cancelled."""
    factors: tuple[Node, ...]
    """A scalar that is continuous in the variable, followed by its scalar coefficients."""


type _Terms = dict[tuple[int, ...], _Term]
"""A sum of terms, keyed by the ids of their factors."""


class _SplitNode(NamedTuple):
    """A node as the sum of `steps`, which is piecewise constant in the variable, and `terms`."""

    steps: Node
    terms: _Terms


def factorize_integrand(log_weight: Node, variable: Node) -> tuple[Node, list[Node]] | None:
    """Return a step function and log factors that add up to `log_weight`.

    Return None unless all steps can be solved for, and the log factors depend on no other variable.
    """
    nodes = find_ancestors([log_weight], variable.variables)
    continuous_ids = find_continuous_ids(nodes, variable.variables)
    splits: dict[int, _SplitNode] = {}
    for node in nodes:
        if node.id in continuous_ids:
            inputs = [splits.get(source.id, _SplitNode(source, {})) for source in node.inputs]
            splits[node.id] = _split_node(node, inputs, variable)
    steps, terms = splits.get(log_weight.id, _SplitNode(log_weight, {}))
    factors = [factor for term in terms.values() for factor in term.factors]
    if any(factor.shape or factor.variables - variable.variables for factor in factors):
        return None
    if not _are_steps_solved(steps, variable):
        return None
    # A cancelled term remains as `0 * term`, which is NaN where the cancellation is invalid.
    products = [(count, prod(others, start=first)) for count, (first, *others) in terms.values()]
    log_factors = [product if count == 1 else count * product for count, product in products]
    return steps, [*map(log_weights.to_node, log_factors)]


def _split_node(node: Node, inputs: Sequence[_SplitNode], variable: Node) -> _SplitNode:
    graph = get_current_graph()
    terms = _combine_terms(node, inputs, variable) if node.op else None
    if node.op and terms is not None and all(_is_preserved(term, node) for term in terms.values()):
        step_inputs = [source.steps for source in inputs]
        return _SplitNode(
            graph.apply_op(node.op, step_inputs, node.aval, node.broadcast_axes, node.axes), terms
        )
    zeros = np.zeros(get_axis_sizes(node.axes) + node.shape, node.dtype)
    return _SplitNode(graph.make_constant(zeros, node.axes, node.aval), {(node.id,): _Term(1, (node,))})


def _is_preserved(term: _Term, node: Node) -> bool:
    """Return whether `term` is constant along all dimensions that `node` may reduce, index or rename."""
    is_renamed = node.op is ALIAS and node.axes != node.inputs[0].axes
    kept_axes = set() if is_renamed else set(node.axes)
    return all(not factor.shape and kept_axes.issuperset(factor.axes) for factor in term.factors)


def _combine_terms(node: Node, inputs: Sequence[_SplitNode], variable: Node) -> _Terms | None:
    """Return the terms of `node`, or None if its operation is not linear in the terms of `inputs`."""
    coefficient = _find_coefficient(node, variable)
    if coefficient is not None:
        return {
            (*key, coefficient.id): _Term(multiplicity, (*factors, coefficient))
            for source in inputs
            for key, (multiplicity, factors) in source.terms.items()
        }
    terms = {key: term._replace(multiplicity=0) for source in inputs for key, term in source.terms.items()}
    multiplicities = [
        {key: term.multiplicity for key, term in source.terms.items() if term.multiplicity}
        for source in inputs
    ]
    ungrouped_indices = set(range(len(inputs)))
    for sign, indices in _group_inputs(node):
        ungrouped_indices -= set(indices)
        # Adding a term to -inf changes nothing, so such an input agrees with any other.
        group = [multiplicities[index] for index in indices if not _is_log_zero(node.inputs[index])]
        if any(other != group[0] for other in group):
            return None
        for key, multiplicity in group[0].items() if group else ():
            terms[key] = terms[key]._replace(multiplicity=terms[key].multiplicity + sign * multiplicity)
    return None if any(multiplicities[index] for index in ungrouped_indices) else terms


def _find_coefficient(node: Node, variable: Node) -> Node | None:
    """Return the constant by which `node` multiplies its only input that depends on `variable`, if any."""
    name = get_primitive_name(node.op)
    if name not in ("mul", "div") and node.op is not log_weights.TEMPER:
        return None
    left, right = node.inputs
    if variable.id not in right.variables:
        return log_weights.to_node(1 / right) if name == "div" else right
    return left if name == "mul" and variable.id not in left.variables else None


def _group_inputs(node: Node) -> Iterable[tuple[int, Sequence[int]]]:
    """Return signs and input indices. Adding x to each input of one group adds `sign * x` to `node`."""
    op, name, indices = node.op, get_primitive_name(node.op), range(len(node.inputs))
    assert op is not None
    if name in _SIGNS:
        return zip(_SIGNS[name], [[index] for index in indices], strict=True)
    if op is log_weights.LOG_RECIPROCAL:
        return [(-1, indices)]
    if op is log_weights.LOG_MULTIPLY or op is log_weights.VARIADIC_PRODUCT:
        return [(1, [index]) for index in indices]
    if op.run is compute_logsumexp and not op.is_variadic:
        divisor_count = op.params[1]
        return [(-1, indices[:divisor_count]), *[(1, [index]) for index in indices[divisor_count:]]]
    if op is log_weights.LOG_MIXTURE:
        return [(1, indices[:2])]
    if op is TAKE:
        return [(1, indices[:1])]
    if name == "select_n":
        return [(1, indices[1:])]
    is_copy = op.run in REARRANGING_FUNCTIONS or name in _COPYING_PRIMITIVES
    has_same_dtype = all(source.dtype == node.dtype for source in node.inputs)
    return [(1, indices)] if is_log_sum(node) or (is_copy and has_same_dtype) else []


def _is_log_zero(node: Node) -> bool:
    return node.data is not None and bool((node.data == log_weights.LOG_ZERO).all())


def _are_steps_solved(steps: Node, variable: Node) -> bool:
    """Return whether `steps` changes only at comparisons whose roots are among the integral's breakpoints."""
    nodes = find_ancestors([steps], variable.variables)
    continuous_ids = find_continuous_ids(nodes, variable.variables)

    def is_solved(node: Node) -> bool:
        if node.id in continuous_ids or continuous_ids.isdisjoint(source.id for source in node.inputs):
            return node.op is not VALIDITY_CHECK
        is_comparison = get_primitive_name(node.op) in COMPARISON_PRIMITIVES
        return is_comparison and all(root.node is variable for root in solve_equation(variable, *node.inputs))

    return all(map(is_solved, nodes))
