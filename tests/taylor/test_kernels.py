"""The fused kernels and the shared matrix product, on every back end."""

import math

import mpmath as mp
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nthgrad
from nthgrad._jit.llvm import target
from nthgrad._products import choice
from tests.derivatives import assert_same_derivatives
from tests.taylor.oracle import assert_right, nested, nested_laplacian

pytestmark = pytest.mark.usefixtures("one_pass")


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def _tanh_gelu(x):
    return x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + 0.044715 * x**3))) / 2


NAMES = "exp expm1 log log1p sin cos tan sinh cosh tanh asin acos atan asinh atanh erf erfc sqrt"
FUNCTIONS = {name: (getattr(torch, name), getattr(mp, name)) for name in NAMES.split()} | {
    "acosh": (lambda x: (x + 1).acosh(), lambda x: mp.acosh(x + 1)),
    "rsqrt": (torch.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "powers": (lambda x: x**7 + x**-2 + x**2.5 + 1 / x,) * 2,
    "sigmoid": (lambda x: (x - 0.5).sigmoid(), lambda x: _sigmoid(x - 0.5)),
    "logsigmoid": (F.logsigmoid, lambda x: mp.log(_sigmoid(x))),
    "softplus": (lambda x: F.softplus(x, 3), lambda x: mp.log1p(mp.exp(3 * x)) / 3),
    "silu": (F.silu, lambda x: x * _sigmoid(x)),
    "mish": (F.mish, lambda x: x * mp.tanh(mp.log1p(mp.exp(x)))),
    "elu": (lambda x: F.elu(x - 0.5, 2), lambda x: x - 0.5 if x > 0.5 else 2 * mp.expm1(x - 0.5)),
    "gelu": (F.gelu, lambda x: x * mp.ncdf(x)),
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), _tanh_gelu),
    "tails": (lambda x: (x * 30).tanh(), lambda x: mp.tanh(x * 30)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_order_10_against_mpmath(name):
    (ours, theirs), points = FUNCTIONS[name], [0.3, 0.8]
    with mp.workdps(60):
        rows = [[*mp.diffs(lambda t, x=x: theirs(x + t + t * t), 0, 10)] for x in points]
    expected = torch.tensor([[*map(float, row)] for row in rows]).T
    with nthgrad.backend("cpu" if name in ("tanh", "gelu", "powers") else "portable"):
        got = nthgrad.taylor(
            lambda t: ours(torch.tensor(points) + t + t * t), torch.zeros(()), torch.ones(()), 10
        )
    assert_close(got, expected, rtol=1e-9, atol=0)


def test_a_network_at_order_10_against_mpmath():
    first, last = torch.randn(2, 5), torch.randn(5)

    def exact(t):
        hidden = [mp.tanh(a + b * t) for a, b in first.T.tolist()]
        centred = [h - sum(hidden) / 5 for h in hidden]
        weights = [mp.exp(c / mp.sqrt(mp.fdot(centred, centred) / 5 + 1e-5)) for c in centred]
        return mp.fdot(weights, last.tolist()) / sum(weights)

    with mp.workdps(60):
        expected = torch.tensor([*map(float, mp.diffs(exact, 0, 10))])
    got = nthgrad.taylor(lambda x: F.layer_norm(x.tanh(), [5]).softmax(0) @ last, *first, 10)
    assert_close(got, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize("function", [torch.sin, torch.cos, torch.erfc, F.gelu])
def test_float32_kernels_have_their_own_functions(backend, function, pytestconfig):
    far = [] if pytestconfig.option.emulate else [12345.6, -3e7]  # It cannot run CUDA's library.
    x = torch.cat([torch.linspace(-8, 8, 999), torch.tensor([1e-20, *far, math.nan])]).float()
    got = nthgrad.taylor(function, x, torch.ones(()).float(), 2)
    expected = torch.stack(nested(function, x.double()[:, None], (), (0,), (0, 0)))[..., 0]
    assert_close(got.double(), expected, rtol=3e-7, atol=3e-7, equal_nan=True)
    if function is torch.erfc:
        assert_close(got[0, :999].double(), expected[0, :999], rtol=1e-5, atol=0)


def test_order_32_does_not_underflow_in_float32():
    with nthgrad.backend("portable"):
        got = nthgrad.taylor(torch.exp, torch.tensor(-20.0).float(), torch.ones(()).float(), 32)
    assert_close(got, torch.full((33,), math.exp(-20)).float(), rtol=1e-5, atol=0)


def every_kernel(h):
    h = F.layer_norm(h.tanh() * h, h.shape[-1:])
    return (h.sin().softmax(-1) * (h * h + 1).sqrt()).sum(-1)


@pytest.mark.parametrize("width", [3, 16, 21])
@pytest.mark.thinned
def test_each_back_end_trains(backend, width):
    first = torch.nn.Linear(2, width)
    assert_right(lambda x: every_kernel(first(x)), torch.randn(3, 2), first.parameters())


def test_many_lines_on_threads(set_threads):
    set_threads(3)
    first = torch.nn.Linear(2, 21)
    assert_right(lambda x: every_kernel(first(x)), torch.randn(1500, 2), first.parameters(), 2)


@pytest.mark.parametrize("length", [70, 40_000])
def test_wide_laplacians_and_long_lines(length):
    x, mix = torch.randn(2, 70 if length == 70 else 2), torch.randn(70, length) / 8

    def model(x):
        return every_kernel(x @ mix[: x.shape[1]])

    assert_close(nthgrad.laplacian(model, x)[:], nested_laplacian(model, x))


@pytest.mark.parametrize("modes", ["f", "rr", "frf"])
@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_results_are_differentiable_again(name, modes):
    def ours(x, mix):
        return nthgrad.laplacian(lambda y: every_kernel(y @ mix), x).laplacian

    def theirs(x, mix):
        hessians = torch.func.vmap(torch.func.hessian(lambda y: every_kernel(y @ mix)))(x)
        return hessians.diagonal(0, 1, 2).sum(1)

    with nthgrad.backend(name if len(modes) < 3 else "portable"), nthgrad.any_order():
        assert_same_derivatives(ours, theirs, [torch.randn(2, 2), torch.randn(2, 3)], modes)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_lower_precision(backend, dtype, error):
    x = torch.randn(4, 3).to(dtype)
    got = nthgrad.partials(every_kernel, x, (0, 1))[0]
    expected = nested(every_kernel, x.double(), (0, 1))[0]
    assert got.dtype == dtype
    assert_close(got.double(), expected, rtol=0, atol=error * expected.abs().max().item())


@pytest.fixture
def our_product(monkeypatch):
    monkeypatch.setattr(choice, "_LEAST_WORK", 1)
    monkeypatch.setattr(choice, "_is_underused", lambda _: True)


@pytest.mark.parametrize("bits", [None, 128])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((500, 130), (130, 64)),
        ((7, 3), (3, 70)),
        ((2, 3, 1, 5), (2, 1, 5, 1)),
        ((3, 9, 4), (4, 9)),
    ],
)
@pytest.mark.usefixtures("our_product")
def test_the_shared_product(left, right, bits, monkeypatch, set_threads):
    if bits:
        narrower = target.host()._replace(vector_bits=bits)
        monkeypatch.setattr(target, "host", lambda: narrower)
        set_threads(3)
    a, b = torch.randn(left), torch.randn(right)
    assert choice.is_ours(a, b)
    expected = a @ b
    assert_close(choice.matmul(a, b), expected)
    assert_close(choice.matmul(a.mT.contiguous().mT, b.mT.contiguous().mT), expected)
    margin = torch.ones(*expected.shape[:-1], expected.shape[-1] + 2)
    choice.matmul(a, b, margin[..., 1:-1])
    assert_close(margin, F.pad(expected, (1, 1)) + 1)


