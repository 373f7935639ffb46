"""Each kernel operator beside its reference, at any batch and image size."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import nthgrad
from tests.deformable import attention_cases, convolution_cases
from tests.derivatives import as_tuple
from tests.filtering import reference as filtering
from tests.sampling import reference as sampling

LEVELS = [(4, 5), (2, 3)]


class Case(NamedTuple):
    ours: Callable
    reference: Callable
    shapes: list  # "n", "h" and "w" stand for the sizes that vary, and "q" and "r" for points.

    def arguments(self, n=3, h=6, w=7, q=5, r=9, dtype=torch.float64):
        sizes = {"n": n, "h": h, "w": w, "q": q, "r": r}
        generator = torch.Generator().manual_seed(n)
        return tuple(
            0.6 * torch.randn([sizes.get(s, s) for s in shape], dtype=dtype, generator=generator)
            for shape in self.shapes
        )

    def dynamic_shapes(self, letters="nhwqr"):
        dynamic = torch.export.Dim.DYNAMIC
        axes = [[a for a, s in enumerate(shape) if s in [*letters]] for shape in self.shapes]
        return (tuple(dict.fromkeys(own, dynamic) for own in axes),)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def sampler(name, shapes, *options):
    def bind(module):
        return lambda *tensors: getattr(module, name)(*tensors, *options)

    return Case(bind(nthgrad), bind(sampling), shapes)


def resampler(ours, taps, up=1, down=1, padding=(0, 0, 0, 0), flip=False, gain=1):
    options = (up, up), (down, down), padding, flip, gain
    return Case(ours, lambda x, f: filtering.upfirdn2d(x, f, *options), [IMAGE, taps])


def attention(shapes, method="default", sampler=attention_cases.textbook_sampler):
    return Case(
        lambda v, p, w: nthgrad.ms_deform_attn(v, shapes, p + 0.5, w, method=method),
        lambda v, p, w: attention_cases.compose(v, LEVELS, p + 0.5, w, sampler=sampler),
        [("n", 26, 2, 4), ("n", "q", 2, 2, 3, 2), ("n", "q", 2, 2, 3)],
    )


def convolution(function):
    return lambda x, offset, w, b, mask: function(x, offset, w, b, padding=(1, 0), mask=mask)


def _filtered_lrelu(image, up, down, bias):
    large = filtering.upfirdn2d(image + bias[:, None, None], up, (2, 2), padding=(3,) * 4, gain=4)
    return filtering.upfirdn2d(filtering.bias_act(large, act="lrelu"), down, down=(2, 2))


IMAGE, GRID = ("n", 4, "h", "w"), ("n", "q", "r", 2)
KERNELS = {
    "grid_sample": sampler("grid_sample", [IMAGE, GRID]),
    "grid_sample_jet": sampler("grid_sample_jet", [IMAGE, GRID], 2, "bspline2", "circular"),
    "grid_splat": sampler("grid_splat", [("n", 4, "q", "r"), GRID], (4, 5)),
    "affine_grid": sampler("affine_grid", [("n", 2, 3)], (4, 5)),
    "warp_affine": sampler("warp_affine", [IMAGE, ("n", 2, 3)], None, "bilinear", "border"),
    "warp_flow": sampler("warp_flow", [IMAGE, ("n", 2, "h", "w")]),
    "ms_deform_attn": attention(LEVELS),
    "ms_deform_attn, shapes in a tensor": attention(torch.tensor(LEVELS)),
    "deform_conv2d": Case(
        convolution(nthgrad.deform_conv2d),
        convolution(convolution_cases.reference),
        [IMAGE, ("n", 12, "h", "w"), (6, 2, 3, 1), (6,), ("n", 6, "h", "w")],
    ),
    "upfirdn2d": resampler(
        lambda x, f: nthgrad.upfirdn2d(x, f, 2, 3, (2, -1, 0, 3)), (3, 4), 2, 3, (2, -1, 0, 3)
    ),
    "filter2d": resampler(nthgrad.filter2d, (5,), padding=(2, 2, 2, 2)),
    "upsample2d": resampler(nthgrad.upsample2d, (4,), up=2, padding=(2, 1, 2, 1), gain=4),
    "downsample2d": resampler(nthgrad.downsample2d, (4,), down=2, padding=(1, 1, 1, 1)),
    "bias_act": Case(
        lambda x, b: nthgrad.bias_act(x, b, act="swish", clamp=1.5),
        lambda x, b: filtering.bias_act(x, b, act="swish", clamp=1.5),
        [IMAGE, (4,)],
    ),
    "filtered_lrelu": Case(
        lambda *tensors: nthgrad.filtered_lrelu(*tensors, up=2, down=2, padding=3),
        _filtered_lrelu,
        [IMAGE, (4,), (4,), (4,)],
    ),
}


def two_orders(function, leaves):
    """Return the outputs, a loss's gradients, and the gradients of a penalty on those."""
    outputs = as_tuple(function(*leaves))
    first = torch.autograd.grad(sum(o.sin().sum() for o in outputs), leaves, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), leaves)
    return *outputs, *first, *second


def quick_only(names, *quick):
    """Mark all but the `quick` names as slow."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def leaves_of(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]
