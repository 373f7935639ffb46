"""Roots and fits in a kernel, where each vector lane iterates by itself."""
