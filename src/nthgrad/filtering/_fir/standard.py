"""FIR resampling as one depthwise convolution, which ONNX has."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nthgrad._core.calls import Call, Operands, require_plain_call
from nthgrad._core.family import STANDARD
from nthgrad._core.operands import working_dtype
from nthgrad.filtering._fir.form import Axis, Form, Resampling, Sizes, resample


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    require_plain_call(call, operands, ("input", "filter"), ("output",))
    _, _, rows, columns, correlate = Resampling.of(call)
    ((shape, _, dtype),) = resample.layouts(call, operands)
    groups = shape[2] if isinstance(shape[2], int) else 1  # An attribute in ONNX, so not symbolic.
    image = operands["input"].to(working_dtype(operands))
    image = image.reshape(-1, groups, rows.source, columns.source)
    weight = operands["filter"].reshape(1, 1, rows.taps, columns.taps)

    upsamples = rows.up > 1 or columns.up > 1
    if correlate == upsamples:  # A convolution correlates, and its transpose convolves.
        weight = weight.flip(2, 3)
    weight = weight.repeat(groups, 1, 1, 1)
    with torch.autocast(image.device.type, enabled=False):
        if upsamples:
            image = torch.conv_transpose2d(
                image, weight, stride=(rows.up, columns.up), groups=groups
            )
        image = _pad(image, rows, columns, upsamples)
        if upsamples:
            image = image[:, :, :: rows.down, :: columns.down]
        else:
            image = torch.conv2d(image, weight, stride=(rows.down, columns.down), groups=groups)
    return [image.reshape(shape).to(dtype)]


def _margins(axis: Axis, filtered: bool) -> tuple[int, int]:
    """Return the padding that puts the first and last target pixels at the ends."""
    before = axis.pad - (axis.taps - 1 if filtered else 0)
    reach = (axis.target - 1) * axis.down + 1 - ((axis.source - 1) * axis.up + 1)
    return before, reach - axis.pad + (0 if filtered else axis.taps - 1)


def _pad(image: Tensor, rows: Axis, columns: Axis, filtered: bool) -> Tensor:
    (left, right), (top, bottom) = _margins(columns, filtered), _margins(rows, filtered)
    if all(0 <= axis.pad < axis.taps for axis in (rows, columns)):
        return pad(image, [left, right, top, bottom])
    # A crop may reach past the image into the other side's padding, which must be there first.
    image = pad(image, [max(left, 0), 0, max(top, 0), 0])
    return pad(pad(image, [0, right, 0, bottom]), [min(left, 0), 0, min(top, 0), 0])


resample.register(STANDARD, run)
