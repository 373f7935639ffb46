"""Having PyTorch store each tangent as an ordinary tensor of its primal's dtype.

Before it stores a tangent, PyTorch asks `_has_same_storage_numel` whether that is laid out as the
primal is. If not, it copies the tangent into a tensor that is like the primal in every way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher
from nthgrad._core.private.dispatcher import Operator

_AFTER_A_TRANSFORM = "FuncTorchDynamicLayerBackMode"


def store_like_primals(is_on: Callable[[], bool]) -> None:
    def copy_if(is_unfit: Callable[[Tensor, Tensor], bool], key: str) -> None:
        def handle(proceed: Operator, args: Any, kwargs: Any) -> Any:
            return not is_unfit(*args) and proceed(*args, **kwargs)

        dispatcher.intercept(torch.ops.aten._has_same_storage_numel.default, handle, [key])

    # A zero tensor cannot be written to, as the backward pass does when it adds up gradients. That
    # pass may come after the block.
    copy_if(lambda _, primal: not primal._is_zerotensor(), "ZeroTensor")
    # Under `torch.func`, the tangent of `2.0 * x` is float64 if x has no axes.
    copy_if(lambda tangent, primal: tangent.dtype != primal.dtype and is_on(), _AFTER_A_TRANSFORM)


def allow_sparse_constants() -> None:
    """A forward rule takes an alias of a constant, and zeros for its tangent. Neither is sparse.

    Standing in front of the products instead would slow down every dense layer.
    """

    def zeros(size: list[int], *, layout: Any, pin_memory: object = None, **like: Any) -> Any:
        return torch.sparse_coo_tensor(size=size, check_invariants=False, **like)

    def multiply(proceed: Operator, args: Any, kwargs: Any) -> Any:
        """`vmap` would expand the sparse factor, unless its axis folds into the first's rows."""
        left, right = args
        if left.layout == right.layout:
            return proceed(left, right)
        if left.layout != torch.strided:
            return (right.t() @ left.t()).t()
        return proceed(left.clone(memory_format=torch.contiguous_format), right)

    for key in "SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA":
        dispatcher.library("aten").impl("_efficientzerotensor", zeros, key)
        dispatcher.library("aten").impl("alias", Tensor.detach, key)
    dispatcher.intercept(torch.ops.aten.mm.default, multiply, ["FuncTorchBatched"])
