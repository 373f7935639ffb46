import math
import operator

import pytest
import torch
import torch.nn.functional as F

from nthgrad import check
from tests.check.corpus.awkward import AWKWARD
from tests.check.corpus.entry import custom, exactly, normal, uniform
from tests.check.corpus.faults import FourthPower

DTYPES = [torch.float64, torch.float32]


def sine_off_by(factor):
    return custom(torch.sin, lambda g, x: factor * g * x.cos())


def test_every_chain_of_modes_is_checked():
    report = check.derivatives(torch.sin, normal(3), order=3, require="all")
    assert len({chain.chain for chain in report.chains}) == 2 + 4 + 8
    assert {chain.status for chain in report.chains} == {"pass"}


def test_a_fault_at_order_3_shows_only_there():
    cosine = custom(torch.cos, lambda g, x: -g * sine_off_by(2)(x))
    fn, x = custom(torch.sin, lambda g, x: g * cosine(x)), normal(4)
    assert check.derivatives(fn, x, order=2)
    assert [failure.order for failure in check.derivatives(fn, x, order=3).failures] == [3]


def test_relu_at_zero_passes_and_names_the_kink():
    report = check.derivatives(torch.relu, exactly(1, 0, -1))
    assert report.verdict == "pass"
    assert "output[1] is at a kink" in str(report)


def test_a_plain_jvp_gives_0_for_108_when_nested():
    (failure,) = check.derivatives(FourthPower.apply, exactly(3.0)).failures
    assert (failure.order, failure.chain, failure.input) == (2, "forward over forward", "x")
    assert (failure.actual, failure.expected) == (0, pytest.approx(108))


def test_a_failure_names_the_entry_and_both_values():
    weights, wrong = normal(4, 5), torch.zeros(4, 5, dtype=torch.float64)
    wrong[2, 3] = 0.5
    operator = custom(lambda x: weights @ x, lambda g, x: g @ (weights + wrong))
    (failure,) = check.derivatives(lambda v: {"y": operator(v)}, normal(5)).failures
    assert (failure.input, failure.input_index) == ("v", (3,))
    assert (failure.output, failure.output_index) == ("output['y']", (2,))
    assert failure.expected == pytest.approx(weights[2, 3].item())
    assert failure.actual == pytest.approx(weights[2, 3].item() + 0.5)
    assert [cell > 1 for cell in failure.heat_map.cells[0]] == [False, False, True, False]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 7, 5000])
def test_an_error_of_the_stated_size_is_seen(dtype, size):
    x = uniform(-1, 1, size, dtype=dtype)
    (chain,) = check.derivatives(sine_off_by(1), x, 1, modes="reverse").chains
    assert 0 < chain.sensitivity < (1e-4 if dtype == torch.float64 else 1e-2)
    assert check.derivatives(sine_off_by(1 + chain.sensitivity), x, 1).verdict == "fail"
    factors = torch.ones_like(x)
    factors[x.abs().argmin()] += chain.element_sensitivity
    assert check.derivatives(sine_off_by(factors), x, 1).verdict == "fail"


