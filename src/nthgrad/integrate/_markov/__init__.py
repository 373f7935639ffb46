"""Means over Markov chains."""
