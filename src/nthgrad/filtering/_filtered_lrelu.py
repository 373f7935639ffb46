"""StyleGAN3's alias-free nonlinearity (Karras et al., 2021)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core import arguments
from nthgrad._core.memory import is_channels_last
from nthgrad._core.shards import is_distributed, on_shards
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.filtering._activation.function import activate_tensor, read_activation, read_bias
from nthgrad.filtering._fir.function import PerAxis, filter_size, read_axes, resample_image

_NAME = "filtered_lrelu"
_LINEAR = read_activation(_NAME, "linear", None, None, None)
_FEW_PIXELS = 1 << 20
_LABELS = {"input": "nc", "filter_up": "", "filter_down": "", "bias": "c"}  # For DTensors.


def filtered_lrelu(
    input: Tensor,
    filter_up: Tensor | None = None,
    filter_down: Tensor | None = None,
    bias: Tensor | None = None,
    up: PerAxis = 1,
    down: PerAxis = 1,
    padding: PerAxis = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
) -> Tensor:
    """Add a bias, upsample, apply a leaky ReLU with gain and clamp, and downsample.

    Differentiable to any order in all four tensors. `padding` goes around the upsampled image,
    which is scaled to keep its brightness. Other arguments are as in `upfirdn2d` and `bias_act`.
    Unless a filter needs a gradient, only one bit of each upsampled pixel is saved, or two with a
    clamp.

    >>> box = torch.full((2,), 0.5)
    >>> image = torch.tensor([[[[-1.0, 3.0]]]])
    >>> nthgrad.filtered_lrelu(image, box, box, up=2, down=2, padding=(1, 0, 1, 0), gain=1)
    tensor([[[[-0.2000,  3.0000]]]])
    """
    tensors = input, filter_up, filter_down, bias
    options = up, down, padding, gain, slope, clamp, flip_filter
    if has_torch_function(tensors):
        given: tuple[Any, ...] = *tensors, *options
        return handle_torch_function(filtered_lrelu, tensors, *given)
    arguments.check_floating(_NAME, "input", input)
    named = {name: t for name, t in zip(_LABELS, tensors, strict=True) if t is not None}
    return _filtered_lrelu((*named.values(),), ((*named,), options))


def _parts(image: Tensor, upsampled: int, result: int) -> tuple[int, int]:
    """Return an axis, and so many planes along it that their upsampled pixels are few.

    The two numbers count the pixels of one plane.
    """
    batch, channels, height, width = image.shape
    if torch.compiler.is_compiling() or not image.is_cpu:
        return 0, batch
    room = max(batch * channels * (height * width + result) // 4, _FEW_PIXELS)
    planes = max(1, room // max(1, upsampled))
    if channels <= planes or is_channels_last(image):
        return 0, max(1, planes // max(1, channels))
    return 1, max(1, planes // batch)


@shortcut
def _filtered_lrelu(*given: Any) -> Prepared[Tensor]:
    *tensors, names, (up, down, padding, gain, slope, clamp, flip) = given
    input, named = tensors[0], dict(zip(names, tensors, strict=True))
    arguments.check_shape(_NAME, "input", input, "NCHW")
    arguments.as_flag(_NAME, "flip_filter", flip)
    if "bias" in named:
        named["bias"] = read_bias(_NAME, input, named["bias"], 1)
    lrelu = read_activation(_NAME, "lrelu", arguments.as_real(_NAME, "slope", slope), gain, clamp)
    taps = filter_size(_NAME, "filter_up", named.get("filter_up"), input)
    rows, columns = read_axes(_NAME, input.shape[2:], taps, up, 1, padding)
    taps = filter_size(_NAME, "filter_down", named.get("filter_down"), input)
    last = read_axes(_NAME, (rows.target, columns.target), taps, 1, down, 0)
    # `run` outlives this call, and the caller may change a list.
    up, down, padding = (tuple(o) if isinstance(o, list) else o for o in (up, down, padding))

    def run_part(image: Tensor, *others: Tensor) -> Tensor:
        local = dict(zip(names[1:], others, strict=True))
        first, second, bias = local.get("filter_up"), local.get("filter_down"), local.get("bias")
        if bias is not None and torch.is_grad_enabled():  # Unlike `bias_act`, this saves nothing.
            image = (image + bias[:, None, None]).to(image.dtype)
        elif bias is not None:
            image = activate_tensor(image, bias, 1, _LINEAR)
        large = resample_image(_NAME, image, first, up, 1, padding, flip, rows.up * columns.up)
        large = activate_tensor(large, None, 1, lrelu, saves_bits=large.requires_grad)
        return resample_image(_NAME, large, second, 1, down, 0, flip, 1)

    def run(image: Tensor, *others: Tensor) -> Tensor:
        axis, step = _parts(image, rows.target * columns.target, last[0].target * last[1].target)
        if step >= image.shape[axis]:
            return run_part(image, *others)
        shared = [[each] * -(-image.shape[axis] // step) for each in others]
        if axis == 1 and "bias" in names:
            shared[-1] = [*others[-1].split(step)]
        return torch.cat([*map(run_part, image.split(step, axis), *shared)], axis)

    if not is_distributed(*tensors):
        return run, (*named.values(),)
    inputs = {name: (tensor, _LABELS[name]) for name, tensor in named.items()}
    return lambda: on_shards(_NAME, lambda *parts: [run(*parts)], inputs, ["nc"])[0], ()
