"""Operators that sample at learned offsets."""
