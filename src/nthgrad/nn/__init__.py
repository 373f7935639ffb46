"""Modules built on nthgrad's operators."""

from nthgrad.nn._activation import FusedBiasLeakyReLU
from nthgrad.nn._attention import MSDeformAttn

__all__ = ["FusedBiasLeakyReLU", "MSDeformAttn"]
