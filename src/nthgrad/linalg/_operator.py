"""Matrices that are known by their products."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import sparse, switch
from nthgrad._core.arguments import as_flag, as_lengths, check_callable
from nthgrad._core.private import observing
from nthgrad._implicit.calculus import is_functional, pullback
from nthgrad._implicit.peeking import tensors_used
from nthgrad._solvers.arguments import check_dtype, check_tensor
from nthgrad._solvers.vectors import Product
from nthgrad.linalg._entries import Entries, check_entries
from nthgrad.linalg._shapes import broadcast


def check_matrix(function: str, name: str, value: object) -> Tensor:
    """Require what `check_tensor` does, or a sparse tensor of those dtypes."""
    if isinstance(value, Tensor) and value.layout != torch.strided and not value.is_nested:
        check_dtype(function, name, value.dtype)
        return value
    return check_tensor(function, name, value)


def hermitian_part(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mH) / 2


def adjoint_product(product: Product, zero: Tensor, x: Tensor) -> Tensor:
    """Return Aᴴ x: the gradient of a linear map is its adjoint."""
    image, pull = pullback(product, zero)
    if not (image.requires_grad or is_functional()):
        raise NotImplementedError(
            "LinearOperator: autograd cannot find this operator's adjoint. Write its product "
            "with PyTorch operations, or give the adjoint's product too."
        )
    return pull(x.expand_as(image))[0]


def _may_have_left_the_cpu() -> bool:
    return torch.cuda.is_initialized() or torch.backends.mps.is_available()


def _repaired(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    with switch.in_this_thread():
        return function(*operands)


class LinearOperator:
    """A batch of matrices of shape `(*batch, rows, columns)`, known by their products.

    Make one with `m`, `sparse` or `from_function`, or subclass it and define `_mv(x)`, which acts
    on the last axis of x and broadcasts over the others. `_rmv`, `_mm`, `_rmm` and `_fullmatrix`
    are optional. The tensors that these use need no declaring. Solvers probe `is_hermitian=True`
    once, and then read the operator as (A + Aᴴ)/2, as `fullmatrix` does.

    >>> A = nthgrad.linalg.LinearOperator.from_function(lambda x: x.cumsum(-1), (3, 3))
    >>> (A.H @ A).fullmatrix()
    tensor([[3., 2., 1.],
            [2., 2., 1.],
            [1., 1., 1.]])
    """

    _has_own_device = True  # Of an operator that an earlier release has pickled.

    def __init__(
        self,
        shape: Sequence[int],
        is_hermitian: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._shape = torch.Size(as_lengths("LinearOperator", "shape", shape))
        self._is_hermitian = as_flag("LinearOperator", "is_hermitian", is_hermitian)
        self._dtype = torch.get_default_dtype() if dtype is None else dtype
        check_dtype("LinearOperator", "the operator", self._dtype)
        self._device = torch.empty(0, device=device).device
        self._has_own_device = device is not None or self._device.type != "cpu"
        if len(shape) < 2 or (self._is_hermitian and shape[-1] != shape[-2]):
            rows = "n, n" if self._is_hermitian else "rows, columns"
            raise ValueError(f"LinearOperator: shape must be (*batch, {rows}), got {tuple(shape)}.")
        if not (self._defines("_mv") or self._defines("_mm")):
            raise TypeError(f"LinearOperator: {type(self).__name__} must define _mv or _mm.")

    @staticmethod
    def m(mat: Tensor, is_hermitian: bool | None = False) -> "LinearOperator":
        """Wrap a tensor: dense `(*batch, rows, columns)`, or sparse `(rows, columns)`.

        A sparse tensor's entries are read once, so wrap it again after it changes.
        """
        check_matrix("LinearOperator.m", "mat", mat)
        is_hermitian = as_flag("LinearOperator.m", "is_hermitian", is_hermitian)
        if mat.layout == torch.strided:
            return _kinds.Matrix(mat, is_hermitian)
        if mat.ndim != 2:
            raise ValueError(
                f"LinearOperator.m: a sparse mat must have 2 axes, got {tuple(mat.shape)}."
            )
        return _kinds._Sparse(*sparse.entries(mat), mat.shape, is_hermitian)

    @staticmethod
    def sparse(
        indices: Tensor, values: Tensor, shape: Sequence[int], *, is_hermitian: bool = False
    ) -> "LinearOperator":
        """Make a sparse matrix that is differentiable in `values`. Those at one place add up.

        Args:
            indices: Integers of shape `(2, count)`: each value's row, then its column.
            values: Shape `(count,)`, or `(*batch, count)` for matrices with one pattern.
            shape: `(rows, columns)`.

        >>> indices, values = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.tensor([1.0, 2.0, 3.0])
        >>> nthgrad.linalg.LinearOperator.sparse(indices, values, (2, 2)).fullmatrix()
        tensor([[0., 1.],
                [5., 0.]])
        """
        shape = check_entries(indices, values, shape)
        return _kinds._Sparse(indices.to(torch.int64, copy=True), values, shape, is_hermitian)

    @staticmethod
    def from_function(
        mv: Product,
        shape: Sequence[int],
        *,
        rmv: Product | None = None,
        is_hermitian: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        vectorized: bool = False,
    ) -> "LinearOperator":
        """Wrap the product `mv(x)`, and optionally the adjoint's, `rmv(x)`.

        x is `(*batch, columns)`. Say `vectorized=True` if the functions broadcast over
        more leading axes; that is faster than the `vmap` used otherwise.
        """
        function = "LinearOperator.from_function"
        check_callable(function, "mv", mv)
        if rmv is not None:
            check_callable(function, "rmv", rmv)
        vectorized = as_flag(function, "vectorized", vectorized)
        return _kinds._Function(mv, rmv, vectorized, shape, is_hermitian, dtype, device)

    @property
    def shape(self) -> torch.Size:
        """`(*batch, rows, columns)`."""
        return self._shape

    @property
    def is_hermitian(self) -> bool:
        """Whether the operator is flagged as its own adjoint."""
        return self._is_hermitian

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the matrices."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        """Where the products run. If that was not given, the tensors that they use show it."""
        if not self._has_own_device and _may_have_left_the_cpu():
            self._has_own_device = True  # A product may ask for it too.
            self._has_own_device = self._find_device()
        return self._device

    def mv(self, x: Tensor) -> Tensor:
        """Return A x for vectors `(..., columns)`."""
        return self._apply("mv", self._mv, x, self.shape[-1], self.shape[-2], -1)

    def mm(self, x: Tensor) -> Tensor:
        """Return A X for matrices `(..., columns, k)`."""
        return self._apply("mm", self._mm, x, self.shape[-1], self.shape[-2], -2)

    def rmv(self, x: Tensor) -> Tensor:
        """Return Aᴴ x for vectors `(..., rows)`."""
        product = self._mv if self.is_hermitian else self._rmv
        return self._apply("rmv", product, x, self.shape[-2], self.shape[-1], -1)

    def rmm(self, x: Tensor) -> Tensor:
        """Return Aᴴ X for matrices `(..., rows, k)`."""
        product = self._mm if self.is_hermitian else self._rmm
        return self._apply("rmm", product, x, self.shape[-2], self.shape[-1], -2)

    def fullmatrix(self) -> Tensor:
        """Return the dense matrices."""
        matrix = _repaired(self._fullmatrix).expand(self.shape)
        return hermitian_part(matrix) if self.is_hermitian else matrix

    @property
    def H(self) -> "LinearOperator":
        """The adjoint."""
        if self.is_hermitian:
            return self
        if isinstance(self, _kinds.Matrix):
            return _kinds.Matrix(self.matrix.mH, False)
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        adjoint = _kinds._Composite(self.rmm, self.mm, shape, False, self.dtype, self.device)
        return adjoint.made_by(Entries.adjoint, self)

    def matmul(self, b: "LinearOperator", is_hermitian: bool = False) -> "LinearOperator":
        """Return the product with another operator."""
        batch, dtype = self._combine("matmul", b, self.shape[-1:], -2)
        if isinstance(self, _kinds.Matrix) and isinstance(b, _kinds.Matrix):
            return _kinds.Matrix(self.matrix.to(dtype) @ b.matrix.to(dtype), is_hermitian)
        shape = (*batch, self.shape[-2], b.shape[-1])
        products = lambda x: self.mm(b.mm(x)), lambda x: b.rmm(self.rmm(x))
        return _kinds._Composite(*products, shape, is_hermitian, dtype, self.device)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Tensor):
            return self.mv(other) if other.ndim == 1 else self.mm(other)
        return self.matmul(other)

    def __add__(self, b: "LinearOperator") -> "LinearOperator":
        batch, dtype = self._combine("+", b, self.shape[-2:], -2)
        is_hermitian = self.is_hermitian and b.is_hermitian
        if isinstance(self, _kinds.Matrix) and isinstance(b, _kinds.Matrix):
            # As they were given, so that a solver can still find a flag false.
            matrix = self._given + b._given if is_hermitian else self.matrix + b.matrix
            return _kinds.Matrix(matrix, is_hermitian)
        products = lambda x: self.mm(x) + b.mm(x), lambda x: self.rmm(x) + b.rmm(x)
        total = _kinds._Composite(
            *products, (*batch, *self.shape[-2:]), is_hermitian, dtype, self.device
        )
        return total.made_by(Entries.plus, self, b)

    def __sub__(self, b: "LinearOperator") -> "LinearOperator":
        self._combine("-", b, self.shape[-2:], -2)
        return self + -b

    def __neg__(self) -> "LinearOperator":
        return self * -1

    def __mul__(self, factor: Any) -> "LinearOperator":
        """Scale by a number, or by a tensor with no axes."""
        if isinstance(factor, Tensor) and factor.ndim == 0:
            is_complex = factor.is_complex()
        elif isinstance(factor, numbers.Complex):
            is_complex = not isinstance(factor, numbers.Real)
        else:
            got = tuple(factor.shape) if isinstance(factor, Tensor) else type(factor).__name__
            raise TypeError(f"LinearOperator: a factor must be a number or 0-d tensor, got {got}.")
        scalar: Any = factor
        is_hermitian = self.is_hermitian and not is_complex
        if isinstance(self, _kinds.Matrix):
            return _kinds.Matrix(
                (self._given if is_hermitian else self.matrix) * scalar, is_hermitian
            )
        conjugate = scalar.conj() if isinstance(scalar, Tensor) else scalar.conjugate()
        products = lambda x: self.mm(x) * scalar, lambda x: self.rmm(x) * conjugate
        dtype = self.dtype.to_complex() if is_complex else self.dtype
        scaled = _kinds._Composite(*products, self.shape, is_hermitian, dtype, self.device)
        return scaled.made_by(lambda entries: entries.times(scalar), self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "LinearOperator":
        return self.__mul__(1 / divisor)

    def __repr__(self) -> str:
        return (
            f"LinearOperator(shape={tuple(self.shape)}, is_hermitian={self.is_hermitian}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def _is_own_adjoint(self) -> bool:
        """Whether the product is Hermitian by construction, and so are its derivatives."""
        return False

    def _sparse_entries(self) -> Entries | None:
        return None

    def _mv(self, x: Tensor) -> Tensor:
        return self._mm(x.unsqueeze(-1)).squeeze(-1)

    def _mm(self, x: Tensor) -> Tensor:
        return self._by_columns(self._mv, x)

    def _rmv(self, x: Tensor) -> Tensor:
        if self._defines("_rmm"):
            return self._rmm(x.unsqueeze(-1)).squeeze(-1)
        batch = broadcast("LinearOperator.rmv", A=self.shape[:-2], x=x.shape[:-1])
        zero = torch.zeros((*batch, self.shape[-1]), dtype=x.dtype, device=x.device)
        return adjoint_product(self._mv, zero, x)

    def _rmm(self, x: Tensor) -> Tensor:
        return self._by_columns(self._rmv, x)

    def _fullmatrix(self) -> Tensor:
        rows, columns = self.shape[-2:]
        identity = torch.eye(min(rows, columns), dtype=self.dtype, device=self.device)
        return self.rmm(identity).mH if rows < columns else self.mm(identity)

    def _by_columns(self, product: Product, x: Tensor) -> Tensor:
        for _ in range(len(self.shape) - x.ndim):
            x = x.unsqueeze(0)
        return product(x.movedim(-1, 0)).movedim(0, -1)

    def _find_device(self) -> bool:
        """Try one product on the CPU. Return whether that has settled it."""
        product, columns = (self._mv, ()) if self._defines("_mv") else (self._mm, (1,))
        with torch.no_grad():
            try:
                with observing.without_function_modes():  # A solver's watch must not count it.
                    x = torch.ones(self.shape[-1], *columns, dtype=self.dtype, device="cpu")
                    self._device = product(x).device
            except RuntimeError:
                self._device = [x, *tensors_used(product, x)][-1].device
            except Exception:  # A subclass's `__init__` may not have ended. A solver will tell.
                return False
        return True

    def _defines(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(LinearOperator, name)

    def _apply(
        self, name: str, product: Product, x: Tensor, length: int, new_length: int, axis: int
    ) -> Tensor:
        function = f"LinearOperator.{name}"
        check_tensor(function, "x", x)
        if x.ndim < -axis or x.shape[axis] != length:
            expected = f"(..., {length}{'' if axis == -1 else ', k'})"
            raise ValueError(f"{function}: x must have shape {expected}, got {tuple(x.shape)}.")
        if len(self.shape) > 2:
            broadcast(function, A=self.shape[:-2], x=x.shape[:axis])
        if not isinstance(self, (_kinds.Matrix, _kinds._Sparse, _kinds._Composite)):
            # A user's product may work in place, and may use operators that need repairs.
            x, product = x.clone(), functools.partial(_repaired, product)
        if x.dtype == self.dtype:
            result = product(x)
        elif x.dtype.to_real() != self.dtype.to_real():
            raise TypeError(
                f"{function}: x must have the precision of {self.dtype}, got {x.dtype}."
            )
        elif x.is_complex():
            result = torch.complex(product(x.real), product(x.imag))
        else:
            result = product(x.to(self.dtype))
        if (
            not isinstance(result, Tensor)
            or result.ndim < x.ndim
            or result.shape[axis] != new_length
        ):
            got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"{function}: an operator of shape {tuple(self.shape)} must turn the axis of "
                f"length {length} in {tuple(x.shape)} into one of {new_length}, got {got}."
            )
        if result.dtype != torch.promote_types(x.dtype, self.dtype):
            raise TypeError(
                f"{function}: the operator's dtype is {self.dtype}, but its product gave "
                f"{result.dtype}. Pass the right dtype when you make it."
            )
        return result

    def _combine(
        self, name: str, b: object, lengths: Sequence[int], axis: int
    ) -> tuple[tuple[int, ...], torch.dtype]:
        function = f"LinearOperator {name}"
        if not isinstance(b, LinearOperator):
            raise TypeError(f"{function}: needs another LinearOperator, got {type(b).__name__}.")
        if b.shape[axis:][: len(lengths)] != lengths:
            raise ValueError(
                f"{function}: shapes {tuple(self.shape)} and {tuple(b.shape)} do not fit."
            )
        batch = broadcast(function, left=self.shape[:-2], right=b.shape[:-2])
        return batch, torch.promote_types(self.dtype, b.dtype)


# They are subclasses, so they can only come after the class whose methods return them.
from nthgrad.linalg import _kinds  # noqa: E402
