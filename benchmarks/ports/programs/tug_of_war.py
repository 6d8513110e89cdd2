"""Infer two players' strengths from matches between teams of two, in which a player may be lazy.

From Forest's "Tug of War". It samples eight matches by rejection; this enumerates the first three.
"""

from gricean.inference import infer, require

from ..port import Port
from ._common import flip

TEAMS = [["Alice", "Bob"], ["Sue", "Tom"]]
WINNERS = [0, 1, 0]


@infer
def infer_strengths(laziness):
    strengths = {player: 10 if flip(0.5) else 5 for team in TEAMS for player in team}

    def sample_force(team):
        return sum(strengths[player] / 2 if flip(laziness) else strengths[player] for player in team)

    for winner in WINNERS:
        require(winner == (1 if sample_force(TEAMS[0]) < sample_force(TEAMS[1]) else 0))
    return [strengths["Alice"], strengths["Bob"]]


PORT = Port(infer_strengths, "laziness", 1 / 3)
