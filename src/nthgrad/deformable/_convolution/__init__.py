"""Deformable convolution."""

from nthgrad.deformable._convolution import portable, standard  # noqa: F401, they register themselves
