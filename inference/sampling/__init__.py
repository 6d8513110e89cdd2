"""Approximate inference, by importance sampling and by Markov chain Monte Carlo."""
