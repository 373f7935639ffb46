"""The public elliptic integrals."""

from collections.abc import Callable, Collection
from numbers import Real
from typing import TypeAlias

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core import arguments, backends
from nthgrad._core.calls import Call
from nthgrad.special._elliptic.form import PARAMETERS, VALUE, Form, Sizes, elliptic

Input: TypeAlias = Tensor | complex


def elliprc(x: Input, y: Input) -> Tensor:
    """Carlson's degenerate integral RC(x, y) = ½ ∫₀^∞ (t + x)^(−½) (t + y)^(−1) dt.

    Args:
        x: At least 0, or complex.
        y: Any. A negative one gives the Cauchy principal value, and 0 is a pole.

    >>> nthgrad.special.elliprc(0.0, 0.25)
    tensor(3.1416)
    """
    return _evaluate(elliprc, x, y)


def elliprd(x: Input, y: Input, z: Input) -> Tensor:
    """Carlson's integral of the second kind, RD(x, y, z) = RJ(x, y, z, z).

    Args:
        x: At least 0, or complex.
        y: Likewise. With x and y both 0, the result is infinite.
        z: Likewise, and 0 is a pole.

    >>> nthgrad.special.elliprd(0.0, 2.0, 1.0)
    tensor(1.7972)
    """
    return _evaluate(elliprd, x, y, z)


def elliprf(x: Input, y: Input, z: Input) -> Tensor:
    """Carlson's integral of the first kind, RF = ½ ∫₀^∞ ((t + x)(t + y)(t + z))^(−½) dt.

    Args:
        x: At least 0, or complex.
        y: Likewise.
        z: Likewise. With two of the three at 0, the result is infinite.

    >>> nthgrad.special.elliprf(1.0, 2.0, 0.0)
    tensor(1.3110)
    """
    return _evaluate(elliprf, x, y, z)


def elliprg(x: Input, y: Input, z: Input) -> Tensor:
    """Carlson's symmetric integral of the second kind: the mean of √(xu² + yv² + zw²) on a sphere.

    Args:
        x: At least 0, or complex.
        y: Likewise.
        z: Likewise.

    >>> nthgrad.special.elliprg(0.0, 16.0, 16.0)
    tensor(3.1416)
    """
    return _evaluate(elliprg, x, y, z)


def elliprj(x: Input, y: Input, z: Input, p: Input) -> Tensor:
    """Carlson's integral of the third kind, (3/2) ∫₀^∞ ((t + x)(t + y)(t + z))^(−½) / (t + p) dt.

    Args:
        x: At least 0, or complex.
        y: Likewise.
        z: Likewise. With two of the three at 0, the result is infinite.
        p: Any. A negative one gives the Cauchy principal value, and 0 is a pole.

    >>> nthgrad.special.elliprj(2.0, 3.0, 4.0, -0.5)
    tensor(0.2472)
    """
    return _evaluate(elliprj, x, y, z, p)


def ellipk(m: Input) -> Tensor:
    """The complete integral of the first kind, K(m) = F(π/2, m).

    Args:
        m: The parameter k². At most 1, which is a pole, or complex.

    >>> nthgrad.special.ellipk(0.5)
    tensor(1.8541)
    """
    return _evaluate(ellipk, m)


def ellipe(m: Input) -> Tensor:
    """The complete integral of the second kind, E(m) = E(π/2, m).

    Args:
        m: The parameter k². At most 1, or complex.

    >>> nthgrad.special.ellipe(0.5)
    tensor(1.3506)
    """
    return _evaluate(ellipe, m)


def ellipd(m: Input) -> Tensor:
    """The complete integral D(m) = D(π/2, m), which is (K − E) / m without its cancellation.

    Args:
        m: The parameter k². At most 1, which is a pole, or complex.

    >>> nthgrad.special.ellipd(0.0)
    tensor(0.7854)
    """
    return _evaluate(ellipd, m)


def ellippi(n: Input, m: Input) -> Tensor:
    """The complete integral of the third kind, Π(n, m) = Π(n, π/2, m).

    Args:
        n: The characteristic. 1 is a pole, and above it the result is a Cauchy principal value.
        m: The parameter k². At most 1, which is a pole, or complex.

    >>> nthgrad.special.ellippi(0.5, 0.5)
    tensor(2.7013)
    """
    return _evaluate(ellippi, n, m)


def ellipkinc(phi: Input, m: Input) -> Tensor:
    """The integral of the first kind, F(φ, m) = ∫₀^φ (1 − m sin²θ)^(−½) dθ.

    Args:
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellipkinc(1.0, 0.5)
    tensor(1.0832)
    """
    return _evaluate(ellipkinc, phi, m)


def ellipeinc(phi: Input, m: Input) -> Tensor:
    """The integral of the second kind, E(φ, m) = ∫₀^φ (1 − m sin²θ)^½ dθ.

    Args:
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellipeinc(1.0, 0.5)
    tensor(0.9273)
    """
    return _evaluate(ellipeinc, phi, m)


def ellipdinc(phi: Input, m: Input) -> Tensor:
    """The integral D(φ, m) = ∫₀^φ sin²θ (1 − m sin²θ)^(−½) dθ.

    Args:
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellipdinc(1.0, 0.5)
    tensor(0.3118)
    """
    return _evaluate(ellipdinc, phi, m)


def ellippiinc(n: Input, phi: Input, m: Input) -> Tensor:
    """The integral of the third kind, Π(n, φ, m) = ∫₀^φ (1 − m sin²θ)^(−½) / (1 − n sin²θ) dθ.

    Args:
        n: The characteristic. Past n sin²θ = 1, the result is a Cauchy principal value.
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellippiinc(0.3, 1.0, 0.5)
    tensor(1.1923)
    """
    return _evaluate(ellippiinc, n, phi, m)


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


def _evaluate(public: Callable[..., Tensor], *given: Input) -> Tensor:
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
        Form(function, dtype.is_complex), Sizes(flat[0].shape[0]), (VALUE,), backends.choice.name
    )
    (result,) = elliptic(call, dict(zip(named, flat, strict=True)))
    if dtype.is_complex:
        result = torch.complex(result[:, 0], result[:, 1])
    return result.reshape(broadcast[0].shape).to(dtype)
