"""Deformable convolution in operators that ONNX has. Here the columns exist whole."""

from torch import Tensor

from nthgrad._core.calls import Call, Operands, require_plain_call
from nthgrad._core.family import STANDARD
from nthgrad._core.operands import working_dtype
from nthgrad.deformable._convolution import form
from nthgrad.deformable._convolution.form import Form, Sizes, convolve
from nthgrad.sampling._sample import standard


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    require_plain_call(call, operands, ("offset", "mask", "input", "weight"), ("output",))
    real, sizes, input = working_dtype(operands), call.sizes, operands["input"]
    moves = form.as_points(operands["offset"].flatten(4))
    position = (form.places(call.form, sizes.points, input.device, real) + moves).flatten(1, 2)
    field = input.to(real).unflatten(1, (sizes.groups, -1)).flatten(0, 1)
    sampling = form.sampler_call(call, position, ("value",))
    samples = standard.run(sampling, {"position": position, "field": field})[0].transpose(1, 2)
    if "mask" in operands:
        samples = (
            samples
            * operands["mask"].flatten(3).flatten(0, 1).transpose(1, 2).flatten(1)[..., None]
        )
    columns = form.as_columns(samples, call).transpose(2, 3)
    output = form.as_matrices(operands["weight"].to(real), sizes) @ columns
    return [output.reshape(sizes.batch, sizes.filters, *sizes.points).to(input.dtype)]


convolve.register(STANDARD, run)
