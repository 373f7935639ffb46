"""What a user's function returns: a tensor, or a tuple, list or dict of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import is_continuous
from nthgrad._implicit.packing import Packing, widest_real
from nthgrad._solvers.arguments import check_dtype


class Results:
    """Turns results shaped as `example` into real vectors, and back."""

    def __init__(self, caller: str, what: str, example: object, *beside: Tensor) -> None:
        """Integers and booleans take the dtype of `beside`, which also widens the vector's."""
        found, self._structure = transforms.flatten(example)
        self._is_tensor = isinstance(example, Tensor)
        if not found or not all(isinstance(leaf, Tensor) for leaf in found):
            kinds = ", ".join(type(leaf).__name__ for leaf in found) or "nothing"
            raise TypeError(
                f"{caller}: {what} must be a tensor or a tuple of tensors, got {kinds}."
            )
        self.leaves: list[Tensor] = [
            leaf if is_continuous(leaf) or not beside else leaf.to(beside[0].dtype.to_real())
            for leaf in found
        ]
        for leaf in self.leaves:
            check_dtype(caller, what, leaf.dtype)
        self.packing = Packing(self.leaves, widest_real([*self.leaves, *beside]))

    def pack(self, result: Any) -> Tensor:
        if isinstance(result, Tensor):
            return self.packing.pack((result,))
        leaves = transforms.flatten(result)[0]
        # A branch may return a plain number, such as 0 outside a function's support.
        return self.packing.pack(
            [
                leaf if isinstance(leaf, Tensor) else _filled(like, leaf)
                for leaf, like in zip(leaves, self.leaves, strict=True)
            ]
        )

    def unpack(self, vector: Tensor) -> Any:
        return self.assemble(self.packing.unpack(vector))

    def assemble(self, leaves: Sequence[Tensor]) -> Any:
        return leaves[0] if self._is_tensor else transforms.unflatten(leaves, self._structure)


def _filled(like: Tensor, number: complex) -> Tensor:
    return torch.full(like.shape, number, dtype=like.dtype, device=like.device)
