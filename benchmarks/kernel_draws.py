"""A drawn call of each kernel, with its peer and each interface that leads to it."""

import importlib.util
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import scipy.special
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nthgrad
from benchmarks import attention, sampling_points
from benchmarks.measure import Operator
from examples import plain_operators
from nthgrad.compat import deformable_detr, mmcv2, stylegan
from nthgrad.compat.torch import grid_sampler_2d

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


class Drawn(NamedTuple):
    """All operators take the `entries`, which have a batch axis, and then the `shared` tensors."""

    label: str
    entries: list[Tensor]
    shared: list[Tensor]
    peer: Operator
    ways: dict[str, Operator]  # By interface. The first is the one that `vmap` maps.
    has_peer_gradient: bool = True


def _length(rng: random.Random, least: int, most: int) -> int:
    return round(least * (most / least) ** rng.random())


def _images(rng: random.Random, most: int = 1 << 20) -> Tensor:
    while True:
        shape = [_length(rng, *span) for span in ((2, 32), (1, 128), (8, 256), (8, 256))]
        if math.prod(shape) <= most:
            return torch.randn(shape)


def _shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape))


def _through(layer: nn.Module, count: int) -> Operator:
    """The shared tensors are the layer's own parameters."""
    return lambda *tensors: layer(*tensors[:count])


