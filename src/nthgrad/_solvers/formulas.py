"""Choices that read the same on Python's numbers, tensors and a kernel's vector lanes."""

from typing import Any


def larger(a: Any, b: Any) -> Any:
    if isinstance(a, float | int):
        return max(a, b) if isinstance(b, float | int) else b.clamp_min(a)
    return a.clamp_min(b)


def smaller(a: Any, b: Any) -> Any:
    if isinstance(a, float | int):
        return min(a, b) if isinstance(b, float | int) else b.clamp_max(a)
    return a.clamp_max(b)


def choose(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, bool):
        return a if condition else b
    return b.where(~condition, a) if isinstance(a, float | int) else a.where(condition, b)
