"""Deformable convolution, beside a plain one, and beside torchvision's where that is installed."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import nthgrad
from benchmarks.measure import Job, best_times, milliseconds, print_table, ratio, require_agreement
from tests.memory import peak_bytes

# Channels, height, width, filters, and the kernel's side.
_WORKLOADS = [
    (128, 100, 168, 128, 3),
    (256, 50, 84, 256, 3),
    (64, 64, 64, 256, 7),
    (67, 57, 91, 45, 3),
    (16, 128, 128, 16, 3),
]


def _jobs(function: Callable[..., Tensor], tensors: list[Tensor]) -> dict[str, Job]:
    leaves, cotangent = [t.detach().requires_grad_() for t in tensors], function(*tensors).cos()
    return {
        "forward": lambda: function(*tensors),
        "step": lambda: torch.autograd.grad(function(*leaves), leaves, cotangent),
    }


def masked(function: Callable[..., Tensor], padding: int) -> Callable[..., Tensor]:
    return lambda x, weight, offset, mask: function(x, offset, weight, padding=padding, mask=mask)


def run(wanted: Callable[[str], bool]) -> None:
    if not wanted("deformable convolution"):
        return
    rows = []
    for channels, height, width, filters, side in _WORKLOADS:
        x, weight = (
            torch.randn(1, channels, height, width),
            torch.randn(filters, channels, side, side) / 30,
        )
        tensors = [x, weight, 2 * torch.randn(1, 2 * side**2, height, width)]
        tensors.append(torch.rand(1, side**2, height, width))
        jobs = {
            "ours": _jobs(masked(nthgrad.deform_conv2d, side // 2), tensors),
            "plain": _jobs(partial(F.conv2d, padding=side // 2), tensors[:2]),
        }
        if importlib.util.find_spec("torchvision"):
            from torchvision.ops import deform_conv2d

            jobs["torchvision"] = _jobs(masked(deform_conv2d, side // 2), tensors)
            require_agreement(jobs["ours"]["step"](), jobs["torchvision"]["step"]())
        for name in jobs["ours"]:
            times = best_times({who: each[name] for who, each in jobs.items()}, rounds=3)
            rows.append(
                [
                    f"{channels}×{height}×{width} → {filters}, {side}×{side}, {name}",
                    milliseconds(times["ours"]),
                    ratio(times["ours"] / times["plain"]),
                    ratio(times["torchvision"] / times["ours"]) if "torchvision" in times else "",
                    ratio(peak_bytes(jobs["ours"][name]) / (x.nbytes * side**2)),
                ]
            )
    columns = ["workload", "ms", "cost in conv2ds", "× torchvision's speed", "peak ÷ columns"]
    print_table("Deformable convolution", columns, rows)
