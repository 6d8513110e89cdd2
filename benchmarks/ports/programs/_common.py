"""Helper functions that several ports use. `_common.wppl` has their WebPPL equivalents."""

import numpyro
import numpyro.distributions as dist

OFFSETS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
# "#" is a wall. The restaurants are Donut North (D), Donut South (S), Noodle (N) and Vegetarian (V).
RESTAURANT_GRID = ["####V#", "###...", "##D.#.", "###.#.", "###...", "###.#N", "....##", "S##.##"]


def flip(probability):
    return numpyro.sample(None, dist.Bernoulli(probability))


def get_cell(grid, location):
    row, column = location
    return grid[row][column] if 0 <= row < len(grid) and 0 <= column < len(grid[0]) else "#"


def move(grid, location, direction):
    destination = (location[0] + OFFSETS[direction][0], location[1] + OFFSETS[direction][1])
    return location if get_cell(grid, destination) == "#" else destination


def list_moves(grid, location):
    return [direction for direction in OFFSETS if move(grid, location, direction) != location]
