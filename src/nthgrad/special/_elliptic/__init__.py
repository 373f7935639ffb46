"""The elliptic integrals."""

from nthgrad.special._elliptic import cpu, portable  # noqa: F401, they register themselves
