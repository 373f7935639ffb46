"""Run the benchmarks: all of them, or those whose names contain one of the given words."""

import argparse
import os

import torch

from benchmarks import attention, checker, filtering, integrals, sampling, scaling, solvers, special
from nthgrad._jit.target import host

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", default=[""])
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
options = parser.parse_args()

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory profiler logs each start and stop.
torch.set_num_threads(options.threads)
print(
    f"PyTorch {torch.__version__}, {options.threads} threads, {host().cpu}, "
    f"{host().vector_bits}-bit vectors\n"
)
for subject in (sampling, attention, filtering, solvers, integrals, special, scaling, checker):
    subject.run(lambda name: any(word in name for word in options.words))
