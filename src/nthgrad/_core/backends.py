"""The choice of back end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nthgrad._core.arguments import check_choice

AUTO = "auto"
NAMES = (AUTO, "cpu", "portable")


class _Choice(threading.local):
    # A thread-local, because Dynamo cannot trace a ContextVar.
    def __init__(self) -> None:
        self.name = AUTO


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the operators called in this block, on this thread, on one back end.

    A call's derivatives use the same back end, even when they are taken after the block.

    Args:
        name: "cpu" for the vector kernels, "portable" for plain PyTorch on any device, or
            "auto" to follow the device, as calls outside any block do.

    >>> with nthgrad.backend("portable"):
    ...     nthgrad.grid_sample(torch.ones(1, 1, 4), torch.zeros(1, 1, 1))
    tensor([[[1.]]])
    """
    check_choice("backend", "name", name, NAMES)
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def resolve(name: str, tensor: torch.Tensor) -> str:
    """Return the back end that serves `tensor` under the choice `name`."""
    if name == AUTO:
        return "cpu" if tensor.is_cpu else "portable"
    if name == "cpu" and not tensor.is_cpu:
        raise ValueError(
            f"backend: 'cpu' needs tensors on the CPU, got {tensor.device}. "
            "Use nthgrad.backend('portable')."
        )
    return name
