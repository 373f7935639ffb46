"""The elliptic integrals on the CPU."""

from nthgrad.special._elliptic.cpu import plan  # noqa: F401, it registers itself
