"""Iteration to a fixed point, and its derivatives."""
