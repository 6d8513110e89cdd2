"""The log prior and likelihood of lexicons under the model in `fgt`.

A lexicon is a Boolean word-by-object array of links. Every array that depends on the links has a last axis
over lexicons. `optimization_barrier` makes XLA store a value, where fusion would compute it repeatedly.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jax.tree_util import Partial

from ..referents.arrays import Array, Scalar, call_jitted, pad_rows
from ..referents.lookup import NOVEL
from .agents import compute_speaker_table
from .training import Training

MAX_TERMS = 2_000_000
"""The limit on the terms in one lexicon's score: trials × words per trial × 2 ** objects per trial."""
_MAX_UNROLLED_STEPS = 20

type _SpeakerWeights = tuple[Array, Array]
"""R(word | object) as weights by trial, word and object, and their totals over the vocabulary."""

type _Speaker = Callable[[Array, Array, Array], _SpeakerWeights]
"""A function of the links, and of the trials' words and objects."""


class _UniqueTrials(NamedTuple):
    """Distinct trials, padded with `NOVEL`. The last trial is empty, and has a count of 0."""

    words: Array
    objects: Array
    counts: Array
    intention_weights: Array
    """By trial, set of intended objects and object: 1 / size of the set for its members, and 0 for others."""


class ScoreTerms(NamedTuple):
    """The scores of some lexicons, with the intermediate results that `update_terms` reuses."""

    total: Array
    """The log of prior times likelihood, without the prior's normalizer."""
    background_probs: Array
    trial_log_likelihoods: Array


class LexiconScorer(NamedTuple):
    """A pytree, so that its data and parameters can change without another compilation."""

    trials: _UniqueTrials
    trials_by_object: Array
    """For each object, the indices of the trials that have it, padded with that of the empty trial."""
    token_counts: Array
    alpha: Scalar
    gamma: Scalar
    kappa: Scalar
    speaker: _Speaker

    def compute_terms(self, links: Array) -> ScoreTerms:
        link_counts = _reduce_product(operator.add, 1, links.astype(np.int32))
        background_weights = jnp.where(link_counts > 0, self.kappa, 1.0)
        background_probs = background_weights / background_weights.sum(axis=0)
        log_likelihoods = self._compute_log_likelihoods(self.trials, links, background_probs)
        log_likelihood = self.token_counts @ jnp.log(background_probs) + log_likelihoods.sum(axis=0)
        total = log_likelihood - self.alpha * link_counts.sum(axis=0)
        return ScoreTerms(total, background_probs, log_likelihoods)

    def update_terms(self, terms: ScoreTerms, links: Array, word: Array, referent: Array) -> ScoreTerms:
        """Return `compute_terms(links)`, given the `terms` from before one link was flipped."""
        is_added = links[word, referent]

        def update_affected_trials() -> ScoreTerms:
            rows, previous = self.trials_by_object[referent], jnp.asarray(terms.trial_log_likelihoods)
            trials = jax.tree.map(lambda column: column[rows], self.trials)
            updated = self._compute_log_likelihoods(trials, links, terms.background_probs)
            log_likelihood_ratio = _reduce_product(operator.add, 0, updated - previous[rows])
            log_ratio = log_likelihood_ratio - self.alpha * jnp.where(is_added, 1, -1)
            return ScoreTerms(terms.total + log_ratio, terms.background_probs, previous.at[rows].set(updated))

        # A word's only link affects background speech, and therefore every trial.
        is_only_link = _reduce_product(operator.add, 0, links[word].astype(np.int32)) == is_added
        return jax.lax.cond(is_only_link.any(), lambda: self.compute_terms(links), update_affected_trials)

    def _compute_log_likelihoods(self, trials: _UniqueTrials, links: Array, background_probs: Array) -> Array:
        """Return each trial's log-likelihood, relative to that of background speech alone."""
        words, objects, counts, intention_weights = trials
        weights, totals = self.speaker(links, words, objects)
        scale = optimization_barrier(1 / totals)[:, None]
        # In units of N(word), background speech is 1. Then the empty intention bounds each trial's likelihood
        # from below, so products cannot underflow, and padding and unnamed objects add nothing.
        is_named = (words != NOVEL)[:, :, None, None] & (scale < np.inf)
        naming_ratio = weights * scale * (1 / background_probs[words])[:, :, None]
        excess = optimization_barrier(jnp.where(is_named, self.gamma * (naming_ratio - 1), 0.0))
        word_ratios = 1 + _reduce_product(
            operator.add, 3, intention_weights[:, None, ..., None], excess[:, :, None]
        )
        intention_ratios = optimization_barrier(_reduce_product(operator.mul, 1, word_ratios))
        total = _reduce_product(operator.add, 1, intention_ratios)
        return counts[:, None] * jnp.log(total / intention_weights.shape[1])


def make_scorer(
    training: Training, alpha: float, gamma: float, kappa: float, rsa_depth: int, rsa_alpha: float
) -> LexiconScorer:
    """Return the scorer of `training`, with the parameters of `FGT2009`."""
    trials = _get_unique_trials(training)
    rows = [np.flatnonzero((trials.objects == index).any(axis=1)) for index in range(len(training.objects))]
    token_counts = np.bincount([word for words in training.heard for word in words]).astype(float)
    speaker = _make_speaker(rsa_depth, rsa_alpha, trials.objects.shape[1])
    trials_by_object = pad_rows(rows, len(trials.objects) - 1)
    return LexiconScorer(trials, trials_by_object, token_counts, alpha, gamma, kappa, speaker)


