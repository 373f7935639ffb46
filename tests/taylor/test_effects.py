"""The function runs once, whichever way its derivatives are found."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

import nthgrad
from tests.taylor.oracle import assert_trains_alike, nested_laplacian
from tests.taylor.test_models import CHECKED, NESTED, PLAIN
from tests.versions import needs_torchscript


def reads_memory(h):
    return h + 0 * h.data_ptr()


# After each of these, jets alone do not give the result.
DETOURS = NESTED | {
    "memory": reads_memory,
    "NaN": lambda h: h + (h - h.detach()).square().sum(1, True).sqrt().pow(4),
    "loop over rows": CHECKED["loop over rows"],
}


class Stateful(nn.Module):
    """Each call leaves it in another state, and none is undone by a `finally`."""

    def __init__(self, detour):
        super().__init__()
        self.layer, self.detour, self.calls, self.scale = nn.Linear(2, 6), detour, 0, 1.0
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("count", torch.ones(()))
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.calls, self.scale = self.calls + 1, self.scale * 2
        hook = self.layer.register_forward_hook(lambda *given: given[-1] * 1.5)
        h = self.layer(x).tanh() * self.scale * self.calls + self.count + self.mean
        self.count += 1
        h = F.dropout(h, 0.3) + torch.rand(6)
        with torch.no_grad():
            self.mean.lerp_(h.mean(0), 0.5)
            self.norm.train()(h * 1)
        y = self.detour(self.norm.eval()(h) * self.count + self.mean).reshape(len(x), -1).sum(1)
        hook.remove()
        self.scale /= 2
        return y * torch.rand(()) * self.count


@pytest.mark.parametrize("name", DETOURS)
def test_side_effects_happen_once(name):
    ours, x, found = Stateful(DETOURS[name]), torch.randn(3, 2), []
    theirs = copy.deepcopy(ours)
    for model, laplacian in (ours, nthgrad.laplacian), (theirs, nested_laplacian):
        torch.manual_seed(0)
        found.append([*laplacian(model, x), *laplacian(model, x), torch.rand(1)])
    assert (ours.calls, ours.scale, len(ours.layer._forward_hooks)) == (2, 1, 0)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(*found)


@pytest.mark.parametrize("name", [*PLAIN, *CHECKED])
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore:There is a performance drop")
@pytest.mark.thinned
def test_every_step_can_be_done_again_and_after(name, caplog):
    layer, function = nn.Linear(2, 6), (PLAIN | CHECKED)[name]

    def model(x):
        before = function(h := layer(x)).reshape(len(x), -1).sin().sum(1)
        h.data_ptr()
        return before * function(h).reshape(len(x), -1).cos().sum(1)

    x, found = torch.randn(3, 2), []
    for laplacian in nthgrad.laplacian, nested_laplacian:
        torch.manual_seed(0)
        with caplog.at_level(logging.INFO, "nthgrad"):
            found.append(laplacian(model, x))
    assert "using nested autograd" in caplog.text
    assert_trains_alike(*found, [*layer.parameters()], 1e-7)


def _with_data(c):
    c.data.mul_(3)


def _with_new_data(c):
    c.data = c * 3


def _with_numpy(c):
    c.numpy()[:] *= 3


@pytest.mark.parametrize(
    "change", [_with_data, _with_new_data, _with_numpy, lambda c: torch.mul(c, 3, out=c)]
)
def test_a_constant_keeps_the_value_that_it_had(change):
    def model(x):
        y = (x + (c := torch.ones(1))).exp()
        change(c)
        return reads_memory(y)

    x = torch.randn(3, 1)
    assert_close(nthgrad.laplacian(model, x).laplacian, (x + 1).exp())


def test_a_weight_that_is_frozen_for_a_while():
    weight = torch.tensor(2.0, requires_grad=True)

    def model(x):
        y = x**2 * weight.requires_grad_(False)
        return reads_memory(y * weight.requires_grad_())

    nthgrad.laplacian(model, torch.ones(1)).laplacian.backward()
    assert weight.grad == 4


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_write_that_python_does_not_see_raises():
    triple = torch.jit.trace(lambda c: c.mul_(3), torch.ones(1), check_trace=False)

    def model(x):
        y = (x + (c := torch.ones(1))).exp()
        triple(c)
        return reads_memory(y)

    with pytest.raises(NotImplementedError, match="overwrites a tensor that it has used"):
        nthgrad.laplacian(model, torch.ones(3, 1))


def test_a_function_that_updates_its_argument_does_so_once():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            count += 1
            return x * 1

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent, None

    count, x = torch.zeros(()), torch.randn(3, 1)
    assert_close(nthgrad.laplacian(lambda x: Counting.apply(x, count).exp(), x)[2], x.exp())
    assert count == 1


def test_an_error_that_the_function_catches():
    def model(x):
        try:
            return torch.linalg.cholesky(-x.exp()[..., None])[..., 0]
        except torch.linalg.LinAlgError:
            return x.sin()

    x = torch.randn(3, 1)
    assert_close(nthgrad.laplacian(model, x).laplacian, -x.sin())


def test_a_modules_backward_hook():
    (layer := nn.Tanh()).register_full_backward_hook(lambda _, found, __: (found[0] * 2,))
    x = torch.randn(3, 1)
    assert_close(nthgrad.partials(lambda x: layer(x * 1), x, (0,))[0], 2 / x.cosh() ** 2)


def _hooked(x):
    x.register_hook(lambda _: None)
    return x


def _written_later(x):
    out = x.new_zeros(x.shape)
    out[:] = _hooked(x * 2)
    return out.sin()


def _buffered(x):
    (out := x.new_zeros(x.shape))[:] = x * 2
    return vmap(torch.sin)(out)


def _dual(x):
    with forward_ad.dual_level():
        y = forward_ad.make_dual(2 * x, torch.ones_like(x)).cos()
        _hooked(x)
        return forward_ad.unpack_dual(-y).tangent


def _root_in_vmap(x):
    def solve(row):
        return nthgrad.optimize.rootfinder(lambda y: y - 2 * row, torch.zeros(1))

    return vmap(solve)(x).sin()


def _alias_view(x):
    y = x * 1
    view = y.detach()[:, :1].detach()
    y *= 2
    return y.sin() + view - 2 * x.detach()


def _closure(x):
    return nthgrad.laplacian(lambda y: y**2 * (2 * x).sin() / 2, x * 3).laplacian


@torch.library.custom_op("nthgrad_tests::sine", mutates_args=())
def _sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


_sine.register_vmap(lambda _, axes, x: (_sine(x), axes[0]))
_sine.register_autograd(
    lambda ctx, cotangent: cotangent * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

# Each is sin 2x.
INNER = {
    "vmap": lambda x: vmap(torch.sin)(2 * x),
    "grad": lambda x: grad(lambda y: -y.cos().sum())(2 * x),
    "index in jacrev": lambda x: jacrev(lambda y: -y[:, [0]].cos().sum())(2 * x),
    "custom operator in vmap": lambda x: vmap(_sine)(2 * x),
    "buffer": _buffered,
    "written later": _written_later,
    "root in vmap": _root_in_vmap,
    "view of an alias": _alias_view,
    "laplacian with a closure": _closure,
    "laplacian that gives up": lambda x: nthgrad.laplacian(lambda y: -_hooked(y).sin(), 2 * x)[2],
}


def test_giving_up_among_dual_tensors():
    x = torch.randn(3, 1)
    assert_close(nthgrad.laplacian(_dual, x).laplacian, -4 * (2 * x).sin())


@pytest.mark.parametrize("name", INNER)
@pytest.mark.parametrize("around", ["nothing", "no_grad", "vmap", "grad"])
def test_transforms_inside_and_around(name, around):
    x, calls, weight = torch.randn(2, 3, 1), [], torch.ones((), requires_grad=True)

    def laplacian(x):
        return nthgrad.laplacian(lambda y: calls.append(y) or INNER[name](y * weight), x)[2]

    if around == "grad":
        assert_close(grad(lambda y: laplacian(y).sum())(x[0]), -8 * (2 * x[0]).cos())
    elif around == "vmap":
        assert_close(vmap(laplacian)(x), -4 * (2 * x).sin())
    else:
        with torch.set_grad_enabled(around == "nothing"):
            assert_close(laplacian(x[0]), -4 * (2 * x[0]).sin())
    assert len(calls) == 1
