"""Inside one compiled graph, and under other tracers."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import nthgrad
from tests.taylor.oracle import assert_trains_alike, nested, nested_laplacian
from tests.taylor.test_models import CHECKED, MIXING, NESTED, PLAIN


def whole(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def network():
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.LayerNorm(5), nn.Linear(5, 1))


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("one_pass")
def test_each_function_trains(backend):
    model, x = network(), torch.randn(4, 2, requires_grad=True)
    direction = torch.tensor([1.0, 0.0])

    def results(x):
        sums = nthgrad.partials(model, x, (0, 1, 1), {(0,): 2, (): 1})
        return *nthgrad.laplacian(model, x), *sums, nthgrad.taylor(model, x, direction, 3)[3]

    mixed, slope, value, third = nested(model, x, (0, 1, 1), (0,), (), (0, 0, 0))
    expected = *nested_laplacian(model, x), mixed, 2 * slope + value, third
    assert_trains_alike(whole(results, backend)(x), expected, [x, *model.parameters()])


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.usefixtures("one_pass")
def test_other_sizes_without_gradients(block, dynamic):
    model = network()
    compiled = whole(lambda x: nthgrad.laplacian(lambda y: model(y) * x[:, :1], x), dynamic=dynamic)
    for x in torch.randn(4, 2), torch.randn(7, 2):
        expected = nested_laplacian(lambda y, x=x: model(y) * x[:, :1], x)
        with block():
            assert_close(compiled(x)[:], expected)


QUICK = "in place", "buffer", "no_grad", "detach", "attention", "b-spline", "loop over rows"
# Dynamo cannot capture these, or they are random, or tested below.
OUTSIDE = {"branch", "dropout", "checkpoint", "mask", "sparse", "minimum", "script", "root"}
OUTSIDE |= {"function", "straight through", "own laplacian", "integral", "distances"}
OUTSIDE |= {"layout of a draw"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in PLAIN | CHECKED
        if name not in OUTSIDE
    ],
)
@pytest.mark.thinned
def test_unmodified_code(name):
    layer, function, x = nn.Linear(2, 6), (PLAIN | CHECKED)[name], torch.randn(3, 2)

    def model(x):
        return function(layer(x)).reshape(len(x), -1).sin().sum(1)

    got = whole(lambda x: nthgrad.laplacian(model, x))(x)
    assert_trains_alike(got, nested_laplacian(model, x), [*layer.parameters()], 1e-7)


@pytest.mark.parametrize("block", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_functions_own_backward_is_not_lost(block):
    compiled = whole(lambda x: nthgrad.laplacian(CHECKED["straight through"], x))
    with block(), pytest.raises(Exception, match="Compile without fullgraph"):
        compiled(torch.randn(3, 2))


@pytest.mark.parametrize("name", ["square of a zero size", "square of a zero length"])
def test_what_depends_on_a_value_raises(name):
    with pytest.raises(RuntimeError, match="Compile without fullgraph"):
        whole(lambda x: nthgrad.laplacian(NESTED[name], x))(torch.randn(3, 2))


@pytest.mark.parametrize("trace", [whole, make_fx, lambda f: make_fx(f, tracing_mode="fake")])
def test_rows_that_interact_raise(trace):
    x = torch.randn(5, 2)
    with pytest.raises(RuntimeError, match="rows of x must be separate"):
        trace(lambda x: nthgrad.laplacian(MIXING["roll"], x).laplacian)(x)(x)


def test_pytorchs_transforms_and_cond_still_compile():
    def function(x):
        slopes = torch.func.vmap(torch.func.grad(torch.sin))(x)
        moved = torch.func.jvp(torch.sin, (x,), (x,))[1] + torch.func.vjp(torch.sin, x)[1](x)[0]
        return torch.cond(x.sum() > 0, torch.exp, torch.neg, (slopes + moved,))

    nthgrad.laplacian(torch.sin, x := torch.rand(3))  # It stands in front of them from now on.
    assert_close(whole(function)(x), ((1 + 2 * x) * x.cos()).exp())
