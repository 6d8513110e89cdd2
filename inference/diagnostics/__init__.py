"""Errors, limits, source locations and progress bars."""
