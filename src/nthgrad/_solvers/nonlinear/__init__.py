"""Roots, fixed points and minima."""
