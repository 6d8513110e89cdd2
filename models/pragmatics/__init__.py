"""Speakers and listeners with compositional, incremental or iterated reasoning, one model to a module."""
