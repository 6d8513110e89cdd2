"""The move of a softmax player of tic-tac-toe, who simulates every continuation from seven empty cells.

From *Modeling Agents with Probabilistic Programs*, "Multi-agent models".
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port

LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
OPPONENTS = {"x": "o", "o": "x"}


def has_won(board, player):
    return any(all(board[cell] == player for cell in line) for line in LINES)


def get_utility(board, player):
    if has_won(board, player):
        return 10
    return -10 if has_won(board, OPPONENTS[player]) else 0


def simulate_game(board, cell, player, alpha):
    next_board = [*board[:cell], player, *board[cell + 1 :]]
    if has_won(next_board, player) or "." not in next_board:
        return next_board
    next_cell = numpyro.sample(None, choose_cell(next_board, OPPONENTS[player], alpha))
    return simulate_game(next_board, next_cell, OPPONENTS[player], alpha)


@infer
def predict_utility(board, cell, player, alpha):
    return get_utility(simulate_game(board, cell, player, alpha), player)


@infer
def choose_cell(board, player, alpha):
    cell = numpyro.sample("cell", Choice([cell for cell in range(9) if board[cell] == "."]))
    numpyro.factor("utility", alpha * predict_utility(board, cell, player, alpha).mean)
    return cell


PORT = Port(choose_cell, "alpha", 1.0, {"board": list("o....x..."), "player": "o"})
