"""Running compiled kernels on PyTorch's own thread pool."""

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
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
    return 1 if _forked else torch.get_num_threads()


@functools.cache
def _parallel_for() -> Callable[..., int]:
    folder = Path(torch.__file__).parent / "lib"
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    path = next((folder / name for name in names if (folder / name).exists()), names[0])
    return ctypes.CDLL(str(path)).torch_parallel_for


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
        # The leading arguments are converted once, here, and so the functions declare none.
        grain = -(-tasks // threads)
        first, last, share = map(ctypes.c_int64, (0, tasks, grain))
        self._start: Callable[[bytes], int | None] = (
            functools.partial(_parallel_for(), first, last, share, ctypes.c_void_p(kernel.address))
            if grain < tasks
            else functools.partial(_Entry(kernel.address), first, last)
        )
        self._arguments = [
            integers[name] if name in integers else (sources or {}).get(name, name)
            for name in kernel.arguments
        ]

    def by_place(self, names: Sequence[str]) -> Callable[[list[Tensor]], None]:
        """Return this launch as a function of a list of tensors, which have these names."""
        # The integers are packed here. A call only puts addresses in the gaps between them.
        start, layout, addresses = self._start, "", []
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
            if start(pack(*arguments)):
                with reporting_failure("cpu"):
                    raise RuntimeError("PyTorch's thread pool reported an error")

        return launch
