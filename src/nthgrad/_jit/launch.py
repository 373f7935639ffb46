"""Running compiled kernels on PyTorch's own thread pool."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
from nthgrad._jit.compiler import Kernel

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available_threads() -> int:
    # A forked child inherits the pool's state without its threads, and would wait for them.
    return 1 if _forked else torch.get_num_threads()


@functools.cache
def _parallel_for() -> Callable[[int, int, int, int, bytes], int]:
    folder = Path(torch.__file__).parent / "lib"
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    path = next((folder / name for name in names if (folder / name).exists()), names[0])
    function = ctypes.CDLL(str(path)).torch_parallel_for
    function.argtypes = (*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p)
    return function


class Launch:
    """A kernel with its integer arguments bound, waiting for tensors.

    `sources` names the tensor for each address argument that does not share its name.
    """

    def __init__(
        self,
        kernel: Kernel,
        integers: Mapping[str, int],
        tasks: int,
        threads: int,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self._address, self._tasks = kernel.address, tasks
        self._entry = _Entry(kernel.address)
        self._grain = -(-tasks // threads)
        self._pool = _parallel_for() if self._grain < tasks else None
        self._pack = struct.Struct(f"{len(kernel.arguments)}q").pack
        self._integers = [integers.get(name, 0) for name in kernel.arguments]
        self._addresses = [
            (slot, (sources or {}).get(name, name))
            for slot, name in enumerate(kernel.arguments)
            if name not in integers
        ]

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        arguments = self._integers.copy()
        for slot, name in self._addresses:
            arguments[slot] = tensors[name].data_ptr()
        if self._pool is None:
            self._entry(0, self._tasks, self._pack(*arguments))
        elif self._pool(0, self._tasks, self._grain, self._address, self._pack(*arguments)):
            with reporting_failure("cpu"):
                raise RuntimeError("PyTorch's thread pool reported an error")
