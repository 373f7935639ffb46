"""The public functions: their operators, their arguments, and what may run around them."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

import nthgrad
from tests.taylor.oracle import assert_trains_alike, nested, nested_laplacian

LAYERS = nn.Tanh, nn.SiLU, nn.GELU, nn.Softplus, nn.ReLU, nn.Softsign, lambda: nn.LayerNorm(4)
OPERATORS = st.dictionaries(
    st.lists(st.integers(0, 2), max_size=4).map(tuple),
    st.sampled_from([1, -4, 0.3]),
    min_size=1,
    max_size=3,
)


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=2),
    st.lists(OPERATORS, min_size=1, max_size=2),
)
def test_drawn_networks_and_operators(layers, operators):
    torch.manual_seed(0)
    hidden = itertools.chain(*((layer(), nn.Linear(4, 4)) for layer in layers))
    model, x = nn.Sequential(nn.Linear(3, 4), *hidden, nn.Linear(4, 1)), torch.randn(2, 2, 3)
    x.requires_grad_()
    expected = [
        sum(w * term for w, term in zip(own.values(), nested(model, x, *own), strict=True))
        for own in operators
    ]
    with nthgrad.backend("portable"):
        got = nthgrad.partials(model, x, *operators)
    assert_trains_alike(got, expected, [x, *model.parameters()], 1e-7)


@pytest.mark.usefixtures("one_pass")
class TestSurroundings:
    @pytest.fixture(autouse=True)
    def _model(self):
        self.model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.LayerNorm(5), nn.Linear(5, 1))
        self.x, self.weights = torch.randn(4, 2), [*self.model.parameters()]
        self.expected = nested_laplacian(self.model, self.x)

    def test_one_point_and_none(self):
        assert_close(nthgrad.laplacian(self.model, self.x[0])[:], [t[0] for t in self.expected])
        assert nthgrad.laplacian(self.model, self.x[:0]).gradient.shape == (0, 1, 2)

    @pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
    def test_without_gradients(self, block):
        with block():
            got = nthgrad.laplacian(self.model, self.x.clone())
        assert_close(got[:], self.expected)
        assert not got.laplacian.requires_grad

    def test_vmap(self):
        got = vmap(lambda x: nthgrad.laplacian(self.model, x))(self.x.view(2, 2, 2))
        assert_trains_alike([t.flatten(0, 1) for t in got], self.expected, self.weights)

    def test_gradients_for_each_sample(self):
        def loss(weights, x):
            return nthgrad.laplacian(lambda y: functional_call(self.model, weights, y), x)[2].sum()

        got = vmap(grad(loss), (None, 0))(dict(self.model.named_parameters()), self.x)
        expected = torch.autograd.grad(self.expected[2][1], self.weights, materialize_grads=True)
        assert_close([t[1] for t in got.values()], [*expected])

    def test_dual_tensors(self):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(self.x, torch.tensor([1.0, 0.0]).expand(4, 2).clone())
            got = forward_ad.unpack_dual(nthgrad.laplacian(self.model, x).laplacian).tangent
        assert_close(got, sum(nested(self.model, self.x, (0, 0, 0), (0, 1, 1))))

    def test_compile(self):
        inner = torch.compile(self.model, backend="aot_eager")
        outer = torch.compile(lambda x: nthgrad.laplacian(inner, x * 1), backend="aot_eager")
        assert_trains_alike(outer(self.x), self.expected, self.weights)

    def test_autocast(self):
        with torch.autocast("cpu", torch.bfloat16):
            got = nthgrad.laplacian(self.model.float(), self.x.float())
        assert got.value.dtype == torch.bfloat16
        for ours, theirs in zip(got, self.expected, strict=True):
            assert_close(ours.double(), theirs, rtol=0, atol=0.1 * theirs.abs().max().item())
        got.laplacian.sum().backward()
        assert self.weights[0].grad.isfinite().all()

    def test_ddp(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            wrapped = nn.parallel.DistributedDataParallel(self.model)
            wrapped.register_comm_hook(None, _doubled)
            for _ in range(2):
                self.model.zero_grad()
                nthgrad.laplacian(wrapped, self.x).laplacian.sum().backward()
        finally:
            dist.destroy_process_group()
        total = 2 * nested_laplacian(self.model, self.x)[2].sum()
        expected = torch.autograd.grad(total, self.weights, materialize_grads=True)
        assert_close([w.grad for w in self.weights], [*expected])

    def test_inside_a_solver(self):
        scale = torch.tensor(2.0, requires_grad=True)

        def residual(y):  # The Laplacian of scale · y³ is 6 · scale · y.
            return nthgrad.laplacian(lambda x: scale * x**3, y).laplacian - 3

        y = nthgrad.optimize.rootfinder(residual, torch.ones(1))
        assert_close([y.item(), torch.autograd.grad(y, scale)[0].item()], [0.25, -0.125])


def _doubled(_, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer() * 2)
    return future


def test_nested_autograd_under_transforms():
    def stale(x):
        y = x * 2
        y.data.add_(1)
        return y.sin().sum(-1)

    x = torch.randn(2, 3, 1)
    assert_close(vmap(lambda y: nthgrad.laplacian(stale, y)[2])(x), -4 * (2 * x + 1).sin()[..., 0])


def test_a_series_is_differentiable_in_its_direction():
    x, direction = torch.tensor([0.5, 2.0]), torch.tensor(3.0, requires_grad=True)
    series = nthgrad.taylor(torch.exp, x, direction, 4)
    assert_close(torch.autograd.grad(series[4].sum(), direction)[0], 4 * 3**3 * x.exp().sum())
    assert_close(nthgrad.taylor(torch.exp, x, direction, 0), x.exp()[None])


X = torch.ones(3, 2)


def _untouchable(x):
    pytest.fail("the arguments must be checked first")


def _hooked(x):
    (y := x.sin()).requires_grad and y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        ("partials", (X, (0, 2)), ValueError, "an axis must be from -2 to 1, got 2"),
        ("partials", (X,), TypeError, "at least one operator"),
        ("partials", (X, 0), TypeError, "must be a tuple of axes"),
        ("partials", (X, {(0,): X}), TypeError, "a weight must be a number"),
        ("partials", (X, {(0,): math.inf}), ValueError, "a weight must be finite"),
        ("partials", (X, (0,) * 33), ValueError, "at most 32, got 33"),
        ("partials", (torch.ones(30), (*range(30),)), ValueError, "at most 256 derivatives"),
        ("laplacian", (X.long(),), TypeError, "x must"),
        ("laplacian", (X[0, 0],), ValueError, r"shape \(..., d\)"),
        ("taylor", (X, X.T, 2), ValueError, "direction must broadcast"),
        ("taylor", (X, X.double(), 2), TypeError, "direction must have the dtype"),
        ("taylor", (X, X, -1), ValueError, "order must be from 0 to 32"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(nthgrad, function)(_untouchable, *arguments)


def test_bad_functions():
    with pytest.raises(ValueError, match="a result for each row"):
        nthgrad.laplacian(torch.sum, X)
    with pytest.raises(TypeError, match="must return a floating tensor, got tuple"):
        nthgrad.laplacian(lambda x: (x, x), X)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        nthgrad.laplacian(lambda x: x @ x, X)
    with pytest.raises(NotImplementedError, match=r"calls register_hook.*at most 6, got 7"):
        nthgrad.taylor(_hooked, X, X, 7)
    with pytest.raises(NotImplementedError, match=r"lgamma.* has no rule past order 10"):
        nthgrad.taylor(torch.lgamma, X, X, 11)
