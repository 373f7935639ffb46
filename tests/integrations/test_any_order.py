import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad import check, integrate, optimize
from tests.derivatives import as_tuple, assert_same_derivatives, loss_of, value_and_gradients
from tests.integrations.replaced_calls import calls, normal

each_call = pytest.mark.parametrize("name", calls())
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce", "ignore:There is a performance drop")


def fused_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def plain_norm(x):
    centred = x - x.mean(-1, True)
    return centred / (centred.square().mean(-1, True) + 1e-5).sqrt()


def gradient_of_a_jvp(function, x):
    return grad(lambda x: jvp(function, (x,), (x.cos(),))[1].square().sum())(x)


def is_right(function=fused_norm):
    x = normal(5)
    return torch.allclose(gradient_of_a_jvp(function, x), gradient_of_a_jvp(plain_norm, x))


@each_call
@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.thinned
def test_derivatives_agree_with_differences(name, order):
    function, *tensors = calls()[name]
    with nthgrad.any_order():
        check.assert_derivatives(function, tensors, order, require="all")


@each_call
@pytest.mark.parametrize("precision", ["float64", "float32", "autocast"])
def test_results_are_pytorchs(name, precision):
    function, *tensors = calls()[name]
    tensors = [t if precision == "float64" else t.float() for t in tensors]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        try:
            expected = as_tuple(function(*(t.clone().requires_grad_() for t in tensors)))
        except RuntimeError:  # Not every operator has bfloat16.
            assert precision == "autocast"
            return
        with nthgrad.any_order():
            reverse = as_tuple(function(*(t.clone().requires_grad_() for t in tensors)))
            forward = as_tuple(jvp(function, (*tensors,), (*tensors,))[0])
    loose = {"rtol": 0.03, "atol": 0.03} if precision == "autocast" else {}
    assert_close(reverse, expected, check_stride=True, **loose)
    # Under `torch.func`, PyTorch's own `cdist` escapes autocast.
    assert_close(forward, expected, check_stride=True, check_dtype="cdist" not in name, **loose)


@each_call
def test_transforms_agree_with_autograd(name):
    function, *tensors = calls()[name]
    stacked = [torch.stack([tensor, 0.9 * tensor]) for tensor in tensors]

    def loss(*given):
        return loss_of(lambda: [output.real for output in as_tuple(function(*given))])()

    with nthgrad.any_order():
        got = vmap(grad(loss, (*range(len(tensors)),)), randomness="same")(*stacked)
        leaves = [tensor.requires_grad_() for tensor in tensors]
        assert_close([each[0] for each in got], [*torch.autograd.grad(loss(*leaves), leaves)])


def test_three_ways_to_use_it():
    sampler = F.grid_sample
    assert not is_right()
    with nthgrad.any_order():
        with nthgrad.any_order():
            assert F.grid_sample is not sampler
        assert is_right()
    decorated = nthgrad.any_order()(is_right)
    assert (is_right(), decorated(), is_right()) == (False, True, False)
    held = nthgrad.any_order()
    assert is_right()
    held.undo()
    held.undo()
    assert not is_right()
    assert F.grid_sample is sampler


@pytest.mark.parametrize(
    "wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)]
)
def test_derivatives_after_the_block(wrap):
    def third(function, x):
        with nthgrad.any_order():
            result = wrap(function, x).sin().sum()
        for _ in range(3):
            result = torch.autograd.grad(result, x, create_graph=True)[0].square().sum()
        return result

    x = normal(2, 5).requires_grad_()
    assert_close(third(fused_norm, x), third(plain_norm, x))


