"""StyleGAN2's two operators in plain PyTorch, to compare with."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def upfirdn2d(
    input: Tensor, filter: Tensor, up: int = 1, down: int = 1, *, padding: Sequence[int]
) -> Tensor:
    """Pad, then run a depthwise convolution that is strided where it decimates."""
    batch, channels, height, width = input.shape
    if up > 1:
        spread = input.new_zeros(batch, channels, height * up, width * up)
        spread[..., ::up, ::up] = input
        input = spread
    weight = filter.flip(0, 1).expand(channels, 1, -1, -1)
    return F.conv2d(F.pad(input, padding), weight, stride=down, groups=channels)


def bias_lrelu(input: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(input + bias.view(-1, *[1] * (input.ndim - 2)), 0.2) * math.sqrt(2)
