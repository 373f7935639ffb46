"""Calls at which PyTorch's own derivatives are wrong or missing, against closed forms."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn, special
from torch.autograd import forward_ad
from torch.distributions import Binomial, Laplace, kl_divergence
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad import integrate
from tests.catalogue.lines import ROUTES, derivative

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tensor(rows):
    """Stack nested lists of numbers and tensors."""
    if isinstance(rows, list):
        return torch.stack([*map(tensor, rows)])
    return rows if isinstance(rows, torch.Tensor) else torch.tensor(rows, dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def results(function, order, dtype=torch.float64):
    routes = [(way, chain) for way, chain in ROUTES if len(chain) == order]
    return {route: derivative(function, *route, dtype) for route in routes}


def product_in_place(t):
    index = torch.tensor([0, 0])
    return tensor([1]).scatter_reduce_(0, index, tensor([2, 3]) + t, "prod")[0]


def largest_of_a_bag(t):
    table = tensor([[0], [-1]]) + t * tensor([[1], [0]])
    return F.embedding_bag(torch.tensor([[0, 1]]), table, mode="max").sum()


def padded(t):
    return (tensor([[3, 4], [1, 2]]) + t * tensor([4, -3])) * tensor([[1], [0]])


def all_distances(t):
    x = tensor([[0, 0], [3, 4 + t]])
    return (x[:, None] - x).norm(dim=-1).sum()


def gaussian(square):
    return lambda t: (-square(tensor([t, 2 * t]))).exp().sum()


def twice(length):
    return 2 * length * length / 2


def radial_sum(places, t):
    """Σ |i − j| (1 + t)² over the pairs i < j."""
    x = places[:, None] * (1 + t) ** 2
    return torch.cdist(x, x).sum() / 2


def close_pair(t):
    x = torch.arange(30.0).to(t)[:, None]
    return torch.cdist(x + 1e-9 + t, x)[0, 0].cos()


def null_vector(t):
    """It is ±(−t, 1) / √(1 + t²)."""
    return linalg.svd(tensor([[1, t]])).Vh[1].prod()


def looked_up(t, **options):
    """The two rows are (1 + t)² and 2 (1 + t)², and the first is used twice."""
    table = tensor([[1], [2]]) * (1 + t) ** 2
    return F.embedding(torch.tensor([0, 0, 1]), table, **options).sum()


def overwritten(write):
    def function(t):
        return write(tensor([t.sin(), t]), torch.tensor([0, 0]), (t * tensor([2, 3])).exp()).sum()

    return function


ORIGIN, LN2 = torch.zeros(1, 2, dtype=torch.float64), math.log(2)
SPARSE = tensor([[0, 2], [1, 0]]).to_sparse()
# A function of t, an order, and that derivative at 0.
CASES = {
    "the largest of a bag": (largest_of_a_bag, 1, 1),
    "a product in place": (product_in_place, 1, 5),
    "cholesky_inverse": (lambda t: tensor([[2, 0], [3 + t, 1]]).cholesky_inverse()[0, 0], 1, 1.5),
    "the triangle that a solve ignores": (
        lambda t: torch.triangular_solve(normal(2, 1), tensor([[2, 1], [t, 1]]))[0].sum(),
        1,
        0,
    ),
    "a truncated pinv": (lambda t: linalg.pinv(tensor([[3, t], [t, 1]]), rtol=0.5)[0, 1], 1, 1 / 6),
    "ldexp by a negative integer": (lambda t: torch.ldexp(t.exp(), torch.tensor(-2)), 2, 0.25),
    "cond": (lambda t: torch.cond(t < 1, torch.cos, torch.sin, (t,)), 2, -1),
    "while_loop": (
        lambda t: torch.while_loop(lambda y: y < 9, lambda y: (y * y,), (t + 2,))[0],
        2,
        48,
    ),
    "std_mean squared": (gaussian(lambda x: torch.std_mean(x)[0] ** 2), 2, -1),
    "index_put twice": (overwritten(lambda x, i, y: x.index_put((i,), y)), 2, 9),
    "an assignment twice": (overwritten(lambda x, i, y: x.__setitem__(i, y) or x), 2, 9),
    "scatter twice": (overwritten(lambda x, i, y: x.scatter(0, i, y)), 2, 9),
    "index_copy_ twice": (overwritten(lambda x, i, y: x.index_copy_(0, i, y)), 2, 9),
    "put twice": (overwritten(torch.put), 2, 9),
    "a null vector": (null_vector, 3, 6),
    "cumprod at a zero": (lambda t: tensor([t, t + 2, t + 3]).cumprod(0)[-1], 2, 10),
    "a zero exponent": (lambda t: (t + 2) ** t, 2, 1 + LN2**2),
    "sinc at 0": (torch.sinc, 2, -(math.pi**2) / 3),
    "sinc near 0": (lambda t: torch.sinc(t + 1e-9), 2, -(math.pi**2) / 3),
    "logcumsumexp, far apart": (lambda t: tensor([t, 40]).logcumsumexp(0)[0], 1, 1),
    "the normal tail": (lambda t: special.log_ndtr(t - 1e6), 2, -1 + 1e-12),
    "a Bessel function": (special.bessel_j1, 3, -3 / 8),
    "Legendre's polynomial": (lambda t: special.legendre_polynomial_p(t + 1, 3), 2, 15),
    "a padded row, normalised": (lambda t: F.normalize(padded(t)).sum(), 2, -7 / 5),
    "a padded row's root": (lambda t: padded(t).square().sum(1).sqrt().sum(), 2, 5),
    "a padded row's power": (lambda t: (padded(t)[:, 1] ** 1.5).sum(), 2, 27 / 8),
    "the diagonal of all distances": (all_distances, 2, 18 / 125),
    "a norm squared": (gaussian(lambda x: x.norm() ** 2), 2, -10),
    "a norm times itself": (gaussian(lambda x: twice(x.norm())), 2, -10),
    "a scaled view of a norm": (gaussian(lambda x: (x.norm()[None] / 2).square()), 2, -2.5),
    "abs squared": (gaussian(lambda x: x.abs().pow(2).sum()), 2, -10),
    "a complex abs squared": (gaussian(lambda x: torch.complex(*x).abs() ** 2), 2, -10),
    "a root squared": (gaussian(lambda x: x.dot(x).sqrt() ** 2), 2, -10),
    "cdist squared": (gaussian(lambda x: torch.cdist(x[None], ORIGIN) ** 2), 2, -10),
    "a large cdist squared": (
        gaussian(lambda x: torch.cdist(x[None], ORIGIN.expand(30, 2))[0, 0] ** 2),
        2,
        -10,
    ),
    "a norm cubed": (gaussian(lambda x: (-x.norm()) ** 3), 2, 0),
    "a cube beside a zero": (lambda t: (-tensor([[t], [t + 2]]).norm(dim=1)).pow(3).sum(), 2, -12),
    "the diagonal of a large cdist": (lambda t: radial_sum(torch.arange(30) + 1, t), 2, 2 * 4495),
    "points that a large cdist cannot tell apart": (close_pair, 2, -1),
    "repeated eigenvalues": (lambda t: linalg.eigvalsh((1 + t) * torch.eye(2).to(t)).sum(), 1, 2),
    "a rank": (lambda t: t * linalg.matrix_rank((1 + t) * torch.eye(2), hermitian=True), 1, 2),
    "a constant sparse matrix": (lambda t: torch.sparse.mm(SPARSE, padded(t)).sum() ** 2, 2, 2),
    "sparse @ dense": (lambda t: (SPARSE @ padded(t)).sum() ** 3, 3, 6),
    "dense @ sparse": (lambda t: (padded(t) @ SPARSE).sum() ** 2, 2, 50),
    "a view as complex": (lambda t: tensor([3, 4 + t]).view(torch.cdouble).abs()[0], 2, 9 / 125),
    "a view as real": (lambda t: (1j * t[None]).exp().view(torch.double).sum(), 3, -1),
    "the cosine of a short vector": (
        lambda t: F.cosine_similarity(tensor([1 + t, 0]), tensor([4, 3]), 0, 2) ** 2,
        2,
        0.32,
    ),
    "a padding row": (lambda t: looked_up(t, padding_idx=1), 2, 4),
    "rows scaled by their uses": (lambda t: looked_up(t, scale_grad_by_freq=True), 2, 6),
    "sparse @ vector": (lambda t: (SPARSE @ tensor([t, t])).prod(), 2, 4),
    "a binomial at even odds": (lambda t: Binomial(5, logits=t).log_prob(tensor(1)), 2, -5 / 4),
    "a binomial with a certain outcome": (
        lambda t: Binomial(5, tensor([0, 0.5]) * (1 + t)).log_prob(tensor([0, 1])).sum(),
        2,
        -5,
    ),
    "Laplace's density": (lambda t: Laplace(tensor(0), 2).cdf(t), 1, 1 / 4),
    "Laplace's median": (lambda t: Laplace(tensor(0), 2).icdf(t + 0.5), 1, 4),
    "Laplace's information": (
        lambda t: kl_divergence(Laplace(t, 2), Laplace(tensor(0), 2)),
        2,
        1 / 4,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_closed_forms(name):
    function, order, expected = CASES[name]
    found = results(function, order)
    assert found == pytest.approx(dict.fromkeys(found, expected), rel=1e-10, abs=1e-12)


@pytest.mark.parametrize("name", [n for n in CASES if re.match("a view|a padding|rows|the cos", n)])
def test_taylor_mode_agrees(name):
    function, order, expected = CASES[name]
    assert nthgrad.taylor(function, tensor(0), tensor(1), order)[-1].item() == pytest.approx(
        expected
    )


EXTREMES = {
    "logsigmoid": (lambda t: F.logsigmoid(t + 30), 2, -math.exp(-30)),
    "mish": (lambda t: F.mish(t - 30), 2, -28 * math.exp(-30)),
    "asinh": (lambda t: ((t + 1) * -1e25).asinh(), 1, -1),
    "acosh": (lambda t: ((t + 1) * 1e25).acosh(), 1, 1),
    "log": (lambda t: ((t + 1) * 1e25).log(), 2, -1),
    "log1p": (lambda t: ((t + 1) * 1e16).log1p(), 3, 2),
    "pow": (lambda t: ((t + 1) * 1e20) ** 0.1 / 100, 3, 0.171),
    "a tensor's power": (lambda t: ((t + 1) * 1e17) ** torch.tensor(0.1).to(t) / 10**1.7, 3, 0.171),
    "xlogy": (lambda t: torch.xlogy(t + 2, (t + 1) * 1e17), 3, 1),
    "xlog1py": (lambda t: torch.special.xlog1py(2, (t + 1) * 1e17), 3, 4),
    "lerp": (lambda t: torch.lerp((t + 1) * 1e17, torch.ones(()).to(t), t * t) / 1e17, 3, -6),
    "digamma": (lambda t: ((t + 1) * 1e17).digamma(), 3, 2),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_an_intermediate_that_float32_cannot_hold(name):
    function, order, expected = EXTREMES[name]
    found = results(function, order, torch.float32)
    found["taylor"] = nthgrad.taylor(function, torch.zeros(()), torch.ones(()), order)[-1].item()
    assert found == pytest.approx(dict.fromkeys(found, expected), rel=1e-4, abs=0)


LENGTHS = {
    "norm": torch.norm,
    "a 4-norm": lambda x: x.norm(4),
    "hypot": lambda x: torch.hypot(*x),
    "a complex norm": lambda x: torch.complex(*x).norm(),
    "std": torch.std,
    "cdist": lambda x: torch.cdist(x[None], ORIGIN)[0, 0],
    "a large cdist": lambda x: torch.cdist(x[None], ORIGIN.expand(30, 2))[0, 0],
    "pdist": lambda x: torch.pdist(torch.cat([x[None], ORIGIN]))[0],
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_that_leaves_zero_gives_no_wrong_second_derivative(name):
    def function(t):
        return LENGTHS[name](tensor([t, 2 * t])).cos() + t

    assert set(results(function, 1).values()) == {1}
    found = results(function, 2)
    assert not [route for route, value in found.items() if not math.isnan(value)]


def test_only_the_directions_that_leave_zero_are_undefined():
    with nthgrad.any_order():
        got = torch.func.hessian(lambda x: x.norm(dim=1).sum())(tensor([[0, 0], [0, 2]]))
    assert_close(got.view(4, 4), tensor([math.nan, math.nan, 0.5, 0]).diag(), equal_nan=True)


def test_cond_on_a_batch():
    def function(t):
        return torch.cond(t > 0, torch.exp, torch.cos, (t,))

    with nthgrad.any_order():
        got = torch.func.vmap(torch.func.grad(torch.func.grad(function)))(tensor([1, -1]))
    assert_close(got, tensor([math.e, -math.cos(1)]))


def test_mish_far_out_in_float32():
    assert set(results(lambda t: F.mish(t + 90), 2, torch.float32).values()) == {0}


@pytest.mark.parametrize("function", [F.mish, F.logsigmoid, lambda t: t[None].dot(t[None].exp())])
def test_a_float32_number_scaled_by_a_python_one(function):
    for order in 1, 2:
        expected = results(lambda t: function(2.0 * t + 0.5), order)["autograd", "r" * order]
        found = results(lambda t: function(2.0 * t + 0.5), order, torch.float32)
        assert found == pytest.approx(dict.fromkeys(found, expected), rel=1e-5)
    with nthgrad.any_order():
        assert torch.func.jacfwd(lambda t: 2.0 * t)(torch.ones(())).dtype == torch.float32


def test_a_tangent_that_is_known_to_be_zero_may_be_added_to():
    """The backward pass of a forward rule makes such sums of gradients."""
    with nthgrad.any_order(), forward_ad.dual_level(), torch.no_grad():
        x = forward_ad.make_dual(tensor(2), tensor(3))
        total = tensor(1) + x * torch._efficientzerotensor((), dtype=x.dtype)
        assert forward_ad.unpack_dual(total.add_(x)) == (3, 3)


@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_jacobians_through_a_constant_sparse_matrix(jacobian):
    x, dense = normal(2, 2), SPARSE.to_dense()
    with nthgrad.any_order():
        got = jacobian(lambda x: (SPARSE @ x).sin() @ SPARSE)(x)
    assert_close(got, jacobian(lambda x: (dense @ x).sin() @ dense)(x))


def test_a_length_that_was_changed_is_not_squared_by_formula():
    def function(t):
        return tensor([t, 1 + t]).abs().add_(t).square()[1]

    assert set(results(function, 2).values()) == {8}


@pytest.mark.parametrize("gap", [0, 1e-14])
@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.svdvals, lambda a: linalg.eig(a)[0]])
@pytest.mark.parametrize("route", [route for route in ROUTES if len(route[1]) == 2], ids="-".join)
def test_a_second_derivative_at_repeated_values_is_refused(values, gap, route):
    def function(t):
        return values(tensor([[1 + t, t], [t, 1 + gap + t]])).log().sum().real

    with pytest.raises(RuntimeError, match="divides by the gap"):
        derivative(function, *route)


def test_the_jvp_of_grouped_products():
    x, weights = torch.randn(8, 4), torch.randn(2, 4, 4)
    ends = torch.tensor([3, 8], dtype=torch.int32)
    with nthgrad.any_order():
        _, got = torch.func.jvp(
            lambda *both: torch._grouped_mm(*both, ends), (x, weights), (x.cos(), weights)
        )
    assert_close(got, torch.cat([(x + x.cos())[:3] @ weights[0], (x + x.cos())[3:] @ weights[1]]))


def standardised(x, axis):
    centred = x - x.mean(axis, True)
    return centred / (centred.square().mean(axis, True) + 1e-5).sqrt()


NORMS = {
    "layer": (lambda x: F.layer_norm(x, (3,)), lambda x: standardised(x, 1)),
    "batch": (lambda x: F.batch_norm(x, None, None, training=True), lambda x: standardised(x, 0)),
}


def gradient_of(function):
    return torch.func.grad(lambda x: function(x).sin().sum())


class Wrapper(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("graph", ["traced", "exported", "traced gradient"])
def test_graphs_that_were_recorded_outside(norm, graph):
    (fused, plain), x = NORMS[norm], normal(4, 3)
    if graph == "traced gradient":
        fused, plain = gradient_of(fused), gradient_of(plain)
    if graph == "exported":
        recorded = torch.export.export(Wrapper(fused), (x,)).run_decompositions().module()
    else:
        recorded = make_fx(fused)(x)
    got, expected = (
        results(lambda t, f=f: f(x + t * x.cos()).sin().sum(), 2) for f in (recorded, plain)
    )
    assert got == pytest.approx(expected)


def test_repairs_do_not_depend_on_what_ran_before():
    def solved(softmax):
        def final(t):
            start = tensor([0, 1]) + t * tensor([1, 3])
            return integrate.solve_ivp(lambda _, y: softmax(y), tensor([0, 1]), start, method="rk4")

        return derivative(lambda t: final(t)[-1, 0], "autograd", "rf", block=torch.enable_grad)

    assert solved(lambda y: y.softmax(0)) == pytest.approx(
        solved(lambda y: y.exp() / y.exp().sum())
    )


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_trains_under_a_transform(momentum):
    ours, x = nn.BatchNorm1d(3, momentum=momentum).double(), normal(4, 3)
    plain = copy.deepcopy(ours)
    plain(x)
    with nthgrad.any_order():
        got = torch.func.hessian(lambda x: ours(x).sin().sum())(x)
    assert_close(got, torch.func.hessian(lambda x: standardised(x, 0).sin().sum())(x))
    assert_close(ours.state_dict(), plain.state_dict())


def test_the_weight_alone_of_a_channels_last_group_norm():
    layer, x = nn.GroupNorm(2, 4), torch.randn(2, 4, 3, 3)
    expected = torch.autograd.grad(layer(x).sin().sum(), layer.weight)
    with nthgrad.any_order():
        loss = layer(x.contiguous(memory_format=torch.channels_last)).sin().sum()
    assert_close(torch.autograd.grad(loss, layer.weight), expected)


def test_a_checkpoint_made_outside_is_differentiated_inside():
    x = normal(4, 3).requires_grad_()
    loss = checkpoint(lambda x: NORMS["layer"][0](x).sin().sum(), x, use_reentrant=False)
    with nthgrad.any_order():
        (got,) = torch.autograd.grad(loss, x)
    assert_close(got, gradient_of(NORMS["layer"][1])(x))


def test_a_block_around_part_of_a_checkpoint():
    def function(norm, block):
        def run(x):
            x = norm(x).sin()
            with block():
                x = norm(x).sin()
            return norm(x).sin().sum()

        return run

    (fused, plain), x = NORMS["layer"], normal(4, 3).requires_grad_()
    loss = checkpoint(function(fused, nthgrad.any_order), x, use_reentrant=False)
    expected = torch.autograd.grad(function(plain, torch.enable_grad)(x), x)
    assert_close(torch.autograd.grad(loss, x), expected)


def test_foreach_operators_follow_their_own():
    def function(t):
        return torch._foreach_pow([t + 2], [t])[0] + torch._foreach_norm([padded(t)[1]])[0]

    assert results(function, 2) == pytest.approx(dict.fromkeys(results(function, 2), 1 + LN2**2))


def test_to_dense_of_a_dense_tensor_keeps_its_derivatives():
    found = results(lambda t: (t + 1).to_dense() ** 3, 2)
    assert found == pytest.approx(dict.fromkeys(found, 6))
