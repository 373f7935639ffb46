"""StyleGAN2's activation layer."""

import math

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import as_real, check_count
from nthgrad.filtering._activation.function import bias_act

_NAME = "FusedBiasLeakyReLU"


class FusedBiasLeakyReLU(nn.Module):
    """Add a learnt `bias` to each channel, apply a leaky ReLU and scale, in one pass.

    >>> nthgrad.nn.FusedBiasLeakyReLU(2, 0.1, scale=1)(torch.tensor([[-1.0, 2.0]])).detach()
    tensor([[-0.1000,  2.0000]])
    """

    def __init__(
        self, num_channels: int, negative_slope: float = 0.2, scale: float = math.sqrt(2)
    ) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(check_count(_NAME, "num_channels", num_channels)))
        self.negative_slope = as_real(_NAME, "negative_slope", negative_slope)
        self.scale = as_real(_NAME, "scale", scale)

    def forward(self, input: Tensor) -> Tensor:
        return bias_act(input, self.bias, 1, "lrelu", self.negative_slope, self.scale)

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, negative_slope={self.negative_slope}, scale={self.scale:g}"
