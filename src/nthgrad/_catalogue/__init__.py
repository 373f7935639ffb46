"""What is known about each of PyTorch's operators, and the repairs of those at fault."""
