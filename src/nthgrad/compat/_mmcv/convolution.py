"""mmcv's four deformable convolutions. They load its `state_dict`s."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import check_count
from nthgrad.compat._mmcv.spellings import also_spelled
from nthgrad.deformable._convolution.function import PerAxis
from nthgrad.nn import DeformConv2d as Layer


class _Grouped(Layer):
    transposed, output_padding = False, (0,)  # mmcv's ConvModule reads them.

    def _set_groups(self, deform_groups: int) -> None:
        self.deform_groups = check_count(type(self).__name__, "deform_groups", deform_groups)

    def _predictor(self, numbers_per_tap: int) -> nn.Conv2d:
        """Return a convolution that starts at zero, with an output pixel for each of ours."""
        channels = self.deform_groups * numbers_per_tap * math.prod(self.kernel_size)
        options: Any = self.kernel_size, self.stride, self.padding, self.dilation
        return _zeroed(nn.Conv2d(self.in_channels, channels, *options))


def _zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class DeformConv2d(_Grouped):
    """Takes `forward(x, offset)`. It has no bias, and `im2col_step` has no effect."""

    @also_spelled(deformable_groups="deform_groups")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        if bias:
            raise ValueError(f"{type(self).__name__}: bias must be False, got {bias!r}.")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False
        )
        self._set_groups(deform_groups)
        self.im2col_step = im2col_step

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x.to(offset.dtype), offset)


class DeformConv2dPack(DeformConv2d):
    """Takes `forward(x)`, and predicts its offsets with `conv_offset`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._predictor(2)

    def init_offset(self) -> None:
        _zeroed(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, self.conv_offset(x))


class ModulatedDeformConv2d(_Grouped):
    """Takes `forward(x, offset, mask)`."""

    @also_spelled(deformable_groups="deform_groups")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self._set_groups(deform_groups)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def init_weights(self) -> None:
        self.reset_parameters()

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x.to(offset.dtype), offset, mask.to(offset.dtype))


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """Takes `forward(x)`, and predicts its offsets and its mask with `conv_offset`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conv_offset = self._predictor(3)

    def init_weights(self) -> None:
        super().init_weights()
        _zeroed(self.conv_offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        taps = self.deform_groups * math.prod(self.kernel_size)
        offset, logits = self.conv_offset(x).split([2 * taps, taps], 1)
        return super().forward(x, offset, torch.sigmoid(logits))
