"""Batch shapes."""

from collections.abc import Sequence


def broadcast(function: str, **shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcast batch shapes. PyTorch's own function imports SymPy."""
    result = [1] * max(map(len, shapes.values()))
    for shape in shapes.values():
        for axis, length in enumerate(shape, -len(shape)):
            if length != 1 and result[axis] not in (1, length):
                listed = ", ".join(f"{tuple(s)} for {name}" for name, s in shapes.items())
                raise ValueError(f"{function}: batch dimensions must broadcast, got {listed}.")
            result[axis] = result[axis] if length == 1 else length
    return tuple(result)
