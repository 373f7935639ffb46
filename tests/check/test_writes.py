"""An argument or a buffer that the reference writes to is an output."""

import pytest
import torch
from torch import nn

from nthgrad import check
from tests.check.corpus.edge_kernels import EDGE_KERNELS
from tests.check.corpus.entry import raw_memory
from tests.check.corpus.kernel_entry import DTYPES, run_kernel


def sgd(momentum=0.9, rate=1e-3, read=lambda g: g):
    @torch.no_grad()
    def step(p, g, m):
        m.mul_(momentum).add_(read(g))
        p.sub_(m, alpha=rate)

    return step


def state(dtype=torch.float32):
    return tuple(torch.randn(6, 20).to(dtype) for _ in range(3))


def outputs(report):
    return [failure.output for failure in report.failures]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"allow": "mutated argument", "order": 0}])
def test_an_optimisers_state_is_compared(dtype, options):
    inputs = state(dtype)
    before = [tensor.clone() for tensor in inputs]
    assert check.kernel(sgd(), sgd(), inputs, **options)
    assert "m afterwards" in outputs(check.kernel(sgd(0.81), sgd(), inputs, **options))
    assert all(map(torch.equal, inputs, before))


def test_parity_compares_it_too():
    assert check.parity(sgd(), sgd(), state(), 0, reference_dtype=torch.float64)
    assert "m afterwards" in outputs(check.parity(sgd(0.81), sgd(), state(), 0))


def test_float32_weights_keep_their_digits_beside_bfloat16_gradients():
    p, g, m = state()
    report = check.kernel(sgd(rate=1.1e-3), sgd(), (p, g.bfloat16(), m), ranges=())
    assert outputs(report) == ["p afterwards"]


def test_a_write_that_is_left_out():
    def forgetful(p, g, m):
        sgd()(p, g, m.clone())

    assert outputs(check.kernel(forgetful, sgd(), state())) == ["m afterwards"]


def test_the_contracts_hold_for_a_kernel_that_returns_nothing():
    (failure,) = check.kernel(sgd(read=raw_memory), sgd(), state()).failures
    assert failure.cause == "assumed strides"


@pytest.mark.parametrize("variant", ["momentum reversed", "biased"])
def test_running_statistics_as_arguments(variant):
    report = run_kernel(EDGE_KERNELS["batch norm"], variant, torch.bfloat16, 0)
    assert "var afterwards" in outputs(report)


def test_running_statistics_as_buffers():
    x = torch.randn(16, 5)
    assert check.kernel(nn.BatchNorm1d(5), nn.BatchNorm1d(5), x)
    report = check.kernel(nn.BatchNorm1d(5, momentum=0.11), nn.BatchNorm1d(5), x)
    assert outputs(report) == ["running_mean afterwards", "running_var afterwards"]


def test_a_write_that_the_reference_does_not_make():
    def scribbles(x, scale):
        return x * scale.mul_(2) / 2

    inputs = torch.randn(9, requires_grad=True), torch.randn(9)
    (failure,) = check.kernel(scribbles, torch.mul, inputs).failures
    assert (failure.cause, failure.input) == ("mutated argument", "scale")
    assert check.kernel(scribbles, torch.mul, inputs, allow="mutated argument")


def test_either_side_may_return_its_result_in_place():
    assert check.kernel(torch.relu, torch.relu_, torch.randn(9))
    assert check.kernel(torch.relu_, torch.relu, torch.randn(9))
