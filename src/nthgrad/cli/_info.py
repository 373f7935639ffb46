"""What this installation has."""

import platform
from importlib import metadata
from importlib.util import find_spec

import torch

import nthgrad
from nthgrad._core import backends
from nthgrad._jit.llvm import cache
from nthgrad._jit.llvm.target import host


def devices() -> list[torch.device]:
    found = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        found += [
            torch.device(accelerator.type, n) for n in range(torch.accelerator.device_count())
        ]
    return found


def _describe(device: torch.device) -> str:
    backend = backends.resolve(backends.AUTO, torch.empty(0, device=device))
    model = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return f"{device} ({model}back end {backend})"


def facts() -> dict[str, str]:
    return {
        "nthgrad": nthgrad.__version__,
        "torch": torch.__version__,
        "llvmlite": metadata.version("llvmlite"),
        "numpy": metadata.version("numpy"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "processor": f"{host().cpu}, {host().vector_bits}-bit vectors",
        "cache": cache.describe(),
        "threads": str(torch.get_num_threads()),
        "back ends": ", ".join(
            name for name in backends.names()[1:] if name != "triton" or find_spec("triton")
        ),
        "devices": ", ".join(map(_describe, devices())),
    }
