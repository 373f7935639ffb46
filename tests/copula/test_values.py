import copy
import itertools
import math
import pickle

import mpmath
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from nthgrad.copula import Copula, DiracPhi, MixExpPhi, PhiInv, sample
from tests.copula.families import FAMILIES, Clayton, Frank, Gumbel, exact_mixture, points
from tests.interpolate.samples import CountElements

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DOUBLE = torch.float64
TIGHT = {"rtol": 1e-12, "atol": 1e-12}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ndims", [2, 10])
@pytest.mark.parametrize("theta", [1.2, 4.0])
def test_closed_forms(family, ndims, theta):
    copula, y = Copula(phi := family(theta)), points(2, 20, ndims)
    assert_close(copula(y), family.cdf(y, phi.theta), rtol=1e-12, atol=0)
    expected = family.log_pdf(y, phi.theta)
    assert_close(got := copula.log_pdf(y), expected, **TIGHT)
    assert_close(copula(y, mode="pdf"), expected.exp(), rtol=1e-11, atol=0)
    assert_close(*(torch.autograd.grad(logs.sum(), phi.theta) for logs in (got, expected)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("given", [[], [2], [3, 0], [-1, 1, 2], [0, 1, 2, 3]])
def test_conditionals_are_ratios_of_the_closed_cdfs_derivatives(family, given):
    def mixed_derivative(y):
        value = family.cdf(y.requires_grad_(), phi.theta)
        for dimension in given:
            value = torch.autograd.grad(value.sum(), y, create_graph=True)[0][:, dimension]
        return value

    phi, y = family(2.0), points(5, 4)
    marginal = torch.ones_like(y)
    marginal[:, given] = y[:, given]
    expected = mixed_derivative(y.clone()) / (mixed_derivative(marginal) if given else 1)
    assert_close(Copula(phi)(y, "cond_cdf", {"cond_dims": given}), expected, **TIGHT)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_the_inverse_is_solved_to_rounding_with_the_default_rates(dtype):
    phi, limits = MixExpPhi().to(dtype), torch.finfo(dtype)
    y = [limits.tiny, 1e-20, 0.01, 0.19, 0.2, 0.2001, 0.5, 0.999, 1 - limits.eps / 2]
    y = torch.tensor(y, dtype=dtype)
    t = PhiInv(phi)(y)
    assert t.dtype == dtype
    with mpmath.workdps(40):
        moment, inverse = exact_mixture(
            *([mpmath.exp(w) for w in p.tolist()] for p in phi.parameters())
        )
        for level, found in zip(y.tolist(), t.tolist(), strict=True):
            exact = inverse(level)
            # Float32 is rounded from float64, whose error is that of log y over the slope.
            spread = abs(math.log(level)) * moment(exact) / moment(exact, 1)
            assert abs(found - exact) <= limits.eps * exact + 4 * 2.0**-52 * spread


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE, torch.bfloat16])
@pytest.mark.parametrize("phi", [MixExpPhi(), DiracPhi(2, [3, 2]), Gumbel(2.0)], ids=type)
def test_the_inverse_at_the_ends(phi, dtype):
    y = torch.tensor([1, 0, math.nan], dtype=dtype, requires_grad=True)
    t = PhiInv(phi)(y)
    assert_close(
        t, torch.tensor([0, math.inf, math.nan], dtype=dtype), rtol=0, atol=0, equal_nan=True
    )
    assert phi(t[:2]).tolist() == [1, 0]
    assert torch.autograd.grad(t[1], y)[0][1] == -math.inf


@pytest.mark.parametrize("level", [1e-30, 1 - 1e-9])
def test_an_inverse_outside_float64_is_nan_with_a_warning(level):
    with pytest.warns(RuntimeWarning, match="outside the range"):
        values = Copula(Gumbel(200.0))(torch.tensor([[level], [0.4]], dtype=DOUBLE))
    assert_close(values, torch.tensor([math.nan, 0.4], dtype=DOUBLE), equal_nan=True)


def test_cancellation_in_a_generators_derivatives_warns():
    copula = Copula(lambda t: -torch.expm1(-t) / t)  # Its rate is uniform on [0, 1].
    with pytest.warns(RuntimeWarning, match="cancellation"):
        copula.log_pdf(1 - 0.05 * points(5, 10))


def paths(phi):
    """Return the weight and the rate of each path through a `DiracPhi`."""
    for path in itertools.product(*map(range, phi.widths)):
        steps = zip(phi.lc_raw, (*path[1:], 0), path, strict=True)
        weight = math.prod(logits.softmax(1)[to, source].item() for logits, to, source in steps)
        yield weight, sum(s[node].exp().item() for s, node in zip(phi.shift_raw, path, strict=True))


