import pytest
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad import check, flow
from tests.sampling.cases import randn


def pixels(*size):
    """Each pixel's own position, as a flow holds it."""
    axes = torch.meshgrid(*(torch.arange(n, dtype=torch.float64) for n in size), indexing="ij")
    return torch.stack(axes[::-1])[None]


def linear(matrix, points):
    return torch.einsum("ij,nj...->ni...", matrix, points)


def smooth(*size):
    return flow.from_control_points(1.5 * randn(2, len(size), *[5] * len(size)), size)


@pytest.mark.parametrize("size", [(4,), (2, 5), (3, 4, 5)])
def test_an_affine_flows_determinant_holds_on_the_faces(size):
    matrix = randn(len(size), len(size))
    expected = torch.det(torch.eye(len(size)) + matrix).expand(1, *size)
    assert_close(flow.jacobian_determinant(linear(matrix, pixels(*size))), expected)


def test_a_quadratic_flow_is_measured_exactly():
    x, y = pixels(4, 5).unbind(1)
    field = torch.stack([x * y, y * y], 1)
    assert_close(flow.jacobian_determinant(field), (1 + y) * (1 + 2 * y))
    # With rows 2 apart and columns 3, it is (X Y / 2, Y² / 2).
    assert_close(flow.bending_energy(field, (2, 3)), field.new_tensor([2 * 0.5**2 + 1]))


def test_composing_equals_warping_twice():
    image, first = pixels(12, 13).sum(1, True), linear(randn(2, 2) / 30, pixels(12, 13))
    second = randn(1, 2, 12, 13) / 3
    twice = nthgrad.warp_flow(nthgrad.warp_flow(image, first), second)
    once = nthgrad.warp_flow(image, flow.compose(first, second))
    assert_close(once[..., 3:-3, 3:-3], twice[..., 3:-3, 3:-3])


def test_a_linear_velocity_gives_the_matrix_exponential():
    matrix, points = torch.tensor([[-0.3, 0.1], [-0.1, -0.2]]).double(), pixels(9, 9) - 4
    got = flow.exponential(linear(matrix, points), 20)
    assert_close(got, linear(matrix.matrix_exp(), points) - points, rtol=0, atol=1e-6)


@pytest.mark.parametrize("size", [(30,), (20, 24), (9, 10, 11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_flow_and_its_inverse_cancel(size, dtype):
    field = flow.exponential(2 * smooth(*size)).to(dtype)
    assert flow.compose(field, flow.invert(field)).abs().max() < 1e-4 < field.abs().max()


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 5])
def test_control_points_on_a_line_give_that_line_up_to_the_edges(degree):
    controls = (torch.arange(8.0) - (degree - 1) / 2).view(1, 1, 8)
    got = flow.from_control_points(
        controls, (11,), f"bspline{degree}" if degree > 1 else "bilinear"
    )
    assert_close(got[0, 0], torch.linspace(0, 8 - degree, 11))


@pytest.mark.parametrize(
    "function",
    [
        lambda f: flow.exponential(f, 2),
        flow.invert,
        flow.jacobian_determinant,
        flow.bending_energy,
        lambda f: flow.from_control_points(f, (2, 5), "bspline2").sin(),
    ],
)
@pytest.mark.thinned
def test_derivatives(function):
    check.assert_derivatives(function, 0.4 + randn(1, 2, 3, 3) / 10, require="all")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: flow.exponential(torch.ones(1, 3, 4, 4)), "velocity must have shape"),
        (lambda: flow.compose(torch.ones(1, 1, 4), torch.ones(1, 1, 5)), "second must have shape"),
        (lambda: flow.from_control_points(torch.ones(1, 1, 3), (9,)), "length 4 or more"),
        (lambda: flow.bending_energy(torch.ones(1, 1, 3), -1), "positive numbers"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
