"""Other tools' names and signatures, on nthgrad's operators."""

from nthgrad.compat import mxnet, torch

__all__ = ["mxnet", "torch"]
