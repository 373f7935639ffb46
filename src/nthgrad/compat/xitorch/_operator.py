"""xitorch's `LinearOperator`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nthgrad import linalg
from nthgrad._core.pickling import pickled_part
from nthgrad._core.private import transforms
from nthgrad._solvers.vectors import epsilon, probe
from nthgrad.compat.xitorch._modules import EditableModule
from nthgrad.compat.xitorch._options import runtime_errors
from nthgrad.compat.xitorch._paths import named_tensors
from nthgrad.compat.xitorch.debug.modes import is_debug_enabled
from nthgrad.linalg._claims import require_true_claims
from nthgrad.linalg._kinds import Matrix
from nthgrad.linalg._shapes import broadcast


@runtime_errors
def get_bcasted_dims(*shapes: Sequence[int]) -> list[int]:
    """Return the shape that these broadcast to."""
    return list(broadcast("get_bcasted_dims", **{f"shape {i}": s for i, s in enumerate(shapes)}))


def _looks_hermitian(matrix: Tensor) -> bool:
    if matrix.shape[-1] != matrix.shape[-2] or matrix.layout != torch.strided or not matrix.numel():
        return False
    matrix = matrix.detach()
    sizes = matrix.abs()
    allowed = 1e-5 * sizes + 100 * epsilon(matrix) * sizes.amax((-1, -2), keepdim=True)
    return not transforms.in_any_batch(~((matrix - matrix.mH).abs() <= allowed)).any()


class LinearOperator(linalg.LinearOperator, EditableModule):
    """`nthgrad.linalg.LinearOperator`, with xitorch's defaults and extra methods."""

    @runtime_errors
    def __init__(
        self,
        shape: Sequence[int],
        is_hermitian: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        _suppress_hermit_warning: bool = False,
    ) -> None:
        super().__init__(shape, is_hermitian, dtype or torch.float32, device)
        has_adjoint = self._defines("_rmv") or self._defines("_rmm")
        if is_hermitian and has_adjoint and not _suppress_hermit_warning:
            message = "LinearOperator: a Hermitian operator's _rmv and _rmm are never called."
            warnings.warn(message, stacklevel=3)

    @staticmethod
    @runtime_errors
    def m(mat: Tensor, is_hermitian: bool | None = None) -> "LinearOperator":
        """Wrap a matrix. An unset flag is detected, and then does not change the matrix."""
        inner = linalg.LinearOperator.m(mat, is_hermitian)
        if is_hermitian:
            require_true_claims("LinearOperator.m", "mat", inner)
        return Wrapped(inner, _looks_hermitian(mat) if is_hermitian is None else is_hermitian)

    mv = runtime_errors(linalg.LinearOperator.mv)
    mm = runtime_errors(linalg.LinearOperator.mm)
    rmv = runtime_errors(linalg.LinearOperator.rmv)
    rmm = runtime_errors(linalg.LinearOperator.rmm)

    @property
    def H(self) -> "LinearOperator":
        adjoint = linalg.LinearOperator.H.fget(unwrapped(self))  # type: ignore[attr-defined]
        return Wrapped(adjoint, self.is_hermitian, self)

    @runtime_errors
    def matmul(self, b: linalg.LinearOperator, is_hermitian: bool = False) -> "LinearOperator":
        product = linalg.LinearOperator.matmul(unwrapped(self), unwrapped(b), is_hermitian)
        return Wrapped(product, is_hermitian, self, b)

    @runtime_errors
    def __add__(self, b: linalg.LinearOperator) -> "LinearOperator":
        total = linalg.LinearOperator.__add__(unwrapped(self), unwrapped(b))
        if isinstance(total, Matrix) and not total.is_hermitian:
            return LinearOperator.m(total.matrix)
        return Wrapped(total, self.is_hermitian and b.is_hermitian, self, b)

    __sub__ = runtime_errors(linalg.LinearOperator.__sub__)

    def __mul__(self, factor: Any) -> "LinearOperator":
        scaled = linalg.LinearOperator.__mul__(unwrapped(self), factor)
        is_real = not torch.as_tensor(factor).is_complex()
        return Wrapped(scaled, self.is_hermitian and is_real, self)

    __rmul__ = __mul__

    def _getparamnames(self, prefix: str = "") -> list[str]:
        return []

    def getparamnames(self, methodname: str, prefix: str = "") -> list[str]:
        if methodname not in ("mv", "rmv", "mm", "rmm", "fullmatrix"):
            raise KeyError(f"LinearOperator has no method {methodname!r} that uses tensors.")
        return self._getparamnames(prefix=prefix)

    def getlinopparams(self) -> list[Tensor]:
        return self.getuniqueparams("mm")

    @contextmanager
    def uselinopparams(self, *params: Tensor) -> Iterator["LinearOperator"]:
        """Use `params` in place of `getlinopparams()` inside the block."""
        original = self.getlinopparams()
        self.setuniqueparams("mm", *params)
        try:
            yield self
        finally:
            self.setuniqueparams("mm", *original)

    is_mv_implemented = property(lambda self: True)
    is_mm_implemented = property(lambda self: self._defines("_mm"))
    is_rmv_implemented = property(lambda self: self._defines("_rmv"))
    is_rmm_implemented = property(lambda self: self._defines("_rmm"))
    is_fullmatrix_implemented = property(lambda self: self._defines("_fullmatrix"))
    is_getparamnames_implemented = property(
        lambda self: type(self)._getparamnames is not LinearOperator._getparamnames
    )

    def scipy_linalg_op(self) -> Any:
        """Return this operator as SciPy's, on NumPy arrays."""
        from scipy.sparse.linalg import LinearOperator as SciPyOperator

        def on_arrays(product: Any) -> Any:
            def call(array: Any) -> Any:
                x = torch.tensor(array, device=self.device)
                x = x.to(self.dtype.to_complex() if x.is_complex() else self.dtype)
                return product(x.reshape(len(x), -1)).numpy(force=True)

            return call

        forward, adjoint = on_arrays(self.mm), on_arrays(self.rmm)
        return SciPyOperator(tuple(self.shape), forward, adjoint, forward, rmatmat=adjoint)

    def check(self, warn: bool | None = None) -> None:
        """Raise `AssertionError` unless the products are linear, broadcast and agree."""
        if not is_debug_enabled() if warn is None else warn:
            warnings.warn("LinearOperator.check is slow: leave it out of real runs.", stacklevel=2)
        matrix = self._fullmatrix().detach().expand(self.shape)
        tolerance = epsilon(matrix) ** 0.5 * float(matrix.abs().sum(-1).max())
        for name, dense in (("mv", matrix), ("mm", matrix), ("rmv", matrix.mH), ("rmm", matrix.mH)):
            for batch in ((), (2, *self.shape[:-2])):
                x = probe((*batch, dense.shape[-1], 1 if "v" in name else 3), matrix)
                expected = dense @ x
                x, expected = (x[..., 0], expected[..., 0]) if "v" in name else (x, expected)
                torch.testing.assert_close(
                    getattr(self, name)(x),
                    expected,
                    rtol=0,
                    atol=tolerance,
                    msg=f"LinearOperator.check: {name} disagrees with fullmatrix at {x.shape}.",
                )