def _sampler(rng: random.Random) -> Drawn:
    image, mode, padding = _images(rng), rng.randrange(3), rng.randrange(3)
    grid = rng.choice([sampling_points.affine, sampling_points.turned])(image)
    options = _MODES[mode], _PADDINGS[padding], rng.random() < 0.5

    def pytorchs(image: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(image, grid, *options)

    ways: dict[str, Operator] = {
        "function": lambda *given: nthgrad.grid_sample(*given, *options),
        "compat": lambda *given: grid_sampler_2d(*given, mode, padding, options[2]),
        "patch()": pytorchs,
        "any_order()": pytorchs,
    }
    return Drawn(f"{_shape(image)}, {options[0]}, {options[1]}", [image, grid], [], pytorchs, ways)


def _transformer(rng: random.Random) -> Drawn:
    image = _images(rng)

    def pytorchs(image: Tensor, theta: Tensor) -> Tensor:
        grid = F.affine_grid(theta, [*image.shape], False)
        return F.grid_sample(image, grid, align_corners=False)

    ways: dict[str, Operator] = {"function": nthgrad.warp_affine, "patch()": pytorchs}
    return Drawn(_shape(image), [image, sampling_points.near_identity(image)], [], pytorchs, ways)


def _filter(rng: random.Random) -> Drawn:
    image, side = _images(rng, 1 << 19), rng.choice([3, 4, 4, 6])
    up, down = rng.choice([(2, 1), (1, 2), (1, 1)])
    options: dict[str, Any] = {"up": up, "down": down, "padding": [side // 2] * 4}
    taps = torch.rand(side, side)

    def bind(function: Operator) -> Operator:
        return lambda image: function(image, taps, **options)

    ways = {"function": bind(nthgrad.upfirdn2d), "compat": bind(mmcv2.upfirdn2d)}
    label = f"{_shape(image)}, {side} taps, up {up}, down {down}"
    return Drawn(label, [image], [], bind(plain_operators.upfirdn2d), ways)


def _activation(rng: random.Random) -> Drawn:
    image = _images(rng)
    layer = nthgrad.nn.FusedBiasLeakyReLU(image.shape[1])
    nn.init.normal_(layer.bias)
    ways: dict[str, Operator] = {
        "function": partial(nthgrad.bias_act, act="lrelu"),
        "nn": _through(layer, 1),
        "compat": partial(stylegan.bias_act, act="lrelu"),
    }
    return Drawn(_shape(image), [image], [layer.bias], plain_operators.bias_lrelu, ways)


def _filtered_activation(rng: random.Random) -> Drawn:
    image, side = _images(rng, 1 << 17), rng.choice([4, 8, 12])
    taps, padding = torch.rand(side) / side, [side - 1] * 4

    def plain(image: Tensor, bias: Tensor) -> Tensor:
        square = taps.outer(taps)
        large = plain_operators.upfirdn2d(
            image + bias[:, None, None], 4 * square, 2, padding=padding
        )
        large = F.leaky_relu(large, 0.2) * math.sqrt(2)
        return plain_operators.upfirdn2d(large, square, 1, 2, padding=[0] * 4)

    def bind(function: Operator) -> Operator:
        return lambda image, bias: function(image, taps, taps, bias, 2, 2, padding)

    ways = {"function": bind(nthgrad.filtered_lrelu), "compat": bind(stylegan.filtered_lrelu)}
    return Drawn(
        f"{_shape(image)}, {side} taps", [image], [torch.randn(image.shape[1])], plain, ways
    )


def _composed_convolution(image: Tensor, offset: Tensor, mask: Tensor, *learnt: Tensor) -> Tensor:
    """By `grid_sample` and a matrix product, which is quicker than torchvision's."""
    (batch, _, height, width), (weight, bias) = image.shape, learnt
    taps = torch.cartesian_prod(*[torch.arange(-1.0, 2.0)] * 2)[:, None]
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    points = offset.view(batch, 9, 2, -1).mT + taps + pixels
    grid = ((2 * points + 1) / torch.tensor([height, width]) - 1).flip(-1)
    columns = F.grid_sample(image, grid, align_corners=False) * mask.view(batch, 1, 9, -1)
    return (weight.flatten(1) @ columns.flatten(1, 2) + bias[:, None]).unflatten(2, (height, width))


def _convolution(rng: random.Random) -> Drawn:
    while True:
        batch, channels, *size = (_length(rng, *s) for s in ((2, 8), (8, 128), (7, 64), (7, 64)))
        if batch * channels * math.prod(size) <= 1 << 18:
            break
    layer = nthgrad.nn.DeformConv2d(channels, filters := _length(rng, 8, 128), 3, padding=1)
    theirs = mmcv2.ModulatedDeformConv2d(channels, filters, 3, padding=1)
    theirs.weight, theirs.bias = layer.weight, layer.bias
    entries = [torch.randn(batch, count, *size) for count in (channels, 18, 9)]
    ways: dict[str, Operator] = {
        "function": lambda x, offset, mask, *learnt: nthgrad.deform_conv2d(
            x, offset, *learnt, padding=1, mask=mask
        ),
        "nn": _through(layer, 3),
        "compat": _through(theirs, 3),
    }
    if importlib.util.find_spec("torchvision"):
        from torchvision.ops import deform_conv2d

        ways["patch()"] = lambda x, offset, mask, *learnt: deform_conv2d(
            x, offset, *learnt, padding=1, mask=mask
        )
    label = f"{_shape(entries[0])} → {filters}"
    return Drawn(label, entries, [*layer.parameters()], _composed_convolution, ways)


def _levels(rng: random.Random) -> tuple[attention.Levels, int, int]:
    """Also draw the batch and the number of queries."""
    height, width, count = _length(rng, 8, 48), _length(rng, 8, 48), rng.randint(1, 4)
    levels = [(-(-height >> n), -(-width >> n)) for n in range(count)]
    return levels, _length(rng, 2, 4), _length(rng, 10, 600)


def _deformable_attention(rng: random.Random) -> Drawn:
    levels, batch, queries = _levels(rng)
    entries, (ours, theirs) = (
        attention.make_inputs(levels, batch, queries),
        attention.operators(levels),
    )
    shapes = torch.tensor(levels)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    ways: dict[str, Operator] = {
        "function": ours,
        "compat": lambda value, *rest: deformable_detr.MSDeformAttnFunction.apply(
            value, shapes, starts, *rest, 64
        ),
    }
    return Drawn(f"{batch}×{queries} queries, levels {levels}", [*entries], [], theirs, ways)


def _attention_layer(rng: random.Random) -> Drawn:
    levels, batch, queries = _levels(rng)
    width, shapes = rng.choice([64, 128, 256]), torch.tensor(levels)
    layer, composed = nthgrad.nn.MSDeformAttn(width, len(levels)), attention.operators(levels)[1]
    theirs = mmcv2.MultiScaleDeformableAttention(
        width, 8, len(levels), dropout=0.0, batch_first=True
    )
    theirs.load_state_dict(layer.state_dict())

    def plain(query: Tensor, pixels: Tensor) -> Tensor:
        offsets = layer.sampling_offsets(query).unflatten(2, (8, -1, 4, 2))
        weights = layer.attention_weights(query).unflatten(2, (8, -1)).softmax(3)
        locations = centres[:, :, None, :, None] + offsets / shapes.flip(1)[:, None]
        value = layer.value_proj(pixels).unflatten(2, (8, -1))
        return query + layer.output_proj(composed(value, locations, weights.unflatten(3, (-1, 4))))

    centres = torch.rand(1, queries, 1, 2)
    entries = [torch.randn(batch, count, width) for count in (queries, int(shapes.prod(1).sum()))]
    ways: dict[str, Operator] = {
        "nn": lambda query, pixels: query + layer(query, centres, pixels, shapes),
        "compat": lambda query, pixels: theirs(
            query, value=pixels, reference_points=centres, spatial_shapes=shapes
        ),
    }
    label = f"{batch}×{queries} queries of {width}, levels {levels}"
    return Drawn(label, entries, [], plain, ways)


def _softmax_attention(rng: random.Random) -> Drawn:
    while True:
        shape = [
            *(_length(rng, *s) for s in ((2, 8), (1, 12), (16, 512))),
            rng.choice([16, 32, 64]),
        ]
        if math.prod(shape) * shape[2] <= 1 << 26:
            break
    kind, options = rng.choice(["plain", "causal", "masked"]), {}
    if kind != "plain":
        seen = (torch.rand(shape[2], shape[2]) < 0.8).fill_diagonal_(True)
        options = {"is_causal": True} if kind == "causal" else {"attn_mask": seen}
    entries, pytorchs = (
        [*torch.randn(3, *shape)],
        partial(F.scaled_dot_product_attention, **options),
    )
    ways: dict[str, Operator] = {
        "function": partial(nthgrad.scaled_dot_product_attention, **options),
        "any_order()": pytorchs,
    }
    return Drawn(f"{_shape(entries[0])}, {kind}", entries, [], pytorchs, ways)


def _elliptic(rng: random.Random) -> Drawn:
    counts = {"elliprf": 3, "elliprd": 3, "elliprj": 4, "ellipkinc": 2, "ellipeinc": 2, "ellipk": 1}
    name, shape = rng.choice([*counts]), (_length(rng, 2, 32), _length(rng, 30, 10_000))
    entries = [*torch.rand(counts[name], *shape, dtype=torch.float64)]

    def scipys(*tensors: Tensor) -> Tensor:
        return torch.from_numpy(
            getattr(scipy.special, name)(*(t.detach().numpy() for t in tensors))
        )

    ways = {"function": getattr(nthgrad.special, name)}
    return Drawn(f"{name} of {_shape(entries[0])}", entries, [], scipys, ways, False)


KERNELS: dict[str, Callable[[random.Random], Drawn]] = {
    "grid_sample": _sampler,
    "warp_affine": _transformer,
    "upfirdn2d": _filter,
    "bias_act": _activation,
    "filtered_lrelu": _filtered_activation,
    "deform_conv2d": _convolution,
    "ms_deform_attn": _deformable_attention,
    "MSDeformAttn": _attention_layer,
    "softmax attention": _softmax_attention,
    "elliptic": _elliptic,
}
