"""Deformable attention on the CPU, beside the `grid_sample` composition in `transformers`."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import nthgrad
from benchmarks import measure
from benchmarks.measure import Operator, Passes, print_table, ratio
from tests.memory import peak_bytes

Levels = list[tuple[int, int]]

ENCODER = [(100, 167), (50, 84), (25, 42), (13, 21)]
DECODER = [(80, 80), (40, 40), (20, 20)]
# Levels, batch, queries (None for one on each pixel), and whether to time the second order.
WORKLOADS: dict[str, tuple[Levels, int, int | None, bool]] = {
    "attention, encoder": (ENCODER, 1, None, True),
    "attention, decoder": (DECODER, 2, 300, True),
    "attention, odd encoder": ([(93, 151), (47, 76), (24, 38)], 1, None, False),
}


def make_inputs(levels: Levels, batch: int, queries: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the value, locations and weights, for 8 heads of 32 channels and 4 points a level."""
    torch.manual_seed(0)
    grids = [nthgrad.affine_grid(torch.eye(2, 3)[None], level).view(-1, 2) for level in levels]
    pixels = (torch.cat(grids) + 1) / 2
    centres = torch.rand(batch, queries, 2) if queries else pixels.expand(batch, -1, 2)
    offsets = 2 * torch.randn(*centres.shape[:2], 8, len(levels), 4, 2)
    locations = centres[:, :, None, None, None] + offsets / torch.tensor(levels).flip(1)[:, None]
    weights = torch.randn(locations.shape[:-1]).flatten(3).softmax(3).unflatten(3, (-1, 4))
    return torch.randn(batch, len(pixels), 8, 32), locations, weights


def operators(levels: Levels) -> tuple[Operator, Operator]:
    from transformers.models.mask2former.modeling_mask2former import (
        multi_scale_deformable_attention,
    )

    def bind(function: Operator) -> Operator:
        return lambda value, locations, weights: function(value, levels, locations, weights)

    return bind(nthgrad.ms_deform_attn), bind(multi_scale_deformable_attention)


def _measure(name: str) -> list[str]:
    levels, batch, queries, has_second = WORKLOADS[name]
    inputs, (ours, theirs) = make_inputs(levels, batch, queries), operators(levels)
    passes = Passes(inputs, ours(*inputs))
    peaks = [peak_bytes(partial(passes.step, operator)) for operator in (ours, theirs)]
    given = measure.total_bytes(passes.given("step"))
    row = [name, ratio((given + peaks[1]) / (given + peaks[0]))]
    for run in (passes.forward, passes.step, passes.second)[: 3 if has_second else 2]:
        row += measure.race(run, ours, theirs)
    return row


def _detector() -> list[list[str]]:
    from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    plain = DeformableDetrForObjectDetection(DeformableDetrConfig(backbone_config=backbone))
    patched = copy.deepcopy(plain)
    nthgrad.patch_transformers(patched)
    image = torch.randn(1, 3, 800, 1333)
    labels = [{"class_labels": torch.tensor([0, 1]), "boxes": 0.2 + 0.3 * torch.rand(2, 4)}]

    def inference(model: torch.nn.Module) -> None:
        with torch.no_grad():
            model.eval()(image)

    def training(model: torch.nn.Module) -> None:
        model.train().zero_grad()
        model(image, labels=labels).loss.backward()

    rows = []
    for step in (inference, training):
        jobs = {"patched": partial(step, patched), "plain": partial(step, plain)}
        mine, other = measure.best_times(jobs, rounds=2).values()
        peaks = " / ".join(f"{peak_bytes(job) / 2**30:.1f}" for job in jobs.values())
        rows.append([step.__name__, f"{mine:.1f}", f"{other:.1f}", ratio(other / mine), peaks])
    return rows


def run(selected: Callable[[str], bool]) -> None:
    print_table(
        "Deformable attention: our milliseconds, and times better than the composition",
        ["Workload", "step's memory, ×", "forward", "×", "step", "×", "second", "×"],
        [_measure(name) for name in WORKLOADS if selected(name)],
    )
    if selected("detector"):
        print_table(
            "Deformable DETR with a ResNet-50, one image of 800×1333",
            ["Step", "patched, s", "unpatched, s", "×", "peak GiB, patched / unpatched"],
            _detector(),
        )
