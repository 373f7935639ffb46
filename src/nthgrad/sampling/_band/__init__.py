"""Resampling along one axis, as a product with a sparse matrix that is known beforehand."""

from nthgrad.sampling._band import cpu, portable  # noqa: F401, they register themselves
