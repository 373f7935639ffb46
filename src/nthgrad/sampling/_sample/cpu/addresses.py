"""Tensors' strides, under the names by which kernels know them."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nthgrad._core.calls import Call
from nthgrad._core.memory import flat_stride
from nthgrad._core.operands import Layout
from nthgrad.sampling._sample.form import Form, Sizes, is_positional


class Address(NamedTuple):
    dtype: torch.dtype
    packing: str
    strides: dict[str, int]
    reach: int = 0  # Bounds the offsets of a field's pixels.
    source: str = ""  # The tensor's name, where the kernel has another for it.


def find(call: Call[Form, Sizes], name: str, given: Layout) -> Address | None:
    """Return how to address an operand, or None if it has to be copied first."""
    form, rank, reach = call.form, len(call.sizes.points), 0
    shape, strides = given.shape, given.strides
    named = {"batch": strides[0], "row": strides[1]}
    if is_positional(name):
        named["group"] = 0
    if name == "field":
        named |= {f"axis{axis}": stride for axis, stride in enumerate(strides[:1:-1])}
        reach = sum(map(operator.mul, shape[2:], strides[2:]))
        step: int | None = strides[-1]
    elif is_positional(name) and form.source == "affine":
        return Address(given.dtype, "strided", named | {"point": strides[2]})
    elif is_positional(name) and form.source == "grid":
        named["row"], step = strides[-1], flat_stride(shape[1:-1], strides[1:-1])
    else:
        named |= {f"place{axis}": stride for axis, stride in enumerate(strides[2 + rank :])}
        step = flat_stride(shape[2 : 2 + rank], strides[2 : 2 + rank])
    if step is None:
        return None
    packing = "unit" if step == 1 else "strided"
    if is_positional(name):
        if named["row"] == 1 and step == form.dims > 1:
            packing = "interleaved"
    elif form.channels_last:
        if named["row"] != 1:
            return None
        packing = "interleaved"
    return Address(given.dtype, packing, named | {"point": step}, reach)


def of(call: Call[Form, Sizes], name: str, given: Layout) -> Address:
    address = find(call, name, given)
    assert address is not None
    return address


def of_buffer(call: Call[Form, Sizes], name: str, buffer: Layout, groups: int) -> Address:
    """Address an output, whose second axis may hold partial sums."""
    shape, strides, dtype = buffer
    if not is_positional(name) or (groups == 1 and call.form.source != "affine"):
        return of(call, name, buffer)
    address = of(call, name, Layout((shape[0], *shape[2:]), (strides[0], *strides[2:]), dtype))
    return address._replace(strides=address.strides | {"group": strides[0] // groups})


def pixel_step(field: Layout) -> int | None:
    return flat_stride(field.shape[2:], field.strides[2:])


def planes(field: Layout, source: str) -> Address:
    """Address a field that has a `pixel_step` as rows of all its pixels."""
    step = pixel_step(field)
    assert step is not None
    strides = {"batch": field.strides[0], "row": field.strides[1], "point": step}
    return Address(field.dtype, "unit" if step == 1 else "strided", strides, source=source)


def staged(
    field: Sequence[int], channels: int, groups: int, size: int, first: int, dtype: torch.dtype
) -> Address:
    """Address a buffer of channels-last sheets, `size` apart, that starts with sheet `first`."""
    strides = {"batch": groups * size, "group": size, "skipped": first * size, "row": 1}
    step = channels
    for axis, length in enumerate(reversed(field)):
        strides[f"axis{axis}"], step = step, step * length
    return Address(dtype, "interleaved", strides, size, "staged")
