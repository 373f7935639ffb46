"""Compiling and loading the stand-in's C++. PyTorch asks only once whether it has CUDA."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def _load():
    version = importlib.metadata.version("torch")
    if "torch" in sys.modules or not version.endswith("+cpu"):
        raise ImportError("The stand-in must be imported before PyTorch, and needs its +cpu build.")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = sorted(Path(__file__).parent.glob("*.cpp"))
    digest = hashlib.sha256(b"".join([version.encode(), *map(Path.read_bytes, sources)]))
    library = Path(__file__).parents[3] / "build" / f"standin-{digest.hexdigest()[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
        links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, *sources, *links, "-o", unfinished], check=True)
        unfinished.replace(library)
    ctypes.CDLL(str(torch / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(library))


LIBRARY = _load()
