"""Runs of linear layers and activations, taken a few points at a time within the cache."""
