"""Evaluation of the listener on encoded trials. Trials that differ only in the word form one group."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, Scalar, is_traced, mask_invalid
from .listener import compute_referent_log_probs
from .lookup import INVALID, NOVEL
from .trials import EncodedTrials

_MAX_BATCH_ENTRIES = 2**16
"""A batch of groups has about this many matrix entries, which bounds memory."""


@partial(jax.jit, static_argnames="depth")
def evaluate_group(
    log_associations: Array, group: EncodedTrials, d: Scalar | None, alpha: Scalar, depth: int
) -> jax.Array:
    """Return log P(candidate | word), with a row for each word of a `group` that shares its candidates."""
    words, candidates, log_prior = group
    # The literal listener needs only the words heard; the pragmatic one compares them with all others.
    rows, row_indices = (log_associations, words) if depth else (log_associations[words], slice(None))
    columns = jnp.where(candidates == NOVEL, -jnp.inf, rows[:, candidates])
    log_probs = compute_referent_log_probs(columns, log_prior, d, alpha, depth)[row_indices]
    log_probs = jnp.where((words == NOVEL)[:, None], jax.nn.log_softmax(log_prior), log_probs)
    return mask_invalid(log_probs, (words != INVALID)[:, None] & (candidates != INVALID).all())


@partial(jax.jit, static_argnames="depth")
def evaluate_groups(
    log_associations: Array, groups: EncodedTrials, d: Scalar | None, alpha: Scalar, depth: int
) -> jax.Array:
    """Map `evaluate_group` over the first axis of `groups`."""
    group_count, candidate_count = groups.candidates.shape
    entries_per_group = candidate_count * max(groups.words.shape[1], len(log_associations) if depth else 1)
    batch_count = math.ceil(group_count / max(1, _MAX_BATCH_ENTRIES // entries_per_group))
    evaluate_batch = jax.vmap(lambda group: evaluate_group(log_associations, group, d, alpha, depth))
    if batch_count == 1:
        return evaluate_batch(groups)
    # Repeating groups fills the last batch, where `lax.map(batch_size=...)` would compile a second program.
    indices = np.resize(np.arange(group_count), (batch_count, math.ceil(group_count / batch_count)))
    log_probs = jax.lax.map(evaluate_batch, jax.tree.map(lambda column: column[indices], groups))
    return log_probs.reshape(-1, *log_probs.shape[2:])[:group_count]


def group_trials(trials: EncodedTrials) -> tuple[EncodedTrials, tuple[np.ndarray, np.ndarray | int]]:
    """Return groups of trials that share a speaker, and each trial's group index and offset in the group."""
    if is_traced(trials):
        return trials._replace(words=trials.words[:, None]), (np.arange(len(trials.words)), 0)
    words, candidates, log_priors = map(np.asarray, trials)
    # A context is a row of candidates with its prior.
    contexts = np.hstack([candidates, log_priors])
    context_bytes = contexts.view(f"V{contexts[0].nbytes}").ravel()
    _, first_trials, context_ids = np.unique(context_bytes, return_index=True, return_inverse=True)
    _, unique_trials, inverse_indices = np.unique(
        context_ids * (words.max() + 2) + words + 1, return_index=True, return_inverse=True
    )
    words, context_ids = words[unique_trials], context_ids[unique_trials]
    # All groups have one size, so a context with more words than the average fills several groups.
    group_size = len(unique_trials) // len(first_trials)
    offsets = (np.arange(len(context_ids)) - np.searchsorted(context_ids, context_ids)) % group_size
    group_indices = np.cumsum(offsets == 0) - 1
    grouped_words = np.full((group_indices[-1] + 1, group_size), NOVEL)
    grouped_words[group_indices, offsets] = words
    representatives = first_trials[context_ids[offsets == 0]]
    groups = EncodedTrials(grouped_words, candidates[representatives], log_priors[representatives])
    return groups, (group_indices[inverse_indices], offsets[inverse_indices])
