"""Operators of PyTorch with a missing or a wrong derivative, written in ones without.

Each function has its operator's arguments, which that operator has already checked.
"""
