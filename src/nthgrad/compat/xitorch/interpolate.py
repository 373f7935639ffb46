"""`xitorch.interpolate`."""

from nthgrad.compat.xitorch._sampled import Interp1D

__all__ = ["Interp1D"]
