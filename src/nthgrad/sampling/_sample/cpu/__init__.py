"""The sampling form as vector kernels for the host processor."""

from nthgrad.sampling._sample.cpu import plan  # noqa: F401, it registers itself
