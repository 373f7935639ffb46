"""Interpolation at arbitrary points. The public names are exported by `nthgrad`."""

from nthgrad.sampling import _stored  # noqa: F401, it registers an operator
