"""Faults that the checker reports in PyTorch are real: each is shown again without it."""

import math

import pytest
import torch
from torch.func import grad, jacfwd, jacrev

from nthgrad import check
from tests.check.corpus.builtins import calls


def verdict(name):
    fn, *inputs = calls()[name]
    return check.derivatives(fn, tuple(inputs)).verdict


NAMES = """cholesky_inverse triangular_solve scatter_reduce layer_norm batch_norm instance_norm
solve det slogdet householder_product eigh cholesky group_norm cumprod inv"""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.thinned
def test_a_verdict_agrees_with_a_comparison_of_pytorchs_own_modes(name):
    fn, *inputs = calls()[name]
    consistent = True
    for index, tensor in enumerate(inputs):
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():

            def of_one(x, index=index):
                result = fn(*inputs[:index], x, *inputs[index + 1 :])
                return result[-1] if isinstance(result, tuple) else result

            for ours, theirs in (
                (jacfwd(of_one), jacrev(of_one)),
                (jacrev(jacfwd(of_one)), jacrev(jacrev(of_one))),
            ):
                consistent = consistent and torch.allclose(ours(tensor), theirs(tensor))
    assert verdict(name) == ("pass" if consistent else "fail")


def test_the_median_of_an_expanded_tensor():
    right = torch.tensor([5.0, 0, 0])[:1].expand(3).median(0).values == 5
    assert verdict("median") == ("pass" if right else "fail")


def test_the_curvature_of_sinc_at_zero():
    right = math.isclose(grad(grad(torch.sinc))(torch.tensor(0.0)), -(math.pi**2) / 3, rel_tol=1e-5)
    fn, x = calls()["sinc at 0"]
    assert bool(check.derivatives(fn, x, modes="reverse")) == right
