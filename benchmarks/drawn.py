"""Grid sampling on calls that nobody chose: shapes, options and points come from a seed."""

import math
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import nthgrad
from benchmarks import measure, sampling_points
from benchmarks.measure import Operator, Passes, milliseconds, print_table, ratio

_CALLS = 200
_MOST_ELEMENTS = 1 << 24  # In the input, and in the output. Larger calls are drawn again.
_SHORTEST_SECONDS = 100e-6  # Of PyTorch's forward pass. Quicker calls mostly measure overhead.
_PASSES = ("forward", "step")
_POINTS = {
    "near the identity": sampling_points.affine,
    "turned": partial(sampling_points.turned, degrees=180),
    "scattered": sampling_points.uniform,
}


class Draw(NamedTuple):
    shape: tuple[int, ...]
    size: tuple[int, ...]
    points: str
    mode: str
    padding: str
    aligned: bool
    seed: int

    def __str__(self) -> str:
        shape, size = ("×".join(map(str, lengths)) for lengths in (self.shape, self.size))
        options = f"{self.mode}, {self.padding}{', aligned' * self.aligned}"
        return f"{shape} to {size}, {self.points}, {options}"

    def inputs(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(self.seed)
        image = torch.randn(self.shape)
        return image, _POINTS[self.points](image, self.size)

    def operators(self) -> tuple[Operator, Operator]:
        """Return ours and PyTorch's."""
        options = {"mode": self.mode, "padding_mode": self.padding, "align_corners": self.aligned}
        return partial(nthgrad.grid_sample, **options), partial(F.grid_sample, **options)


def draws(seed: int) -> Iterator[Draw]:
    """Half of the calls keep the input's size; the others draw the output's sides too."""
    rng = random.Random(seed)

    def length(least: int, most: int) -> int:
        return round(least * (most / least) ** rng.random())

    for _ in range(_CALLS):
        while True:
            shape = length(1, 256), length(1, 128), length(8, 700), length(8, 700)
            size = shape[2:] if rng.random() < 0.5 else (length(8, 700), length(8, 700))
            if shape[0] * shape[1] * max(math.prod(shape[2:]), math.prod(size)) <= _MOST_ELEMENTS:
                break
        yield Draw(
            shape,
            size,
            rng.choice([*_POINTS]),
            rng.choice(["nearest", "bilinear", "bicubic"]),
            rng.choice(["zeros", "border", "reflection"]),
            rng.random() < 0.5,
            rng.getrandbits(32),
        )


def _times(draw: Draw) -> dict[str, tuple[float, float]]:
    """Return our seconds and PyTorch's, for each pass."""
    inputs, operators = draw.inputs(), draw.operators()
    passes, times = Passes(inputs, operators[0](*inputs)), {}
    for name in _PASSES:
        ours, theirs = (partial(getattr(passes, name), operator) for operator in operators)
        measure.require_agreement(ours(), theirs())
        mine, other = measure.best_times({"ours": ours, "theirs": theirs}, 3, 0.02).values()
        times[name] = mine, other
    return times


def run(selected: Callable[[str], bool], seed: int) -> None:
    if not selected("drawn"):
        return
    measured = {draw: _times(draw) for draw in draws(seed)}
    measured = {
        d: times for d, times in measured.items() if times["forward"][1] >= _SHORTEST_SECONDS
    }
    summary, worst = [], []
    for name in _PASSES:
        counted = {draw: times[name] for draw, times in measured.items()}
        ratios = {draw: other / mine for draw, (mine, other) in counted.items()}
        summary.append(
            [
                name,
                str(len(ratios)),
                ratio(statistics.geometric_mean(ratios.values())),
                ratio(min(ratios.values())),
                ratio(max(ratios.values())),
                str(sum(value < 1 for value in ratios.values())),
            ]
        )
        worst += [
            [name, str(draw), milliseconds(counted[draw][0]), ratio(ratios[draw])]
            for draw in sorted(ratios, key=ratios.__getitem__)[:5]
        ]
    print_table(
        f"{_CALLS} calls drawn from seed {seed}: times faster than PyTorch",
        ["Pass", "calls of 100 µs or more", "geometric mean", "worst", "best", "slower"],
        summary,
    )
    print_table("The worst five", ["Pass", "Call", "ms", "×"], worst)
