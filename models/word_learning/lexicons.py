"""The posterior probability of each link, by enumerating all lexicons or by Metropolis sampling."""

import itertools
from collections import deque
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax

from ...inference import create_progress_bar
from ..referents.arrays import Array, call_jitted
from .lexicon_scores import LexiconScorer, ScoreTerms

CHAIN_COUNT = 32
MIN_SWEEPS = 40
_MAX_BLOCK_ELEMENTS = 2**15
_TEMPERATURE_COUNT = 12
_STALL_CHECK_INTERVAL = 256
"""Tempering multiplies the work, so it starts only if the error has stalled at a multiple of these sweeps."""

type _Shape = tuple[int, int]
"""The numbers of words and objects."""

type _ChainState = tuple[jax.Array, ScoreTerms]
type _Move = tuple[tuple[Array, Array], Array]
"""Row and column indices, and each chain's acceptance threshold."""


def enumerate_lexicons(scorer: LexiconScorer, shape: _Shape, progress: bool) -> tuple[np.ndarray, float]:
    """Return each link's exact probability, and the log-sum-exp of all scores."""
    lexicon_count = 2 ** (shape[0] * shape[1])
    # A lexicon takes about as much memory as the scorer's data. Any power of two divides `lexicon_count`.
    element_count = sum(np.size(leaf) for leaf in jax.tree.leaves(scorer))
    size = min(lexicon_count, 1 << (_MAX_BLOCK_ELEMENTS // element_count).bit_length())
    blocks = []
    with create_progress_bar(
        "Summing over lexicons", lexicon_count // size, enabled=progress, delay=2
    ) as bar:
        for start in range(0, lexicon_count, size):
            blocks.append(call_jitted(_sum_block, scorer, start, shape=shape, size=size))
            bar.update()
    log_totals, link_probs = zip(*blocks, strict=True)
    _check_finite(np.array(log_totals))
    return np.tensordot(softmax(log_totals), link_probs, axes=1), float(np.asarray(logsumexp(log_totals)))


@partial(jax.jit, static_argnames=("shape", "size"))
def _sum_block(scorer: LexiconScorer, start: Array, shape: _Shape, size: int) -> tuple[Array, Array]:
    """Return the log total of `size` lexicons, numbered from `start`, and each link's probability in them."""
    links = ((start + np.arange(size)) >> np.arange(shape[0] * shape[1]).reshape(*shape, 1)) & 1
    scores = scorer.compute_terms(links == 1).total
    return jax.nn.logsumexp(scores), links @ jax.nn.softmax(scores)


def sample_lexicons(
    scorer: LexiconScorer, shape: _Shape, seed: int, max_error: float, max_sweeps: int, progress: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each link's probability and its standard error.

    The error comes from the variance between chains, so it stays high if they are in different modes.
    """
    chains = _Chains(scorer, shape, seed)
    estimates, max_errors = _iterate_estimates(chains), []
    bar_format = "{desc}: {n} sweeps [{elapsed}{postfix}]"
    with create_progress_bar("Sampling lexicons", enabled=progress, delay=1, bar_format=bar_format) as bar:
        while True:
            sweep_count, chain_means = next(estimates)
            error = chain_means.std(axis=-1, ddof=1) / np.sqrt(CHAIN_COUNT)
            max_errors.append(error.max())
            if len(max_errors) >= max_sweeps or (sweep_count >= MIN_SWEEPS and error.max() <= max_error):
                break
            if (
                len(chains.temperatures) == 1
                and 2 * len(max_errors) <= max_sweeps
                and _has_stalled(max_errors)
            ):
                chains.start_tempering()
                estimates = _iterate_estimates(chains)
            bar.set_postfix_str(f"standard error {error.max():.4f}, max_error={max_error}", refresh=False)
            bar.update()
    if error.max() > max_error:
        raise ValueError(
            f"After {max_sweeps} sweeps the largest standard error is {error.max():.3g}, above max_error="
            f"{max_error}. Raise max_sweeps, or max_error. If the error does not fall with more sweeps, the "
            "chains are in different modes, and the true error may be larger."
        )
    return chain_means.mean(axis=-1), error


class _Chains:
    """Independent Metropolis chains, with optional replicas at higher temperatures (parallel tempering)."""

    def __init__(self, scorer: LexiconScorer, shape: _Shape, seed: int) -> None:
        self.scorer, self.shape, self.link_count = scorer, shape, shape[0] * shape[1]
        self.generator = np.random.default_rng(seed)
        self.temperatures = [1.0]
        # Initial lexicons range from empty to full, so that chains disagree if the posterior is multimodal.
        self.lexicons = [self.generator.random((*shape, CHAIN_COUNT)) < np.linspace(0, 1, CHAIN_COUNT) ** 2]

    def start_tempering(self) -> None:
        # The scores' spread grows with the square root of `link_count`, and adjacent replicas must overlap.
        self.temperatures = ((1 + 3 / np.sqrt(self.link_count)) ** np.arange(_TEMPERATURE_COUNT)).tolist()
        self.lexicons *= _TEMPERATURE_COUNT

    def run_sweep(self) -> np.ndarray:
        """Advance every chain, and return each one's estimate of the link probabilities."""
        swaps = self._sample_swaps()
        move_count = len(swaps[0]) + self.link_count
        noise = self.generator.exponential(size=(len(self.lexicons), move_count, CHAIN_COUNT))
        results = [
            call_jitted(_apply_moves, self.scorer, lexicons, swaps, -temperature * draws)
            for lexicons, temperature, draws in zip(self.lexicons, self.temperatures, noise, strict=True)
        ]
        self.lexicons, scores, estimates = map(list, zip(*results, strict=True))
        _check_finite(np.array(scores))
        for hot in range(len(results) - 1, 0, -1):
            cold = hot - 1
            inverse_temperature_gap = 1 / self.temperatures[cold] - 1 / self.temperatures[hot]
            log_ratio = (scores[hot] - scores[cold]) * inverse_temperature_gap
            is_accepted = -self.generator.exponential(size=CHAIN_COUNT) < log_ratio
            for replicas in (self.lexicons, scores):
                replicas[cold], replicas[hot] = (
                    np.where(is_accepted, replicas[hot], replicas[cold]),
                    np.where(is_accepted, replicas[cold], replicas[hot]),
                )
        return estimates[0]

    def _sample_swaps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return permutations of the rows and columns: the identity, then swaps of two words or objects."""
        count = sum(self.shape)
        rows, columns = (np.tile(np.arange(size), (1 + 2 * count, 1)) for size in self.shape)
        for permutations in (rows[1::2], columns[2::2]):
            first, second = self.generator.integers(permutations.shape[1], size=(2, count))
            permutations[np.arange(count), first], permutations[np.arange(count), second] = second, first
        return rows, columns


@jax.jit
def _apply_moves(
    scorer: LexiconScorer, lexicons: jax.Array, swaps: tuple[Array, Array], thresholds: Array
) -> tuple[Array, Array, Array]:
    """Propose `swaps`, then a flip of each link. A move is accepted if its log ratio exceeds its threshold.

    Returns:
        The new lexicons, their scores, and each link's probability given all the others, whose mean is the
        Rao-Blackwellized estimate of the posterior.
    """

    def propose_swap(state: _ChainState, move: _Move) -> tuple[_ChainState, None]:
        ((rows, columns), threshold), (lexicons, terms) = move, state
        proposal = lexicons[rows][:, columns]
        proposed_terms = scorer.compute_terms(proposal)
        is_accepted = threshold < proposed_terms.total - terms.total
        return jax.tree.map(partial(jnp.where, is_accepted), (proposal, proposed_terms), state), None

    def propose_flip(state: _ChainState, move: _Move) -> tuple[_ChainState, Array]:
        (link, threshold), (lexicons, terms) = move, state
        is_linked = lexicons[link]
        proposal = lexicons.at[link].set(~is_linked)
        proposed_terms = scorer.update_terms(terms, proposal, *link)
        log_ratio = proposed_terms.total - terms.total
        is_accepted = threshold < log_ratio
        terms = jax.tree.map(partial(jnp.where, is_accepted), proposed_terms, terms)
        log_odds = jnp.where(is_linked, -log_ratio, log_ratio)
        return (proposal.at[link].set(is_linked ^ is_accepted), terms), log_odds

    # The first swap is the identity, so accepting it initializes the terms.
    term_shapes = jax.eval_shape(scorer.compute_terms, lexicons)
    terms = jax.tree.map(lambda term: jnp.full(term.shape, -jnp.inf), term_shapes)
    swap_count = len(swaps[0])
    state, _ = jax.lax.scan(propose_swap, (lexicons, terms), (swaps, thresholds[:swap_count]))
    words, objects = np.indices(lexicons.shape[:2]).reshape(2, -1)
    (lexicons, terms), log_odds = jax.lax.scan(
        propose_flip, state, ((words, objects), thresholds[swap_count:])
    )
    return lexicons, terms.total, jax.nn.sigmoid(log_odds).reshape(lexicons.shape)


def _iterate_estimates(chains: _Chains) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the sweep count and each chain's mean. The first quarter to third of the sweeps is warm-up."""
    total = np.zeros((*chains.shape, CHAIN_COUNT))
    checkpoints = deque([(0, total)])
    for sweep_count in itertools.count(1):
        total = total + chains.run_sweep()
        while len(checkpoints) > 1 and checkpoints[0][0] < sweep_count / 4:
            checkpoints.popleft()
        warmup_count, warmup_total = checkpoints[0]
        yield sweep_count, (total - warmup_total) / (sweep_count - warmup_count)
        if sweep_count >= 1.2 * checkpoints[-1][0]:
            checkpoints.append((sweep_count, total))


def _has_stalled(errors: list[float]) -> bool:
    """Whether the error has stopped falling: four times the sweeps should halve it."""
    return len(errors) % _STALL_CHECK_INTERVAL == 0 and errors[-1] > 0.75 * errors[len(errors) // 4 - 1]


def _check_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise ValueError(
            "A trial's likelihood overflows double precision. Split long trials, or raise kappa."
        )
