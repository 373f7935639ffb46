"""Finding a function's dtype and device, when its arguments do not show them."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms
from nthgrad._solvers import arguments


def tensors_used(fcn: Callable[..., Any], *given: Any) -> list[Tensor]:
    """Return those that a call meets before it fails, with any that are not on the CPU last."""
    used: list[Tensor] = []

    class Peek(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            leaves = transforms.flatten((args, kwargs))[0]
            used.extend(t for t in leaves if isinstance(t, Tensor) and t.dtype in arguments.DTYPES)
            return func(*args, **(kwargs or {}))

    with contextlib.suppress(RuntimeError, TypeError), Peek():
        fcn(*given)
    return sorted(used, key=lambda tensor: tensor.device.type != "cpu")
