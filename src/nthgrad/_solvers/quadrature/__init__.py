"""Integrals over an interval."""
