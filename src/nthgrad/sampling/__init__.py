"""Interpolation at arbitrary points. The public names are exported by `nthgrad`."""
