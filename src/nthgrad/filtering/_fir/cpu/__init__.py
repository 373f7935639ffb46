"""FIR resampling on the CPU."""

from nthgrad.filtering._fir.cpu import plan  # noqa: F401, it registers itself
