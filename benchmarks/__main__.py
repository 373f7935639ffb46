"""Run the benchmarks: all of them, or those whose names contain one of the given words."""

import argparse
import importlib
import os
import subprocess
import sys

import torch

from nthgrad._jit.llvm.target import host

_SUBJECTS = (
    "sampling",
    "drawn",
    "attention",
    "convolution",
    "resampling",
    "drawn_resampling",
    "drawn_interfaces",
    "models",
    "functions",
    "filtering",
    "solvers",
    "integrals",
    "small",
    "special",
    "taylor",
    "scaling",
    "checker",
)
# glibc then keeps what is freed, so nobody's large tensors cost page faults.
_WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", default=[""])
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
parser.add_argument("--warm-heap", action="store_true", help="make glibc reuse freed memory")
parser.add_argument("--seed", type=int, default=0, help="of the drawn calls")
parser.add_argument("--child", choices=_SUBJECTS, help=argparse.SUPPRESS)
options = parser.parse_args()

if options.child:
    torch.set_num_threads(options.threads)
    subject = importlib.import_module(f"benchmarks.{options.child}")
    seed = [options.seed] if options.child.startswith("drawn") else []
    subject.run(lambda name: any(word in name for word in options.words), *seed)
else:
    print(
        f"{torch.cpu.get_capabilities()['cpu_name']} (compiled as {host().cpu}), "
        f"{host().vector_bits}-bit vectors, {options.threads} threads, "
        f"PyTorch {torch.__version__}{', warm heap' if options.warm_heap else ''}\n",
        flush=True,
    )
    quiet_profiler = {"KINETO_LOG_LEVEL": "6"}
    environment = {**quiet_profiler, **os.environ, **(_WARM_HEAP if options.warm_heap else {})}
    # NumPy's and SciPy's idle threads spin, which would count as their callers' processor time.
    environment["OMP_NUM_THREADS"] = environment["OPENBLAS_NUM_THREADS"] = str(options.threads)
    # A process each: the heap that one subject leaves behind changes the next one's times.
    for child in _SUBJECTS:
        command = [sys.executable, "-m", "benchmarks", "--child", child, *sys.argv[1:]]
        subprocess.run(command, env=environment, check=True)
