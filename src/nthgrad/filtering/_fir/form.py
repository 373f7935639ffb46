"""The scalar whose three gradients are resampling, its adjoint and the filter's gradient:

    T = Σ output[o] · filter[t] · input[i]   over   i · up + pad = o · down + t

along each axis, with the filter reversed unless `correlate`. Images are (group, batch, channel,
height, width), and each group has its own filter; only `vmap` makes more than one.
"""

import math
from typing import NamedTuple

import torch

from nthgrad._core.calls import Call
from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand


class Form(NamedTuple):
    correlate: bool
    channels_last: bool
    input_dtype: str
    output_dtype: str


class Tap(NamedTuple):
    """Target pixel `q · phases + phase` takes source pixel `q · stride + shift`, for every q."""

    place: int  # In the filter.
    phase: int
    shift: int


class Axis(NamedTuple):
    source: int
    target: int
    taps: int
    up: int
    down: int
    pad: int

    def adjoint(self) -> "Axis":
        """The same sum from the target's side, where the filter runs the other way."""
        pad = self.taps - 1 - self.pad
        return Axis(self.target, self.source, self.taps, self.down, self.up, pad)

    @property
    def phases(self) -> int:
        return self.up // math.gcd(self.up, self.down)

    @property
    def stride(self) -> int:
        return self.down // math.gcd(self.up, self.down)

    def live_taps(self, correlate: bool) -> list[Tap]:
        """Return the taps that meet a pixel and not an inserted zero, ordered by phase."""
        return [
            Tap(t if correlate else self.taps - 1 - t, phase, (start + t) // self.up)
            for phase in range(self.phases)
            for start in [phase * self.down - self.pad]
            for t in range(-start % self.up, self.taps, self.up)
        ]


class Sizes(NamedTuple):
    groups: int
    batch: int
    channels: int
    rows: Axis
    columns: Axis

    @staticmethod
    def read(form: Form, lengths: tuple[int, ...]) -> "Sizes":
        return Sizes(lengths[0], lengths[1], lengths[2], Axis(*lengths[3:9]), Axis(*lengths[9:]))


def _declare(form: Form) -> Declaration:
    def image(side: str, dtype: str) -> Operand:
        axes = "groups", "batch", "channels", f"rows.{side}", f"columns.{side}"
        memory = (0, 1, 3, 4, 2) if form.channels_last else ()
        return Operand("linear", axes, getattr(torch, dtype), memory)

    real = torch.float64 if form.input_dtype == "float64" else torch.float32
    operands = {
        "input": image("source", form.input_dtype),
        "filter": Operand("linear", ("groups", "rows.taps", "columns.taps"), real),
        "output": image("target", form.output_dtype),
    }
    return Declaration(operands, stacks=("groups",))


resample = Family("resample", Form, Sizes, _declare)


class Resampling(NamedTuple):
    """The sum seen from one of its two images."""

    source: str
    target: str
    rows: Axis
    columns: Axis
    correlate: bool

    @staticmethod
    def of(call: Call[Form, Sizes], target: str = "output") -> "Resampling":
        rows, columns = call.sizes.rows, call.sizes.columns
        if target == "input":
            adjoints = rows.adjoint(), columns.adjoint()
            return Resampling("output", "input", *adjoints, not call.form.correlate)
        return Resampling("input", "output", rows, columns, call.form.correlate)
