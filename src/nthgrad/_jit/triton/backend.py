"""The "triton" back end. Its plans depend on whether results must repeat exactly."""

import functools
import os
import shutil

import torch

from nthgrad._core.backends import Backend, register


@functools.cache
def interprets() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def _require(device: torch.device) -> None:
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise ImportError(f"it needs Triton 3.6 or later, got {triton.__version__}")
    if device.type == "cuda" and not interprets():
        if not torch.version.hip and (has := torch.cuda.get_device_capability(device)) < (7, 0):
            raise NotImplementedError(f"it needs compute capability 7.0, got {has[0]}.{has[1]}")
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise FileNotFoundError("Triton needs a C compiler, and there is none")
        triton.runtime.driver.active.get_current_target()  # Builds Triton's own helpers.


TRITON = register(
    Backend(
        "triton",
        "cuda",
        "a CUDA device, or TRITON_INTERPRET=1",
        lambda: (torch.are_deterministic_algorithms_enabled(),),
        _require,
        interprets,
    )
)
