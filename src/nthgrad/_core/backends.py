"""The choice of back end."""

import functools
import os
import shutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nthgrad._core.arguments import check_choice

AUTO = "auto"
NAMES = (AUTO, "cpu", "triton", "portable")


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
        name: "cpu" for the vector kernels, "triton" for the GPU kernels, "portable" for plain
            PyTorch on any device, or "auto" to follow the device, as calls outside any block do.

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
        return "cpu" if tensor.is_cpu else _default_for_cuda() if tensor.is_cuda else "portable"
    if name == "triton":
        with reporting_failure(name):
            _require_triton()
    if name != "portable" and not (tensor.is_cuda if name == "triton" else tensor.is_cpu):
        if name == "triton" and tensor.is_cpu and triton_interprets():
            return name
        place = "the CPU" if name == "cpu" else "a CUDA device, or TRITON_INTERPRET=1"
        raise ValueError(
            f"backend: {name!r} needs tensors on {place}, got {tensor.device}. "
            "Use nthgrad.backend('portable')."
        )
    return name


@functools.cache
def triton_interprets() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def _require_triton() -> None:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise ImportError(f"it needs Triton 3.6 or later, got {triton.__version__}")
    if torch.cuda.is_available() and not triton_interprets():
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise FileNotFoundError("Triton needs a C compiler, and there is none")
        triton.runtime.driver.active.get_current_target()  # Builds Triton's own helpers.


@functools.cache
def _default_for_cuda() -> str:
    try:
        _require_triton()
    except Exception as error:
        warnings.warn(
            f"nthgrad: using the slower 'portable' back end, since 'triton' cannot run ({error}).",
            RuntimeWarning,
            stacklevel=2,
        )
        return "portable"
    return "triton"


@contextmanager
def reporting_failure(name: str) -> Iterator[None]:
    """Name the way out when a back end's kernels cannot run on this machine."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"nthgrad: the {name!r} back end failed ({type(error).__name__}: {error}). "
            "Run the call inside `with nthgrad.backend('portable'):` instead."
        ) from error
