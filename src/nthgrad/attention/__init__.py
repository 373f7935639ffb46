"""Softmax attention. The public name is exported by `nthgrad`."""
