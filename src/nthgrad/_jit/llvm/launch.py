"""Running compiled kernels on PyTorch's own thread pool."""

import ctypes
import functools
import itertools
import operator
import os
import struct
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
from nthgrad._core.private import internals
from nthgrad._jit.llvm.builder import REAL
from nthgrad._jit.llvm.compiler import Kernel

_Entry = ctypes.CFUNCTYPE(None)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available_threads() -> int:
    # A forked child inherits the pool's state without its threads, and would wait for them.
    wanted = 1 if _forked else torch.get_num_threads()
    return wanted if wanted > 1 and _parallel_for() else 1


@functools.cache
def _parallel_for() -> Any:
    """Find PyTorch's function in the library that is already loaded, wherever its file lies."""
    # Windows finds a loaded library by its bare name. Elsewhere a search covers what one links to.
    name = "torch_cpu.dll" if sys.platform == "win32" else internals.extension_file()
    try:
        return ctypes.CDLL(name).torch_parallel_for
    except (OSError, AttributeError) as error:
        message = f"nthgrad: using one thread, since PyTorch's pool cannot be found ({error})."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def packed(kernel: Kernel, numbers: Mapping[str, float]) -> bytes:
    """Return a kernel's arguments as it reads them. Addresses count as integers."""
    pack, pick = _packer(kernel.arguments)
    return pack(*pick(numbers))


@functools.cache
def _packer(names: tuple[str, ...]) -> tuple[Callable[..., bytes], Callable[..., Any]]:
    layout = "".join("d" if name.startswith(REAL) else "q" for name in names)
    return struct.Struct(layout).pack, operator.itemgetter(*(n.removeprefix(REAL) for n in names))


def start(kernel: Kernel, arguments: bytes, threads: int) -> None:
    """Run one task on each thread. This suits a call that is not likely to come again."""
    _run(_starter(kernel.address, threads, threads), arguments)


@functools.lru_cache(maxsize=1024)
def _starter(address: int, tasks: int, threads: int) -> Callable[[bytes], int | None]:
    # The leading arguments are converted once, here, and so the functions declare none.
    grain = -(-tasks // threads)
    first, last, share = map(ctypes.c_int64, (0, tasks, grain))
    if grain < tasks:
        return functools.partial(_parallel_for(), first, last, share, ctypes.c_void_p(address))
    return functools.partial(_Entry(address), first, last)


def _run(starter: Callable[[bytes], int | None], arguments: bytes) -> None:
    if starter(arguments):
        with reporting_failure("cpu"):
            raise RuntimeError("PyTorch's thread pool reported an error")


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
        self._starter = _starter(kernel.address, tasks, threads)
        self._arguments = [
            integers[name] if name in integers else (sources or {}).get(name, name)
            for name in kernel.arguments
        ]

    def by_place(self, names: Sequence[str]) -> Callable[[list[Tensor]], None]:
        """Return this launch as a function of a list of tensors, which have these names."""
        # The integers are packed here. A call only puts addresses in the gaps between them.
        starter, layout, addresses = self._starter, "", []
        template: list[bytes | int] = []
        for is_address, group in itertools.groupby(self._arguments, lambda a: isinstance(a, str)):
            members = [*group]
            if is_address:
                addresses += [(len(template) + n, names.index(a)) for n, a in enumerate(members)]
                template, layout = template + [0] * len(members), f"{layout}{len(members)}q"
            else:
                template.append(struct.pack(f"{len(members)}q", *members))
                layout += f"{8 * len(members)}s"
        pack = struct.Struct(layout).pack

        def launch(tensors: list[Tensor]) -> None:
            arguments = template.copy()
            for slot, place in addresses:
                arguments[slot] = tensors[place].data_ptr()
            _run(starter, pack(*arguments))

        return launch