@pytest.mark.parametrize("widths", [[3], [2, 3, 2], None])
@pytest.mark.parametrize("ndims", [1, 3, 10])
def test_learnable_generators_match_mpmath(widths, ndims):
    if widths:
        phi = DiracPhi(len(widths), widths, (0, 1), (0, 2)).double()
        weights, rates = zip(*paths(phi), strict=True)
    else:
        phi = MixExpPhi().double()
        weights, rates = phi.mix.exp().tolist(), phi.slope.exp().tolist()
    y = points(ndims)
    with mpmath.workdps(30):
        moment, inverse = exact_mixture(weights, rates)
        t = [inverse(level) for level in y.tolist()]
        density = moment(sum(t), ndims) / math.prod(moment(each, 1) for each in t)
        expected = [float(moment(sum(t))), float(mpmath.log(density))]
    assert [Copula(phi).cdf(y).item(), Copula(phi).log_pdf(y).item()] == pytest.approx(
        expected, rel=1e-12, abs=1e-13
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("level", [1e-12, 1 - 1e-6])
def test_log_pdf_in_the_corners_in_float32(family, level):
    y = torch.full((10,), level)
    expected = family.log_pdf(y.double(), torch.tensor(4.0, dtype=DOUBLE))
    assert_close(Copula(family(4.0)).log_pdf(y), expected.float())


def test_a_density_that_underflows_or_has_many_dimensions():
    y = torch.full((4,), 1e-200, dtype=DOUBLE)
    assert Copula(MixExpPhi()).log_pdf(y).item() == pytest.approx(-3 * math.log(0.2), rel=1e-6)
    for y in (points(60), 1 - 1e-9 * points(60), torch.ones(60, dtype=DOUBLE)):
        phi = Clayton(2.0)
        assert_close(Copula(phi).log_pdf(y), phi.log_pdf(y, phi.theta), **TIGHT)


@pytest.mark.parametrize("phi", [Frank(2.0), DiracPhi(3, [4, 4, 4])], ids=type)
def test_the_densitys_work_is_polynomial_in_the_dimension(phi):
    def work(ndims):
        with CountElements() as counter:
            Copula(phi).log_pdf(points(50, ndims)).sum().backward()
        return torch.tensor([counter.calls, counter.elements])

    assert (work(20) < 2**3 * work(10)).all()


@pytest.mark.parametrize("phi", [MixExpPhi(), Gumbel(2.0)], ids=type)
def test_margins_and_edges(phi):
    copula, y = Copula(phi), torch.tensor([[0.3, 1], [1, 1], [0, 0.4], [math.nan, 0.5]])
    assert_close(copula(y), torch.tensor([0.3, 1, 0, math.nan]), equal_nan=True)
    assert_close(copula.cond_cdf(y[[0, 2]], [0]), torch.tensor([1, math.nan]), equal_nan=True)
    assert copula.cond_cdf(y[2], [1]) == copula.pdf(y[2]) == 0
    for gradient in torch.autograd.grad(copula(y[:3]).sum(), [*phi.parameters()]):
        assert_close(gradient, torch.zeros_like(gradient))
    assert copula.log_pdf(y[:0]).shape == (0,)


@pytest.mark.parametrize("derivative", [torch.func.grad, torch.func.jacfwd])
@pytest.mark.parametrize(
    ("phi", "slope"),
    [(Clayton(2.0), 1), (Gumbel(1.5), 1), (Frank(3.0), math.expm1(-1.2) / math.expm1(-3))],
)
def test_the_slope_in_a_coordinate_of_zero(phi, slope, derivative):
    copula, y = Copula(phi), torch.tensor([0, 0.4], dtype=DOUBLE)
    assert_close(derivative(copula)(y), y.new_tensor([slope, 0]))
    assert not derivative(copula)(0 * y).any()
    for refused in (torch.func.jacrev(derivative(copula)), derivative(copula.pdf)):
        with pytest.raises(RuntimeError, match="in a coordinate of 0"):
            refused(y)


def test_the_slope_at_zero_of_a_mixture_and_of_a_conditional():
    copula, y = Copula(Frank(3.0)), torch.tensor([0, 0.4, 0.7], dtype=DOUBLE)
    near = y + y.new_tensor([1e-12, 0, 0])
    assert_close(torch.func.grad(copula.cond_cdf)(y, [1])[0], copula.cond_cdf(near, [1]) * 1e12)
    copula, near = Copula(MixExpPhi().double()), y + y.new_tensor([1e-300, 0, 0])
    assert_close(torch.func.grad(copula)(y)[0], copula(near) * 1e300, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("phi", "tau"), [(Clayton(3.0), 0.6), (Gumbel(2.0), 0.5)])
def test_samples_have_uniform_margins_and_kendalls_tau(phi, tau):
    y = sample(Copula(phi), 4, 2000, seed=1)
    assert min(stats.kstest(column, "uniform").pvalue for column in y.T) > 1e-3
    for a, b in itertools.combinations(y.T, 2):
        assert stats.kendalltau(a, b).statistic == pytest.approx(tau, abs=0.04)


@pytest.mark.parametrize("phi", [MixExpPhi().double(), Frank(5.0)], ids=type)
def test_samples_invert_the_conditionals_of_a_private_stream(phi):
    state, copula = torch.get_rng_state(), Copula(phi)
    y = sample(copula, 10, 20, 7)
    assert torch.equal(state, torch.get_rng_state())
    levels = torch.rand(20, 10, dtype=DOUBLE, generator=torch.Generator().manual_seed(7))
    for k in (0, 1, 9):
        assert_close(copula.cond_cdf(y[:, : k + 1], range(k)), levels[:, k], rtol=0, atol=1e-10)
    assert copula.sample(2, 0, dtype=torch.float32).shape == (0, 2)


def test_parameters_follow_the_default_dtype():
    torch.set_default_dtype(DOUBLE)
    try:
        mixture, network = MixExpPhi(), DiracPhi(1, [2])
    finally:
        torch.set_default_dtype(torch.float32)
    assert mixture.slope.tolist() == [math.log(10), math.log(1e6)]
    assert {p.dtype for p in network.parameters()} == {DOUBLE}
    assert MixExpPhi().mix.dtype == torch.float32


def test_acnets_state_loads_and_copies_agree():
    shapes = {"shift_raw.0": (3,), "shift_raw.1": (2,), "lc_raw.0": (2, 3), "lc_raw.1": (1, 2)}
    saved = {name: torch.randn(shape) for name, shape in shapes.items()}
    copula, y = Copula(DiracPhi(2, [3, 2], (0, 1), (0, 2))), points(3, 2)
    for each in (pickle.loads(pickle.dumps(copula)), copy.deepcopy(copula)):
        assert torch.equal(each.pdf(y), copula.pdf(y))
        each.load_state_dict({p + k: v for p in ("phi.", "phi_inv.phi.") for k, v in saved.items()})
        assert_close(dict(each.phi_inv.phi.state_dict()), saved)
    assert [*Copula(MixExpPhi()).state_dict()] == ["phi.mix", "phi.slope"]


Y = torch.full((3,), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Copula(2.0), "phi must be callable"),
        (lambda: Copula(MixExpPhi())(Y, "ppf"), "mode"),
        (lambda: Copula(MixExpPhi())(Y, "cond_cdf"), "cond_dims"),
        (lambda: Copula(MixExpPhi()).cond_cdf(Y, [0, -3]), "distinct"),
        (lambda: Copula(MixExpPhi()).cond_cdf(Y, [3]), "from -3 to 2"),
        (lambda: Copula(MixExpPhi())(Y[0]), "shape"),
        (lambda: Copula(MixExpPhi())(Y.long()), "dtype"),
        (lambda: Copula(MixExpPhi())(3 * Y), r"lie in \[0, 1\]"),
        (lambda: Copula(MixExpPhi()).sample(0, 5), "ndims"),
        (lambda: Copula(lambda t: -t.log())(Y), r"phi\(0\) must be 1, got inf"),
        (lambda: Copula(lambda t: 1 + t)(Y), "rises"),
        (lambda: Copula(lambda t: t.sum())(Y), "shape of its argument"),
        (lambda: Copula(lambda t: (-t * t).exp()).pdf(Y[:2] + 0.49), "completely monotone"),
        (lambda: Copula(Clayton(2.0)).pdf(points(151)), "at most 150"),
        (lambda: MixExpPhi((Y, Y[:2])), "one length"),
        (lambda: DiracPhi(2, [3]), "widths"),
        (lambda: DiracPhi(1, [3], (1, 0)), "lc_w_range"),
        (lambda: sample(MixExpPhi(), 2, 5), "must be a Copula"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_generator_that_cancels_is_refused():
    y = torch.tensor([0.99, 0.98], dtype=torch.float64)
    with pytest.raises(ValueError, match="too coarsely rounded"):
        Copula(lambda t: 1 - (1 - torch.exp(-t)) ** (1 / 8)).log_pdf(y)
    a, b = (1 - y) ** 8
    s = a + b - a * b
    joe = (1 / 8 - 2) * s.log() + 7 * (1 - y).log().sum() + (7 + s).log()
    assert_close(Copula(lambda t: 1 - (-torch.expm1(-t)) ** (1 / 8)).log_pdf(y), joe)
