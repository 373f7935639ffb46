"""What a user may have saved. It uses only the first release's public names."""

import importlib
import pkgutil

import torch
from torch.func import grad, jvp

import nthgrad
from nthgrad import copula, integrate, interpolate, linalg

LEVELS = [(2, 3), (1, 2)]

# How to make each public module, and how to draw its arguments.
MODULES = {
    "MSDeformAttn": (
        lambda: nthgrad.nn.MSDeformAttn(4, 2, 2, 2),
        lambda: (torch.rand(2, 3, 4), torch.rand(2, 3, 2, 2), torch.rand(2, 8, 4), LEVELS),
    ),
    "FusedBiasLeakyReLU": (
        lambda: nthgrad.nn.FusedBiasLeakyReLU(3, 0.1, 2),
        lambda: (torch.randn(2, 3, 4),),
    ),
    "Tacotron2Loss": (
        lambda: nthgrad.nn.Tacotron2Loss(),
        lambda: (
            (*torch.rand(2, 2, 3, 4), torch.rand(2, 4)),
            (torch.rand(2, 3, 4), torch.rand(2, 4)),
        ),
    ),
    "MixExpPhi": (lambda: copula.MixExpPhi(), lambda: (torch.rand(4),)),
    "DiracPhi": (lambda: copula.DiracPhi(2, [3, 3], (0, 1), (0, 2)), lambda: (torch.rand(4),)),
    "PhiInv": (lambda: copula.PhiInv(copula.MixExpPhi()), lambda: (torch.rand(4),)),
    "Copula": (lambda: copula.Copula(copula.MixExpPhi()), lambda: (torch.rand(4, 2),)),
}

_KNOTS, _MATRIX = torch.tensor([0.0, 1, 2, 4]), torch.tensor([[2.0, 0], [1, 4]])
# Other objects that a module may hold: how to make each, and how to use it.
OBJECTS = {
    "matrix": (
        lambda: linalg.LinearOperator.m(_MATRIX),
        lambda A: linalg.solve(A, _KNOTS[:2, None]),
    ),
    "operator": (
        lambda: 2 * (A := linalg.LinearOperator.m(_MATRIX)).H @ A - A,
        lambda A: A.mv(_KNOTS[2:]),
    ),
    "Interp1D": (lambda: interpolate.Interp1D(_KNOTS, _KNOTS.sin()), lambda f: f(_KNOTS / 3)),
    "SQuad": (lambda: integrate.SQuad(_KNOTS), lambda rule: rule.cumsum(_KNOTS.sin())),
}

# A call of each family of kernels, and its arguments' shapes.
KERNELS = {
    "sample": (
        lambda x, grid: nthgrad.grid_sample(x, grid, "bicubic"),
        [(1, 2, 3, 4), (1, 2, 2, 2)],
    ),
    "attend": (
        lambda v, p, w: nthgrad.ms_deform_attn(v, LEVELS, p, w),
        [(1, 8, 2, 2), (1, 2, 2, 2, 2, 2), (1, 2, 2, 2, 2)],
    ),
    "resample": (lambda x, f: nthgrad.upfirdn2d(x, f, 2, 1, 1), [(1, 2, 3, 2), (2, 3)]),
    "activate": (lambda x, b: nthgrad.bias_act(x, b, act="swish"), [(2, 3, 2), (3,)]),
    "elliptic": (nthgrad.special.elliprf, [(3,)] * 3),
}


class Program(torch.nn.Module):
    """A call and its derivatives, whose operands an exported program names too."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        gradients = grad(lambda given: self.function(*given).sum())(arguments)
        return *jvp(self.function, arguments, arguments), *gradients


class Doubled(torch.autograd.Function):
    """The sine, with twice its slope."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent * ctx.saved_tensors[0].cos()


def public_callables():
    """Return every public function and class, by its full name."""
    names = [info.name for info in pkgutil.walk_packages(nthgrad.__path__, "nthgrad.")]
    modules = [importlib.import_module(n) for n in ["nthgrad", *names] if "._" not in n]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
        if hasattr(getattr(module, name), "__qualname__")
    }
