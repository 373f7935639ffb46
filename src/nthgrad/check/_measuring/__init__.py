"""Measuring slopes by differences, and comparing the operator's own with them."""
