"""What "Anne or Bob or both" conveys, when "Anne" may or may not mean Anne alone.

    U(u, b, l)    = mean over w ∈ b of log L₀(w | u, l), minus C(u)
    S₁(u | b, l)  ∝ exp(α U(u, b, l))
    L₁(b, l | u)  ∝ P(b) S₁(u | b, l)
    S₁′(u, l | b) ∝ exp(α U(u, b, l))
    L₁′(b, l | u) ∝ P(b) S₁′(u, l | b)

A belief b is the set of worlds that the speaker considers possible. S₁ has a fixed lexicon l; S₁′ chooses l.

After Bergen, Levy and Goodman (2016), "Pragmatic reasoning through semantic inference". Textbook chapter 8.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpyro
from jax.typing import ArrayLike

from ...inference import Choice, infer, require


class Language(NamedTuple):
    """The worlds, the utterances and the candidate lexicons."""

    worlds: Sequence[str]
    utterances: Sequence[str]
    """Words, or words joined by " or "."""
    lexicons: Mapping[str, Mapping[str, set[str]]]
    """For each lexicon, the worlds in which each word is true."""


WHO_CAME = Language(
    worlds=["A", "B", "AB"],
    utterances=["Anne", "Bob", "both", "Anne or Bob", "Anne or both", "Bob or both", "Anne or Bob or both"],
    lexicons={
        "exclusive": {"Anne": {"A"}, "Bob": {"B"}, "both": {"AB"}},
        "inclusive": {"Anne": {"A", "AB"}, "Bob": {"B", "AB"}, "both": {"AB"}},
    },
)


@infer
def belief_prior(worlds: Sequence[str]) -> object:
    """P(b): the prior over nonempty subsets of `worlds`. More knowledge favours smaller subsets."""
    beliefs = [belief for size in range(len(worlds)) for belief in combinations(worlds, size + 1)]
    knowledge: Any = numpyro.sample("knowledge", Choice([0, 1, 2, 3]))
    return numpyro.sample("belief", Choice(beliefs, logits=[-knowledge * len(b) for b in beliefs]))


@infer
def literal_listener(utterance: str, lexicon: str, language: Language = WHO_CAME) -> object:
    """L₀: infers the world from `utterance`, under the lexicon named `lexicon`.

    `language` is as for `pragmatic_listener`.
    """
    world = numpyro.sample("world", Choice(language.worlds))
    require(any(world in language.lexicons[lexicon][word] for word in utterance.split(" or ")))
    return world


def utility(
    utterance: Any,
    belief: Sequence[str],
    lexicon: Any,
    cost_or: ArrayLike,
    cost_both: ArrayLike,
    language: Language,
) -> ArrayLike:
    """Return U(u, b, l) for `utterance`, `belief` and `lexicon`.

    `cost_or`, `cost_both` and `language` are as for `pragmatic_listener`.
    """
    informativity = Choice(belief).expectation(literal_listener(utterance, lexicon, language).log_prob)
    return informativity - cost_or * utterance.count(" or ") - cost_both * utterance.count("both")


@infer
def speaker(
    belief: Sequence[str],
    lexicon: str,
    alpha: ArrayLike = 5.0,
    cost_or: ArrayLike = 0.2,
    cost_both: ArrayLike = 0.1,
    language: Language = WHO_CAME,
) -> object:
    """S₁: chooses an utterance for `belief`, given `lexicon`.

    `alpha`, `cost_or`, `cost_both` and `language` are as for `pragmatic_listener`.
    """
    utterance = numpyro.sample("utterance", Choice(language.utterances))
    numpyro.factor("utility", alpha * utility(utterance, belief, lexicon, cost_or, cost_both, language))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any,
    alpha: ArrayLike = 5.0,
    cost_or: ArrayLike = 0.2,
    cost_both: ArrayLike = 0.1,
    language: Language = WHO_CAME,
) -> object:
    """L₁: infers the speaker's `belief` and `lexicon`.

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        cost_or: The cost of each "or".
        cost_both: The cost of each "both".
        language: The worlds, utterances and lexicons.

    >>> pragmatic_listener("Anne or Bob").marginal("belief").mode
    ('A', 'B')
    """
    belief: Any = numpyro.sample("belief", belief_prior(language.worlds))
    lexicon: Any = numpyro.sample("lexicon", Choice(list(language.lexicons)))
    numpyro.sample("heard", speaker(belief, lexicon, alpha, cost_or, cost_both, language), obs=utterance)
    return {"belief": belief, "lexicon": lexicon}


@infer
def choosing_speaker(
    belief: Sequence[str],
    alpha: ArrayLike = 5.0,
    cost_or: ArrayLike = 0.2,
    cost_both: ArrayLike = 0.1,
    language: Language = WHO_CAME,
) -> object:
    """S₁′: jointly chooses an utterance and a lexicon for `belief`.

    `alpha`, `cost_or`, `cost_both` and `language` are as for `pragmatic_listener`.
    """
    utterance = numpyro.sample("utterance", Choice(language.utterances))
    lexicon = numpyro.sample("lexicon", Choice(list(language.lexicons)))
    numpyro.factor("utility", alpha * utility(utterance, belief, lexicon, cost_or, cost_both, language))
    return {"utterance": utterance, "lexicon": lexicon}


@infer
def choice_listener(
    utterance: str,
    alpha: ArrayLike = 5.0,
    cost_or: ArrayLike = 0.2,
    cost_both: ArrayLike = 0.1,
    language: Language = WHO_CAME,
) -> object:
    """L₁′: infers the speaker's belief and chosen lexicon from `utterance`.

    `alpha`, `cost_or`, `cost_both` and `language` are as for `pragmatic_listener`.
    """
    belief: Any = numpyro.sample("belief", belief_prior(language.worlds))
    act: Any = numpyro.sample("act", choosing_speaker(belief, alpha, cost_or, cost_both, language))
    require(act["utterance"] == utterance)
    return {"belief": belief, "lexicon": act["lexicon"]}
