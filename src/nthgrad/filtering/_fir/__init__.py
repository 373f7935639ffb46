"""FIR resampling: insert zeros, pad, convolve and decimate."""

from nthgrad.filtering._fir import cpu, portable, standard, triton  # noqa: F401, they register themselves
