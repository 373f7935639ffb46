"""Fuzz the kernels and the solvers. `SUBJECT --seed N --trials 1` repeats one."""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback

import pytest

import nthgrad
from tests.fuzz.problems.verdicts import Refused
from tests.fuzz.trials import SUBJECTS, trial
from tests.gpu import mirror
from tests.gpu.emulator.device import Device

_SECONDS_PER_SHARE = 20
_MOST_REFUSED = 0.02  # Of a subject's trials.


def _work(subject, seed, last, seconds, spent, failures, refusals, options):
    """Run trials from `seed` on. If a guard page ends the process, `seed` names the culprit."""
    if options.on_gpu:
        mirror.install()
    elif options.emulate:
        Device(options.emulate)
    start = time.process_time()
    while seed.value < last and time.process_time() - start < seconds:
        try:
            with nthgrad.backend("triton" if options.on_gpu or options.emulate else "auto"):
                trial(subject, seed.value, options.paths)
        except Refused as refusal:
            print(f"REFUSED {subject} --seed {seed.value}: {refusal}", flush=True)
            refusals.value += 1
        except (Exception, pytest.fail.Exception):
            print(f"FAILED {subject} --seed {seed.value}\n{traceback.format_exc(-2)}", flush=True)
            failures.value += 1
        seed.value += 1
    spent.value += time.process_time() - start


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.run", description=__doc__)
    parser.add_argument("subjects", nargs="*", default=[*SUBJECTS])
    parser.add_argument("--minutes", type=float, default=60, help="of processor time, in all")
    parser.add_argument("--seed", type=int, default=0, help="each subject's first")
    parser.add_argument("--trials", type=int, default=2**30, help="the most for each subject")
    parser.add_argument("--emulate", type=int, help="a GPU to run on, such as 80 for sm_80")
    parser.add_argument("--on-gpu", action="store_true", help="run on a real one")
    paths = ["tensors", "kernels"]
    parser.add_argument("--paths", nargs="+", choices=paths, default=paths, help="of the solvers")
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    seeds = {subject: context.Value("q", options.seed) for subject in options.subjects}
    refusals = {subject: context.Value("q") for subject in options.subjects}
    spent, failures, counts = context.Value("d"), context.Value("q"), {}
    last, limit = options.seed + options.trials, 60 * options.minutes
    for subject in itertools.cycle(options.subjects):
        if spent.value >= limit or all(seed.value >= last for seed in seeds.values()):
            break
        seconds = min(_SECONDS_PER_SHARE * SUBJECTS[subject], limit - spent.value)
        arguments = subject, seeds[subject], last, seconds, spent, failures, refusals[subject]
        worker = context.Process(target=_work, args=(*arguments, options))
        worker.start()
        worker.join()
        if worker.exitcode:
            print(f"CRASHED {subject} --seed {seeds[subject].value} (status {worker.exitcode})")
            seeds[subject].value += 1
            failures.value += 1
        counts[subject] = seeds[subject].value - options.seed
        print(f"{spent.value / 60:.1f} min, {failures.value} failures, {counts}", flush=True)
    shares = {subject: refusals[subject].value / max(1, n) for subject, n in counts.items()}
    for subject, share in shares.items():
        if share:
            print(f"{subject}: {share:.2%} of {counts[subject]} well-posed problems were refused")
    return bool(failures.value) or max(shares.values(), default=0) > _MOST_REFUSED


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("NTHGRAD_CACHE", folder)  # Or these would crowd out the user's own.
        sys.exit(main())
