import math

import pytest

import nthgrad
from nthgrad._stencils import modes
from nthgrad.sampling._sample.form import sample
from tests.fuzz.trials import KERNELS, PROBLEMS, trial


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("subject", KERNELS)
def test_kernels_agree_with_their_oracle(subject, seed):
    trial(subject, seed)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("subject", PROBLEMS)
def test_solvers_find_the_known_answer(subject, seed):
    trial(subject, seed)


@pytest.mark.parametrize(
    ("subject", "seed"),
    [("solutions", 700253), ("bounded", 700045), ("bounded", 700088), ("bounded", 800065)],
)
def test_rare_problems_in_very_uneven_units(subject, seed):
    trial(subject, seed)


def test_a_leap_far_beyond_where_the_function_has_faded():
    trial("singular", 900171)


@pytest.mark.parametrize("seed", [25, 76, 103, 190, 458, 482, 490])
def test_a_minimum_on_the_side_of_a_curved_valley_has_no_derivative(seed):
    trial("spare", seed)


@pytest.mark.slow
def test_a_stiff_derivative_that_is_all_noise_comes_to_an_end():
    trial("odes", 910002)


def test_a_kink_that_the_error_estimate_misses():
    trial("odes", 800109)


def run_until_caught():
    for seed in range(100):
        trial("sampling", seed)


def spread_infinities(result):
    return result + 0 * result.roll(1).nan_to_num(0, math.inf, math.inf)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda result: 1.02 * result, "not close"),
        (spread_infinities, "not close"),
        (lambda result: result.nan_to_num(math.nan, 0, 0), "number was lost"),
        (lambda result: result.nan_to_num(0, math.inf, -math.inf), "must give NaN|was lost"),
    ],
)
def test_a_wrong_kernel_is_caught(monkeypatch, fault, message):
    kernel = sample._backends["portable"]  # It stands in for one that would have to be compiled.
    for name in ("cpu", "portable"):
        monkeypatch.setitem(sample._backends, name, lambda *call: [*map(fault, kernel(*call))])
    with pytest.raises(AssertionError, match=message):
        run_until_caught()


def test_a_wrong_formula_that_all_back_ends_share_is_caught(monkeypatch):
    monkeypatch.setitem(modes.MODES, "bilinear", modes.Mode(((1, -0.999), (0, 0.999))))
    with nthgrad.backend("portable"), pytest.raises(AssertionError, match="not close"):
        run_until_caught()
