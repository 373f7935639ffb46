"""StyleGAN3's alias-free nonlinearity (Karras et al., 2021)."""

import math

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core import arguments
from nthgrad.filtering._activation.function import activate_tensor, read_activation, read_bias
from nthgrad.filtering._fir.function import PerAxis, filter_size, read_axes, resample_image

_NAME = "filtered_lrelu"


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

    >>> box = torch.full((2,), 0.5)
    >>> image = torch.tensor([[[[-1.0, 3.0]]]])
    >>> nthgrad.filtered_lrelu(image, box, box, up=2, down=2, padding=(1, 0, 1, 0), gain=1)
    tensor([[[[-0.2000,  3.0000]]]])
    """
    tensors = input, filter_up, filter_down, bias
    if has_torch_function(tensors):
        given = *tensors, up, down, padding, gain, slope, clamp, flip_filter
        return handle_torch_function(filtered_lrelu, tensors, *given)
    arguments.check_floating(_NAME, "input", input)
    arguments.check_shape(_NAME, "input", input, "NCHW")
    arguments.as_flag(_NAME, "flip_filter", flip_filter)
    bias = read_bias(_NAME, input, bias, 1)
    lrelu = read_activation(_NAME, "lrelu", arguments.as_real(_NAME, "slope", slope), gain, clamp)
    taps = filter_size(_NAME, "filter_up", filter_up, input)
    rows, columns = read_axes(_NAME, input.shape[2:], taps, up, 1, padding)
    taps = filter_size(_NAME, "filter_down", filter_down, input)
    read_axes(_NAME, (rows.target, columns.target), taps, 1, down, 0)

    if bias is not None:
        input = activate_tensor(input, bias, 1, read_activation(_NAME, "linear", None, None, None))
    large = resample_image(
        _NAME, input, filter_up, up, 1, padding, flip_filter, rows.up * columns.up
    )
    large = activate_tensor(large, None, 1, lrelu)
    return resample_image(_NAME, large, filter_down, 1, down, 0, flip_filter, 1)
