import math

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, mcquad
from tests.integrate.judges import assert_derivatives, double, pytorch_agrees, repeated_gradients

ZERO = double(0.0)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def normal(x):
    return -x.square().sum() / 2


def on_a_lattice(mu, k):
    """A chain that visits 0, 1 and 2 in turn, which is exact for the density at mu = 0."""
    options = {"samples": 3, "chains": 1, "burn_in": 0, "transition": lambda x, _: (x + 1) % 3}
    return mcquad(lambda x: (k * x).sin(), lambda x, m: m * x + 7 * m, ZERO, (), (mu,), **options)


def lattice_exactly(mu, k):
    x = torch.arange(3.0, dtype=torch.float64)[:, None]
    return ((mu * x).softmax(0) * (k * x).sin()).sum(0)


@pytest.mark.parametrize("modes", ["", "ff", "fr", "rf", "rr", "ffff", "rrrr", "frrf"])
def test_derivatives_include_the_densitys(modes):
    assert_derivatives(on_a_lattice, lattice_exactly, (ZERO, double([0.4, 1.1])), modes, 1e-12)


def test_higher_derivatives_from_metropolis():
    def mean(rate):
        def log_density(x):
            return torch.where((x > 0) & (x < 1), rate * x, -math.inf)

        options = {"samples": 40_000, "chains": 128, "burn_in": 30, "generator": seeded()}
        return mcquad(lambda x: x, log_density, double(0.5), **options)

    # These are the cumulants of the uniform distribution.
    found = [t.item() for t in repeated_gradients(mean, 0.0, 3)]
    assert found[:2] == pytest.approx([1 / 2, 1 / 12], 0.02)
    assert found[2:] == pytest.approx([0, -1 / 120], abs=6e-4)


def test_transforms_share_their_draws():
    def mean(mu):
        options = {"samples": 4096, "chains": 128, "burn_in": 30, "generator": seeded()}
        return mcquad(torch.square, lambda x: normal(x - mu), ZERO, **options)

    mus = double([0.5, -1.0])
    assert_close(vmap(mean)(mus), torch.stack([mean(mu) for mu in mus]))
    assert_close(jacfwd(mean)(mus[0]), jacrev(mean)(mus[0]))
    assert_close(vmap(grad(mean))(mus), 2 * mus, rtol=0, atol=0.3)
    assert_close(hessian(mean)(mus[0]), double(2.0), rtol=0, atol=0.5)


def test_pytorchs_checks_in_the_functions_tensors():
    def mean(k):
        options = {"samples": 8, "chains": 4, "burn_in": 1, "generator": seeded()}
        return mcquad(lambda x: (torch.exp(1j * k * x), k * k * x), normal, ZERO, **options)

    pytorch_agrees(mean, double([0.3, 0.8]))


@pytest.mark.parametrize(("chains", "samples"), [(1, 6400), (64, 12_800)])
def test_the_error_allows_for_autocorrelation(chains, samples):
    rho = 0.9

    def autoregression(x):
        return rho * x + math.sqrt(1 - rho**2) * torch.randn_like(x)

    options = {"chains": chains, "samples": samples, "burn_in": 50, "transition": autoregression}
    mean, error = mcquad(lambda x: x, normal, torch.zeros(100), return_error=True, **options)
    expected = math.sqrt((1 + rho) / (1 - rho) / samples)  # 4.4 times that of independent draws.
    assert error.mean().item() == pytest.approx(expected, 0.08)
    assert mean.std().item() == pytest.approx(expected, 0.2)


@pytest.mark.parametrize("width", [1e-3, 100.0])
def test_the_step_is_tuned(width):
    options = {"burn_in": 150, "samples": 6400, "return_error": True}
    mean, error = mcquad(torch.square, lambda x: normal(x / width), torch.zeros(2), **options)
    assert mean.dtype == torch.float32
    assert ((mean - width**2).abs() < 4 * error).all()
    assert (error < 0.08 * width**2).all()


@pytest.mark.parametrize("unit", [1, 1e-15, 1e15])
def test_each_coordinate_has_its_own_step(unit):
    means, widths = double([50 * unit, 0.01]), double([5 * unit, 0.001])
    mean, error = mcquad(
        torch.clone,
        lambda x: normal((x - means) / widths),
        0 * means,
        samples=3200,
        return_error=True,
    )
    assert ((mean - means).abs() < 4 * error).all()
    assert (error < widths / 10).all()


@pytest.mark.parametrize(
    ("log_density", "step"),
    [(lambda x: normal((x - 50) / 5), 0.01), (lambda x: normal((x.abs() - 9) * 3), 1.0)],
    ids=["slow", "apart"],
)
def test_chains_that_have_not_mixed_raise(log_density, step):
    with pytest.raises(ConvergenceError, match="have not mixed"):
        mcquad(torch.clone, log_density, ZERO, samples=2048, burn_in=60, step=step)


@pytest.mark.parametrize(
    ("fcn", "log_density"),
    [
        (torch.clone, lambda x: -x.square().log1p()),
        (lambda x: (x * x / 2).exp(), normal),
        (lambda x: (x > 5).to(x), normal),
    ],
    ids=["Cauchy's", "infinite", "rare"],
)
def test_a_mean_beyond_the_chains_reach_raises(fcn, log_density):
    with pytest.raises(ConvergenceError, match="further out"):
        mcquad(fcn, log_density, ZERO, generator=seeded())


