"""Compiles a graph to an XLA program, and evaluates it."""
