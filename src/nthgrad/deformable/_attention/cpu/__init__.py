"""Deformable attention on the CPU."""

from nthgrad.deformable._attention.cpu import plan  # noqa: F401, it registers itself
