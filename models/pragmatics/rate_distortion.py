"""Rate-distortion RSA: a speaker who favours the utterances that are already in frequent use.

    Sₜ(u | m) ∝ Sₜ₋₁(u) exp(α (log Lₜ₋₁(m | u) − C(u)))
    Sₜ(u)     = Σ_m P(m) Sₜ(u | m)
    Lₜ(m | u) = P(m) Sₜ(u | m) / Sₜ(u)

The recursion lowers I(M; U) − α E[log L(m | u) − C(u)] at each step. The agents at depth t are conditionals
of one joint distribution P(m) Sₜ(u | m), which is the state of the iteration. It starts from the literal
listener, with S₀(u) uniform over the utterances that are true of some meaning.

Zaslavsky, Hu and Levy (2020), "A rate-distortion view of human pragmatic reasoning".
"""

from typing import cast

import numpyro

from ...inference import Choice, find_fixed_point, infer, require, temper
from .. import rsa


@infer
def literal_usage(game: rsa.Game) -> object:
    """The joint distribution S₀(u) L₀(m | u) of `game`."""
    utterance = numpyro.sample("utterance", Choice(game.utterances))
    meaning = numpyro.sample("meaning", rsa.literal_listener(utterance, game))
    return {"meaning": meaning, "utterance": utterance}


@infer
def listener(utterance: object, usage: Choice) -> object:
    """L(m | u): infers the meaning of `utterance` under the joint distribution `usage`."""
    pair = cast(dict[str, object], numpyro.sample("pair", usage))
    require(pair["utterance"] == utterance)
    return pair["meaning"]


@infer
def speaker(meaning: object, usage: Choice, game: rsa.Game) -> object:
    """S(u | m): chooses an utterance for `meaning` in `game`, given the joint distribution `usage`."""
    utterance = numpyro.sample("utterance", usage.marginal("utterance"))
    utility = listener(utterance, usage).log_prob(meaning) - game.cost(utterance)
    numpyro.factor("utility", temper(utility, game.alpha))
    return utterance


@infer
def next_usage(usage: Choice, game: rsa.Game) -> object:
    """The joint distribution P(m) S(u | m) of `game`, one level deeper than `usage`."""
    meaning = numpyro.sample("meaning", game.prior)
    return {"meaning": meaning, "utterance": numpyro.sample("utterance", speaker(meaning, usage, game))}


def find_limit_usage(game: rsa.Game) -> Choice:
    """Return the joint distribution at the fixed point of `game`. An utterance may have probability near 0.

    >>> faces = ["moustache", "moustache glasses", "glasses hat"]
    >>> game = rsa.Game(Choice(faces), ["moustache", "glasses", "hat"], lambda word, face: word in face, 2.0)
    >>> print(f"{listener('glasses', find_limit_usage(game)).prob('moustache glasses'):.2f}")
    1.00
    """
    return find_fixed_point(lambda usage: next_usage(usage, game), literal_usage(game))
