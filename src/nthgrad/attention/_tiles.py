"""Going over the matrix of queries and keys in tiles that fit in the cache."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nthgrad._products.choice import matmul
from nthgrad.attention._sums import Monomial, Sum, Term

# The most rows, columns and elements of a tile.
_CPU_TILE, _GPU_TILE = (256, 512, 1 << 19), (1024, 2048, 1 << 24)
COLUMNS_PER_BYTE = 4  # Of a packed mask, from the lowest bit. So many survive bfloat16's rounding.


class Tile:
    """Some heads of some entries, as one axis, and some of their queries and keys."""

    def __init__(self, sum: Sum, operands: Sequence[Tensor], spans: Sequence[slice]) -> None:
        self._sum, self._operands, self._spans = sum, operands, spans
        self._shape = [span.stop - span.start for span in spans]
        self._factors: dict[int, Tensor] = {}
        self._weighted: dict[Monomial, Tensor] = {}

    def vectors(self, tensor: Tensor, side: int) -> Tensor:
        """View the part of a contiguous tensor for this tile's rows (0) or columns (1)."""
        return tensor[self._spans[0], self._spans[1], self._spans[2 + side]].flatten(0, 1)

    def entries(self, tensor: Tensor) -> Tensor:
        """View the part of a tensor that broadcasts to the whole matrix."""
        pairs = zip(self._spans, tensor.shape, strict=True)
        return tensor[(*(span if length > 1 else slice(None) for span, length in pairs),)]

    def factor(self, place: int) -> Tensor:
        if place not in self._factors:
            self._factors[place] = self._add_up(self._sum.factors[place])
        return self._factors[place]

    def scores(self) -> Tensor:
        scores, (*_, rows, columns) = self._add_up(self._sum.factors[0]), self._spans
        if self._sum.is_causal and columns.stop - 1 > rows.start:
            hidden = scores.new_full(scores.shape[1:], -math.inf)
            scores.tril_(rows.start - columns.start)
            scores += hidden.triu_(rows.start - columns.start + 1)
        return scores

    def weighted(self, monomial: Monomial) -> Tensor:
        """Return exp(F₀) times these factors."""
        if monomial not in self._weighted:
            self._weighted[monomial] = (
                self.weighted(monomial[:-1]) * self.factor(monomial[-1])
                if monomial
                else self.scores().exp_()
            )
        return self._weighted[monomial]

    def polynomial(self, monomials: Sequence[Monomial]) -> Tensor:
        """No monomial is empty, unless it is the only one."""
        if len(monomials) == 1:
            return self.weighted(monomials[0])
        (first, last), *others = ((self.weighted(m[:-1]), self.factor(m[-1])) for m in monomials)
        total = first * last
        for pair in others:
            total.addcmul_(*pair)
        return total

    def add_gradient(self, gradient: Tensor, slope: Tensor, term: Term, side: int) -> None:
        """`slope` is ∂T / ∂F, for the factor that has this term."""
        if len(term) == 1:
            part = self.entries(gradient)
            part += slope.view(self._shape).sum_to_size(part.shape)
        else:
            other = self.vectors(self._operands[term[1 - side]], 1 - side)
            matmul(slope.mT if side else slope, other, self.vectors(gradient, side))

    def _add_up(self, terms: Sequence[Term]) -> Tensor:
        total, first = None, self._operands[terms[0][0]]
        if first.dtype == torch.uint8:
            return self._unpacked(first).to(self._operands[0].dtype)
        for term in (term for term in terms if len(term) == 2):
            a, b = (self.vectors(self._operands[place], side) for side, place in enumerate(term))
            if a.dtype == torch.int32:
                return _kept(a, b.mT, self._sum.dropout).to(self._operands[0].dtype)
            total = matmul(a, b.mT, total)
        if total is None:
            total = self._operands[0].new_zeros(self._shape).flatten(0, 1)
        for part in (self.entries(self._operands[term[0]]) for term in terms if len(term) == 1):
            is_mask = part.dtype == torch.bool
            total.view(self._shape).add_(torch.where(part, 0.0, -math.inf) if is_mask else part)
        return total

    def _unpacked(self, mask: Tensor) -> Tensor:
        *rows, span = self._spans
        columns = torch.arange(span.start, span.stop, device=mask.device)
        packed = mask[(*rows,)].flatten(0, 1)[..., columns // COLUMNS_PER_BYTE]
        return packed >> (columns % COLUMNS_PER_BYTE).to(torch.uint8) & 1


def _kept(rows: Tensor, columns: Tensor, share: float) -> Tensor:
    """Mix each row's random bits with each column's, and keep all but a `share` of the results."""
    bits = (rows + columns).mul_(0x21F0AAAD)
    bits = bits.bitwise_xor_(bits >> 15 & 0x1FFFF).mul_(0x735A2D97)
    return bits.bitwise_xor_(rows).mul_(0x2C1B3C6D) >= min(round(share * 2**32), 2**32 - 1) - 2**31


def _spans(length: int, most: int) -> list[slice]:
    """Cut into equal parts, of a multiple of 16 where they are long."""
    step = -(-length // -(-length // most))
    step = step if most % 16 else -(-step // 16) * 16
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _tiles(sum: Sum, operands: Sequence[Tensor]) -> Iterator[Tile]:
    """The first two operands are the queries and the keys."""
    (batch, heads, queries, _), keys = operands[0].shape, operands[1].shape[2]
    height, width, elements = _CPU_TILE if operands[0].is_cpu else _GPU_TILE
    rows, columns = _spans(queries, height), _spans(keys, height if sum.is_causal else width)
    count = max(1, elements // (rows[0].stop * columns[0].stop))
    groups = _spans(batch, max(1, count // heads)), _spans(heads, count)
    for spans in itertools.product(*groups, rows, columns):
        if not sum.is_causal or spans[3].start < spans[2].stop:
            yield Tile(sum, operands, spans)


def _packed(sum: Sum, operands: Sequence[Tensor]) -> list[Tensor]:
    """A tile merges the first two axes of a product's operands."""
    multiplied = {place for terms in sum.factors for t in terms if len(t) == 2 for place in t}
    return [t.contiguous() if n in multiplied else t for n, t in enumerate(operands)]


def gradients(sum: Sum, wanted: Sequence[int], operands: Sequence[Tensor]) -> list[Tensor]:
    """Return T's gradients in the `wanted` operands."""
    operands, real = _packed(sum, operands), operands[0].dtype
    results = {n: operands[n].new_zeros(operands[n].shape, dtype=real) for n in wanted}
    work = [
        (
            slope,
            [
                (results[n], term, side)
                for term in terms
                for side, n in enumerate(term)
                if n in results
            ],
        )
        for place, terms in enumerate(sum.factors)
        if (slope := sum.slope(place))
    ]
    for tile in _tiles(sum, operands):
        for monomials, uses in (each for each in work if each[1]):
            weights = tile.polynomial(monomials)
            for gradient, term, side in uses:
                tile.add_gradient(gradient, weights, term, side)
    return [results[n].to(operands[n].dtype) for n in wanted]


def softmax_sums(sum: Sum, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return attention, each row's largest score, and the logarithm of its Σ exp(score − largest).

    The third operand is the values. If there is dropout, its mask is the second factor.
    """
    operands, lowest = _packed(sum, operands), torch.finfo(operands[0].dtype).min
    values, rows = operands[2].contiguous(), operands[0].shape[:3]
    output, totals = values.new_zeros(*rows, values.shape[3]), values.new_zeros(*rows, 1)
    largest = torch.full_like(totals, lowest)
    for tile in _tiles(sum, operands):
        scores = tile.scores()
        old, total, part = map(functools.partial(tile.vectors, side=0), (largest, totals, output))
        new = torch.maximum(old, scores.amax(-1, True))
        weights, fade = scores.sub_(new).exp_(), (old - new).exp_()
        total.mul_(fade).add_(weights.sum(-1, True))
        weights = weights.mul_(tile.factor(1)) if sum.dropout else weights
        matmul(weights, tile.vectors(values, 1), part.mul_(fade))
        old.copy_(new)
    is_blind = totals == 0  # Such a row gives zeros.
    totals.masked_fill_(is_blind, 1)
    return [output.div_(totals), largest.masked_fill_(is_blind, 0), totals.log_()]
