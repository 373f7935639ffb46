"""The checker beside `torch.autograd.gradcheck`, on the corpus and on large tensors."""

import contextlib
import itertools
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd import gradcheck, gradgradcheck

from benchmarks.measure import print_table, ratio
from nthgrad import check
from tests.check.corpus.awkward import AWKWARD
from tests.check.corpus.builtins import calls
from tests.check.corpus.edge_kernels import EDGE_KERNELS
from tests.check.corpus.entry import Entry, run_checker
from tests.check.corpus.faults import FAULTS
from tests.check.corpus.kernel_entry import DTYPES, Kernel, run_kernel
from tests.check.corpus.kernels import KERNELS
from tests.check.corpus.unseen_edge_kernels import UNSEEN_EDGE_KERNELS
from tests.check.corpus.unseen_kernels import UNSEEN

SEEDS = range(10)


def _survey(wanted: Callable[[str], bool]) -> None:
    if wanted("checker builtins"):
        reports = {
            name: check.derivatives(fn, tuple(rest)) for name, (fn, *rest) in calls().items()
        }
        print_table(
            f"{sum(map(bool, reports.values()))} of {len(reports)} built-in operators pass",
            ["operator", "verdict", "where"],
            [
                [name, report.verdict, "; ".join(f"{f.chain}: {f.cause}" for f in report.failures)]
                for name, report in reports.items()
                if not report
            ],
        )


def _gradcheck_objects(entry: Entry, seed: int, fast_mode: bool) -> bool:
    """Run both orders, and forward mode where there is one. A mode's absence is no alarm."""
    torch.manual_seed(seed)
    fn, *inputs = entry.build()
    for tensor in inputs:
        if isinstance(tensor, Tensor):
            tensor.requires_grad_()
    try:
        with warnings.catch_warnings(action="ignore"):
            gradcheck(fn, inputs, fast_mode=fast_mode)
            gradgradcheck(fn, inputs, fast_mode=fast_mode)
            with contextlib.suppress(NotImplementedError):
                gradcheck(fn, inputs, fast_mode=fast_mode, check_forward_ad=True)
    except (RuntimeError, IndexError) as error:  # The second, from writing its own message.
        return not any(words in str(error) for words in ("jvp function", "not implemented"))
    return False


def score(seeds: range) -> None:
    """Count runs, one for each operator and seed."""
    counts: dict[str, Counter[str]] = {}
    for label, entry in (FAULTS | AWKWARD).items():
        kind = "found" if entry.cause else "false alarms"
        for seed in seeds:
            report = run_checker(entry, seed)
            if report.verdict != ("fail" if entry.cause else "pass"):
                print(f"{label}, seed {seed}: {report.verdict}")
            ours = counts.setdefault("nthgrad.check", Counter())
            ours[kind] += report.verdict == "fail"
            ours["inconclusive"] += report.verdict == "inconclusive"
            ours["named"] += any(failure.cause == entry.cause for failure in report.failures[:1])
            for name, fast_mode in (("gradcheck", False), ("gradcheck, fast_mode", True)):
                objects = _gradcheck_objects(entry, seed, fast_mode)
                counts.setdefault(name, Counter())[kind] += objects
    faulty, correct = len(FAULTS) * len(seeds), len(AWKWARD) * len(seeds)
    columns = ["found", "named", "false alarms", "inconclusive"]
    print_table(
        f"{len(FAULTS)} faulty and {len(AWKWARD)} correct operators, {len(seeds)} seeds",
        ["", f"found, of {faulty}", "cause named", f"false alarms, of {correct}", "inconclusive"],
        [[name, *(str(count[column]) for column in columns)] for name, count in counts.items()],
    )


