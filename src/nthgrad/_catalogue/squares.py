"""Powers of a length, which have derivatives at zero that the length has not.

A length that has zeros is noted together with a formula for its square. The note follows it through
views, signs and factors. A power of 2 or more, or a product with itself, uses the formula.
"""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.repairs.distances import power_or_zero
from nthgrad._catalogue.routing import Condition, OperatorCall, Treatment
from nthgrad._core.fork import as_tuple, with_values_of
from nthgrad._core.private import dispatcher, internals, lowering, transforms
from nthgrad._core.private.dispatcher import Operator


class _Note(NamedTuple):
    """A tensor equals factor · sqrt(square), where `parts()` gives the factor and the square."""

    parts: Callable[[], tuple[Any, Tensor]]
    root: object  # Tensors that share this have the same square.
    versions: list[tuple[Tensor, int]]  # Of the tensors that `parts` reads.


_notes: dict[int, tuple[_Note, int]] = {}  # By a tensor's id, with its version.


class Zero(NamedTuple):
    """A power of a length with zeros. One of 2 or more does not lead back to the length's node."""

    grad_fn: object
    mask: Tensor
    square: Tensor  # Of the length.
    degree: float
    is_of_length: bool  # Whether the length's own node is all that lies directly behind it.


class _Thread(threading.local):
    zeros: list[Zero] | None = None


_thread = _Thread()


@contextlib.contextmanager
def collecting() -> Iterator[list[Zero]]:
    previous, zeros = _thread.zeros, list[Zero]()
    _thread.zeros = zeros
    try:
        yield zeros
    finally:
        _thread.zeros = previous
        if previous is not None:
            previous += zeros


def _write(tensor: Tensor, note: _Note) -> None:
    _notes[id(tensor)] = note, internals.version(tensor)
    weakref.finalize(tensor, _notes.pop, id(tensor), None)


def _read(tensor: object) -> _Note | None:
    if not isinstance(tensor, Tensor):
        return None
    if id(tensor) not in _notes:
        return _of_view(tensor)
    note, version = _notes[id(tensor)]
    is_current = all(internals.version(t) == v for t, v in [(tensor, version), *note.versions])
    return note if is_current else None


def _of_view(view: Tensor) -> _Note | None:
    base = internals.base_unseen(view)
    note = _read(base) if id(base) in _notes else None
    if base is None or note is None or view.requires_grad != base.requires_grad:
        return None

    def viewed(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return part
        return internals.viewed_like(view, torch.empty_like(base).copy_(part))

    def parts() -> tuple[Any, Tensor]:
        factor, square = note.parts()
        return viewed(factor), viewed(square)

    return _Note(
        parts, (note.root, view.shape, view.stride(), view.storage_offset()), note.versions
    )


def _versions(values: Any) -> list[tuple[Tensor, int]]:
    return [(each, internals.version(each)) for each in values if isinstance(each, Tensor)]


def noting(treat: Treatment, square: Operator, when: Condition, is_rough: bool) -> Treatment:
    """Treat a length as before, and note it. The zeros of one that `is_rough` are not exact."""

    def treat_and_note(call: OperatorCall) -> Any:
        results = treat(call)
        length = as_tuple(results)[0]
        if not (when(*call.args, **call.kwargs) and routing.is_dense(length)):
            return results
        if is_rough or _may_have_zeros(length):
            parts = functools.partial(_of_length, square, call.args, call.kwargs, length.shape)
            _write(length, _Note(parts, object(), _versions(call.tensors)))
            _follow_arithmetic()
            # A real `abs` has a convention.
            is_kink = lowering.schema_of(call.operator).name == "abs"
            if call.args[0].is_complex() or not is_kink:
                _collect(length, lambda: parts()[1], 1, False)
        return results

    return treat_and_note


def _may_have_zeros(x: Tensor) -> bool:
    return routing.is_dense(x) and dispatcher.may_hold(x.detach() == 0)


def _collect(power: Tensor, square: Callable[[], Tensor], degree: float, is_noted: bool) -> None:
    if _thread.zeros is not None and power.grad_fn:
        _thread.zeros.append(Zero(power.grad_fn, power.detach() == 0, square(), degree, is_noted))


def _of_length(square: Operator, args: Any, kwargs: Any, shape: torch.Size) -> tuple[int, Tensor]:
    return 1, routing.evaluated(square, args, kwargs).reshape(shape)


def power_of_length(treat: Treatment) -> Treatment:
    def treat_power(call: OperatorCall) -> Any:
        x, exponent = call.args
        note = _read(x) if _notes else None
        if isinstance(exponent, complex) or exponent <= 0:
            return treat(call)
        if note is None or exponent < 2:
            result = treat(call)
            if note:
                _collect(result, lambda: note.parts()[1], exponent, True)
            elif exponent % 1 and _thread.zeros is not None and _may_have_zeros(x):
                _collect(result, x.clone, 2 * exponent, False)
            return result
        factor, square = note.parts()
        if exponent % 2 == 0:
            return with_values_of(call.values(), (factor * factor * square) ** (exponent // 2))
        power = power_or_zero(factor * factor * square, exponent / 2) * x.detach().sign()
        _collect(result := with_values_of(call.values(), power), lambda: square, exponent, False)
        return result

    return treat_power


def _after(combine: Operator, operands: tuple[Any, ...], result: Tensor) -> Tensor:
    first, second = _read(operands[0]), _read(operands[-1])
    if combine is operator.mul and first and second and first.root == second.root:
        (one, square), (other, _) = first.parts(), second.parts()
        product = (one * other * square).expand(result.shape)
        return with_values_of(result.detach(), product)  # type: ignore[no-any-return]
    if combine is operator.mul and not first:
        first, operands = second, operands[::-1]
    if first:
        earlier, others = first.parts, operands[1:]

        def parts() -> tuple[Any, Tensor]:
            factor, square = earlier()
            return combine(factor, *others), square

        _write(result, _Note(parts, first.root, first.versions + _versions(others)))
    return result


def as_sign(function: Operator, args: Any, kwargs: Any) -> Operator:
    """Return a function that does the same, and that a note can follow."""
    is_fit = _notes and not kwargs and args and isinstance(args[0], Tensor)
    sign: Operator = _SIGNS.get(function, function) if is_fit else function
    return sign


_SIGNS: dict[Any, Any] = {
    function: sign
    for name, sign in {"mul": operator.mul, "div": operator.truediv, "neg": operator.neg}.items()
    for function in (getattr(Tensor, name), getattr(torch, name), *dispatcher.overloads(name))
}


@functools.cache
def _follow_arithmetic() -> None:
    """These operators cannot be intercepted in the dispatcher, so wrap Python's signs for them."""

    def following(method: Operator, combine: Operator) -> Operator:
        @functools.wraps(method)
        def follow(*operands: Any) -> Any:
            result = method(*operands)
            if not (_notes and transforms.derivatives_are_possible()):
                return result
            is_fit = isinstance(result, Tensor) and not torch.compiler.is_dynamo_compiling()
            return _after(combine, operands, result) if is_fit else result

        return follow

    signs = {"mul": operator.mul, "rmul": operator.mul, "truediv": operator.truediv}
    for name, combine in (signs | {"neg": operator.neg}).items():
        setattr(Tensor, f"__{name}__", following(getattr(Tensor, f"__{name}__"), combine))
