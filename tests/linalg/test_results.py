"""The ends of a spectrum, and the named tuples that they come in."""

import copy

import pytest
import torch
from torch.func import vjp, vmap
from torch.testing import assert_close

from nthgrad import linalg

A = torch.diag(torch.tensor([4.0, 1.0, 9.0], dtype=torch.float64))


@pytest.mark.parametrize(
    ("mode", "one_end", "value"), [("smallest", linalg.lsymeig, 1), ("largest", linalg.usymeig, 9)]
)
def test_the_ends_of_a_spectrum(mode, one_end, value):
    assert linalg.symeig(A, k=1, mode=mode).eigenvalues.item() == pytest.approx(value)
    assert linalg.svd(A, 1, mode).S.item() == pytest.approx(value)
    assert one_end(A, k=1).eigenvalues.item() == pytest.approx(value)


@pytest.mark.parametrize(
    ("solver", "fields"),
    [(linalg.symeig, ("eigenvalues", "eigenvectors")), (linalg.svd, ("U", "S", "Vh"))],
)
def test_named_results(solver, fields):
    result = solver(A)
    assert (result._fields, repr(result).count("=tensor")) == (fields, len(fields))
    assert solver(A, return_status=True).status.converged
    assert not hasattr(result, "status")
    assert_close(copy.deepcopy(result)._asdict(), result._asdict())

    kind = type(result)
    mapped = vmap(solver, out_dims=kind(*[1] * len(fields)))(A[None])
    assert_close(getattr(mapped, fields[1])[:, 0], result[1])
    cotangents = kind(*(torch.full_like(t, t.ndim == 1) for t in result))
    assert_close(vjp(solver, A)[1](cotangents)[0], torch.eye(3).double())
