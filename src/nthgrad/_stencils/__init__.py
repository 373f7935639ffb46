"""Interpolation: which pixels a point reads, and the sum over them."""
