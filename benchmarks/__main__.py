"""Run the benchmarks: all of them, or those whose names contain one of the given words."""

import argparse
import importlib
import os
import subprocess
import sys

import torch

from nthgrad._jit.target import host

_SUBJECTS = (
    "sampling",
    "attention",
    "filtering",
    "solvers",
    "integrals",
    "special",
    "scaling",
    "checker",
)
# glibc then keeps what is freed, so nobody's large tensors cost page faults.
_WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", default=[""])
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
parser.add_argument("--warm-heap", action="store_true", help="make glibc reuse freed memory")
parser.add_argument("--child", choices=_SUBJECTS, help=argparse.SUPPRESS)
options = parser.parse_args()

if options.child:
    torch.set_num_threads(options.threads)
    subject = importlib.import_module(f"benchmarks.{options.child}")
    subject.run(lambda name: any(word in name for word in options.words))
else:
    print(
        f"PyTorch {torch.__version__}, {options.threads} threads, {host().cpu}, "
        f"{host().vector_bits}-bit vectors{', warm heap' if options.warm_heap else ''}\n",
        flush=True,
    )
    quiet_profiler = {"KINETO_LOG_LEVEL": "6"}
    environment = {**quiet_profiler, **os.environ, **(_WARM_HEAP if options.warm_heap else {})}
    # A process each: the heap that one subject leaves behind changes the next one's times.
    for child in _SUBJECTS:
        command = [sys.executable, "-m", "benchmarks", "--child", child, *sys.argv[1:]]
        subprocess.run(command, env=environment, check=True)
