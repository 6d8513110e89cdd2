"""Exact inference by running a function once for each combination of its choices."""