def test_a_tangent_may_arrive_with_the_cotangent():
    def tangent(function, x):
        y = function(x)
        with forward_ad.dual_level():
            (slope,) = torch.autograd.grad(y, x, forward_ad.make_dual(y.sin(), y.cos()))
            return forward_ad.unpack_dual(slope).tangent

    x = normal(3, 2).requires_grad_()
    with nthgrad.any_order():
        assert_close(
            tangent(F.pdist, x), tangent(lambda x: (x[[0, 0, 1]] - x[[1, 2, 2]]).norm(dim=1), x)
        )


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)]
)
def test_running_statistics_move_once(layer):
    plain, ours, x = copy.deepcopy(layer), copy.deepcopy(layer), torch.randn(4, 3, 5)
    plain(x), plain(x)
    with nthgrad.any_order():
        (slope,) = torch.autograd.grad(ours(x.requires_grad_()).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        with forward_ad.dual_level():
            ours(forward_ad.make_dual(x, x))
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.layer_norm(x, (3,)),
        lambda x: torch.linalg.solve(0 * x, x),
        lambda x: F.scaled_dot_product_attention(x, x.float(), x),
        lambda x: F.glu(x[:1], 0),
    ],
)
def test_errors_are_pytorchs(call):
    x = normal(2, 2).requires_grad_()
    with pytest.raises(RuntimeError) as expected:
        call(x)
    for run in (call, lambda x: jvp(call, (x,), (x,))):
        with nthgrad.any_order(), pytest.raises(expected.type) as got:
            run(x)
        assert str(got.value) == str(expected.value)


def test_a_sparse_tensors_values():
    indices, vector = torch.tensor([[0, 1, 1], [1, 0, 0]]), normal(2, 1)

    def product(values):
        return torch.sparse.mm(torch.sparse_coo_tensor(indices, values.sin(), (2, 2)), vector).exp()

    with nthgrad.any_order():
        check.assert_derivatives(product, normal(3), 2, modes="reverse", require="all")


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with PyTorch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_cross_entropy_in_chunks(reduction):
    def loss(x, matrix):
        options = {
            "reduction": reduction,
            "options": nn.LinearCrossEntropyOptions(allow_retain_graph=True),
        }
        return F.linear_cross_entropy(x, matrix, torch.tensor([0, 2]), **options)

    with nthgrad.any_order():
        check.assert_derivatives(loss, (normal(2, 2), normal(3, 2)), require="all")


def test_a_float32_lstm_has_forward_mode():
    layer, x = nn.LSTM(2, 3), torch.randn(4, 1, 2)
    wide = copy.deepcopy(layer).double()
    expected = gradient_of_a_jvp(lambda x: wide(x)[0], x.double())
    with nthgrad.any_order():
        assert_close(gradient_of_a_jvp(lambda x: layer(x)[0], x), expected.float())


def test_a_backward_pass_frees_what_was_saved():
    with nthgrad.any_order():
        hidden = normal(5).requires_grad_() * 2
        watched, loss = weakref.ref(hidden.untyped_storage()), fused_norm(hidden).sin().sum()
    del hidden
    loss.backward()
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(backend):
    torch.compiler.reset()
    layer, x = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), torch.randn(2, 3, 4)
    expected = value_and_gradients(layer, x)
    with nthgrad.any_order():
        assert_close(
            value_and_gradients(torch.compile(layer, backend=backend, fullgraph=True), x), expected
        )
        compiled = torch.compile(gradient_of_a_jvp, backend=backend, fullgraph=True)
        layer.requires_grad_(False)
        assert_close(compiled(layer, x), gradient_of_a_jvp(layer, x))


@pytest.mark.parametrize("modes", ["rr", "rf", "fr", "ff"])
@pytest.mark.parametrize("solver", ["equilibrium", "ode"])
def test_solvers_need_no_block(solver, modes):
    def solved(norm):
        def solve(x):
            if solver == "equilibrium":
                return optimize.equilibrium(lambda y: x + norm(y + x) / 9, 0 * x, f_tol=1e-13)
            times = torch.tensor([0, 0.2], dtype=x.dtype)
            return integrate.solve_ivp(lambda t, y: norm(y * x), times, x, method="rk4")

        return solve

    assert_same_derivatives(solved(fused_norm), solved(plain_norm), [normal(4)], modes)
    assert not is_right()