@pytest.mark.parametrize("factor", [0, 1, 1.2])
def test_too_much_noise_is_inconclusive(factor):
    noise = torch.Generator().manual_seed(0)
    noisy = custom(
        lambda x: x.sin() + torch.randn(x.shape, generator=noise), lambda g, x: factor * g * x.cos()
    )
    report = check.derivatives(noisy, normal(6), order=1)
    assert (report.verdict, bool(report)) == ("inconclusive", False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scale_needs_no_tuning(dtype, scale):
    x = scale * uniform(0.5, 2, 4, dtype=dtype)
    for fn in (torch.cos, F.softplus, torch.floor, lambda x: x.softmax(0)):
        assert check.derivatives(fn, x, order=1).verdict == "pass"
    for factor in (0, 1.1):
        assert check.derivatives(sine_off_by(factor), x, order=1).verdict == "fail"


@pytest.mark.parametrize("dtype", DTYPES)
def test_small_elements_are_checked_beside_large_ones(dtype):
    fn = custom(torch.square, lambda g, x: 2 * g * x * (1 + (x < 1e-3)))
    assert check.derivatives(fn, torch.logspace(-6, 6, 13, dtype=dtype), 1).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_settled_in_float64(dtype):
    x = normal(6, dtype=dtype)
    assert check.derivatives(sine_off_by(1), x).verdict == "pass"
    assert check.derivatives(sine_off_by(1.3), x).verdict == "fail"


def test_a_fault_of_float32_alone_is_not_excused_by_float64():
    fn = custom(torch.sin, lambda g, x: g * x.cos() * (2 if x.dtype == torch.float32 else 1))
    assert check.derivatives(fn, normal(6, dtype=torch.float32)).verdict == "fail"


def test_rtol_accepts_an_approximate_derivative():
    assert not check.derivatives(sine_off_by(1.005), normal(5), 1)
    assert check.derivatives(sine_off_by(1.005), normal(5), 1, rtol=0.01)


def test_unsupported_modes_fail_only_when_required():
    fn, x = AWKWARD["once differentiable"].build()
    report = check.derivatives(fn, x)
    assert (report.verdict, len(report.unsupported)) == ("pass", 5)
    for require in ("reverse", "all", ["forward over reverse"]):
        (failure, *_) = check.derivatives(fn, x, require=require).failures
        assert failure.cause == "required but unsupported"


def test_an_operator_with_no_mode_is_inconclusive():
    assert check.derivatives(torch.special.zeta, (uniform(2, 3, 2), 1.5)).verdict == "inconclusive"


def test_a_backward_that_raises_is_a_failure():
    (failure,) = check.derivatives(custom(torch.sin, lambda g, x: g[:2]), normal(5)).failures
    assert failure.cause == "raises an error"


def test_calls_do_not_depend_on_size():
    counts = []
    for size in (5, 500, 50_000):
        calls = []
        report = check.derivatives(lambda x, calls=calls: calls.append(0) or x.tanh(), normal(size))
        assert (report.verdict, report.calls) == ("pass", len(calls))
        counts.append(len(calls))
    assert len(set(counts)) == 1


def test_an_absent_device_is_skipped():
    assert check.derivatives(torch.sin, normal(2), device="cuda:99").verdict == "skipped"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"fcn": 3}, TypeError, "fcn must be callable, got int"),
        ({"inputs": (torch.arange(3),)}, ValueError, "inputs must hold a floating-point"),
        ({"inputs": torch.ones(1, device="meta")}, TypeError, "must be a dense tensor"),
        ({"order": 0}, ValueError, "order must be from 1 to 6, got 0"),
        ({"order": 7}, ValueError, "order must be from 1 to 6, got 7"),
        ({"order": 1.5}, TypeError, "order must be an integer"),
        ({"modes": "backward"}, ValueError, "modes must be one of"),
        ({"modes": ()}, ValueError, "modes must be one of"),
        ({"order": 1, "require": "forward over reverse"}, ValueError, "require must be one of"),
        ({"rtol": math.nan}, ValueError, "rtol must be a finite number"),
        ({"rtol": "1e-3"}, TypeError, "rtol must be a finite number"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"dtype": torch.int32}, TypeError, "dtype must be a floating-point dtype"),
        ({"device": "gpu"}, ValueError, "device must name a device"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(options, error, words):
    with pytest.raises(error, match=words):
        check.derivatives(**{"fcn": lambda x: 1 / 0, "inputs": normal(2), **options})


@pytest.mark.parametrize(
    "mistake", [lambda: None * 2, lambda: None < 2, lambda: operator.setitem((), 0, 1)]
)
def test_a_mistake_in_python_is_no_refusal(mistake):
    report = check.derivatives(custom(torch.sin, lambda g, x: mistake()), normal(2), order=1)
    assert report.failures[0].cause == "raises an error"
