"""Random calls of the FIR kernels."""

import math
from functools import partial

import torch

import nthgrad
from tests.filtering import reference
from tests.fuzz import draws


def image_and_filter(rng, dtype, longest=140):
    # Many channels fill a vector's lanes, in a channels-last image or as small planes.
    limits = rng.choice([(3, 20, longest, longest), (3, 130, min(longest, 35), min(longest, 35))])
    shape = [draws.length(rng, most) for most in limits]
    shape[1] = rng.choice([shape[1], rng.randint(1, limits[1])])
    shape[0] = draws.maybe_empty(rng, shape[0])
    taps = [draws.length(rng, 13) for _ in range(rng.randint(1, 2))]
    filter = torch.randn(taps) / math.sqrt(math.prod(taps))
    return torch.randn(shape).to(dtype), filter.to(torch.promote_types(dtype, torch.float32))


def case(rng):
    modes = rng.choice(draws.MODES)
    image, filter = image_and_filter(rng, rng.choice(draws.DTYPES))
    up, down = ([rng.choice([1, 1, 1, 2, 2, 3, 4, 5, 7]) for _ in "xy"] for _ in range(2))
    if rng.random() < 0.3:  # Rows that keep their length have a kernel of their own.
        up[0] = down[0] = 1
    padding = []
    for size, factor, taps in zip(image.shape[:1:-1], up, (filter.shape * 2)[:-3:-1], strict=True):
        before = rng.randint(-6, 12)
        padding += [before, max(rng.randint(-6, 12), taps - size * factor - before)]
    if not modes:
        image = draws.with_hostile(rng, image, [math.nan])
    options = {"flip_filter": rng.random() < 0.5, "gain": rng.choice([1, -0.7])}
    options |= {"up": up, "down": down, "padding": padding}
    products = image.numel() * math.prod([*up, *(filter.shape * 2)[-2:]]) / math.prod(down)
    expected = draws.if_affordable(partial(reference.upfirdn2d, **options), products, modes)
    function = partial(nthgrad.upfirdn2d, **options)
    draws.compare(rng, function, [image, filter], modes, reference=expected)
