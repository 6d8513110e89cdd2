"""The conventions model of `gricean.models.planning.conventions`, with 8 words and 8 meanings.

Each partner then has 8⁸ possible lexica. A trial nearly fixes the meaning of one word, so few samples from
the prior have a high likelihood, and the belief is sampled by MCMC. The nested literal listener and pragmatic
speaker stay exact. After Hawkins, Franke, Frank, Goldberg, Smith, Griffiths and Goodman (2023), "From
partners to populations: A hierarchical Bayesian account of coordination and convention".
"""

from collections.abc import Hashable, Sequence
from inspect import unwrap

from ...inference import infer
from ..planning import conventions
from ..planning.conventions import Game, Trial, sample_referent, sample_word

GAME = Game(words=8, objects=8)
_sample_lexicon = unwrap(conventions.lexicon_of)


@infer(samples=5_000, method="mcmc")
def lexicon_belief(partner: Hashable, trials: Sequence[Trial], game: Game = GAME) -> object:
    """Infers the lexicon of `partner` in `game`. Each further partner in `trials` needs more samples."""
    return _sample_lexicon(partner, trials, game)


@infer
def speaker(referent: int, partner: Hashable, trials: Sequence[Trial], game: Game = GAME) -> object:
    """Chooses a word for `referent` and `partner`, given `trials` and `game`.

    The result's `error` includes the error of the sampled belief.
    """
    return sample_word(referent, lexicon_belief(partner, trials, game), game)


@infer
def listener(word: int, partner: Hashable, trials: Sequence[Trial], game: Game = GAME) -> object:
    """Infers the referent of `word` from `partner`, given `trials` and `game`."""
    return sample_referent(word, lexicon_belief(partner, trials, game), game)
