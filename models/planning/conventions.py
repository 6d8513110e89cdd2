"""Partners come to agree on what words mean, and after several partners expect the same of strangers.

    L₀(o | u, φ)    = (1 − ε) [φ(u) = o] + ε / |O|
    S₁(u | o, φ)    ∝ exp(α log L₀(o | u, φ))
    P(φ₁…φ_K | D)   ∝ ∫ P(Θ) Π_k P(φ_k | Θ) dΘ Π_t P(the partner's act on trial t | φ_k(t)) ^ (β ^ age of t)
    S(u | o, k, D)  ∝ exp(α E[log L₀(o | u, φ_k) | D])
    L(o | u, k, D)  ∝ exp(α E[log S₁(u | o, φ_k) | D])

Each partner k has a lexicon φ_k, drawn from the community's Θ. For each word Θ has a Dirichlet prior, which
integrates out: a partner means an object in proportion to `concentration` plus the number of earlier partners
who do. After Hawkins, Franke, Frank, Goldberg, Smith, Griffiths and Goodman (2023), "From partners to
populations: A hierarchical Bayesian account of coordination and convention", with single words of equal cost
and one α for both roles. Words and objects are numbered from 0.
"""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer


class Game(NamedTuple):
    """The sizes of the language and the parameters of the agents."""

    words: int = 2
    objects: int = 2
    alpha: ArrayLike = 8.0
    memory: ArrayLike = 0.8
    """β: the factor by which a trial's weight decays with each later trial."""
    noise: ArrayLike = 0.01
    """ε: the probability that the literal listener chooses uniformly."""
    concentration: ArrayLike = 1.0
    """The Dirichlet concentration of Θ. Smaller values make the partners' lexica more similar."""


class Trial(NamedTuple):
    """An observation: `partner` said `word` for `referent`, or as a listener chose `referent` for `word`."""

    partner: Hashable
    role: Literal["speaker", "listener"]
    word: ArrayLike
    referent: ArrayLike


GAME = Game()


@infer
def literal_listener(word: ArrayLike, lexicon: Sequence[ArrayLike], game: Game = GAME) -> object:
    """L₀: infers the referent of `word`. `lexicon` has the object index of each word.

    `game` is as for `speaker`.
    """
    objects, meaning = np.arange(game.objects), jnp.array(lexicon)[word]
    weights = (1 - game.noise) * (objects == meaning) + game.noise / game.objects
    return numpyro.sample("referent", Choice(objects, weights))


@infer
def pragmatic_speaker(referent: ArrayLike, lexicon: Sequence[ArrayLike], game: Game = GAME) -> object:
    """S₁: chooses a word for `referent`, given `lexicon`. `game` is as for `speaker`."""
    word = numpyro.sample("word", Choice(np.arange(game.words)))
    numpyro.factor("informative", game.alpha * literal_listener(word, lexicon, game).log_prob(referent))
    return word


@infer
def lexicon_of(partner: Hashable, trials: Sequence[Trial], game: Game = GAME) -> object:
    """Infers the lexicon of `partner`, who need not occur in `trials`. `game` is as for `speaker`."""
    objects, lexicons = np.arange(game.objects), {}
    for k, name in enumerate(dict.fromkeys([*(trial.partner for trial in trials), partner])):
        counts = [sum(objects == other[word] for other in lexicons.values()) for word in range(game.words)]
        lexicons[name] = tuple(
            numpyro.sample(
                f"meaning {k} {word}", Choice(objects, game.concentration * np.ones(game.objects) + count)
            )
            for word, count in enumerate(counts)
        )
    for age, (name, role, word, referent) in enumerate(reversed(trials)):
        if role == "speaker":
            log_likelihood = pragmatic_speaker(referent, lexicons[name], game).log_prob(word)
        elif role == "listener":
            log_likelihood = literal_listener(word, lexicons[name], game).log_prob(referent)
        else:
            raise ValueError(f"Trial.role must be 'speaker' or 'listener', not {role!r}.")
        numpyro.factor(f"trial {age}", game.memory**age * log_likelihood)
    return lexicons[partner]


def sample_word(referent: object, belief: Choice, game: Game) -> object:
    """S(u | o), for a `belief` about the partner's lexicon."""
    word = numpyro.sample("word", Choice(np.arange(game.words)))
    utility = belief.expectation(lambda lexicon: literal_listener(word, lexicon, game).log_prob(referent))
    numpyro.factor("utility", game.alpha * utility)
    return word


def sample_referent(word: object, belief: Choice, game: Game) -> object:
    """L(o | u), for a `belief` about the partner's lexicon."""
    referent = numpyro.sample("referent", Choice(np.arange(game.objects)))
    utility = belief.expectation(lambda lexicon: pragmatic_speaker(referent, lexicon, game).log_prob(word))
    numpyro.factor("utility", game.alpha * utility)
    return referent


@infer
def speaker(referent: ArrayLike, partner: Hashable, trials: Sequence[Trial], game: Game = GAME) -> object:
    """S: chooses a word.

    Args:
        referent: The index of the target object.
        partner: The identifier of the current partner.
        trials: The observations of all partners, oldest first.
        game: The sizes and the parameters.

    >>> trials = [Trial("Ann", "listener", word=1, referent=0)]
    >>> [f"{speaker(0, partner, trials, Game(alpha=1.0)).prob(1):.2f}" for partner in ("Ann", "Bo")]
    ['0.93', '0.71']
    """
    return sample_word(referent, lexicon_of(partner, trials, game), game)


@infer
def listener(word: ArrayLike, partner: Hashable, trials: Sequence[Trial], game: Game = GAME) -> object:
    """L: infers the referent of `word`. `partner`, `trials` and `game` are as for `speaker`."""
    return sample_referent(word, lexicon_of(partner, trials, game), game)


@infer
def dyad(targets: Sequence[int], game: Game = GAME) -> object:
    """Whether each trial succeeds, for two new partners who alternate roles and receive feedback.

    `targets` has the index of the target object for each trial.

    `game` is as for `speaker`.
    """
    speaker_trials, listener_trials, successes = [], [], []
    for t, target in enumerate(targets):
        word = numpyro.sample(f"word {t}", speaker(target, "other", speaker_trials, game))
        referent = numpyro.sample(f"picked {t}", listener(word, "other", listener_trials, game))
        speaker_trials, listener_trials = (
            [*listener_trials, Trial("other", "speaker", word, target)],
            [*speaker_trials, Trial("other", "listener", word, referent)],
        )
        successes.append(referent == target)
    return tuple(successes)
