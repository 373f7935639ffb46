"""Kinks that cancel, as those of `relu(x) - relu(-x)` do.

PyTorch gives each kink a slope of its own, though x cannot lie on both sides of zero. If all kinks
of x take one side, the derivatives are those of a smooth piece, and so right wherever they exist.
"""
