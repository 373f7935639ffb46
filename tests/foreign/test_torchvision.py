"""torchvision has no build for the CPU-only PyTorch, so its kernels have small stand-ins here."""

import pytest
import torch
from torch.testing import assert_close

from nthgrad._catalogue.foreign.torchvision import RULES
from tests.foreign import zoo
from tests.foreign.chains import BATCHED, FUNCTIONAL, PLAIN, derivative

BOXES = torch.tensor([[0, 0, 0, 2, 2], [1, 1, 0, 9, 9], [1, 1, 1, 1, 1]], dtype=torch.float64)


def crops(image, boxes, margin=0):
    height, width = (length - margin for length in image.shape[2:])
    for entry, left, top, right, bottom in boxes.long().tolist():
        yield image[entry, :, top : min(bottom, height), left : min(right, width)]


def means(image, boxes, margin=0):
    found = [part.sum((1, 2)) / max(1, part[0].numel()) for part in crops(image, boxes, margin)]
    return torch.stack(found)[..., None, None]


def maxima(image, boxes):
    found = [p.amax((1, 2)) if p.numel() else p.sum((1, 2)) for p in crops(image, boxes)]
    return torch.stack(found)[..., None, None]


def averaging_kernel(margin):
    """As torchvision's, its backward cuts the boxes at the image's edge whatever the margin."""

    def forward(ctx, image, boxes):
        ctx.shape, ctx.boxes = image.shape, boxes
        return zoo.by_pointer(means(image, boxes, margin))

    def backward(ctx, g):
        _, pull = torch.func.vjp(lambda image: means(image, ctx.boxes), g.new_zeros(ctx.shape))
        return zoo.by_pointer(pull(g)[0]), None

    return zoo.function("Average", forward, backward).apply


def with_indices(kernel):
    """The rules ask for the indices under transforms, which only a real operator can take."""

    def run(image, boxes, *options):
        if torch._C._are_functorch_transforms_active():
            return None, None
        return kernel(image, boxes), None

    return run


def max_kernel(image, boxes):
    values = maxima(image, boxes)
    is_there = image.flatten(2)[boxes[:, 0].long()] == values[..., 0]
    return values, is_there.int().argmax(-1).where(is_there.any(-1), -1)[..., None, None]


CASES = {
    "roi_align": (averaging_kernel(0), means),
    "ps_roi_align": (with_indices(averaging_kernel(0)), means),
    "ps_roi_pool": (with_indices(averaging_kernel(1)), lambda *given: means(*given, margin=1)),
    "roi_pool": (max_kernel, maxima),
}


@pytest.mark.parametrize("name", CASES)
def test_every_order_and_mode(name):
    kernel, plain = CASES[name]
    pattern = torch.randn(2, 2, 4, 4, 3, dtype=torch.float64)

    def through(pool):
        return lambda x: pool((pattern @ x).sin(), BOXES).square().sum((1, 2, 3))

    def ours(image, boxes):
        results = RULES[f"torchvision::{name}"](kernel, image, boxes)
        return results if name == "roi_align" else results[0]

    for chain in FUNCTIONAL + PLAIN + BATCHED:
        assert_close(derivative(through(ours), chain), derivative(through(plain), chain))
