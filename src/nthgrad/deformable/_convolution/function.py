"""Convolution whose taps move."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from nthgrad._core import arguments, backends
from nthgrad._core.calls import Call, Operands
from nthgrad._core.private import internals
from nthgrad._core.shards import is_distributed, on_shards
from nthgrad.deformable._convolution.form import Form, Sizes, convolve

PerAxis = int | Sequence[int]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Convolve with taps that `offset` moves, as `torchvision.ops.deform_conv2d` does.

    Differentiable to any order in all five tensors. The input is interpolated bilinearly, and is
    zero outside. At a whole position, slopes come from the cell with the higher index.

    Args:
        input: Shape `(N, C, H, W)`.
        offset: Shape `(N, G · kh · kw · 2, H_out, W_out)`, in pixels: for each of G groups of
            channels and each tap, **y and then x**.
        weight: Shape `(filters, C / groups, kh, kw)`.
        bias: Shape `(filters,)`.
        mask: Shape `(N, G · kh · kw, H_out, W_out)`. It multiplies each tap's sample.

    Returns:
        Shape `(N, filters, H_out, W_out)`, contiguous, in the input's dtype.

    >>> row, half_right = torch.tensor([[[[2.0, 4.0]]]]), torch.zeros(1, 2, 1, 2)
    >>> half_right[:, 1] = 0.5
    >>> nthgrad.deform_conv2d(row, half_right, torch.ones(1, 1, 1, 1))
    tensor([[[[3., 2.]]]])
    """
    given = input, offset, weight, bias, stride, padding, dilation, mask
    if has_torch_function_variadic(input, offset, weight, bias, mask):
        return handle_torch_function(deform_conv2d, (input, offset, weight, bias, mask), *given)
    return _deform_conv(2, *given)


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`deform_conv2d` for a volume `(N, C, D, H, W)`. A tap has three offsets: z, y and then x.

    >>> volume, weight = torch.ones(1, 1, 2, 2, 2), torch.ones(1, 1, 2, 2, 2)
    >>> nthgrad.deform_conv3d(volume, torch.zeros(1, 8 * 3, 1, 1, 1), weight).item()
    8.0
    """
    given = input, offset, weight, bias, stride, padding, dilation, mask
    if has_torch_function_variadic(input, offset, weight, bias, mask):
        return handle_torch_function(deform_conv3d, (input, offset, weight, bias, mask), *given)
    return _deform_conv(3, *given)


def per_axis(function: str, name: str, value: PerAxis, dims: int, least: int) -> tuple[int, ...]:
    found = arguments.as_integers(
        function, name, value if isinstance(value, Sequence) else [value] * dims
    )
    if len(found) != dims or min(found) < least:
        raise ValueError(
            f"{function}: {name} must be 1 or {dims} integers of at least {least}, got {value}."
        )
    return (*map(arguments.concrete, found),)


def deform_conv_gradients(
    given: Operands, steps: Sequence[PerAxis], cotangent: Tensor, wanted: tuple[str, ...]
) -> list[Tensor]:
    """Return some of `deform_conv2d`'s gradients, without the forward pass."""
    call = _read(2, given, steps)._replace(wanted=wanted)
    shape = call.sizes.batch, call.sizes.filters, *call.sizes.points
    arguments.check_shape("deform_conv2d", "grad_output", cotangent, shape)
    found = _convolve(call, given | {"output": cotangent})
    return [gradient.view_as(given[name]) for name, gradient in zip(wanted, found, strict=True)]


def _deform_conv(
    dims: int,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    mask: Tensor | None,
) -> Tensor:
    given = {"input": input, "offset": offset, "weight": weight}
    given |= {key: t for key, t in (("bias", bias), ("mask", mask)) if t is not None}
    call = _read(dims, given, (stride, padding, dilation))

    def run(*tensors: Tensor) -> list[Tensor]:
        operands = dict(zip(given, tensors, strict=True))
        bias, sizes = operands.pop("bias", None), call.sizes._replace(batch=tensors[0].shape[0])
        (output,) = _convolve(call._replace(sizes=sizes), operands)
        return [output if bias is None else (output + bias.view(-1, *[1] * dims)).to(input.dtype)]

    if not is_distributed(*given.values()):
        return run(*given.values())[0]
    labelled = {key: (t, "." if key in ("weight", "bias") else "n") for key, t in given.items()}
    return on_shards(f"deform_conv{dims}d", run, labelled, ["n"])[0]


def _convolve(call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
    """Give each group, tap and coordinate its own axis, as the family takes them."""
    axes = call.sizes.groups, math.prod(call.form.kernel), len(call.form.kernel)
    split = {"offset": operands["offset"].unflatten(1, axes)}
    if "mask" in operands:
        split["mask"] = operands["mask"].unflatten(1, axes[:2])
    return convolve(call, operands | split)


def _read(dims: int, given: Operands, steps: Sequence[PerAxis]) -> Call[Form, Sizes]:
    name, input, weight = f"deform_conv{dims}d", given["input"], given["weight"]
    for key, tensor in given.items():
        arguments.check_floating(name, key, tensor)
        arguments.check_device(name, key, tensor, "input", input)
        if not internals.autocast_is_on(input):
            arguments.check_dtype_beside(name, key, tensor, "input", input)
    arguments.check_shape(name, "input", input, ("N", "C", *"DHW"[-dims:]))
    kernel = ("kd", "kh", "kw")[-dims:]
    arguments.check_shape(name, "weight", weight, ("filters", "C / groups", *kernel))
    form = Form(
        per_axis(name, "the weight's kernel size", (*weight.shape[2:],), dims, 1),
        per_axis(name, "stride", steps[0], dims, 1),
        per_axis(name, "padding", steps[1], dims, 0),
        per_axis(name, "dilation", steps[2], dims, 1),
    )
    return Call(form, _read_sizes(name, form, given), ("output",), backends.choice.name)


def _read_sizes(name: str, form: Form, given: Operands) -> Sizes:
    (batch, channels, *field), (filters, each, *_) = given["input"].shape, given["weight"].shape
    if not (channels and each) or channels % each or filters % (channels // each):
        raise ValueError(
            f"{name}: weight must have shape (a multiple of groups, {channels} / groups, ...) for "
            f"an input of {channels} channels, got {tuple(given['weight'].shape)}."
        )
    spans = [
        dilation * (taps - 1) + 1 - 2 * padding
        for taps, _, padding, dilation in zip(*form, strict=True)
    ]
    if any(length < span for length, span in zip(field, spans, strict=True)):
        raise ValueError(
            f"{name}: input must be at least {tuple(spans)} for this kernel and padding, "
            f"got {tuple(field)}."
        )
    points = [
        (n - span) // step + 1 for n, span, step in zip(field, spans, form.stride, strict=True)
    ]
    offset, taps, dims = given["offset"], math.prod(form.kernel), len(field)
    groups = offset.shape[1] // (taps * dims) if offset.ndim > 1 else 0
    if not groups or channels % groups or offset.shape[1] % (taps * dims):
        raise ValueError(
            f"{name}: offset must have shape ({batch}, {taps * dims} · G, "
            f"{', '.join(map(str, points))}), where G divides {channels}, "
            f"got {tuple(offset.shape)}."
        )
    expected = {"offset": (batch, groups * taps * dims, *points), "bias": (filters,)}
    for key, shape in (expected | {"mask": (batch, groups * taps, *points)}).items():
        if key in given:
            arguments.check_shape(name, key, given[key], shape)
    return Sizes(batch, channels, filters, each, groups, (*field,), (*points,))
