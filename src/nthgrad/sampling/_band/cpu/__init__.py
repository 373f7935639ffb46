"""The band form's CPU kernels."""

from nthgrad.sampling._band.cpu import plan  # noqa: F401, it registers itself
