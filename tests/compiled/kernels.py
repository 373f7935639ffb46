"""Making solvers compile at once, and telling which path they took."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from nthgrad._compiled import choice
from nthgrad._compiled.derivatives import KernelCall
from tests.derivatives import as_tuple, nested


@contextlib.contextmanager
def at_once():
    with mock.patch.object(choice, "PATIENCE", 0):
        yield


@pytest.fixture(autouse=True)
def compiling():
    """Also make float64 the default."""
    torch.set_default_dtype(torch.float64)
    with at_once():
        yield
    torch.set_default_dtype(torch.float32)


def in_kernel(found):
    result, status = found
    assert status.compiled.all()
    assert status.converged.all()
    return result


def only_kernels():
    """Fail if a derivative goes to the tensor path."""
    return mock.patch.object(
        KernelCall, "by_tensors", side_effect=AssertionError("not in a kernel")
    )


def assert_matches(solver, answer, arguments, modes="", tolerance=1e-6):
    """Compare with a closed form, after a chain of modes that kernels must serve alone."""
    arguments = [torch.as_tensor(each, dtype=torch.float64) for each in arguments]
    with only_kernels():
        found = nested(solver, arguments, modes)
    for got, expected in zip(as_tuple(found), nested(answer, arguments, modes), strict=True):
        assert_close(got, expected, rtol=0, atol=tolerance * max(1, expected.abs().max().item()))
