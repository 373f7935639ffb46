"""Kernels that are written and compiled at run time."""
