"""Pickles and deep copies."""

import copy
import importlib
import io
import pickle
import pkgutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nthgrad
from nthgrad import copula, integrate, interpolate, linalg
from nthgrad.compat import mmcv2
from tests.derivatives import as_tuple
from tests.stacks.cases import LEVELS


def through_torch_save(original):
    saved = io.BytesIO()
    torch.save(original, saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def through_pickle(original):
    return pickle.loads(pickle.dumps(original))


each_way = pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])


class Equilibrium(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def step(self, y, x):
        return (self.layer(y) / 3 + x).tanh()

    def forward(self, x):
        return nthgrad.optimize.equilibrium(self.step, torch.zeros_like(x), [x])


def convolution(channels, *per_pixel):
    def arguments():
        return torch.rand(1, channels, 3, 3), *(torch.rand(1, n, 2, 2) for n in per_pixel)

    return lambda make: make(channels, 3, 2), arguments


# How to make each module, and its arguments.
MODULES = {
    nthgrad.nn.MSDeformAttn: (
        lambda make: make(8, 2, 2, 2),
        lambda: (torch.rand(2, 3, 8), torch.rand(2, 3, 2, 2), torch.rand(2, 26, 8), LEVELS),
    ),
    nthgrad.nn.FusedBiasLeakyReLU: (lambda make: make(3, 0.1, 2), lambda: (torch.randn(2, 3, 4),)),
    nthgrad.nn.Tacotron2Loss: (
        lambda make: make(),
        lambda: (
            (*torch.rand(2, 2, 3, 4), torch.rand(2, 4)),
            (torch.rand(2, 3, 4), torch.rand(2, 4)),
        ),
    ),
    mmcv2.MultiScaleDeformableAttention: (
        lambda make: make(8, 2, 2, 2, dropout=0, batch_first=True),
        lambda: (torch.rand(2, 26, 8), *[None] * 5, torch.rand(2, 26, 2, 2), LEVELS),
    ),
    nthgrad.nn.DeformConv2d: convolution(2, 8),
    mmcv2.DeformConv2d: convolution(2, 8),
    mmcv2.DeformConv2dPack: convolution(2),
    mmcv2.ModulatedDeformConv2d: convolution(2, 8, 4),
    mmcv2.ModulatedDeformConv2dPack: convolution(2),
    copula.MixExpPhi: (lambda make: make(), lambda: (torch.rand(4),)),
    copula.DiracPhi: (lambda make: make(2, [3, 3], (0, 1), (0, 2)), lambda: (torch.rand(4),)),
    copula.PhiInv: (lambda make: make(copula.MixExpPhi()), lambda: (torch.rand(4),)),
    copula.Copula: (lambda make: make(copula.MixExpPhi()), lambda: (torch.rand(4, 2),)),
    Equilibrium: (lambda make: make(), lambda: (torch.rand(2, 3),)),
}


def public_members():
    compat = pkgutil.iter_modules(nthgrad.compat.__path__, "nthgrad.compat.")
    adapters = [importlib.import_module(m.name) for m in compat if "._" not in m.name]
    packages = [nthgrad, nthgrad.nn, nthgrad.optimize, linalg, copula, integrate, interpolate]
    members = [getattr(module, name) for module in packages + adapters for name in module.__all__]
    return [member for member in members if callable(member)]


def test_the_table_has_every_public_module():
    classes = [member for member in public_members() if isinstance(member, type)]
    assert {kind for kind in classes if issubclass(kind, nn.Module)} == {*MODULES} - {Equilibrium}


@each_way
def test_a_module_may_hold_any_public_function(duplicate):
    assert duplicate(public_members()) == public_members()


@each_way
@pytest.mark.parametrize("kind", MODULES, ids=lambda kind: kind.__name__)
def test_a_modules_copy_trains_on_its_own(kind, duplicate):
    build, draw = MODULES[kind]
    original, arguments = build(kind), draw()
    with nthgrad.backend("portable"):
        expected = as_tuple(original(*arguments))  # Whatever a call caches is copied too.
        twin = duplicate(original)
        got = as_tuple(twin(*arguments))
    assert_close(got, expected, rtol=0, atol=0)
    if parameters := list(twin.parameters()):
        got[0].square().sum().backward()
        assert all(parameter.grad is None for parameter in original.parameters())
        expected[0].square().sum().backward()
        assert_close([p.grad for p in parameters], [p.grad for p in original.parameters()])


@each_way
def test_objects_that_hold_tensors(duplicate):
    matrix, x = torch.tensor([[2.0, 0.0], [1.0, 4.0]]), torch.tensor([0.0, 1.0, 2.0, 4.0])
    for operator in map(linalg.LinearOperator.m, (matrix, matrix.to_sparse())):
        assert_close(linalg.solve(duplicate(operator), matrix), torch.eye(2))
    assert_close(duplicate(interpolate.Interp1D(x, x**3))(x / 2), x**3 / 8)
    assert_close(duplicate(integrate.SQuad(x, "simpson")).cumsum(3 * x**2), x**3)


@each_way
def test_a_failure_and_its_status_reach_another_process(duplicate):
    with pytest.raises(nthgrad.optimize.ConvergenceError) as caught:
        nthgrad.optimize.rootfinder(lambda y: y**2 + 1, torch.ones(1), maxiter=2)
    twin = duplicate(caught.value)
    assert (type(twin), str(twin)) == (caught.type, str(caught.value))
    assert repr(twin.status) == repr(caught.value.status)
