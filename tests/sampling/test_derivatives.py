"""Derivatives past the first, in every mix of modes."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import nthgrad
from tests.derivatives import assert_same_derivatives, sequences
from tests.memory import channels_last
from tests.sampling.cases import OPERATORS, case, randn
from tests.sampling.reference import affine_grid


@pytest.mark.parametrize("modes", sequences(3))
def test_every_mix_of_modes_at_order_three(modes):
    assert_same_derivatives(*case("grid_sample", 1, ("bspline3", "reflection")), modes)


@pytest.mark.parametrize("operator", OPERATORS[1:])
@pytest.mark.parametrize("modes", ["fr", "rr"])
@pytest.mark.pairwise
@pytest.mark.thinned
def test_mixed_partials(backend, operator, modes):
    assert_same_derivatives(*case(operator, 2, ("bspline2", "border", True)), modes)


@pytest.mark.parametrize("options", [("nearest",), ("bilinear", "reflection")])
@pytest.mark.parametrize("modes", [pytest.param("fff", marks=pytest.mark.large), "rrr"])
@pytest.mark.pairwise
def test_orders_that_reach_the_degree_in_3d(backend, options, modes):
    assert_same_derivatives(*case("grid_sample", 3, options, points=(1, 2, 5)), modes)


@pytest.mark.parametrize("operator", ["grid_sample_jet", "warp_affine"])
@pytest.mark.parametrize("modes", ["rr", "rf"])
@pytest.mark.parametrize("layout", [channels_last, torch.clone], ids=["channels-last", "staged"])
@pytest.mark.pairwise
def test_many_channels_to_order_two(operator, modes, layout):
    ours, reference, (data, position) = case(operator, channels=19)
    assert_same_derivatives(ours, reference, (layout(data), position), modes)


@pytest.mark.parametrize("modes", ["ff", "rr", "rfr"])
def test_affine_grid(modes):
    assert_same_derivatives(
        lambda theta: nthgrad.affine_grid(theta, (3, 4)).sin(),
        lambda theta: affine_grid(theta, (3, 4)).sin(),
        (randn(2, 2, 3),),
        modes,
    )


def test_the_comparison_notices_a_dropped_term():
    ours, reference, arguments = case("grid_sample")

    def first_order_only(image, grid):
        value, slope = nthgrad.grid_sample_jet(image, grid.detach())
        return value + (slope * (grid - grid.detach())[:, None]).sum(-1)

    assert_same_derivatives(first_order_only, ours, arguments, "r")
    with pytest.raises(AssertionError):
        assert_same_derivatives(first_order_only, reference, arguments, "rr")


@pytest.mark.large
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.thinned
def test_plain_autograd_to_order_four(backend, operator):
    def penalties(function, arguments):
        leaves = [argument.clone().requires_grad_() for argument in arguments]
        outputs = function(*leaves)
        for _ in range(4):
            loss = sum((output / 100).sin().sum() for output in outputs)
            outputs = torch.autograd.grad(loss, leaves, create_graph=True)
        return outputs

    ours, reference, arguments = case(operator, 1, ("bspline3", "reflection"))
    assert_close(penalties(ours, arguments), penalties(reference, arguments), rtol=1e-8, atol=1e-13)


def test_dual_tensors_nest_with_backward(backend):
    def hessian_vector_products(function, arguments):
        leaves = [argument.clone().requires_grad_() for argument in arguments]
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(leaf, leaf.detach().cos()) for leaf in leaves]
            loss = function(*duals).square().sum()
            gradients = torch.autograd.grad(loss, duals, retain_graph=True)
            forward_last = [forward_ad.unpack_dual(gradient).tangent for gradient in gradients]
            return forward_last, torch.autograd.grad(forward_ad.unpack_dual(loss).tangent, leaves)

    ours, reference, arguments = case("grid_sample", 2, ("bspline2",))
    assert_close(
        hessian_vector_products(ours, arguments), hessian_vector_products(reference, arguments)
    )


def test_the_mixed_second_derivative_of_one_corner(backend):
    image = torch.tensor([[[[0.0, 0.0], [0.0, 1.0]]]])

    def sample(point):
        return nthgrad.grid_sample(image, point.view(1, 1, 1, 2), align_corners=True).sum()

    assert torch.func.hessian(sample)(torch.zeros(2)).tolist() == [[0, 0.25], [0.25, 0]]


def test_a_change_in_place_before_backward_raises(backend):
    ours, _, (image, grid) = case("grid_sample")
    output = ours(image, grid.requires_grad_())
    image += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("operator", ["grid_sample", "grid_splat", "warp_affine"])
def test_an_output_may_be_changed_in_place(backend, operator):
    def gradient(function):
        (data, position) = (argument.clone() for argument in arguments)
        return torch.autograd.grad(function(data.requires_grad_(), position).relu_().sum(), data)

    ours, reference, arguments = case(operator)
    assert_close(gradient(ours), gradient(reference))
