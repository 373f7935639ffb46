"""FIR resampling and the fused activation on the CPU, beside plain PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import nthgrad
from benchmarks import measure
from benchmarks.measure import Operator, Passes, print_table, ratio
from examples import plain_operators

_MAPS = (4, 64, 256, 256)
# The input's shape, up, down, and the padding before and after.
WORKLOADS: dict[str, tuple[tuple[int, ...], int, int, tuple[int, int]]] = {
    "filter, up by 2": ((4, 64, 128, 128), 2, 1, (2, 1)),
    "filter, down by 2": (_MAPS, 1, 2, (1, 1)),
    "filter, blur": ((4, 64, 257, 257), 1, 1, (1, 1)),
    "filter, odd up by 2": ((3, 61, 131, 117), 2, 1, (2, 1)),
    "filter, small blur": ((16, 512, 17, 17), 1, 1, (1, 1)),
    "filter, channels-last down by 2": (_MAPS, 1, 2, (1, 1)),
}
ACTIVATION = "filter, bias and leaky ReLU"


def contestants(
    name: str, scale: int = 1, device: str = "cpu"
) -> tuple[list[Tensor], Operator, Operator]:
    """Return the inputs, at `scale` times the batch, with our operator and the plain one."""
    torch.manual_seed(0)
    if name == ACTIVATION:
        inputs = [torch.randn(_MAPS[0] * scale, *_MAPS[1:]), torch.randn(_MAPS[1])]
        inputs = [tensor.to(device) for tensor in inputs]
        return inputs, partial(nthgrad.bias_act, act="lrelu"), plain_operators.bias_lrelu
    (batch, *shape), up, down, sides = WORKLOADS[name]
    image, taps = torch.randn(batch * scale, *shape), torch.tensor([1.0, 3.0, 3.0, 1.0])
    if "channels-last" in name:
        image = image.contiguous(memory_format=torch.channels_last)
    options = {
        "filter": taps.outer(taps).to(device) / 64,
        "up": up,
        "down": down,
        "padding": sides * 2,
    }
    return (
        [image.to(device)],
        partial(nthgrad.upfirdn2d, **options),
        partial(plain_operators.upfirdn2d, **options),
    )


def _measure(name: str) -> list[str]:
    inputs, ours, theirs = contestants(name)
    output = ours(*inputs)
    passes = Passes(inputs, output, 0)
    copy = measure.copy_job(measure.total_bytes([*inputs, output]))
    mine, floor = measure.best_times({"ours": partial(passes.forward, ours), "copy": copy}).values()
    row = [name.removeprefix("filter, "), ratio(mine / floor)]
    for run in (passes.forward, passes.step):
        row += measure.race(run, ours, theirs)
    return row


def run(selected: Callable[[str], bool]) -> None:
    print_table(
        "Filtering: our milliseconds, and times faster than plain PyTorch",
        ["Workload", "forward over a copy", "forward", "×", "step", "×"],
        [_measure(name) for name in (*WORKLOADS, ACTIVATION) if selected(name)],
    )
