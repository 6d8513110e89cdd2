"""Does "Exactly one player hit some of his shots" mean "some but not all"?

    l₀(w | m, ℒ) ∝ ℒ(m, w) P(w)
    s₁(m | w, ℒ) ∝ exp(α (log l₀(w | m, ℒ) − C(m)))
    L(w | m)     ∝ P(w) Σ_ℒ P(ℒ) s₁(m | w, ℒ)

A lexicon ℒ refines the denotation of "some", and sentence meanings are composed from it, so the refinement
may be embedded under another quantifier. A world says how many of two shots each of three players hit: none
(N), some (S) or all (A). The null message is always true, and it alone has a cost. Priors are uniform.

Potts, Lassiter, Levy and Frank (2016), "Embedded implicatures as pragmatic inferences under compositional
lexical uncertainty", with the worlds and messages of their experiment. Their λ is α here.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations, combinations_with_replacement, product
from typing import cast

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, Domain, infer, require, tabulate, temper

type Quantifier = frozenset[frozenset[int]]
"""The sets of individuals of which a noun phrase is true."""
type Lexicon = Mapping[str, Quantifier]
type Message = tuple[str, ...]
"""The subject and the object of "hit"."""

PLAYERS, SHOTS = (0, 1, 2), (0, 1)
SHOTS_HIT = {"N": frozenset[int](), "S": frozenset(SHOTS[:1]), "A": frozenset(SHOTS)}
WORLDS = Domain(map("".join, combinations_with_replacement(SHOTS_HIT, len(PLAYERS))))
SUBJECTS = ("every player", "exactly one player", "no player")
OBJECTS = ("all of his shots", "none of his shots", "some of his shots")
NULL_MESSAGE: Message = ()
MESSAGES: Domain[Message] = Domain([*product(SUBJECTS, OBJECTS), NULL_MESSAGE])


def list_subsets[T](items: Collection[T], sizes: Collection[int]) -> list[frozenset[T]]:
    """Return the subsets of `items` whose size is in `sizes`."""
    return [frozenset(subset) for size in sizes for subset in combinations(items, size)]


BASE_LEXICON: Lexicon = {
    "every player": frozenset(list_subsets(PLAYERS, [3])),
    "exactly one player": frozenset(list_subsets(PLAYERS, [1])),
    "no player": frozenset(list_subsets(PLAYERS, [0])),
    "some player": frozenset(list_subsets(PLAYERS, [1, 2, 3])),
    "all of his shots": frozenset(list_subsets(SHOTS, [2])),
    "none of his shots": frozenset(list_subsets(SHOTS, [0])),
    "some of his shots": frozenset(list_subsets(SHOTS, [1, 2])),
}


def list_all_refinements(quantifier: Quantifier) -> list[Quantifier]:
    """Return the paper's unconstrained refinements: every nonempty subset of `quantifier`."""
    return list_subsets(quantifier, range(1, len(quantifier) + 1))


def list_neo_gricean_refinements(quantifier: Quantifier) -> list[Quantifier]:
    """Return `quantifier`, the denotation of "some", and its refinement to "exactly one"."""
    return [quantifier, frozenset(subset for subset in quantifier if len(subset) == 1)]


def create_lexica(
    refine: Callable[[Quantifier], Sequence[Quantifier]], messages: Sequence[Message] = MESSAGES
) -> Domain[Lexicon]:
    """Return a lexicon for each way to apply `refine` to the phrases with "some" in `messages`."""
    phrases = sorted({phrase for message in messages for phrase in message if phrase.startswith("some")})
    refinements = product(*[refine(BASE_LEXICON[phrase]) for phrase in phrases])
    return Domain({**BASE_LEXICON, **dict(zip(phrases, meanings, strict=True))} for meanings in refinements)


UNCONSTRAINED_LEXICA = create_lexica(list_all_refinements)
NEO_GRICEAN_LEXICA = create_lexica(list_neo_gricean_refinements)


@tabulate
def is_true(message: Message, world: str, lexicon: Lexicon) -> bool:
    """Return whether `message` is true in `world` under `lexicon`."""
    if message == NULL_MESSAGE:
        return True
    subject, direct_object = message
    verb_phrase = frozenset(
        player for player in PLAYERS if SHOTS_HIT[world[player]] in lexicon[direct_object]
    )
    return verb_phrase in lexicon[subject]


@tabulate
def has_no_contradiction(lexicon: Lexicon, messages: Sequence[Message]) -> bool:
    """Return whether each of `messages` is true in some world under `lexicon`."""
    return all(any(is_true(message, world, lexicon) for world in WORLDS) for message in messages)


@infer
def literal_listener(message: Message, lexicon: Lexicon = BASE_LEXICON) -> object:
    """l₀: infers the world from `message`, under `lexicon`."""
    world = cast(str, numpyro.sample("world", Choice(WORLDS)))
    require(is_true(message, world, lexicon))
    return world


@infer
def speaker(
    world: str,
    lexicon: Lexicon = BASE_LEXICON,
    messages: Sequence[Message] = MESSAGES,
    alpha: ArrayLike = 1.0,
    null_cost: ArrayLike = 5.0,
) -> object:
    """s₁: chooses a message for `world`, under `lexicon`.

    `messages`, `alpha` and `null_cost` are as for `pragmatic_listener`.
    """
    message = cast(Message, numpyro.sample("message", Choice(messages)))
    utility = literal_listener(message, lexicon).log_prob(world) - null_cost * (message == NULL_MESSAGE)
    numpyro.factor("utility", temper(utility, alpha))
    return message


@infer
def pragmatic_listener(
    message: Message,
    lexica: Sequence[Lexicon] = UNCONSTRAINED_LEXICA,
    messages: Sequence[Message] = MESSAGES,
    alpha: ArrayLike = 1.0,
    null_cost: ArrayLike = 5.0,
) -> object:
    """L: infers the world. In the example, the message is literally false in the world SAA.

    Args:
        message: The observed subject and object.
        lexica: The candidate lexica.
        messages: The speaker's alternatives.
        alpha: α, the speaker's rationality.
        null_cost: The cost of the null message.

    >>> message = ("exactly one player", "some of his shots")
    >>> [f"{listener(message).prob('SAA'):.2f}" for listener in (literal_listener, pragmatic_listener)]
    ['0.00', '0.15']
    """
    lexicon = cast(Lexicon, numpyro.sample("lexicon", Choice(lexica)))
    require(has_no_contradiction(lexicon, messages))
    world = cast(str, numpyro.sample("world", Choice(WORLDS)))
    numpyro.sample("heard", speaker(world, lexicon, messages, alpha, null_cost), obs=cast(ArrayLike, message))
    return world
