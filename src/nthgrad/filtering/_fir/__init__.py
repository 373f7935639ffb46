"""FIR resampling: insert zeros, pad, convolve and decimate."""
