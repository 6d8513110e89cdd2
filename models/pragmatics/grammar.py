"""A speaker whose alternatives are all the formulae of a probabilistic grammar, merged by denotation.

    φ → a | b | c | not φ | φ and φ | φ or φ
    P(p)      = Σ P(φ), over the formulae φ up to some depth with ⟦φ⟧ = p
    L₀(w | p) ∝ [w ∈ p]
    S₁(p | w) ∝ P(p) exp(α log L₀(w | p))
    L₁(w | φ) ∝ S₁(⟦φ⟧ | w)

The listener equals one who reasons about a speaker of formulae, S₁(φ | w) ∝ P(φ) exp(α log L₀(w | ⟦φ⟧)),
because P(φ | ⟦φ⟧) does not depend on w. Up to depth 5 there are 5 × 10²⁶ formulae, but 256 propositions.
Each depth is a nested model that returns a proposition, so equal ones merge before the next depth uses them.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import cast

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, Domain, infer, require, tabulate, temper

type World = str
"""The atoms that are true, in alphabetical order."""
type Proposition = frozenset[World]
type Formula = str | tuple[str, *tuple[Formula, ...]]
"""An atom, or an operator followed by its operands."""

ATOMS = "abc"
WORLDS = Domain("".join(atoms) for size in range(len(ATOMS) + 1) for atoms in combinations(ATOMS, size))
ATOMIC_PROPOSITIONS = {atom: frozenset(world for world in WORLDS if atom in world) for atom in ATOMS}
OPERATORS = {"not": frozenset(WORLDS).difference, "and": frozenset.intersection, "or": frozenset.union}
RULE_WEIGHTS: Mapping[str, ArrayLike] = {"atom": 0.55, "not": 0.15, "and": 0.15, "or": 0.15}


@tabulate
def apply_operator(operator: str, *operands: Proposition) -> Proposition:
    """Return the proposition that results from applying `operator`, a key of `OPERATORS`, to `operands`."""
    return OPERATORS[operator](*operands)


@tabulate
def is_true(proposition: Proposition, world: World) -> bool:
    """Return whether `proposition` is true in `world`."""
    return world in proposition


def compute_denotation(formula: Formula) -> Proposition:
    """Return the set of worlds in which `formula` is true."""
    if isinstance(formula, str):
        return ATOMIC_PROPOSITIONS[formula]
    operator, *operands = formula
    return apply_operator(operator, *map(compute_denotation, operands))


@infer
def proposition_prior(depth: int, weights: Mapping[str, ArrayLike] = RULE_WEIGHTS) -> object:
    """P(p): the prior over propositions. At `depth` 0, only the rule for atoms applies.

    `weights` is as for `pragmatic_listener`.
    """
    if depth < 0:
        raise ValueError(f"depth must be at least 0, not {depth}.")
    rule = numpyro.sample("rule", Choice(list(weights), list(weights.values()))) if depth else "atom"
    if rule == "atom":
        return numpyro.sample("atom", Choice(Domain(ATOMIC_PROPOSITIONS.values())))
    names = ["operand"] if rule == "not" else ["left", "right"]
    operands = [numpyro.sample(name, proposition_prior(depth - 1, weights)) for name in names]
    return apply_operator(cast(str, rule), *cast(list[Proposition], operands))


@infer
def literal_listener(proposition: Proposition) -> object:
    """L₀: infers the world from `proposition`."""
    world = cast(World, numpyro.sample("world", Choice(WORLDS)))
    require(is_true(proposition, world))
    return world


@infer
def speaker(
    world: World, depth: int = 5, alpha: ArrayLike = 1.0, weights: Mapping[str, ArrayLike] = RULE_WEIGHTS
) -> object:
    """S₁: chooses a proposition for `world`.

    `depth`, `alpha` and `weights` are as for `pragmatic_listener`.
    """
    proposition = cast(Proposition, numpyro.sample("proposition", proposition_prior(depth, weights)))
    numpyro.factor("utility", temper(literal_listener(proposition).log_prob(world), alpha))
    return proposition


@infer
def pragmatic_listener(
    formula: Formula, depth: int = 5, alpha: ArrayLike = 1.0, weights: Mapping[str, ArrayLike] = RULE_WEIGHTS
) -> object:
    """L₁: infers the world.

    A disjunction suggests that only one disjunct is true. Literally, both are true in a third of its worlds.

    Args:
        formula: The observed formula.
        depth: The maximum depth of the speaker's alternatives.
        alpha: α, the speaker's rationality.
        weights: The weight of each rule of the grammar.

    >>> posterior = pragmatic_listener(("or", "a", "b"))
    >>> print(f"{posterior.marginal(lambda world: 'ab' in world).prob(True):.2f}")
    0.24
    """
    proposition = compute_denotation(formula)
    world = cast(World, numpyro.sample("world", Choice(WORLDS)))
    numpyro.sample("heard", speaker(world, depth, alpha, weights), obs=cast(ArrayLike, proposition))
    return world
