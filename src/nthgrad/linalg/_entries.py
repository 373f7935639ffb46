"""A sparse matrix as a list of entries: checking them, and their arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.arguments import as_lengths, check_dense, check_device, check_shape
from nthgrad._core.pickling import pickled_part
from nthgrad._core.private import transforms
from nthgrad._solvers.arguments import check_tensor
from nthgrad.linalg._shapes import broadcast


def scattered(x: Tensor, sources: Tensor, values: Tensor, targets: Tensor, size: int) -> Tensor:
    """PyTorch's own sparse products have no second derivative and no batching rule."""
    terms = x.index_select(-1, sources) * values
    return terms.new_zeros((*terms.shape[:-1], size)).index_add(-1, targets, terms)


@pickled_part
class Entries(NamedTuple):
    """A sparse matrix. Values at the same place add up."""

    indices: Tensor  # (2, count): rows, then columns.
    values: Tensor  # (*batch, count)

    def product(self, x: Tensor, rows: int) -> Tensor:
        return scattered(x, self.indices[1], self.values, self.indices[0], rows)

    def adjoint(self) -> "Entries":
        return Entries(self.indices.flip(0), self.values.conj())

    def times(self, factor: Any) -> "Entries":
        return Entries(self.indices, self.values * factor)

    def plus(self, other: "Entries") -> "Entries":
        batch = broadcast(
            "LinearOperator +", left=self.values.shape[:-1], right=other.values.shape[:-1]
        )
        values = [each.values.expand(*batch, -1) for each in (self, other)]
        return Entries(torch.cat([self.indices, other.indices], 1), torch.cat(values, -1))


def check_entries(indices: Tensor, values: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the matrices' whole shape, with the batch of `values`."""
    name = "LinearOperator.sparse"
    if len(lengths := as_lengths(name, "shape", shape)) != 2:
        raise ValueError(f"{name}: shape must be (rows, columns), got {lengths}.")
    if check_dense(name, "indices", indices).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: indices must have dtype int64 or int32, got {indices.dtype}.")
    check_shape(name, "indices", indices, (2, "count"))
    check_tensor(name, "values", values)
    check_shape(name, "values", values, (*values.shape[:-1], indices.shape[1]))
    check_device(name, "indices", indices, "values", values)
    is_outside = (indices < 0) | (indices >= torch.tensor(lengths, device=indices.device)[:, None])
    if (wrong := transforms.in_any_batch(is_outside).any(0).nonzero()).numel():
        place = int(wrong[0])
        raise ValueError(
            f"{name}: indices must lie inside {lengths}, got {indices[:, place]} at entry {place}."
        )
    return (*values.shape[:-1], *lengths)
