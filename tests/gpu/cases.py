"""Cases that between them reach every branch of the Triton kernels' source."""

from functools import partial

import torch
import torch.nn.functional as F

import nthgrad
from tests.deformable import attention_cases
from tests.filtering import reference as filtering
from tests.memory import channels_last
from tests.sampling.cases import Case, randn
from tests.sampling.cases import case as sampling_case


def filtering_case(name, shapes, **options):
    functions = (partial(getattr(module, name), **options) for module in (nthgrad, filtering))
    return Case(*functions, tuple(randn(*shape) / 2 for shape in shapes))


def fir(taps, **options):
    return filtering_case("upfirdn2d", [(2, 3, 6, 7), taps], padding=(5, 4, 6, 3), **options)


def activation(channels, act, clamp=None):
    return filtering_case("bias_act", [(2, channels, 4, 6), (channels,)], act=act, clamp=clamp)


def with_saved_bits():
    def expected(image):
        return filtering.bias_act(image, act="lrelu", clamp=1.0)

    return Case(partial(nthgrad.filtered_lrelu, clamp=1.0), expected, (randn(2, 3, 5, 7),))


def resizing(**options):
    functions = (partial(f, size=(4, 11), **options) for f in (nthgrad.resize, F.interpolate))
    return Case(*functions, (randn(2, 3, 9, 7),))


def last(case):
    data, *others = case.arguments
    return case._replace(arguments=(channels_last(data), *others))


# Each gives (ours, reference, float64 arguments), beside the dtype to run it in.
CASES = {
    "bilinear": (lambda: sampling_case("grid_sample"), torch.float32),
    "bicubic": (lambda: sampling_case("grid_sample", 2, ("bicubic", "circular")), torch.float32),
    "nearest": (lambda: sampling_case("grid_splat", 1, ("nearest", "reflection")), torch.float64),
    "channels-last": (lambda: last(sampling_case("grid_sample", channels=40)), torch.bfloat16),
    "many planes": (lambda: sampling_case("grid_sample", channels=19), torch.float32),
    "affine, many planes": (lambda: sampling_case("warp_affine", channels=17), torch.float32),
    "channels-last, few": (lambda: last(sampling_case("grid_sample", channels=3)), torch.float32),
    "affine": (lambda: sampling_case("warp_affine", 3, ("bilinear", "border")), torch.float32),
    "flow": (lambda: sampling_case("warp_flow", 3, ("bspline2",), 1, (3, 4, 5)), torch.float16),
    "jet": (lambda: sampling_case("grid_sample_jet", 2, ("bspline2",)), torch.float32),
    "attention": (
        lambda: attention_cases.case(queries=1, heads=2, channels=32, points=2),
        torch.float32,
    ),
    "attention, 3D": (lambda: attention_cases.case([(2, 3, 4)], channels=70), torch.float16),
    "attention, discrete": (lambda: attention_cases.case(method="discrete"), torch.float64),
    "resize": (lambda: last(resizing(mode="bicubic", antialias=True)), torch.bfloat16),
    "resize, nearest": (lambda: resizing(mode="nearest-exact"), torch.float32),
    "up by 2": (lambda: fir((4, 4), up=(2, 2)), torch.float32),
    "long filter": (lambda: last(fir((9, 8), down=(3, 2))), torch.bfloat16),
    "lrelu": (lambda: activation(5, "lrelu", 1.0), torch.float16),
    "softplus": (lambda: last(activation(72, "softplus")), torch.float32),
    "saved bits": (with_saved_bits, torch.float32),
    "small maps": (lambda: filtering_case("bias_act", [(8, 8, 4, 4), (8,)]), torch.float32),
    "tanh": (lambda: activation(3, "tanh"), torch.float64),
}


def make(name):
    """Return the case with its data in its dtype, and its other tensors in float32 at least."""
    build, dtype = CASES[name]
    ours, reference, (data, *others) = build()
    wide = torch.promote_types(dtype, torch.float32)
    return Case(ours, reference, (data.to(dtype), *(tensor.to(wide) for tensor in others)))
