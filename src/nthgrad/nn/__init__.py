"""Modules built on nthgrad's operators."""

from nthgrad.nn._activation import FusedBiasLeakyReLU
from nthgrad.nn._attention import MSDeformAttn
from nthgrad.nn._tacotron import Tacotron2Loss

__all__ = ["FusedBiasLeakyReLU", "MSDeformAttn", "Tacotron2Loss"]
