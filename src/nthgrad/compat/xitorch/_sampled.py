"""xitorch's classes on samples: `SQuad` and `Interp1D`."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from nthgrad import interpolate
from nthgrad._core.pickling import pickled_part
from nthgrad.compat.xitorch._modules import EditableModule
from nthgrad.compat.xitorch._options import Method, runtime_errors, split
from nthgrad.compat.xitorch._paths import named_tensors
from nthgrad.integrate import _squad


@pickled_part
class _Rule(_squad.SQuad, EditableModule):
    _looks_ahead = False

    def getparamnames(self, methodname: str, prefix: str = "") -> list[str]:
        if methodname not in ("cumsum", "integrate"):
            raise KeyError(f"SQuad has no method {methodname!r} that uses tensors.")
        return [prefix + name for name, _ in named_tensors(self)]


@pickled_part
class _Interpolant(interpolate.Interp1D, EditableModule):
    def getparamnames(self, methodname: str = "__call__", prefix: str = "") -> list[str]:
        return [prefix + name for name, _ in named_tensors(self)]


def _read(
    caller: str, method: Method, options: Mapping[str, Any], known: Collection[str]
) -> tuple[Any, dict[str, Any]]:
    """Only a spline has a use for `bc_type`."""
    method, options = split(method, options)
    method = method or "cspline"
    if callable(method):
        return method, options
    for name in options.keys() - known:
        raise TypeError(f"{caller}: xitorch has no option {name!r}. It has {', '.join(known)}.")
    method = method.lower() if isinstance(method, str) else method
    return method, options if method == "cspline" else {**options, "bc_type": None}


class SQuad(EditableModule):
    """See `nthgrad.integrate.SQuad`. A callable `method(x, **options)` makes the rule itself."""

    @runtime_errors
    def __init__(self, x: Tensor, method: Method = None, **fwd_options: Any) -> None:
        rule, options = _read("SQuad", method, fwd_options, ["bc_type"])
        self.obj: Any = rule(x, **options) if callable(rule) else _Rule(x, rule, **options)
        self.nx = x.shape[-1]

    @runtime_errors
    def cumsum(self, y: Tensor, dim: int = -1) -> Tensor:
        if isinstance(self.obj, _Rule):
            return self.obj.cumsum(y, dim)
        sums: Tensor = self.obj.cumsum(y.movedim(dim, -1))
        return sums.movedim(-1, dim)

    @runtime_errors
    def integrate(self, y: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
        if isinstance(self.obj, _Rule):
            return self.obj.integrate(y, dim, keepdim)
        total: Tensor = self.obj.integrate(y.movedim(dim, -1))
        return total.unsqueeze(dim) if keepdim else total

    def getparamnames(self, methodname: str, prefix: str = "") -> list[str]:
        return list(self.obj.getparamnames(methodname, prefix=f"{prefix}obj."))


class Interp1D(EditableModule):
    """See `nthgrad.interpolate.Interp1D`.

    A callable `method(x, y, **options)` makes the interpolant itself, from sorted samples.
    """

    @runtime_errors
    def __init__(
        self,
        x: Tensor,
        y: Tensor | None = None,
        method: Method = None,
        assume_sorted: bool = False,
        **fwd_options: Any,
    ) -> None:
        kind, options = _read("Interp1D", method, fwd_options, ["bc_type", "extrap"])
        self._has_values = y is not None
        self.idx = x.argsort(-1) if callable(kind) and not assume_sorted else None
        self.obj: Any
        if callable(kind):
            self.obj = kind(self._sorted(x), self._sorted(y), **options)
        else:
            self.obj = _Interpolant(x, y, kind, assume_sorted=assume_sorted, **options)

    @runtime_errors
    def __call__(self, xq: Tensor, y: Tensor | None = None) -> Tensor:
        if self._has_values and y is not None:
            warnings.warn("Interp1D: y is ignored, since the constructor had one.", stacklevel=3)
            y = None
        values: Tensor = self.obj(xq, self._sorted(y))
        return values

    def getparamnames(self, methodname: str, prefix: str = "") -> list[str]:
        return [f"{prefix}obj.{name}" for name in self.obj.getparamnames()]

    def _sorted(self, samples: Tensor | None) -> Tensor | None:
        if samples is None or self.idx is None:
            return samples
        samples, order = torch.broadcast_tensors(samples, self.idx)
        return samples.gather(-1, order)
