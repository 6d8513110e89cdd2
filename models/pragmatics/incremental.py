"""A speaker who is informative one word at a time, and a listener who anticipates the referent.

    ⟦c⟧(r)       = the fraction of the utterances that start with the words c that are true of r
    L₀(r | c, w) ∝ ⟦c + w⟧(r)
    S₁(w | c, r) ∝ exp(α (log L₀(r | c, w) − C(w)))
    L₁(r | c, w) ∝ S₁(w | c, r)
    S₁(u | r)    = Π_i S₁(u_i | u_1 … u_(i−1), r)

Utterances end with `STOP`. Where no continuation is true of r, the speaker chooses uniformly. Scoring an
utterance takes one call of the speaker for each word, however many utterances the language has.

Cohn-Gordon, Goodman and Potts (2019), "An incremental iterated response model of pragmatics".
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer, temper

type Words = tuple[str, ...]

STOP = "<stop>"


@dataclass(frozen=True)
class Game:
    """The referents, the language and the speaker's parameters."""

    referents: Sequence[str]
    list_next_words: Callable[[Words], Sequence[str]]
    """The words that may follow a context, including `STOP` if the context is a complete utterance."""
    compute_meaning: Callable[[Words, str], ArrayLike]
    """⟦c⟧(r) as `compute_meaning(context, referent)`."""
    alpha: ArrayLike = 1.0
    costs: Mapping[str, ArrayLike] = field(default_factory=dict)
    """C(w), which is 0 for a word that is not listed."""

    @classmethod
    def from_extensions(cls, referents: Sequence[str], extensions: Mapping[str, Collection[str]]) -> Self:
        """Return the game of a finite language. `extensions` maps utterances to subsets of `referents`."""
        completions: dict[Words, list[Collection[str]]] = defaultdict(list)
        next_words: dict[Words, dict[str, None]] = defaultdict(dict)
        for utterance, extension in extensions.items():
            words = (*utterance.split(), STOP) if extension else ()
            for index, word in enumerate(words):
                next_words[words[:index]][word] = None
                completions[words[: index + 1]].append(extension)
        vocabulary = {context: list(words) for context, words in next_words.items()}
        meanings = {
            (context, referent): sum(referent in extension for extension in group) / len(group)
            for context, group in completions.items()
            for referent in referents
        }
        return cls(
            referents, lambda context: vocabulary.get(context, []), lambda *key: meanings.get(key, 0.0)
        )


DRESS_GAME = Game.from_extensions(
    ["red dress", "blue dress", "red hat"],
    {
        "dress": ["red dress", "blue dress"],
        "red dress": ["red dress"],
        "red object": ["red dress", "red hat"],
    },
)
"""The paper's Figure 1."""


@infer
def literal_listener(context: Words, word: str, game: Game = DRESS_GAME) -> object:
    """L₀: infers the referent from `word` after `context`. `game` is as for `word_listener`."""
    referent = cast(str, numpyro.sample("referent", Choice(game.referents)))
    numpyro.factor("meaning", jnp.log(game.compute_meaning((*context, word), referent)))
    return referent


@infer
def word_speaker(context: Words, referent: str, game: Game = DRESS_GAME) -> object:
    """S₁: chooses the word that follows `context`, for `referent`. `game` is as for `word_listener`."""
    words = game.list_next_words(context)
    if not words:
        raise ValueError(f"No utterance continues after the words {context}.")
    informativities = jnp.array([literal_listener(context, word, game).log_prob(referent) for word in words])
    utilities = temper(informativities - jnp.array([game.costs.get(word, 0.0) for word in words]), game.alpha)
    has_no_true_continuation = (utilities == -jnp.inf).all()
    return numpyro.sample("word", Choice(words, logits=jnp.where(has_no_true_continuation, 0.0, utilities)))


@infer
def word_listener(context: Words, word: str, game: Game = DRESS_GAME) -> object:
    """L₁: infers the referent from one word.

    After "red", the hat is more probable, since a speaker could have started with "dress" for the dress.

    Args:
        context: The preceding words.
        word: The observed word.
        game: The referents, the language and the speaker's parameters.

    >>> print(f"{word_listener((), 'red').prob('red hat'):.2f}")
    0.64
    """
    referent = cast(str, numpyro.sample("referent", Choice(game.referents)))
    numpyro.sample("heard", word_speaker(context, referent, game), obs=cast(ArrayLike, word))
    return referent


@infer
def utterance_speaker(referent: str, game: Game = DRESS_GAME) -> object:
    """S₁(u | r): chooses a complete utterance for `referent`. To score one utterance, use `score_utterance`.

    `game` is as for `word_listener`.
    """
    context: Words = ()
    while (word := numpyro.sample(f"word {len(context)}", word_speaker(context, referent, game))) != STOP:
        context = (*context, cast(str, word))
    return " ".join(context)


def score_utterance(utterance: str, referent: str, game: Game = DRESS_GAME) -> jax.Array:
    """Return log S₁(`utterance` | `referent`) in `game`.

    >>> print(f"{jnp.exp(score_utterance('red dress', 'red dress')):.2f}")
    0.38
    """
    words, log_prob = (*utterance.split(), STOP), jnp.zeros(())
    for index, word in enumerate(words):
        if word not in game.list_next_words(words[:index]):
            return jnp.array(-jnp.inf)
        log_prob += word_speaker(words[:index], referent, game).log_prob(word)
    return log_prob
