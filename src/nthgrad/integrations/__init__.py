"""Patches that route other libraries to nthgrad. The public names are exported by `nthgrad`."""
