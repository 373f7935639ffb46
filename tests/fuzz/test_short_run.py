import math

import pytest

import nthgrad
from nthgrad._stencils import modes
from nthgrad.sampling._sample.form import sample
from tests.fuzz.trials import KERNELS, PROBLEMS, trial


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("subject", KERNELS)
@pytest.mark.thinned
def test_kernels_agree_with_their_oracle(subject, seed):
    trial(subject, seed)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("subject", PROBLEMS)
@pytest.mark.thinned
def test_solvers_find_the_known_answer(subject, seed):
    trial(subject, seed, ["kernels" if seed % 3 == 2 else "tensors"])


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
