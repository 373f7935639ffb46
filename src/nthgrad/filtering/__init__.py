"""FIR resampling and fused activations. The public names are exported by `nthgrad`."""
