"""The derivative rule of the elliptic form, and the way to it from a public call."""

from collections.abc import Callable, Collection, Iterator
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core import arguments, backends
from nthgrad._core.family import Call, Family, Layout, Operands
from nthgrad.special import _cpu as cpu
from nthgrad.special import _portable as portable
from nthgrad.special._form import PARAMETERS, VALUE, Form, directions, factor_of, layout

Input: TypeAlias = Tensor | complex


class _Elliptic(Family[Form]):
    name = "elliptic"
    form_type = Form

    def layouts(self, call: Call[Form], operands: Operands) -> list[Layout]:
        return [layout(call, name, next(iter(operands.values())).dtype) for name in call.wanted]

    def along(
        self, operands: Operands, deltas: Operands
    ) -> Iterator[tuple[Operands, Collection[str]]]:
        for factor in dict.fromkeys(map(factor_of, deltas)):
            parts = {name: delta for name, delta in deltas.items() if factor_of(name) == factor}
            if factor == "":
                number = len(directions(operands))
                yield operands | {f"{name}.{number}": delta for name, delta in parts.items()}, ()
            else:  # T is linear in the factor as a whole.
                others = {name: t for name, t in operands.items() if factor_of(name) != factor}
                gone = [f"{name}.{factor}" for name in operands if factor_of(name) == ""]
                yield others | parts, (factor, *gone)


_elliptic = _Elliptic({"cpu": cpu.run, "triton": portable.run, "portable": portable.run})


def _check(function: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        if not isinstance(value, (int, float, complex, Real, torch.SymInt, torch.SymFloat)):
            raise TypeError(
                f"{function}: {name} must be a tensor or a Python number, "
                f"got {type(value).__name__}."
            )
    elif value.is_floating_point():
        arguments.check_floating(function, name, value)
    elif value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{function}: {name} must be a dense tensor, got {value.layout}.")


def _result_dtype(given: Collection[Input]) -> torch.dtype:
    """Promote as PyTorch does: tensors with axes come first, then those without, then numbers."""
    floats = [
        v for v in given if isinstance(v, Tensor) and (v.is_floating_point() or v.is_complex())
    ]
    deciding = [tensor for tensor in floats if tensor.ndim] or floats
    dtype = deciding[0].dtype if deciding else torch.get_default_dtype()
    for tensor in deciding[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    if any(v.is_complex() if isinstance(v, Tensor) else isinstance(v, complex) for v in given):
        return torch.promote_types(dtype, torch.complex64)
    return dtype


def _device(function: str, tensors: dict[str, Tensor]) -> torch.device:
    """A CPU tensor with no axes goes with any device, as in PyTorch."""
    placed = [(name, t) for name, t in tensors.items() if t.ndim or not t.is_cpu]
    for name, tensor in placed[1:]:
        arguments.check_device(function, name, tensor, *placed[0])
    if placed:
        return placed[0][1].device
    return torch.device("cpu") if tensors else torch.empty(()).device


def _check_broadcast(function: str, tensors: dict[str, Tensor]) -> None:
    for axis in range(1, max([0, *(tensor.ndim for tensor in tensors.values())]) + 1):
        lengths = [
            t.shape[-axis] for t in tensors.values() if t.ndim >= axis and t.shape[-axis] != 1
        ]
        if any(length != lengths[0] for length in lengths[1:]):
            shapes = ", ".join(f"{name} of {tuple(t.shape)}" for name, t in tensors.items())
            raise ValueError(f"{function}: the shapes must broadcast together, got {shapes}.")


def evaluate(public: Callable[..., Tensor], *given: Input) -> Tensor:
    """Run the integral that `public` is named after."""
    if has_torch_function(given):
        return handle_torch_function(public, given, *given)
    function = public.__name__
    named = dict(zip(PARAMETERS[function], given, strict=True))
    for name, value in named.items():
        _check(function, name, value)
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    _check_broadcast(function, tensors)
    dtype, device = _result_dtype(given), _device(function, tensors)

    working = torch.promote_types(dtype, torch.float32)
    widest = torch.promote_types(dtype, torch.float64)  # So that a number can overflow to infinity.
    converted = [
        value.to(device, working)
        if isinstance(value, Tensor)
        else torch.scalar_tensor(value * 1.0, dtype=widest, device="cpu").to(device, working)
        for value in given
    ]
    broadcast = torch.broadcast_tensors(*converted)
    flat = [tensor.reshape(-1) for tensor in broadcast]
    if dtype.is_complex:
        flat = [torch.stack([tensor.real, tensor.imag], 1) for tensor in flat]
    call = Call(
        Form(function, dtype.is_complex), (flat[0].shape[0],), (VALUE,), backends.choice.name
    )
    (result,) = _elliptic(call, dict(zip(named, flat, strict=True)))
    if dtype.is_complex:
        result = torch.complex(result[:, 0], result[:, 1])
    return result.reshape(broadcast[0].shape).to(dtype)
