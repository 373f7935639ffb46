"""What `any_order` adds to a plain training step through hand-written derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import nthgrad
from benchmarks import measure

_LAYERS = 32
_SIZES = (4, 4), (64, 256), (512, 512)  # Rows and width.


def _save(ctx: Any, inputs: tuple[Tensor], output: object) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, cotangent: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    gate = x.sigmoid()
    return cotangent * gate * (1 + x * (1 - gate))


class _Swish(torch.autograd.Function):
    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()


@torch.library.custom_op("benchmarks::swish", mutates_args=())
def _swish(x: Tensor) -> Tensor:
    return x * x.sigmoid()


_swish.register_autograd(_backward, setup_context=_save)
_WORKLOADS = {
    "functions, Function": (_Swish.apply, None),
    "functions, custom operator": (_swish, None),
    "functions, checkpoint": (partial(checkpoint, torch.tanh, use_reentrant=False), None),
    "functions, Function with a reference": (_Swish.apply, {_Swish: F.silu}),
}


def _cell(name: str, rows: int, width: int) -> str:
    activation, references = _WORKLOADS[name]
    weights = [(torch.randn(width, width) * 1.7 / width**0.5).requires_grad_()] * _LAYERS
    start = torch.randn(rows, width)

    def step() -> None:
        x = start
        for weight in weights:
            x = activation(x @ weight)
        x.sum().backward()

    jobs = {"inside": nthgrad.any_order(references=references)(step), "outside": step}
    inside, outside = measure.best_times(jobs).values()
    return f"{inside / outside:.2f} ({(inside - outside) * 1e6 / _LAYERS:+.0f})"


def run(selected: Callable[[str], bool]) -> None:
    measure.print_table(
        "A plain step: time inside the block over time outside (microseconds more for each layer)",
        ["Activation", *(f"{rows}×{width}" for rows, width in _SIZES)],
        [[name, *(_cell(name, *size) for size in _SIZES)] for name in _WORKLOADS if selected(name)],
    )
