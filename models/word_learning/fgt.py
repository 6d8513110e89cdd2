"""The intentional word learner of Frank, Goodman and Tenenbaum (2009), and its RSA variant.

A lexicon is a set of word-object links. On each trial the speaker means some of the objects in view, and
each word either names one of those or is background speech:

    P(lexicon)        ∝ exp(−α × links)
    N(word)           ∝ κ if the word has a link, and 1 otherwise
    R(word | object)  = uniform over the object's words, or N(word) if it has none
    P(word | meant)   = (1 − γ) N(word) + γ mean of R(word | object) over the objects meant
    P(trial)          = mean over all sets `meant` of the product of P(word | meant)

If no object is meant, every word is background speech.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..referents.arrays import call_jitted, is_traced
from ..referents.lookup import make_labelled_axis
from ..referents.validation import validate_depth, validate_exponent, validate_integer, validate_number
from .conditions import TrainingLike, to_training
from .learners import Learner
from .lexicon_scores import LexiconScorer, make_scorer, score_lexicon
from .lexicons import MIN_SWEEPS, enumerate_lexicons, sample_lexicons
from .training import Training

MAX_AUTO_EXACT_LINKS = 20
MAX_EXACT_LINKS = 25
MAX_SAMPLED_LINKS = 20_000


class Posterior(NamedTuple):
    """The result of `FGT2009.posterior`.

    Attributes:
        matrix: The probability of each link.
        error: The Monte Carlo standard error of each probability; 0 if the result is exact.
        log_evidence: The log-probability of the words given the objects; None if the result is sampled.
    """

    matrix: pd.DataFrame
    error: pd.DataFrame
    log_evidence: float | None


@dataclass(frozen=True)
class FGT2009(Learner):
    """Infers a lexicon from speakers' possible intentions. Its matrix is the probability of each link.

    Args:
        alpha: The cost of a link, in log-probability.
        gamma: The probability that a word names an object, if the speaker means any.
        kappa: The weight in background speech of a word with a link, against 1 for the others.
        rsa_depth: The level of the RSA speaker who names objects. At 0, an object's words are equally likely.
        rsa_alpha: That speaker's rationality.
        method: "exact" sums over every lexicon, and "sample" runs Metropolis chains. "auto" is exact if there
            are at most 20 possible links (words × objects).
        seed: The sampler's random seed.
        max_error: Sampling continues until no probability has a larger standard error.
        max_sweeps: Sampling raises ValueError after this many sweeps. A sweep proposes to flip each link.
        progress: Whether to show a progress bar in a terminal or notebook.

    >>> from gricean.models.word_learning import unambiguous_example
    >>> FGT2009(alpha=1).learn(unambiguous_example()).loc[1].round(4).tolist()
    [0.2945, 0.1927, 0.1927]
    """

    alpha: float
    gamma: float = 1.0
    kappa: float = 0.5
    _: KW_ONLY
    rsa_depth: int = 0
    rsa_alpha: float = 3.0
    method: Literal["auto", "exact", "sample"] = "auto"
    seed: int = 0
    max_error: float = 0.008
    max_sweeps: int = 5000
    progress: bool = True

    def __post_init__(self) -> None:
        if is_traced(vars(self)):
            raise ValueError("The parameters of FGT2009 cannot be traced. Compare values on a grid instead.")
        validate_number(self.alpha, "alpha", minimum=-np.inf)
        validate_number(self.gamma, "gamma", maximum=1)
        for name in ("kappa", "max_error"):
            if validate_number(getattr(self, name), name) == 0:
                raise ValueError(f"{name} is 0, but must be positive.")
        validate_exponent(self.rsa_alpha, "rsa_alpha")
        validate_depth(self.rsa_depth, "rsa_depth")
        validate_integer(self.seed, "seed")
        validate_integer(self.max_sweeps, "max_sweeps", minimum=MIN_SWEEPS)
        if self.method not in ("auto", "exact", "sample"):
            raise ValueError(f"method is {self.method!r}, but must be 'auto', 'exact' or 'sample'.")

    def associations(self, training: Training) -> np.ndarray:
        return self.posterior(training).matrix.to_numpy()

    def posterior(self, training: TrainingLike) -> Posterior:
        """Return the probability of each link, with its Monte Carlo error.

        Args:
            training: As for `Learner.learn`.
        """
        training = to_training(training)
        shape = (len(training.words), len(training.objects))
        link_count = shape[0] * shape[1]
        is_exact = self.method == "exact" or (self.method == "auto" and link_count <= MAX_AUTO_EXACT_LINKS)
        limit = MAX_EXACT_LINKS if is_exact else MAX_SAMPLED_LINKS
        if link_count > limit:
            hint = "Use method='sample'." if is_exact else "Remove rare words or objects."
            raise ValueError(
                f"{shape[0]} words and {shape[1]} objects make {link_count} possible links, "
                f"and the limit is {limit}. {hint}"
            )
        scorer = self._make_scorer(training)
        if is_exact:
            matrix, log_total = enumerate_lexicons(scorer, shape, self.progress)
            log_prior_normalizer = link_count * float(np.logaddexp(0, -self.alpha))
            error, log_evidence = np.zeros(shape), log_total - log_prior_normalizer
        else:
            settings = (int(self.seed), self.max_error, int(self.max_sweeps), self.progress)
            (matrix, error), log_evidence = sample_lexicons(scorer, shape, *settings), None
        labels = training.words, training.objects
        return Posterior(pd.DataFrame(matrix, *labels), pd.DataFrame(error, *labels), log_evidence)

    def log_score(self, training: TrainingLike, links: Iterable[tuple[object, object]]) -> float:
        """Return one lexicon's log-likelihood, minus `alpha` for each link.

        Args:
            training: As for `Learner.learn`.
            links: The lexicon, as (word, object) pairs.
        """
        training = to_training(training)
        words, objects = make_labelled_axis(training.words), make_labelled_axis(training.objects)
        lexicon = np.zeros((words.size, objects.size), dtype=bool)
        for word, referent in links:
            if word not in words or referent not in objects:
                raise ValueError(
                    f"links has ({word!r}, {referent!r}), but training lacks that word or object."
                )
            lexicon[words.get_index(word, "word"), objects.get_index(referent, "object")] = True
        return float(call_jitted(score_lexicon, self._make_scorer(training), lexicon))

    def _make_scorer(self, training: Training) -> LexiconScorer:
        parameters = float(self.alpha), float(self.gamma), float(self.kappa)
        return make_scorer(training, *parameters, int(self.rsa_depth), float(self.rsa_alpha))
