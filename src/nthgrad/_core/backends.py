"""The back ends, and the choice among them."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.arguments import check_choice
from nthgrad._core.private import checkpoints, inherited

AUTO, PORTABLE = "auto", "portable"
_OF_PROCESS = os.environ.get("NTHGRAD_BACKEND") or AUTO
_KEY = "nthgrad.backend"


class Backend(NamedTuple):
    """A way to run kernels on one type of device, where it is the default."""

    name: str
    device: str
    place: str  # Where its tensors must be, for an error message.
    settings: Callable[[], tuple[Hashable, ...]]  # What its plans depend on, besides the call.
    require: Callable[[torch.device], None] = lambda _: None  # Raises if it cannot run there.
    is_emulated: Callable[[], bool] = lambda: False  # Whether it takes tensors on the CPU too.


_registered: dict[str, Backend] = {}


def register(backend: Backend) -> Backend:
    _registered[backend.name] = backend
    _default_for.cache_clear()
    return backend


def names() -> tuple[str, ...]:
    return AUTO, *sorted(_registered), PORTABLE


class _Choice(threading.local):
    # A thread-local, because Dynamo cannot trace a ContextVar.
    def __init__(self) -> None:
        self.of_block: str | None = None

    @property
    def name(self) -> str:
        """The choice of this thread's block, or of the one whose backward pass it runs."""
        if self.of_block or torch.compiler.is_dynamo_compiling():
            return self.of_block or _OF_PROCESS
        return inherited.get(_KEY) or _OF_PROCESS


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run the operators called in this block, on this thread, on one back end.

    A call's derivatives use the same back end, even when they are taken after the block. So do a
    checkpoint's second run and a solver's backward pass. Outside any block, the environment
    variable `NTHGRAD_BACKEND` chooses.

    Args:
        name: "cpu" for the vector kernels, "triton" for the GPU kernels, "portable" for plain
            PyTorch on any device, or "auto" to follow the device.

    >>> with nthgrad.backend("portable"):
    ...     nthgrad.grid_sample(torch.ones(1, 1, 4), torch.zeros(1, 1, 1))
    tensor([[[1.]]])
    """
    check_choice("backend", "name", name, names())
    is_traced = torch.compiler.is_dynamo_compiling()
    if not is_traced:
        _follow_into_checkpoints()
    previous, choice.of_block = choice.of_block, name
    try:
        if is_traced:
            yield
        else:
            with inherited.setting(_KEY, name):
                yield
    finally:
        choice.of_block = previous


@functools.cache
def _follow_into_checkpoints() -> None:
    def handle(call: checkpoints.Checkpoint) -> object:
        return call.within(functools.partial(backend, choice.name)).proceed()

    checkpoints.divert(handle, lambda: choice.name != _OF_PROCESS)


def resolve(name: str, tensor: Tensor) -> str:
    """Return the back end that serves `tensor` under the choice `name`."""
    if name in (AUTO, PORTABLE):
        return _default_for(tensor.device) if name == AUTO else name
    check_choice("nthgrad", "NTHGRAD_BACKEND", name, names())  # A block's has been checked.
    chosen = _registered[name]
    with reporting_failure(name):
        chosen.require(tensor.device)
    if tensor.device.type != chosen.device and not (tensor.is_cpu and chosen.is_emulated()):
        raise ValueError(
            f"backend: {name!r} needs tensors on {chosen.place}, got {tensor.device}. "
            "Use nthgrad.backend('portable')."
        )
    return name


@functools.cache
def _default_for(device: torch.device) -> str:
    for name in (name for name, each in _registered.items() if each.device == device.type):
        try:
            _registered[name].require(device)
            return name
        except Exception as error:
            reason = f"{name!r} cannot run on {device} ({error})"
            message = f"using the slower 'portable' back end, since {reason}."
            warnings.warn(f"nthgrad: {message}", RuntimeWarning, stacklevel=2)
    return PORTABLE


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