@pytest.mark.usefixtures("our_product")
def test_a_transformer_trains_through_the_shared_product():
    first, layer = torch.nn.Linear(2, 12), torch.nn.TransformerEncoderLayer(4, 2, 5, 0.0, "gelu")
    weights = [*first.parameters(), *layer.parameters()]

    def model(x):
        return layer(first(x).view(-1, 3, 4).transpose(0, 1))[0, :, 0]

    x = torch.randn(3, 2)
    assert_right(model, x, weights)

    def penalty(laplacian):
        slopes = torch.autograd.grad(laplacian(model, x)[2].sum(), weights[0], create_graph=True)
        return torch.autograd.grad(slopes[0].square().sum(), weights, materialize_grads=True)

    with nthgrad.any_order():
        assert_close(penalty(nthgrad.laplacian), penalty(nested_laplacian))


LARGE = {
    "sqrt": (torch.sqrt, mp.sqrt),
    "reciprocal": (torch.reciprocal, lambda x: 1 / x),
    "log": (torch.log, mp.log),
    "log1p": (torch.log1p, mp.log1p),
    "log2": (torch.log2, lambda x: mp.log(x, 2)),
    "pow": (lambda x: x**-1.5, lambda x: x**-1.5),
    "atan": (torch.atan, mp.atan),
    "asinh": (torch.asinh, mp.asinh),
    "acosh": (torch.acosh, mp.acosh),
}


@pytest.mark.parametrize("name", LARGE)
def test_slopes_that_would_underflow_in_float32(name):
    (ours, exact), x = LARGE[name], torch.tensor(1e6, dtype=torch.float32)
    with mp.workdps(60):
        expected = [float(each) for each in mp.diffs(lambda t: exact(10**6 * (1 + t)), 0, 8)]
    assert_close(nthgrad.taylor(ours, x, x, 8), x.new_tensor(expected), rtol=1e-2, atol=0)


def test_a_layer_norm_of_large_numbers_does_not_change_with_their_scale():
    x = torch.tensor([1e8, -3e8, 2e8], dtype=torch.float32)
    series = nthgrad.taylor(lambda y: torch.layer_norm(y, [3]), x, x, 4)
    assert_close(series[1:], torch.zeros_like(series[1:]), rtol=0, atol=1e-4)
