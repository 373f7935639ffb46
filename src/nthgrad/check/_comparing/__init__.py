"""Comparing an operator with a reference."""
