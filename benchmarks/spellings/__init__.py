"""Each question in several natural spellings, none of them tuned: `python -m benchmarks.spellings`."""

from . import bayesian_network, mazes, planner, reference_game

FAMILIES = {
    "planner": planner.FAMILY,
    "reference-game": reference_game.FAMILY,
    "bayesian-network": bayesian_network.FAMILY,
    "mazes": mazes.FAMILY,
}
