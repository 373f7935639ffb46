"""Interpolation of samples on a line."""

from nthgrad.interpolate._interp1d import Interp1D

__all__ = ["Interp1D"]
