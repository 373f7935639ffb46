"""Samples, and a spline from a dense system, for the tests of `Interp1D` and `SQuad`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ENDS = [
    "not-a-knot",
    "natural",
    "clamped",
    "periodic",
    ((1, 0.7), (2, -1.3)),
    ((2, 0.4), "not-a-knot"),
    ("not-a-knot", (1, 2.0)),
]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def positions(count):
    return (0.5 + torch.rand(count, dtype=torch.float64)).cumsum(0)


def samples(count, bc_type=None):
    y = normal(2, count)
    if bc_type == "periodic":
        y[:, -1] = y[:, 0]
    return positions(count), y


def for_scipy(bc_type):
    """SciPy wants an end's value once for each of the two rows of samples."""
    if isinstance(bc_type, str):
        return bc_type
    return [end if isinstance(end, str) else (end[0], [end[1]] * 2) for end in bc_type]


def truncated_powers(x, points, degree=3):
    """A basis of not-a-knot splines on `x`, or with degree 4 its integrals from `x[0]`."""
    shifted = points[:, None] - x[0]
    powers = [shifted ** (p + 1) / (p + 1) if degree == 4 else shifted**p for p in range(4)]
    kinks = (points[:, None] - x[2:-2]).relu() ** degree / (degree - 2) ** 2
    return torch.cat((*powers, kinks), 1)


def dense_spline(x, y, points, degree=3):
    return truncated_powers(x, points, degree) @ (torch.linalg.inv(truncated_powers(x, x)) @ y)


class CountElements(TorchDispatchMode):
    """Counts operations, and the elements that they write."""

    calls = elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls += 1
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.elements += result.numel()
        return result
