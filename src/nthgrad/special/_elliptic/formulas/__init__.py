"""Each integral and its partial derivatives, for tensors and kernels alike."""
