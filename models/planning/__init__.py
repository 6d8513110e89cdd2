"""Agents that plan and learn over time, and observers who reason about them, one model to a module."""
