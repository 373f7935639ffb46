"""What a user may have saved. Cases are only ever added, since saved files name them."""

import importlib
import pkgutil

import torch
from torch.func import grad, jvp

import nthgrad
from nthgrad import check, copula, integrate, interpolate, linalg, optimize
from nthgrad.compat import mmcv2, xitorch

LEVELS = [(2, 3), (1, 2)]


def _image(*channels):
    """An image, and for a 2 × 2 kernel perhaps its offsets and its mask."""
    return torch.randn(1, 2, 3, 4), *(torch.rand(1, count, 2, 3) for count in channels)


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
    "DeformConv2d": (lambda: nthgrad.nn.DeformConv2d(2, 3, 2), lambda: _image(8, 4)),
    "mmcv DeformConv2d": (lambda: mmcv2.DeformConv2d(2, 3, 2), lambda: _image(8)),
    "DeformConv2dPack": (lambda: mmcv2.DeformConv2dPack(2, 3, 2), _image),
    "ModulatedDeformConv2d": (lambda: mmcv2.ModulatedDeformConv2d(2, 3, 2), lambda: _image(8, 4)),
    "ModulatedDeformConv2dPack": (lambda: mmcv2.ModulatedDeformConv2dPack(2, 3, 2), _image),
    "MultiScaleDeformableAttention": (
        lambda: mmcv2.MultiScaleDeformableAttention(4, 2, 2, 2, dropout=0, batch_first=True),
        lambda: (torch.rand(2, 8, 4), *[None] * 5, torch.rand(2, 8, 2, 2), LEVELS),
    ),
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
    "sparse adjoint": (
        lambda: linalg.LinearOperator.m(_MATRIX.to_sparse()).H,
        lambda A: A.mv(_KNOTS[2:]),
    ),
    "function": (
        lambda: linalg.LinearOperator.from_function(torch.neg, (4, 4)),
        lambda A: A.mv(_KNOTS),
    ),
    "xitorch matrix": (lambda: xitorch.LinearOperator.m(_MATRIX), lambda A: A.rmv(_KNOTS[2:])),
    "xitorch Interp1D": (
        lambda: xitorch.interpolate.Interp1D(_KNOTS, _KNOTS.sin()),
        lambda f: f(_KNOTS / 3),
    ),
    "xitorch SQuad": (lambda: xitorch.integrate.SQuad(_KNOTS), lambda q: q.cumsum(_KNOTS.sin())),
    "pure function": (lambda: xitorch.get_pure_function(torch.sin), lambda f: f(_KNOTS)),
    "Packer": (lambda: xitorch.Packer([_KNOTS, _MATRIX]), lambda p: p.get_param_tensor()),
    "Case": (lambda: check.Case(torch.sin, _KNOTS), lambda case: case.fcn(case.inputs)),
    "Eigenpairs": (
        lambda: linalg.symeig(_MATRIX @ _MATRIX.T, return_status=True),
        lambda pairs: (pairs.eigenvalues, pairs.eigenvectors, pairs.status.converged),
    ),
    "SingularTriplets": (lambda: linalg.svd(_MATRIX), lambda found: (found.U, found.S, found.Vh)),
    "Event": (
        lambda: integrate.solve_event(lambda t, y: y, 0, _KNOTS[1], lambda t, y: y - 2, t_max=1),
        lambda event: (event.t, event.y),
    ),
    "Resampled": (
        lambda: nthgrad.resample(_MATRIX[None, None], torch.eye(3), spacing=0.5),
        lambda scan: (scan.volume, scan.affine),
    ),
    "ConvergenceError": (
        lambda: optimize.ConvergenceError("No root.", optimize.Status(*_KNOTS[:3])),
        lambda error: (error.status.converged, error.status.iterations, error.status.residual),
    ),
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
    "bands": (lambda x: nthgrad.resize(x, (4, 3), "bicubic"), [(1, 2, 3, 4)]),
    "deform_conv": (nthgrad.deform_conv2d, [(1, 2, 3, 3), (1, 8, 2, 2), (3, 2, 2, 2)]),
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


def short_sum(x):
    """A kernel that leaves out the last element."""
    return x[..., :-1].sum(-1)


def whole_sum(x):
    return x.sum(-1)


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
