"""An `autograd.Function` or a transform inside a solver's function."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, vmap
from torch.testing import assert_close

from nthgrad.optimize import rootfinder
from tests.optimize.closures import ONES, A, OldProduct, OnceProduct, plain_derivatives


def test_an_old_style_function_works_with_params():
    def solver(a):
        return rootfinder(lambda y, a: OldProduct.apply(y, a) - 1, ONES, [a])

    assert_close(plain_derivatives(solver), plain_derivatives(torch.reciprocal))


def through_old_function(a):
    return rootfinder(lambda y: OldProduct.apply(y, a) - 1, ONES)


def through_transform(a):
    return rootfinder(lambda y: y - vmap(torch.sin)(a), ONES)


def through_grad(a):
    return rootfinder(lambda y: y - grad(lambda b: b.sin().sum())(a), ONES)


def test_a_captured_tensor_may_go_straight_into_a_function():
    assert_close(plain_derivatives(through_old_function), plain_derivatives(torch.reciprocal))
    with forward_ad.dual_level():
        root = through_old_function(forward_ad.make_dual(A, ONES))
        assert_close(forward_ad.unpack_dual(root).tangent, -(A**-2))


@pytest.mark.parametrize(
    "call",
    [
        lambda: through_transform(A.clone().requires_grad_()),
        lambda: through_grad(A.clone().requires_grad_()),
        lambda: torch.func.jacrev(through_transform)(A),
        lambda: torch.func.jacfwd(through_transform)(A),
        lambda: torch.func.jacrev(through_grad)(A),
        lambda: torch.func.jacfwd(through_grad)(A),
        lambda: vmap(through_transform)(A.expand(2, 2)),
    ],
)
def test_a_tensor_that_cannot_be_captured_raises(call):
    with pytest.raises(RuntimeError, match="Pass that tensor in params"):
        call()


def test_once_differentiable_has_a_second_derivative():
    a = A.clone().requires_grad_()
    y = rootfinder(lambda y, a: OnceProduct.apply(y, a) + y - 1, ONES, [a])
    (slope,) = torch.autograd.grad(y.sum(), a, create_graph=True)
    assert_close(slope, -((1 + A) ** -2))
    assert_close(torch.autograd.grad(slope.sum(), a)[0], 2 * (1 + A) ** -3)
