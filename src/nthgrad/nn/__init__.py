"""Modules built on nthgrad's operators."""

from nthgrad.nn._activation import FusedBiasLeakyReLU
from nthgrad.nn._attention import MSDeformAttn
from nthgrad.nn._convolution import DeformConv2d
from nthgrad.nn._tacotron import Tacotron2Loss

__all__ = ["DeformConv2d", "FusedBiasLeakyReLU", "MSDeformAttn", "Tacotron2Loss"]
