"""Operators on which to score a derivative checker: with planted faults, and correct but awkward.

The labels are model-labelled. Each fault is a stated departure from a textbook formula.
"""
