"""The sampling form as vector kernels for the host processor."""
