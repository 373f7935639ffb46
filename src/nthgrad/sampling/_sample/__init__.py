"""Sampling and splatting at points."""

from nthgrad.sampling._sample import cpu, portable, standard, triton  # noqa: F401, they register themselves
