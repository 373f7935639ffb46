"""The elliptic form in plain PyTorch. A series is one tensor, with a row for each coefficient."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands
from nthgrad.special._elliptic.form import Form, Sizes, elliptic, gradients, partials_needed
from nthgrad.special._elliptic.formulas.series import (
    Index,
    Lanes,
    Machine,
    Series,
    Space,
    State,
    space_of,
)

# How many products of coefficients are formed at once. On the CPU they should stay in cache.
_CPU_BATCH, _DEVICE_BATCH = 1 << 17, 1 << 24
_CIRCLE = 48  # Points. At 0.4 of the way to a singularity, the error is near 0.4⁴⁸.


class _Products(NamedTuple):
    """Row `target` of a result sums row `left` of one series times row `right` of another."""

    target: Tensor
    left: Tensor
    right: Tensor

    def terms(self, a: Tensor, b: Tensor) -> Tensor:
        return a.index_select(0, self.left).mul_(b.index_select(0, self.right))


class _Tables(NamedTuple):
    places: dict[Index, int]
    product: _Products
    by_degree: list[_Products]  # Without the terms in either constant.


@functools.lru_cache(maxsize=256)
def _tables(space: Space, device: torch.device) -> _Tables:
    def products(rows: Sequence[int], terms: slice) -> _Products:
        triples = [(row, *pair) for row in rows for pair in space.pairs[row][terms]]
        columns = torch.tensor(triples, dtype=torch.int64, device=device).view(-1, 3).T.contiguous()
        return _Products(*columns)

    rows = range(len(space.indices))
    degrees = itertools.groupby(rows[1:], key=lambda row: sum(space.indices[row]))
    return _Tables(
        dict(zip(space.indices, rows, strict=True)),
        products(rows, slice(None)),
        [products([*group], slice(1, -1)) for _, group in degrees],
    )


class _Stacked(Series):
    def __init__(self, rows: Tensor, tables: _Tables) -> None:
        self.rows, self.tables = rows, tables

    def _like(self, rows: Tensor) -> Self:
        return type(self)(rows, self.tables)

    @property
    def value(self) -> Tensor:
        return self.rows[0]

    def __getitem__(self, index: Index) -> Tensor:
        return self.rows[self.tables.places[index]]

    def __add__(self, other: Self | Lanes) -> Self:
        if isinstance(other, _Stacked):
            return self._like(self.rows + other.rows)
        rows = self.rows.clone()
        rows[0].add_(other)
        return self._like(rows)

    def __sub__(self, other: Self | Lanes) -> Self:
        return self._like(self.rows - other.rows) if isinstance(other, _Stacked) else self + -other

    def __neg__(self) -> Self:
        return self._like(-self.rows)

    def __mul__(self, other: Self | Lanes) -> Self:
        if not isinstance(other, _Stacked):
            return self._like(self.rows * other)
        if len(self.tables.by_degree) > 1:
            terms = self.tables.product.terms(self.rows, other.rows)
            rows = torch.zeros_like(self.rows).index_add_(0, self.tables.product.target, terms)
            return self._like(rows)
        rows = self.rows * other.value
        if self.tables.by_degree:
            rows[1:].addcmul_(other.rows[1:], self.value)
        return self._like(rows)

    def __truediv__(self, other: Self) -> Self:
        rows = self.rows / other.value
        if self.tables.by_degree:
            relative = other.rows / other.value
            rows[1:].sub_(relative[1:] * rows[0])
            for products in self.tables.by_degree[1:]:
                rows.index_add_(0, products.target, products.terms(relative, rows), alpha=-1)
        return self._like(rows)

    def sqrt(self) -> Self:
        if not self.tables.by_degree:
            return self._like(self.rows.sqrt())
        rows = self.rows / (self.value * 2)
        rows[0] = 1
        for products in self.tables.by_degree[1:]:
            rows.index_add_(0, products.target, products.terms(rows, rows), alpha=-0.5)
        return self._like(rows.mul_(self.value.sqrt()))

    def where(self, condition: Tensor, other: Self) -> Self:
        return self._like(self.rows.where(condition, other.rows))


class _Tensors(Machine):
    def __init__(self, like: Tensor, single: bool) -> None:
        self._like, self.is_complex, self.single = like, like.is_complex(), single

    def constant(self, number: float) -> Tensor:
        return torch.full_like(self._like, number)

    def series(self, space: Space, scale: Tensor, coefficients: Sequence[float]) -> Series:
        rows = scale.new_tensor(coefficients)[:, None] * scale
        return _Stacked(rows, _tables(space, scale.device))

    def lift(self, value: Tensor, like: Series) -> Series:
        assert isinstance(like, _Stacked)
        rows = torch.zeros_like(like.rows)
        rows[0] = value
        return _Stacked(rows, like.tables)

    def iterate(
        self,
        step: Callable[..., State],
        state: State,
        unfinished: Callable[..., Lanes],
        least: int,
        most: int,
    ) -> State:
        for count in range(most):
            if count < least:
                state = step(*state)
            elif (active := unfinished(*state)).any():
                state = self.where(active, functools.partial(step, *state), state)
            else:
                break
        return state

    def where(self, condition: Tensor, compute: Callable[[], State], otherwise: State) -> State:
        if not condition.any():
            return otherwise
        return [new.where(condition, old) for new, old in zip(compute(), otherwise, strict=True)]

    def mean_on_circle(
        self, condition: Tensor, compute: Callable[..., Series], inputs: State, otherwise: Series
    ) -> Series:
        if not condition.any():
            return otherwise
        assert isinstance(otherwise, _Stacked)
        rows = otherwise.rows.clone()
        for chosen in condition.nonzero()[:, 0].split(max(16, len(condition) // _CIRCLE)):
            lanes = chosen.repeat_interleave(_CIRCLE)
            steps = torch.arange(len(lanes), device=lanes.device) % _CIRCLE
            circle = (steps.double() * (1j * math.tau / _CIRCLE)).exp()
            copies = [_Stacked(series.rows[:, lanes], series.tables) for series in inputs]
            result = compute(_Tensors(circle, self.single), circle, *copies)
            assert isinstance(result, _Stacked)
            rows[:, chosen] = result.rows.unflatten(1, (-1, _CIRCLE)).mean(2)
        return _Stacked(rows, otherwise.tables)

    def exponent(self, x: Tensor) -> Tensor:
        size = x.abs()
        return (torch.frexp(size).exponent - 1).clamp(-1022, 1022).to(size.dtype)

    def exp2(self, exponent: Tensor) -> Tensor:
        return ((exponent.long() + 1023) << 52).view(torch.float64)


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    form, like = call.form, next(iter(operands.values()))
    outputs = elliptic.allocate(call, operands)
    device = torch.device("cpu") if like.is_mps else like.device  # Apple's GPUs have no float64.
    products = sum(map(len, space_of(partials_needed(form, operands, call.wanted)).pairs))
    length = max(64, (_CPU_BATCH if device.type == "cpu" else _DEVICE_BATCH) // products)
    for start in range(0, call.sizes.points, length):
        piece = slice(start, start + length)
        given = {name: tensor[piece].to(device).double() for name, tensor in operands.items()}
        if form.is_complex:
            given = {name: torch.complex(*parts.unbind(1)) for name, parts in given.items()}
        if "phi" in given:
            given |= {"sin": given["phi"].sin(), "cos": given["phi"].cos()}
        machine = _Tensors(next(iter(given.values())), like.dtype != torch.float64)
        for output, result in zip(
            outputs, gradients(machine, form, given, call.wanted), strict=True
        ):
            parts = torch.view_as_real(result.resolve_conj()) if form.is_complex else result
            output[piece] = parts.to(output.dtype)
    return outputs


elliptic.register(PORTABLE, run)
