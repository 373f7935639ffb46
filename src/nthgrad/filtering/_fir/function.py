"""The public functions of FIR resampling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments, backends
from nthgrad._core.calls import Call
from nthgrad._core.memory import is_channels_last
from nthgrad._core.shards import is_distributed, on_shards
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.filtering._fir.form import Axis, Form, Sizes, resample

PerAxis = int | Sequence[int]

_LARGEST_FACTOR = 256  # Kernels keep an array for each phase.
_LARGEST_PADDING = 1 << 30
# Up to this many taps for each result and axis, one pass with a 2D filter beats two passes.
_SHORT_FILTER = 4
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in arguments.FLOAT_DTYPES}


def upfirdn2d(
    input: Tensor,
    filter: Tensor | None,
    up: PerAxis = 1,
    down: PerAxis = 1,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """Insert zeros, pad, convolve and decimate each channel of an image.

    Differentiable to any order in `input` and `filter`. No inserted zero is multiplied, and no
    dropped sample is computed.

    Args:
        input: Shape `(N, C, H, W)`.
        filter: Shape `(height, width)`, or `(taps,)` for the same filter along both axes, in
            any floating-point dtype. None is the identity.
        up: Each pixel is followed by `up − 1` zeros. A number or `(x, y)`, from 1 to 256.
        down: Every `down`-th result is kept, starting with the first. Likewise.
        padding: Zeros around the upsampled image; a negative number crops. A number,
            `(x, y)` for both sides, or `(x before, x after, y before, y after)`.
        flip_filter: Whether to correlate instead of convolving.
        gain: Scales the result.

    Returns:
        Shape `(N, C, …)`, with lengths `(size · up + before + after − taps) // down + 1`;
        channels-last if `input` is.

    >>> image, taps = torch.tensor([[[[1.0, 2.0]]]]), torch.tensor([[1.0, 10.0]])
    >>> nthgrad.upfirdn2d(image, taps, up=(2, 1), padding=(1, 0, 0, 0))
    tensor([[[[ 1., 10.,  2., 20.]]]])
    """
    options = up, down, padding, flip_filter, gain
    if has_torch_function_variadic(input, filter):
        return handle_torch_function(upfirdn2d, (input, filter), input, filter, *options)
    return resample_image("upfirdn2d", input, filter, *options)


def filter2d(
    input: Tensor,
    filter: Tensor | None,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """Filter an image and keep its size, before any `padding`. Arguments are as in `upfirdn2d`.

    A filter of even length moves the image by half a pixel.
    """
    options = padding, flip_filter, gain
    if has_torch_function_variadic(input, filter):
        return handle_torch_function(filter2d, (input, filter), input, filter, *options)
    return resample_image("filter2d", input, filter, 1, 1, *options, centred=True)


def upsample2d(
    input: Tensor,
    filter: Tensor | None,
    up: PerAxis = 2,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """Enlarge an image `up` times, keeping its alignment. Arguments are as in `upfirdn2d`.

    A filter that sums to 1 keeps the brightness. `padding` counts in the result's pixels.

    >>> nthgrad.upsample2d(torch.tensor([[[[1.0, 2.0]]]]), torch.tensor([0.5, 0.5]))
    tensor([[[[1., 1., 2., 2.],
              [1., 1., 2., 2.]]]])
    """
    options = padding, flip_filter, gain
    if has_torch_function_variadic(input, filter):
        return handle_torch_function(upsample2d, (input, filter), input, filter, up, *options)
    return resample_image("upsample2d", input, filter, up, 1, *options, centred=True)


def downsample2d(
    input: Tensor,
    filter: Tensor | None,
    down: PerAxis = 2,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """Shrink an image `down` times, keeping its alignment. Arguments are as in `upfirdn2d`.

    `padding` counts in the input's pixels.
    """
    options = padding, flip_filter, gain
    if has_torch_function_variadic(input, filter):
        return handle_torch_function(downsample2d, (input, filter), input, filter, down, *options)
    return resample_image("downsample2d", input, filter, 1, down, *options, centred=True)


def resample_image(
    function: str,
    input: Tensor,
    filter: Tensor | None,
    up: PerAxis,
    down: PerAxis,
    padding: PerAxis,
    flip_filter: bool,
    gain: float,
    *,
    centred: bool = False,
) -> Tensor:
    """With `centred`, pad and scale further, so that the image keeps its place and brightness."""
    options = function, up, down, padding, flip_filter, gain, centred
    return _resample_image((input, filter), options)


@shortcut
def _resample_image(
    input: Tensor,
    filter: Tensor | None,
    function: str,
    up: PerAxis,
    down: PerAxis,
    padding: PerAxis,
    flip_filter: bool,
    gain: float,
    centred: bool,
) -> Prepared[Tensor]:
    arguments.check_floating(function, "input", input)
    arguments.check_shape(function, "input", input, "NCHW")
    taps = filter_size(function, "filter", filter, input)
    rows, columns = read_axes(function, input.shape[2:], taps, up, down, padding, centred=centred)
    correlate = arguments.as_flag(function, "flip_filter", flip_filter)
    gain = arguments.as_real(function, "gain", gain) * (rows.up * columns.up if centred else 1)

    def run(image: Tensor, weights: Tensor | None = None) -> Tensor:
        return _resampler(image, weights, rows, columns, correlate, gain)(image, weights)

    if not is_distributed(input, filter):
        return _resampler(input, filter, rows, columns, correlate, gain), (input, filter)
    inputs = {"input": (input, "nc")} | ({} if filter is None else {"filter": (filter, "")})
    return lambda: on_shards(function, lambda *parts: [run(*parts)], inputs, ["nc"])[0], ()


def _resampler(
    like: Tensor, filter: Tensor | None, rows: Axis, columns: Axis, correlate: bool, gain: float
) -> Callable[..., Tensor]:
    """Return a function of an image and a filter that have these layouts."""
    real, (batch, channels) = torch.promote_types(like.dtype, torch.float32), like.shape[:2]
    is_flat = filter is not None and filter.ndim == 1
    passes = [(like.dtype, like.dtype, rows, columns)]
    if is_flat and rows.taps > _SHORT_FILTER * min(rows.up, columns.up):
        passes = [
            (like.dtype, real, _unchanged(rows.source), columns),
            (real, like.dtype, rows, _unchanged(columns.target)),
        ]
    kernels = []
    for source, target, down, across in passes:
        form = Form(correlate, is_channels_last(like), _DTYPE_NAMES[source], _DTYPE_NAMES[target])
        call = Call(
            form, Sizes(1, batch, channels, down, across), ("output",), backends.choice.name
        )
        kernels.append(resample.binding(call, ("input", "filter")))

    def run(image: Tensor, filter: Tensor | None = None) -> Tensor:
        filter = image.new_ones((1, 1), dtype=real) if filter is None else filter.to(real)
        scaled, image = filter if gain == 1 else filter * gain, image.unsqueeze(0)
        if len(kernels) == 2:
            image, scaled = kernels[0](image, filter[None, None])[0], scaled[:, None]
        elif is_flat:
            scaled = scaled[:, None] * filter
        return kernels[-1](image, scaled.unsqueeze(0))[0].squeeze(0)

    return run


def _unchanged(length: int) -> Axis:
    return Axis(length, length, 1, 1, 1, 0)


def filter_size(function: str, name: str, filter: Tensor | None, input: Tensor) -> tuple[int, int]:
    """Check a filter, and return its height and width."""
    if filter is None:
        return 1, 1
    arguments.check_floating(function, name, filter)
    arguments.check_device(function, name, filter, "input", input)
    if filter.ndim not in (1, 2) or 0 in filter.shape:
        raise ValueError(
            f"{function}: {name} must have shape (taps) or (height, width), with at least one "
            f"tap, got {tuple(filter.shape)}."
        )
    # Inductor cannot bound the result's lengths when these are symbolic too.
    return arguments.concrete(filter.shape[0]), arguments.concrete(filter.shape[-1])


def read_axes(
    function: str,
    size: Sequence[int],
    taps: Sequence[int],
    up: PerAxis,
    down: PerAxis,
    padding: PerAxis,
    *,
    centred: bool = False,
) -> tuple[Axis, Axis]:
    """Check the factors and the padding, and describe the rows and the columns."""
    ups = _per_axis(function, "up", up, (2,), 1, _LARGEST_FACTOR)
    downs = _per_axis(function, "down", down, (2,), 1, _LARGEST_FACTOR)
    pads = read_sides(function, padding)
    axes = []
    for length, count, u, d, (before, after) in zip(
        size, taps, ups[::-1], downs[::-1], (pads[2:], pads[:2]), strict=True
    ):
        if centred:
            before, after = before + (count + u - d) // 2, after + (count - u - d + 1) // 2
        axes.append(
            Axis(length, (length * u + before + after - count) // d + 1, count, u, d, before)
        )
    rows, columns = axes
    if rows.target < 1 or columns.target < 1:
        raise ValueError(
            f"{function}: padding must leave an output of at least 1×1, got {padding}, which "
            f"leaves {rows.target}×{columns.target} from {size[0]}×{size[1]} pixels with up={up}, "
            f"down={down} and {taps[0]}×{taps[1]} taps."
        )
    return rows, columns


def read_sides(function: str, padding: PerAxis) -> tuple[int, ...]:
    """Return the padding before and after in x, and then in y."""
    pads = _per_axis(function, "padding", padding, (2, 4), -_LARGEST_PADDING, _LARGEST_PADDING)
    return (pads[0], pads[0], pads[1], pads[1]) if len(pads) == 2 else pads


def _per_axis(
    function: str, name: str, value: PerAxis, counts: tuple[int, ...], low: int, high: int
) -> tuple[int, ...]:
    given = value if isinstance(value, Sequence) else (value, value)
    numbers = arguments.as_integers(function, name, given)
    if len(numbers) not in counts or not all(low <= number <= high for number in numbers):
        raise ValueError(
            f"{function}: {name} must be an integer from {low} to {high}, or "
            f"{' or '.join(map(str, counts))} of them, got {value}."
        )
    return tuple(map(arguments.concrete, numbers))  # As with the filter's size.
