"""Correct operators, at inputs or with habits that make differences hard to trust."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import nthgrad
from tests.check.corpus.entry import Entry, Operator, custom, exactly, fixed_point, normal, uniform

F32, C64, C128 = torch.float32, torch.complex64, torch.complex128


def _equilibrium(tolerance: float) -> Operator:
    def slope(g: Tensor, x: Tensor) -> Tensor:
        gain = 1 - operator(x) ** 2
        return g * gain / (1 - gain / 2)

    operator = custom(lambda x: fixed_point(x, tolerance), slope)
    return operator


def _noisy_sine(level: float) -> Operator:
    noise = torch.Generator().manual_seed(torch.initial_seed())
    return lambda x: x.sin() + level * torch.randn(x.shape, generator=noise, dtype=x.dtype)


def _network(dtype: torch.dtype) -> nn.Module:
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(inplace=True), nn.Linear(32, 3)).to(dtype)


def _doubled_twice(x: Tensor) -> tuple[Tensor, Tensor]:
    doubled = 2 * x
    return doubled, doubled


def _inner_gradient(x: Tensor) -> Tensor:
    return torch.autograd.grad(x.sin().prod(), x, create_graph=True)[0]


def _pixel_centres() -> Tensor:
    return nthgrad.affine_grid(torch.eye(2, 3, dtype=torch.float64)[None], (5, 5), True)


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g * ctx.saved_tensors[0].cos()


# fmt: off
_BUILDERS = {
    "relu at 0": lambda: (torch.relu, exactly(-1, 0, 0, 2)),
    "abs at 0, in float32": lambda: (torch.abs, exactly(0, 0, 0, dtype=F32)),
    "clamp at its bounds": lambda: (torch.clamp, exactly(-1, 1, 0.5, 3), -1, 1),
    "maximum with ties": lambda: (torch.amax, exactly([1, 3, 3, 2], [5, 5, 5, 5]), 1),
    "tie across inputs": lambda: (torch.maximum, exactly(1, 2, 5), exactly(0, 2, 7)),
    "sort with ties": lambda: (torch.sort, torch.randint(3, (12,)).double()),
    "median of equals": lambda: (torch.median, torch.ones(31, dtype=torch.float64)),
    "max pool of a plateau": lambda: (F.max_pool2d, torch.randint(2, (1, 6, 6)).double(), 2),
    "norm at 0": lambda: (lambda x: x.norm(dim=1), exactly([0, 0], [3, 4])),
    "Huber loss at its seam": lambda: (F.huber_loss, exactly(1, -1, 0.2), exactly(0, 0, 0)),
    "sampling at pixel centres": lambda: (
        nthgrad.grid_sample, normal(1, 2, 5, 5), _pixel_centres(), "bilinear", "zeros", True),
    "floor at whole numbers": lambda: (lambda x: x * x.floor(), exactly(1, 2, 2.5, -0.3)),
    "log from 1e-6 to 1e6": lambda: (torch.log, 10 ** uniform(-6, 6, 20)),
    "reciprocal of 1e-6, in float32": lambda: (torch.reciprocal, uniform(1e-6, 2e-6, 6, dtype=F32)),
    "exp(x) - 1 at 1e-6, in float32": lambda: (lambda x: x.exp() - 1, 1e-6 * normal(6, dtype=F32)),
    "sine at 1e6": lambda: (torch.sin, uniform(5e5, 1e6, 6)),
    "cube at 1e6, in float32": lambda: (lambda x: x**3, 1e6 * normal(6, dtype=F32)),
    "a large offset": lambda: (lambda x: x.sin() + 1e8, normal(6)),
    "a steep tanh": lambda: (lambda x: torch.tanh(1e4 * x), 1e-4 * normal(6)),
    "saturated sigmoid, in float32": lambda: (torch.sigmoid, 15 * normal(20, dtype=F32)),
    "acos near 1": lambda: (torch.acos, 1 - 10 ** uniform(-9, -6, 6)),
    "sqrt at and near 0": lambda: (torch.sqrt, exactly(0, 1e-12, 1e-6, 1)),
    "logit near both ends": lambda: (torch.logit, exactly(1e-7, 0.5, 1 - 1e-7)),
    "softmax under a mask": lambda: (torch.softmax, exactly(0.3, -torch.inf, 1.2, -0.5), 0),
    "a sum that is constant": lambda: (lambda x: x.softmax(0).sum(), normal(6)),
    "mean of 2000, in float32": lambda: (lambda x: x.square().mean(), normal(2000, dtype=F32)),
    "inverse of a Hilbert matrix": lambda: (
        torch.linalg.inv, 1 / (1 + torch.arange(5.0).double() + torch.arange(5.0)[:, None])),
    "equilibrium to 1e-6": lambda: (_equilibrium(1e-6), normal(5)),
    "equilibrium to 1e-10": lambda: (_equilibrium(1e-10), normal(5)),
    "noise of 1e-7": lambda: (_noisy_sine(1e-7), normal(6)),
    "float32 inside float64": lambda: (lambda x: x.float().tanh().double(), normal(6)),
    "dropout": lambda: (F.dropout, normal(20)),
    "complex modulus and phase": lambda: (lambda z: (z.abs(), z.angle()), normal(5, dtype=C128)),
    "FFT in complex64": lambda: (lambda z: torch.fft.fft(z) * z.conj(), normal(8, dtype=C64)),
    "a ReLU network, in float32": lambda: (_network(F32), normal(4, 6, dtype=F32)),
    "duplicate outputs": lambda: (custom(_doubled_twice, lambda a, b, x: 2 * (a + b)), normal(4)),
    "a gradient taken inside": lambda: (_inner_gradient, normal(4)),
    "once differentiable": lambda: (_FirstOrderOnly.apply, normal(4)),
}
# fmt: on

AWKWARD = {name: Entry(build) for name, build in _BUILDERS.items()}