@pickled_part
class Wrapped(LinearOperator):
    """A native operator with xitorch's methods. Solvers take it out again."""

    def __init__(self, inner: linalg.LinearOperator, is_hermitian: bool, *parts: Any) -> None:
        """`parts` are the operators that `inner` calls."""
        super().__init__(inner.shape, is_hermitian, inner.dtype, inner.device, True)
        self.inner, self.parts = inner, parts

    def _getparamnames(self, prefix: str = "") -> list[str]:
        if isinstance(self.inner, Matrix) or not self.parts:
            return [f"{prefix}inner.{name}" for name, _ in named_tensors(self.inner)]
        return [
            name
            for index, part in enumerate(self.parts)
            if isinstance(part, LinearOperator)
            for name in part._getparamnames(f"{prefix}parts[{index}].")
        ]

    def _mm(self, x: Tensor) -> Tensor:
        return self.inner.mm(x)

    def rmv(self, x: Tensor) -> Tensor:
        return runtime_errors(self.inner.rmv)(x)

    def rmm(self, x: Tensor) -> Tensor:
        return runtime_errors(self.inner.rmm)(x)

    def fullmatrix(self) -> Tensor:
        return self.inner.fullmatrix()


def unwrapped(operator: Any) -> Any:
    return operator.inner if isinstance(operator, Wrapped) else operator


def flagged(operator: Any) -> Any:
    """Return the native operator, with a detected Hermitian flag now set."""
    inner = unwrapped(operator)
    if isinstance(inner, Matrix) and operator.is_hermitian:
        return Matrix(inner._fullmatrix(), True)
    return inner
