"""Elementwise functions, products, layer norm and softmax of jets, each as one kernel."""

from nthgrad._taylor._fused import cpu, portable, triton  # noqa: F401
