"""The deformable convolution layer (Dai et al., 2017; Zhu et al., 2019)."""

import math

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import check_count
from nthgrad.deformable._convolution.function import PerAxis, deform_conv2d, per_axis


class DeformConv2d(nn.Module):
    """`deform_conv2d` with its own weight and bias. It loads the `state_dict` of torchvision's.

    >>> layer = nthgrad.nn.DeformConv2d(4, 6, 3, padding=1)
    >>> layer(torch.randn(1, 4, 5, 5), torch.zeros(1, 18, 5, 5)).shape
    torch.Size([1, 6, 5, 5])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_channels = check_count(name, "in_channels", in_channels)
        self.out_channels = check_count(name, "out_channels", out_channels)
        self.groups = check_count(name, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups must divide {in_channels} and {out_channels}, got {groups}."
            )
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, 2, 1)
        self.stride = per_axis(name, "stride", stride, 2, 1)
        self.padding = per_axis(name, "padding", padding, 2, 0)
        self.dilation = per_axis(name, "dilation", dilation, 2, 1)
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw them as `torch.nn.Conv2d` does."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        options = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *options, mask)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"
