import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import nthgrad
from examples import (
    check_affine_grid,
    check_bilinear_sampler,
    check_deformable_attention,
    check_sampler_3d,
)
from nthgrad import check
from nthgrad._core.backends import choice
from nthgrad.compat.mxnet import bilinear_sampler, bilinear_sampler_backward
from tests.check.corpus.entry import custom, exactly, normal, uniform


def test_the_figures_are_those_of_the_differences():
    x, offsets = exactly(2, 0, -4, 1), exactly(0.5, 0.125, 0.75, 0)
    report = check.parity(lambda x: x + offsets, torch.clone, x, order=0)
    (row,) = report.comparisons
    assert (row.max_abs_error, row.max_rel_error, row.max_error_at_zero) == (0.75, 0.25, 0.125)
    assert (report.verdict, row.mismatches, row.count) == ("fail", 3, 4)
    assert {(e.index, e.actual, e.expected) for e in row.worst} == {
        ((0,), 2.5, 2),
        ((1,), 0.125, 0),
        ((2,), -3.25, -4),
    }


@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float64, 1e-8), (torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.15)],
)
def test_tolerances_follow_the_dtype(dtype, error):
    def fn(x, w):
        return F.linear(x, w).tanh().softmax(-1)

    inputs = normal(8, 64), normal(16, 64) / 8
    assert check.parity(fn, fn, inputs, dtype=dtype).verdict == "pass"
    assert check.parity(lambda *a: fn(*a) * (1 + error), fn, inputs, dtype=dtype).verdict == "fail"


def test_tolerances_follow_the_references_rounding():
    x = 100 + normal(50, 40, dtype=torch.float32)
    assert check.parity(lambda x: x.var(1), lambda x: x.flip(1).var(1), x)
    one_pass = check.parity(
        lambda x: (x * x).mean(1) - x.mean(1) ** 2, lambda x: x.var(1, False), x
    )
    assert one_pass.verdict == "fail"


def test_rounding_across_a_kink_is_counted_apart():
    def sample(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    inputs = normal(1, 1, 37, 37), F.affine_grid(torch.eye(2, 3)[None], (1, 1, 37, 37), False)
    report = check.parity(
        sample, sample, inputs, dtype=torch.float32, reference_dtype=torch.float64, modes="reverse"
    )
    assert report.verdict == "pass"
    assert sum(row.kink_mismatches for row in report.comparisons) > 0
    shifted = check.parity(lambda x: (x - 1e-3).relu(), torch.relu, exactly(5e-4, 1, -1))
    assert [row.kink_mismatches for row in shifted.comparisons] == [0] * len(shifted.comparisons)
    assert shifted.verdict == "fail"


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (lambda x: 3 * x, "constant factor"),
        (lambda x: -x, "wrong sign"),
        (lambda x: x.T, "swapped axes"),
        (lambda x: x.conj(), "missing conjugate"),
        (lambda x: F.pad(x[:-1], (0, 0, 0, 1)), "border only"),
        (lambda x: x * math.nan, "non-finite derivative"),
        (lambda x: x[1:], "different outputs"),
        (lambda x: x.detach(), "missing derivative"),
    ],
)
def test_causes(candidate, cause):
    report = check.parity(candidate, torch.clone, normal(6, 6, dtype=torch.complex128))
    assert report.failures[0].cause == cause


def test_higher_orders_and_forward_mode_are_compared():
    detached = custom(torch.sin, lambda g, x: g * x.detach().cos())
    assert check.parity(detached, torch.sin, normal(4), order=1).unsupported == ("forward",)
    assert check.parity(detached, torch.sin, normal(4), require="forward").verdict == "fail"
    (failure,) = check.parity(detached, torch.sin, normal(4), order=2).failures
    assert failure.chain == "reverse over reverse"
    wrong_jvp = custom(torch.sin, lambda g, x: g * x.cos(), lambda t, x: t)
    assert [f.chain for f in check.parity(wrong_jvp, torch.sin, normal(4)).failures] == ["forward"]


def test_integers_and_non_finite_values_must_match():
    x = exactly(-1, 0, 2)
    assert check.parity(torch.log, torch.log, x, dtype=torch.float32)
    assert not check.parity(torch.argmax, torch.argmin, x)
    assert not check.parity(lambda n: n + 1, torch.clone, torch.tensor([2**60]))


def test_modules_are_compared_by_their_parameters_and_left_in_their_dtype():
    layer = torch.nn.Linear(3, 2).double()
    report = check.parity(layer, layer, normal(4, 3), dtype=torch.float32)
    assert report
    assert "grad(weight)" in [row.name for row in report.comparisons]
    assert layer.weight.dtype == torch.float64


def test_each_side_runs_on_its_back_end():
    def fn(x):
        return x * {"cpu": 1, "portable": 2}[choice.name]

    report = check.parity(fn, fn, normal(3), backend="portable", reference_backend="cpu")
    assert "2 times" in report.failures[0].detail


def test_the_candidate_runs_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def fn(x):
        return 2 * x if torch.compiler.is_compiling() else x.clone()

    assert check.parity(fn, fn, normal(3), compile=True).verdict == "fail"
    inputs = normal(1, 1, 4, 4), uniform(-1, 1, 1, 2, 2, 2)
    assert check.parity(nthgrad.grid_sample, nthgrad.grid_sample, inputs, 2, compile=True)


def test_gradients_must_add_into_buffers():
    inputs = normal(1, 2, 4, 4), uniform(-1, 1, 1, 2, 3, 3)
    for request, causes in (("add", set()), ("write", {"overwrite in place of add"})):
        accumulate = partial(bilinear_sampler_backward, grad_req=request)
        report = check.parity(bilinear_sampler, bilinear_sampler, inputs, accumulate=accumulate)
        assert {failure.cause for failure in report.failures} == causes


def test_a_backward_that_replaces_grad_is_found():
    def backward(g, x):
        x.grad = None
        return g * x.cos()

    (failure,) = check.parity(custom(torch.sin, backward), torch.sin, normal(4)).failures
    assert (failure.chain, failure.cause) == ("added into .grad", "overwrite in place of add")


def test_an_absent_device_is_skipped_and_is_no_pass():
    report = check.parity(torch.sin, torch.sin, normal(2), device="cuda:99")
    assert (report.verdict, bool(report)) == ("skipped", False)
    assert "no cuda:99 device" in str(report)


def test_given_tolerances_replace_the_automatic_ones():
    x = uniform(1, 2, 5)
    assert check.parity(lambda x: x * 1.001, torch.clone, x, rtol=2e-3)
    assert not check.parity(lambda x: x * 1.001, torch.clone, x, atol=1e-4)


def test_the_small_examples_pass():
    assert check_bilinear_sampler.run().verdict == "pass"
    assert check_affine_grid.run(compile=[False]).verdict == "pass"
    assert check_deformable_attention.compare("unit test", torch.float32, "cpu")
    assert check_sampler_3d.compare("nthgrad cpu", (1, 1, 1, 1, 1), (1, 1, 1, 1, 3), 0, 1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "example", [check_affine_grid, check_deformable_attention, check_sampler_3d]
)
def test_the_examples_pass_at_full_size(example):
    assert example.run().verdict == "pass"
