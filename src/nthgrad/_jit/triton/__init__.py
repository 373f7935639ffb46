"""GPU kernels: writing Triton source, and launching it."""
