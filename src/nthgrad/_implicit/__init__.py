"""Derivatives of implicitly defined values, and capture of the tensors that a callable uses."""
