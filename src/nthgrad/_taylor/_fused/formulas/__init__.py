"""What the kernels compute, written once for all back ends."""
