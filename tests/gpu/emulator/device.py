"""A GPU for Triton to launch on, whose memory is that of CPU tensors.

Triton's own compiler and launcher run. The launcher calls a stand-in for the CUDA driver, which
hands the kernel's parameters back here, and its PTX is then executed in NumPy.
"""

import atexit
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nthgrad._core import backends
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch
from tests.gpu.emulator import arithmetic, memory, ptx  # noqa: F401, it registers instructions
from tests.gpu.emulator.threads import Threads


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
    )


_Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_size_t, ctypes.POINTER(_Configuration), ctypes.POINTER(ctypes.c_void_p)
)
_parse = functools.cache(ptx.parse)


class Record(NamedTuple):
    """What one launch did."""

    kernel: object  # Triton's compiled one.
    threads: int
    counts: dict[str, int]

    @property
    def ptx(self):
        return self.kernel.asm["ptx"]

    def resources(self):
        """Return a thread's registers and spilled bytes, from the real machine code."""
        import triton

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        return (*map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()),)


class Device:
    """Make one for each process, before Triton is imported. 80 stands for sm_80."""

    def __init__(self, architecture):
        self.last = []  # The records of the latest launches.
        self._kernels, self._tensors, self._errors = {}, [], []
        self._callback = _Callback(self._on_launch)
        self._driver = _load_driver()
        self.set_executing(True)
        self._activate(architecture)
        self._watch_launches()

    def set_executing(self, is_on):
        """While it is off, launches return at once."""
        address = ctypes.cast(self._callback, ctypes.c_void_p).value if is_on else None
        ctypes.c_void_p.in_dll(self._driver, "execute").value = address

    @contextmanager
    def holding(self, tensors):
        """Let the launches in this block touch these tensors, and raise their faults."""
        self._tensors = tensors
        try:
            yield
        finally:
            self._tensors = []
        if self._errors:
            raise self._errors.pop()

    def _activate(self, architecture):
        import triton
        from triton.backends.nvidia.driver import CudaDriver
        from triton.compiler.compiler import CompiledKernel

        driver, load = CudaDriver(), CompiledKernel._init_handles
        # For a CPU tensor, `get_device` gives −1. The stand-in's CUDA tensors are in host memory.
        is_host = torch.cuda.is_available() and not torch.version.cuda
        driver.get_current_device = torch.cuda.current_device if is_host else lambda: -1
        driver.get_current_stream = lambda _: 0
        driver.get_device_capability = lambda _: divmod(architecture, 10)
        triton.runtime.driver.set_active(driver)

        def load_and_note(kernel):
            load(kernel)
            self._kernels[kernel.function] = kernel

        CompiledKernel._init_handles = load_and_note
        backends.register(TRITON._replace(is_emulated=lambda: True))

    def _watch_launches(self):
        self.unwatched = bind = Launch.by_place

        def bind_and_watch(launch, names):
            start, places = bind(launch, names), [*map(names.index, launch.kernel.pointers)]

            def watched(tensors):
                with self.holding([tensors[place] for place in places]):
                    start(tensors)

            return watched

        Launch.by_place = bind_and_watch

    def _on_launch(self, function, configuration, pointers):
        try:
            self._execute(self._kernels[function], configuration.contents, pointers)
        except BaseException as error:  # It cannot pass through the launcher's C.
            self._errors.append(error)

    def _execute(self, compiled, configuration, pointers):
        kernel, grid = _parse(compiled.asm["ptx"]), (*configuration.grid,)
        parameters = {
            name: int.from_bytes(ctypes.string_at(pointers[place], bits // 8), "little")
            for place, (name, bits) in enumerate(kernel.parameters.items())
        }
        shared = memory.SharedMemory(int(np.prod(grid)), configuration.shared)
        block, tensors = configuration.block[0], memory.GlobalMemory(self._tensors)
        threads = Threads(grid, block, parameters, tensors, shared)
        threads.run(kernel)
        self.last = [*self.last[-99:], Record(compiled, threads.count, threads.counts)]


def _load_driver():
    folder = tempfile.TemporaryDirectory(prefix="nthgrad-driver-")
    atexit.register(folder.cleanup)
    library, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("driver.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    library.with_suffix("").symlink_to(library)
    os.environ |= {"TRITON_INTERPRET": "0", "TRITON_LIBCUDA_PATH": folder.name}
    # Triton keeps a helper that is linked to the driver, so this cache must not be the user's.
    os.environ["TRITON_CACHE_DIR"] = str(Path(folder.name, "cache"))
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
