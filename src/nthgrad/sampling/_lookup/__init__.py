"""Sampling with all that surrounds it: a fill, labels, SciPy's boundaries, and integer results."""
