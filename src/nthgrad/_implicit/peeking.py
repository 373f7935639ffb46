"""Light looks at one call of a function, which change nothing in it."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms
from nthgrad._implicit.operations import exports_values
from nthgrad._implicit.watch import name_of
from nthgrad._solvers import arguments


class Exports(TorchFunctionMode):
    """Notes whether numbers are taken out of a tensor, where autograd cannot follow."""

    seen = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = self.seen or exports_values(name_of(func), args)
        return func(*args, **(kwargs or {}))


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
