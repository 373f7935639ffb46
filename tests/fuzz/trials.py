"""One seeded trial: a call of some CPU kernels, or a problem for a solver."""

import importlib
import math
import random
from functools import partial
from unittest import mock

import torch

from nthgrad._compiled import choice
from nthgrad._core import memory, shortcuts
from nthgrad._jit.llvm import backend, launch, target
from nthgrad.integrate._ode import retrace
from nthgrad.integrate._ode.stepping import adjoint
from nthgrad.sampling._band.cpu import plan as tiling
from nthgrad.sampling._sample.cpu import schedule
from tests.fuzz import draws

# Each is a module with a `case(rng)`, here or in `problems`, and its share of a long run.
KERNELS = {"sampling": 5, "attention": 2, "resampling": 2, "activation": 1, "special": 2}
KERNELS |= {"scans": 4}
PROBLEMS = {"solutions": 4, "singular": 2, "systems": 2, "integrals": 2, "spectra": 2, "odes": 4}
PROBLEMS |= {"fits": 2, "bounded": 2, "spare": 1, "compiled": 4}
ON_BOTH_PATHS = {"solutions", "singular", "odes", "fits", "bounded", "spare"}
SUBJECTS = KERNELS | PROBLEMS


def trial(subject, seed, paths=("tensors", "kernels")):
    for path in paths if subject in ON_BOTH_PATHS else ["tensors"]:
        choice.forget()
        with mock.patch.object(choice, "PATIENCE", 0 if path == "kernels" else math.inf):
            _run(subject, seed)


def _run(subject, seed):
    rng = random.Random(f"{subject} {seed}")
    torch.manual_seed(seed)
    if subject in PROBLEMS:
        # A small ODE is sometimes treated like a large one.
        with (
            mock.patch.object(adjoint, "_SMALL_STATE", adjoint._SMALL_STATE * bool(seed % 4)),
            mock.patch.object(retrace, "WIDE", retrace.WIDE * bool(seed % 4)),
        ):
            importlib.import_module(f"tests.fuzz.problems.{subject}").case(rng)
    else:
        _on_a_drawn_machine(importlib.import_module(f"tests.fuzz.{subject}").case, rng)


def _on_a_drawn_machine(case, rng):
    shortcuts.forget()  # Kept calls would not notice the processor and threads chosen here.
    processor = target.host()
    if rng.random() < 0.3:
        processor = processor._replace(vector_bits=rng.choice([128, 256, 512]))
    processor = processor._replace(gathers=rng.random() < 0.5)
    threads = rng.choice([1, 2, 3, 4, 7, 16])
    cache = rng.choice([1 << 20, 1 << 14, 1 << 9])  # Small fields are walked like large ones.
    with (
        mock.patch.object(target, "host", return_value=processor),
        mock.patch.object(backend, "available_threads", return_value=threads),
        mock.patch.object(launch, "available_threads", return_value=threads),
        mock.patch.object(tiling, "_FIRST_CACHE_BYTES", cache // 32),
        mock.patch.object(backend, "_THREAD_WORK", 16),  # Small calls are divided like large ones.
        mock.patch.multiple(schedule, _SECOND_CACHE_BYTES=cache, _SHEET_BYTES=cache // 4),
        mock.patch.object(memory, "empty_strided_cpu", partial(draws.poisoned, rng)),
    ):
        case(rng)