def score_kernels(title: str, kernels: dict[str, Kernel], seeds: range) -> None:
    """An inconclusive verdict counts as a miss, or as a false alarm."""
    rows = []
    for dtype in DTYPES:
        runs: dict[str, list[tuple[bool, float]]] = {"fail": [], "pass": []}
        for (name, kernel), seed in itertools.product(kernels.items(), seeds):
            for variant in kernel.faulty + kernel.correct:
                expected, start = (
                    "fail" if variant in kernel.faulty else "pass",
                    time.perf_counter(),
                )
                verdict = run_kernel(kernel, variant, dtype, seed).verdict
                runs[expected].append((verdict == expected, time.perf_counter() - start))
                if verdict != expected:
                    print(f"{name}, {variant}, {dtype}, seed {seed}: {verdict}")
        counts = [f"{sum(ok for ok, _ in each)} of {len(each)}" for each in runs.values()]
        times = [f"{statistics.median(t for _, t in each):.2g}" for each in runs.values()]
        rows.append([str(dtype).removeprefix("torch."), *counts, *times])
    header = ["dtype", "faults found", "correct passed", "median s, faulty", "correct"]
    print_table(f"{title}, {len(seeds)} seeds", header, rows)


def _seconds(job: Callable[..., object], size: int) -> float:
    x = torch.randn(size, dtype=torch.float64, requires_grad=True)
    start = time.perf_counter()
    job(torch.sin, x)
    return time.perf_counter() - start


def scale() -> None:
    jobs = (check.gradcheck, gradcheck, check.derivatives)
    for job in jobs:
        _seconds(job, 2)
    rows = []
    for size in (10, 3000, 1_000_000):
        ours, whole = _seconds(check.gradcheck, size), _seconds(check.derivatives, size)
        # The peer's two Jacobians of a million elements would take 16 TB.
        speed_up = ratio(_seconds(gradcheck, size) / ours) if size < 10_000 else "out of memory"
        calls = check.derivatives(torch.sin, torch.randn(size, dtype=torch.float64)).calls
        rows.append([str(size), f"{ours:.2g}", speed_up, f"{whole:.2g}", str(calls)])
    header = ["elements", "reverse, s", "× gradcheck", "all six chains, s", "calls"]
    print_table("Checking sin in float64", header, rows)


class _Swish(torch.autograd.Function):
    """It saves an intermediate, so its second derivative is wrong."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate * (1 + x * (1 - gate))


class _Faulty(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Swish.apply(x)


def large_model() -> None:
    rows = []
    for label, activation in (("a wrong second derivative", _Faulty()), ("none", nn.ReLU())):
        torch.manual_seed(0)
        layers: list[nn.Module] = []
        for given, made in itertools.pairwise([3, 64, 128, 256, 512, 512, 512, 512, 512]):
            layers += [nn.Conv2d(given, made, 3, 1 + (made > given), 1), nn.ReLU()]
            nn.init.kaiming_normal_(layers[-2].weight)
        layers[9] = activation
        model, start = nn.Sequential(*layers), time.process_time()
        report = check.derivatives(model, torch.randn(2, 3, 32, 32), modes="reverse")
        culprits = [failure.culprit.name for failure in report.failures if failure.culprit]
        seconds = f"{time.process_time() - start:.2g}"
        rows.append([label, report.verdict, ", ".join(culprits), seconds, str(report.calls)])
    weights = sum(parameter.numel() for parameter in model.parameters())
    header = ["fault", "verdict", "culprit", "CPU s", "calls"]
    print_table(f"A convolutional network of {weights:,} weights, to order 2", header, rows)


def run(wanted: Callable[[str], bool]) -> None:
    if wanted("checker corpus"):
        score(SEEDS)
    if wanted("checker kernels"):
        score_kernels("Kernels that the check was developed against", KERNELS, SEEDS)
        score_kernels("Kernels that were set aside", UNSEEN, SEEDS)
        score_kernels("Writes and unusual inputs, developed against", EDGE_KERNELS, SEEDS)
        score_kernels("Writes and unusual inputs, set aside", UNSEEN_EDGE_KERNELS, SEEDS)
    if wanted("checker scale"):
        scale()
    if wanted("checker model"):
        large_model()
    _survey(wanted)
