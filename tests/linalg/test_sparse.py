"""Derivatives through the operations that made a sparse matrix."""

import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

from nthgrad.linalg import solve
from nthgrad.optimize import rootfinder
from tests.integrate.judges import double, repeated_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

INDICES = torch.tensor([[1, 0, 0, 1], [1, 0, 1, 1]])  # Out of order, and with a repeat.
B = double([1.0, 2.0])


def values(k):
    return torch.stack([k * k, k.exp(), k**3, k])


def dense(k):
    return k.new_zeros(2, 2).index_put(tuple(INDICES), values(k), accumulate=True)


def coo(k):
    return torch.sparse_coo_tensor(INDICES, values(k), (2, 2))


def expected(k):
    return torch.linalg.solve(dense(k), B).sum()


BUILDERS = {
    "constructor": coo,
    "coalesced": lambda k: coo(k).coalesce(),
    "sum": lambda k: coo(k) * 3 - coo(k).t().t() * 2,
    "scaled": lambda k: coo(k) * k * (1 / k),
    "from dense": lambda k: dense(k).to_sparse(),
    "compressed": lambda k: coo(k).to_sparse_csr(),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_every_order(build):
    found = repeated_gradients(lambda k: solve(build(k), B).sum(), 0.7, 3)
    assert_close(found, repeated_gradients(expected, 0.7, 3))


def test_nested_transforms():
    k = double(0.7)
    assert_close(*(grad(grad(f))(k) for f in (lambda k: solve(coo(k), B).sum(), expected)))


def compressed(k):
    rows, columns = torch.tensor([0, 1, 2]), torch.tensor([0, 1])
    return torch.sparse_csr_tensor(rows, columns, values(k)[:2], (2, 2))


@pytest.mark.parametrize(
    ("build", "reference"),
    [
        (compressed, lambda k: values(k)[:2].diag()),
        (lambda k: torch.sparse.mm(coo(k), coo(k)), lambda k: dense(k) @ dense(k)),
    ],
)
def test_a_lost_graph_raises_and_names_the_way_out(build, reference):
    def total(k):
        return solve(build(k), B).sum()

    exact = repeated_gradients(lambda k: torch.linalg.solve(reference(k), B).sum(), 0.7, 1)
    assert_close(repeated_gradients(total, 0.7, 1), exact)
    with pytest.raises(RuntimeError, match=r"call torch\.sparse_coo_tensor on them last"):
        repeated_gradients(total, 0.7, 2)


@pytest.mark.parametrize("where", ["captured", "inside"])
def test_in_a_root_finders_function(where):
    def total(k):
        A = coo(k)
        if where == "captured":
            return rootfinder(lambda y: A.to_dense() @ y - B, B).sum()
        return rootfinder(lambda y, k: coo(k).to_dense() @ y - B, B, [k]).sum()

    assert_close(repeated_gradients(total, 0.7, 2), repeated_gradients(expected, 0.7, 2))