@jax.jit
def score_lexicon(scorer: LexiconScorer, lexicon: Array) -> Array:
    return scorer.compute_terms(lexicon[..., None]).total[0]


def _get_unique_trials(training: Training) -> _UniqueTrials:
    pairs = zip(training.heard, training.seen, strict=True)
    counts = Counter((tuple(sorted(words)), tuple(objects)) for words, objects in pairs)
    words, objects = (pad_rows(column, NOVEL) for column in zip(*counts, ((), ()), strict=True))
    width = objects.shape[1]
    if words[:-1].size * 2**width > MAX_TERMS:
        raise ValueError(
            f"{len(counts)} trials with up to {words.shape[1]} words and {width} objects are too many: "
            f"trials × words × 2 ** objects may be at most {MAX_TERMS:,}. Remove the largest trials."
        )
    # Padding repeats each set of real objects equally often, so the mean over sets is unchanged.
    is_intended = ((np.arange(2**width)[:, None] >> np.arange(width)) & 1) * (objects != NOVEL)[:, None, :]
    intention_weights = is_intended / np.maximum(is_intended.sum(axis=2, keepdims=True), 1)
    return _UniqueTrials(words, objects, np.array([*counts.values(), 0], dtype=float), intention_weights)


def _reduce_product(combine: Callable[[Array, Array], Array], axis: int, *factors: Array) -> Array:
    """Reduce the product of `factors` along `axis`. XLA is several times faster if the steps are unrolled."""
    size = factors[0].shape[axis]

    def multiply_slices(start: int, stop: int) -> Array:
        return reduce(
            operator.mul, [jax.lax.slice_in_dim(array, start, stop, axis=axis) for array in factors]
        )

    step = math.ceil(size / _MAX_UNROLLED_STEPS)
    result = reduce(combine, [multiply_slices(stop - step, stop) for stop in range(step, size + 1, step)])
    result = (
        result.squeeze(axis) if step == 1 else _reduce_product(combine, axis, optimization_barrier(result))
    )
    if remainder := size % step:
        return combine(result, _reduce_product(combine, axis, multiply_slices(size - remainder, size)))
    return result


def _make_speaker(depth: int, alpha: float, max_objects: int) -> _Speaker:
    if depth == 0:
        return Partial(_compute_literal_weights)
    if depth == 1:
        # At this depth a word's odds against another do not depend on the rest, so one game gives them all.
        game_arguments = np.where(np.tri(max_objects), 0.0, -np.inf), np.zeros(max_objects), alpha, None
        odds = call_jitted(compute_speaker_table, *game_arguments, depth=1)[:, 0]
        if odds.min() >= np.finfo(float).tiny:
            return Partial(_compute_depth_one_weights, odds)
    return Partial(_bind_depth(depth), alpha)


@cache
def _bind_depth(depth: int) -> Callable[..., _SpeakerWeights]:
    """Return the same function for equal depths, so that JAX compiles it once."""
    return partial(_compute_rsa_weights, depth)


def _compute_literal_weights(links: Array, words: Array, objects: Array) -> _SpeakerWeights:
    name_counts = optimization_barrier(_reduce_product(operator.add, 0, links.astype(np.int32)))
    totals = name_counts[objects] * (objects != NOVEL)[:, :, None]
    return links[words[:, :, None], objects[:, None]], totals.astype(float)


def _compute_rsa_weights(
    depth: int, alpha: Scalar, links: Array, words: Array, objects: Array
) -> _SpeakerWeights:
    """Return the weights of the RSA speaker, whose states are the objects of the trial."""

    def compute_trial_weights(trial_links: Array, trial_words: Array) -> _SpeakerWeights:
        log_meanings = jnp.where(trial_links.T, 0.0, -jnp.inf)
        table = compute_speaker_table(log_meanings, np.zeros(len(trial_links)), alpha, None, depth=depth)
        return table[trial_words], trial_links.any(axis=1) * 1.0

    return jax.vmap(jax.vmap(compute_trial_weights, (-1, None), -1))(_gather_links(links, objects), words)


def _compute_depth_one_weights(odds: Array, links: Array, words: Array, objects: Array) -> _SpeakerWeights:
    """Return the RSA weights at depth 1, given the `odds` of words that fit 1, 2, … of a trial's objects."""

    def select_odds(word_links: Array, object_axis: int) -> Array:
        counts = jnp.expand_dims(
            _reduce_product(operator.add, object_axis, word_links.astype(np.int8)), object_axis
        )
        selected = jnp.zeros(())
        for count, weight in enumerate(odds, 1):
            selected = jnp.where(counts == count, weight, selected)
        return optimization_barrier(selected)

    trial_links = _gather_links(links, objects)
    token_links = optimization_barrier(trial_links[np.arange(len(words))[:, None], :, words])
    weights = token_links * select_odds(token_links, 2)
    return weights, _reduce_product(operator.add, 2, trial_links, select_odds(trial_links, 1))


def _gather_links(links: Array, objects: Array) -> Array:
    """Return the links by trial, object of that trial, and word."""
    return optimization_barrier(links.swapaxes(0, 1)[objects] & (objects != NOVEL)[:, :, None, None])
