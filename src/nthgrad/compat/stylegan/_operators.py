"""`impl="cuda"` takes the device's tuned back end, on the CPU too, and "ref" the portable one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import check_choice
from nthgrad._core.backends import backend
from nthgrad.filtering import _filtered_lrelu
from nthgrad.filtering._activation import function as activation
from nthgrad.filtering._activation.formulas import ACTIVATIONS
from nthgrad.filtering._fir import function as fir
from nthgrad.filtering._fir.function import PerAxis

activation_funcs = dict(ACTIVATIONS)

_SEPARABLE_TAPS = 8


def _call(function: Callable[..., Tensor], impl: str, *arguments: object) -> Tensor:
    check_choice(function.__name__, "impl", impl, ("cuda", "ref"))
    if impl == "cuda":
        return function(*arguments)
    with backend("portable"):
        return function(*arguments)


def setup_filter(
    f: Any,
    device: torch.device | str = "cpu",
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """Return a float32 filter from a number, a list, an array or None.

    A 1D filter stays 1D if `separable`, which by default means 8 taps or more.
    """
    taps: Tensor = torch.atleast_1d(torch.as_tensor(1 if f is None else f, dtype=torch.float32))
    if taps.ndim > (1 if separable else 2) or not taps.numel():
        axes = "one axis" if separable else "one or two axes"
        raise ValueError(
            f"setup_filter: f must have {axes} and at least one tap, got {tuple(taps.shape)}."
        )
    if taps.ndim == 1 and not (len(taps) >= _SEPARABLE_TAPS if separable is None else separable):
        taps = taps[:, None] * taps
    if normalize:
        taps = taps / taps.sum()
    if flip_filter:
        taps = taps.flip(tuple(range(taps.ndim)))
    return (taps * (math.sqrt(gain) if taps.ndim == 1 else gain)).to(device)


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: PerAxis = 1,
    down: PerAxis = 1,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """`nthgrad.upfirdn2d`. A padding of two values means x and y, on both sides."""
    return _call(fir.upfirdn2d, impl, x, f, up, down, padding, flip_filter, gain)


def filter2d(
    x: Tensor,
    f: Tensor | None,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """`nthgrad.filter2d`."""
    return _call(fir.filter2d, impl, x, f, padding, flip_filter, gain)


def upsample2d(
    x: Tensor,
    f: Tensor | None,
    up: PerAxis = 2,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """`nthgrad.upsample2d`."""
    return _call(fir.upsample2d, impl, x, f, up, padding, flip_filter, gain)


def downsample2d(
    x: Tensor,
    f: Tensor | None,
    down: PerAxis = 2,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """`nthgrad.downsample2d`."""
    return _call(fir.downsample2d, impl, x, f, down, padding, flip_filter, gain)


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """`nthgrad.bias_act`. As in StyleGAN, any activation takes `alpha` and only "lrelu" uses it."""
    slope = alpha if act == "lrelu" else None
    return _call(activation.bias_act, impl, x, b, dim, act, slope, gain, clamp)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: PerAxis = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    """`nthgrad.filtered_lrelu`."""
    options = up, down, padding, gain, slope, clamp, flip_filter
    return _call(_filtered_lrelu.filtered_lrelu, impl, x, fu, fd, b, *options)
