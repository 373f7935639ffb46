"""Bias, activation, gain and clamp in one pass."""

from nthgrad.filtering._activation import cpu, portable, standard, triton  # noqa: F401, they register themselves
