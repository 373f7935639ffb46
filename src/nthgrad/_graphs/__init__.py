"""Formulas as graphs, and the Taylor coefficients of elementwise functions."""
