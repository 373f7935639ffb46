"""Grounding DINO's operator, in place of its compiled extension."""

from nthgrad.compat import _modules
from nthgrad.compat.deformable_detr import EXTENSION_FUNCTIONS

__all__ = ["install"]


def install() -> None:
    """Stand in for `groundingdino._C`. Call it before importing the repository's code."""
    _modules.provide_extension("groundingdino._C", EXTENSION_FUNCTIONS)