def test_a_density_that_raises_far_out_still_has_its_tails_judged():
    def log_density(x):
        return x * 0 - math.log1p(float(x) ** 2) - 0 * math.exp(abs(float(x)) / 1e9)

    with pytest.raises(ConvergenceError, match="further out"):
        mcquad(torch.clone, log_density, ZERO, samples=900, burn_in=40, generator=seeded())


@pytest.mark.parametrize(
    ("fcn", "size"),
    [
        (lambda x: 100 + x.abs().reciprocal(), 1),
        (lambda x: torch.stack([x[0], x[0] / x[1]]), 2),
        (lambda x: x.norm() ** -3, 3),
        (lambda x: torch.cat([(-1e4 * (x - 1) ** 2).exp(), x.abs().reciprocal()]), 1),
    ],
    ids=["on a line", "ratio", "at a point", "beside a peak"],
)
def test_a_pole_that_makes_the_mean_infinite_raises(fcn, size):
    with pytest.raises(ConvergenceError, match="a pole"):
        mcquad(fcn, lambda x: normal(x).sum(), ZERO.expand(size) + 1, generator=seeded())


@pytest.mark.parametrize(
    ("fcn", "size", "expected"),
    [
        (lambda x: 1 / x.norm(), 2, math.sqrt(math.pi / 2)),
        (lambda x: (-x.square().sum() / 0.01).exp(), 2, 1 / 201),
        (lambda x: x.pow(6).sum(), 1, 15),
    ],
    ids=["weak pole", "narrow peak", "power"],
)
def test_large_values_with_a_finite_mean_are_no_pole(fcn, size, expected):
    x0, options = ZERO.expand(size) + 1, {"generator": seeded(), "return_error": True}
    mean, error = mcquad(fcn, lambda x: normal(x).sum(), x0, **options)
    assert abs(mean - expected) < 4 * error


def test_long_tails_do_no_harm_to_a_bounded_function():
    mean, error = mcquad(
        torch.cos, lambda x: -x.square().log1p(), ZERO, generator=seeded(), return_error=True
    )
    assert abs(mean - 1 / math.e) < 4 * error < 0.3


MOVING = {
    "a jump": (lambda z, k: z > k, lambda z, k: normal(z), 1),
    "a rare jump": (lambda z, k: z + (z > k + 2.2), lambda z, k: normal(z), 1),
    "a kink": (lambda z, k: (z - k).relu(), lambda z, k: normal(z), 2),
    "a support": (lambda z, k: z, lambda z, k: torch.where(z < k, normal(z), -math.inf), 1),
    "a density's kink": (lambda z, k: z, lambda z, k: -(z - k).abs(), 2),
}


@pytest.mark.parametrize(("fcn", "log_density", "order"), MOVING.values(), ids=MOVING)
def test_a_switch_that_moves_is_refused_at_the_order_that_needs_it(fcn, log_density, order):
    def mean(k):
        options = {"samples": 4096, "chains": 128, "burn_in": 30, "generator": seeded()}
        return mcquad(fcn, log_density, ZERO, (k,), (k,), **options)

    repeated_gradients(mean, 0.5, order - 1)
    with pytest.raises(RuntimeError, match="jump, kink or steep front that may move"):
        repeated_gradients(mean, 0.5, order)


def test_a_jump_that_stays_has_its_derivatives():
    def mean(height, mu):
        options = {"samples": 16384, "chains": 256, "burn_in": 40, "generator": seeded()}
        return mcquad(lambda z: height * (z > 0.5), lambda z: normal(z - mu), ZERO, **options)

    slopes = grad(mean, (0, 1))(double(1.0), ZERO)
    assert [slope.item() for slope in slopes] == pytest.approx([0.3085, 0.3521], abs=0.03)


def test_a_density_that_branches():
    def log_density(x):
        return -x if x > 0 else -math.inf

    options = {"samples": 1200, "chains": 2, "burn_in": 20, "step": 2.0, "return_error": True}
    mean, error = mcquad(lambda x: x, log_density, double(1.0), **options)
    assert abs(mean - 1) < 3 * error < 0.4


def test_a_generator_is_the_only_source():
    state = torch.get_rng_state()
    first, again, other = (
        mcquad(torch.cos, normal, ZERO, samples=64, burn_in=2, generator=seeded(seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_chains_that_never_move_raise():
    with pytest.raises(ConvergenceError, match="no chain accepted"):
        mcquad(torch.cos, normal, ZERO, samples=64, burn_in=0, step=1e9)


@pytest.mark.parametrize(
    ("log_density", "options", "error", "message"),
    [
        (None, {}, TypeError, "log_density must be callable"),
        (lambda x: x.expand(2), {}, ValueError, r"one value, got shape \(2,\)"),
        (lambda x: 1j * x, {}, TypeError, "a real tensor"),
        (torch.log, {}, ValueError, r"log_density\(x0\) must be finite"),
        (normal, {"samples": 0}, ValueError, "samples must be at least 1"),
        (normal, {"burn_in": -1}, ValueError, "burn_in must be at least 0"),
        (normal, {"step": 0}, ValueError, "step must be a positive"),
        (normal, {"step": torch.ones(3)}, ValueError, "step must broadcast"),
        (normal, {"generator": 3}, TypeError, "torch.Generator"),
        (normal, {"transition": torch.sin, "step": 1.0}, TypeError, "belong to Metropolis"),
        (normal, {"transition": lambda x: x[None]}, ValueError, "x0's shape"),
    ],
)
def test_bad_arguments(log_density, options, error, message):
    with pytest.raises(error, match=f"mcquad: .*{message}"):
        mcquad(torch.cos, log_density, ZERO, **options)
