"""Checking the operators of a call, and turning them into pure functions of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.peeking import Exports
from nthgrad._solvers.vectors import Product, epsilon
from nthgrad.linalg._claims import asymmetry, probes, require_hermitian, require_true_claims
from nthgrad.linalg._kinds import Matrix
from nthgrad.linalg._operator import LinearOperator, adjoint_product, check_matrix

SMALL = 64  # An operator with no more rows and columns is made dense by default.

Lift = Callable[[Callable[..., Any]], Product]


def as_operator(function: str, name: str, value: object) -> LinearOperator:
    """Read an operator or a tensor."""
    if isinstance(value, LinearOperator):
        require_true_claims(function, name, value)
        return value
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{function}: {name} must be a LinearOperator or a tensor, got {type(value).__name__}."
        )
    if check_matrix(function, name, value).ndim < 2:
        raise ValueError(
            f"{function}: {name} must have shape (..., m, n), got {tuple(value.shape)}."
        )
    return LinearOperator.m(value)


def as_square(function: str, value: object) -> LinearOperator:
    A = as_operator(function, "A", value)
    if A.shape[-1] != A.shape[-2]:
        raise ValueError(f"{function}: A must be square, got shape {tuple(A.shape)}.")
    return A


def as_companion(
    function: str, name: str, value: object, A: LinearOperator
) -> LinearOperator | None:
    """Read an optional operator, of the size, precision and device of A."""
    if value is None:
        return None
    operator, size = as_operator(function, name, value), A.shape[-1]
    check_alike(function, name, operator, A)
    if operator.shape[-2:] != (size, size):
        raise ValueError(
            f"{function}: {name} must have shape (..., {size}, {size}), "
            f"got {tuple(operator.shape)}."
        )
    return operator


def as_preconditioner(
    function: str, value: object, A: LinearOperator, method: str | None
) -> LinearOperator | None:
    if method in ("dense", "direct") and value is not None:
        raise ValueError(f"{function}: method {method!r} takes no preconditioner.")
    return as_companion(function, "preconditioner", value, A)


def check_alike(
    function: str, name: str, value: LinearOperator | Tensor, A: LinearOperator
) -> None:
    if value.dtype.to_real() != A.dtype.to_real():
        raise TypeError(
            f"{function}: {name} must have the precision of A, {A.dtype}, got {value.dtype}."
        )
    if value.device != A.device:
        raise ValueError(
            f"{function}: {name} must be on the device of A, {A.device}, got {value.device}."
        )


def is_dense(*operators: LinearOperator | None) -> bool:
    """Whether dense matrices cost nothing to speak of."""
    return all(A is None or isinstance(A, Matrix) or max(A.shape[-2:]) <= SMALL for A in operators)


def dense_matrix(caller: str, A: LinearOperator) -> Tensor:
    """Return A's matrices. Their derivative raises in a tensor that A takes around autograd."""
    if isinstance(A, Matrix) or 0 in A.shape or not transforms.derivatives_are_possible():
        return A.fullmatrix()
    with Exports() as exports:
        matrix = A.fullmatrix()
    if not exports.seen:
        return matrix
    closure, x = Closure(caller, A.mm), probes((*A.shape[:-2], A.shape[-1]), matrix)[..., :1]
    closure.observe(x)
    guard: Tensor | float = closure.leak_guard(x)
    return matrix + guard


class Operands:
    """Named operators, as products that use no tensors but those in `tensors`.

    Every product takes and returns matrices of the full batch shape. A missing operator is
    the identity.
    """

    def __init__(self, caller: str, like: Tensor, **operators: LinearOperator | None) -> None:
        self._operators = {name: A for name, A in operators.items() if A is not None}
        self._closures = {
            name: Closure(caller, A.mm)
            for name, A in self._operators.items()
            if not isinstance(A, Matrix)
        }
        self._matrices = {
            name: A.matrix.to(like.dtype)
            for name, A in self._operators.items()
            if isinstance(A, Matrix)
        }
        for closure in self._closures.values():
            closure.observe(like)
        self._list_tensors()

    def __contains__(self, name: str) -> bool:
        return name in self._operators

    def _list_tensors(self) -> None:
        self.tensors: list[Tensor] = []
        self._spans = {}
        for name in self._operators:
            start = len(self.tensors)
            if name in self._closures:
                self.tensors += self._closures[name].tensors
            else:
                self.tensors.append(self._matrices[name])
            self._spans[name] = slice(start, len(self.tensors))

    def prepare_derivatives(self, like: Tensor) -> None:
        """Record the products with the residual's operand. This may change `tensors`."""
        for closure in self._closures.values():
            closure.remember(like)
        self._list_tensors()

    def guarded(self, result: Tensor, like: Tensor) -> Tensor:
        """Make the result's derivative raise in a tensor that a product takes around autograd."""
        for closure in self._closures.values():
            result = result + closure.leak_guard(like) if closure.exports else result
        return result

    def require_unchanged(self) -> None:
        for closure in self._closures.values():
            closure.require_unchanged()

    def times(self, name: str, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        if name not in self._operators:
            return x
        own = tensors[self._spans[name]]
        if name in self._matrices:
            return own[0] @ x
        result: Tensor = self._closures[name].evaluate([x], own)
        return result

    def live(self, name: str, x: Tensor) -> Tensor:
        """Return the product through the operator itself, for ordinary autograd to follow."""
        return self._operators[name].mm(x) if name in self._operators else x

    def adjoint_times(self, name: str, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        if name in self._matrices:
            return tensors[self._spans[name]][0].mH @ x
        return adjoint_product(lambda z: self.times(name, z, tensors), torch.zeros_like(x), x)

    def hermitian_times(self, name: str, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """Return (A + Aᴴ) x / 2, whose derivatives in `tensors` are those of a Hermitian matrix."""
        if name not in self._operators or self._operators[name]._is_own_adjoint():
            return self.times(name, x, tensors)
        return (self.times(name, x, tensors) + self.adjoint_times(name, x, tensors)) / 2

    def is_flagged(self, name: str) -> bool:
        return name not in self._operators or self._operators[name].is_hermitian

    def on_rows(
        self, name: str, lift: Lift, like: Tensor, transposed: bool = False, caller: str = ""
    ) -> Product:
        """Return the product with plain rows shaped as `like`.

        `lift` binds a function to tensors, of which these operands' are the last. With a `caller`,
        the operator must be Hermitian even if it is not flagged.
        """
        if name not in self._operators:
            return lambda rows: rows

        def bound(times: Callable[[str, Tensor, Sequence[Tensor]], Tensor]) -> Product:
            return lift(lambda x, *given: times(name, x, given[len(given) - len(self.tensors) :]))

        columns = bound(
            self.adjoint_times if transposed and not self.is_flagged(name) else self.times
        )
        if caller or (self.is_flagged(name) and name != "P"):
            x = probes(like.mT.shape[:-1], like)
            error = float(asymmetry(x, columns(x)).max())
            if not self.is_flagged(name):
                require_hermitian(caller, name, error, like)
            if error > 30 * epsilon(like):  # Otherwise the adjoint adds nothing.
                columns = bound(self.hermitian_times)
        return lambda rows: columns(rows.mT).mT
