"""Plumbing that turns kernels into PyTorch operators."""
