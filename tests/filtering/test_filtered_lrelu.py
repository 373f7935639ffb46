from functools import partial

import pytest
import torch

import nthgrad
from tests.derivatives import assert_same_derivatives
from tests.filtering import reference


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
