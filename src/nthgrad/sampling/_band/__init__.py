"""Resampling axis by axis: a product with a banded matrix along each."""

from nthgrad.sampling._band import cpu, portable, triton  # noqa: F401, they register
