from functools import partial

import pytest
import torch

import nthgrad
from nthgrad.filtering import _filtered_lrelu
from tests.contract import Contract
from tests.derivatives import assert_same_derivatives
from tests.filtering import reference
from tests.memory import peak_bytes, saved_bytes


def composed(x, filter_up, filter_down, bias, flip_filter):
    large = reference.upfirdn2d(
        x + bias[:, None, None], filter_up, (2, 2), (1, 1), (9, 8, 7, 6), flip_filter, 4
    )
    large = (torch.nn.functional.leaky_relu(large, 0.1) * 2**0.5).clamp(-3, 3)
    return reference.upfirdn2d(large, filter_down, down=(2, 2), flip_filter=flip_filter)


@pytest.mark.parametrize(
    ("modes", "flip_filter"),
    [
        ("", False),
        ("", True),
        *(pytest.param(*deep, marks=pytest.mark.large) for deep in [("rr", False), ("ff", True)]),
    ],
)
def test_it_is_the_composition_in_all_four_tensors(backend, modes, flip_filter):
    arguments = [
        torch.randn(shape, dtype=torch.float64) / 2 for shape in [(2, 3, 6, 7), (12,), (4, 5), (3,)]
    ]
    ours = partial(
        nthgrad.filtered_lrelu,
        up=2,
        down=2,
        padding=(9, 8, 7, 6),
        slope=0.1,
        clamp=3,
        flip_filter=flip_filter,
    )
    assert_same_derivatives(ours, partial(composed, flip_filter=flip_filter), arguments, modes)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"^filtered_lrelu: filter_down must have shape"):
        nthgrad.filtered_lrelu(torch.ones(1, 1, 4, 4), None, torch.ones(1, 1, 1))
    with pytest.raises(ValueError, match=r"^filtered_lrelu: padding must leave"):
        nthgrad.filtered_lrelu(torch.ones(1, 1, 4, 4), None, torch.ones(5))


@pytest.mark.parametrize("clamp", [None, 0.5])
@pytest.mark.parametrize("modes", ["r", "f", "rr", "fr", "rf", "rrr"])
@pytest.mark.parametrize("size", [(1, 1, 1, 1), (2, 3, 5, 7)])
@pytest.mark.pairwise
def test_constant_filters_have_the_same_derivatives(backend, size, modes, clamp):
    taps, image = torch.randn(2, 2, dtype=torch.float64), torch.randn(size, dtype=torch.float64)
    up = 2 if image.numel() > 1 else 1

    def ours(x, bias):
        return nthgrad.filtered_lrelu(x, taps, None, bias, up, 1, (1, 0) * 2, clamp=clamp).sin()

    def expected(x, bias):
        shifted = x + bias[:, None, None]
        large = reference.upfirdn2d(shifted, taps, (up, up), padding=(1, 0) * 2, gain=up * up)
        return reference.bias_act(large, act="lrelu", clamp=clamp).sin()

    assert_same_derivatives(ours, expected, [image, torch.randn(size[1]).double()], modes)


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        taps = torch.tensor([0.5, 0.25]).double()

        def expected(x):
            large = reference.upfirdn2d(x, taps, (2, 2), gain=4)
            return reference.bias_act(large, act="lrelu", clamp=0.7)

        def ours(x):
            return nthgrad.filtered_lrelu(x, taps.to(x.device), up=2, clamp=0.7)

        return ours, expected, [torch.randn(2, 2, 3, 3, dtype=torch.float64)]

    test_dtypes = None  # Half precision rounds between its passes.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_it_saves_less_than_its_input_at_any_order(dtype, order):
    image, taps = torch.randn(2, 8, 36, 36).to(dtype).requires_grad_(), torch.rand(12) / 6
    bias, seeds = torch.zeros(8, requires_grad=True), torch.randn(order, *image.shape).to(dtype)

    def differentiate():
        result = nthgrad.filtered_lrelu(image, taps, taps, bias, 2, 2, (11, 10) * 2, clamp=256)
        variable = image
        for seed in seeds[1:]:
            seed = seed.detach().requires_grad_()
            (result,), variable = torch.autograd.grad(result, variable, seed, True, True), seed

    assert 0 < saved_bytes(differentiate) < image.nbytes * 0.4 * 4 / dtype.itemsize


def test_a_second_derivative_of_zero_still_reaches_the_arguments():
    leaves = torch.randn(1, 2, 4, 4, requires_grad=True), torch.randn(2, requires_grad=True)
    result = nthgrad.filtered_lrelu(leaves[0], torch.ones(2), None, leaves[1], 2)
    for _ in range(3):
        result, slope = torch.autograd.grad(result.sum(), leaves, create_graph=True)
    assert (result.shape, result.any(), slope.tolist()) == (leaves[0].shape, False, [0, 0])


@pytest.mark.parametrize("shape", [(1, 7, 9, 8), (5, 1, 9, 8)])
def test_the_upsampled_image_is_held_a_few_planes_at_a_time(monkeypatch, shape):
    monkeypatch.setattr(_filtered_lrelu, "_FEW_PIXELS", 1)
    tensors = [torch.randn(each, dtype=torch.float64) for each in (shape, 12, (4, 5), shape[1])]
    options = {"up": 2, "down": 2, "padding": (9, 8, 7, 6), "slope": 0.1, "clamp": 3}
    ours, theirs = partial(nthgrad.filtered_lrelu, **options), partial(composed, flip_filter=False)
    assert_same_derivatives(ours, theirs, tensors, "rr")
    in_parts = peak_bytes(partial(ours, *tensors))
    monkeypatch.undo()
    assert in_parts < peak_bytes(partial(ours, *tensors)) * 0.7
