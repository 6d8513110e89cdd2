"""Distributions as data frames, text and plots."""
