"""Derivatives under PyTorch's older vmap, which `gradcheck` can be asked to cover."""

import dataclasses

import torch
from torch import Tensor

from nthgrad._core.private import inspection
from nthgrad.check._arguments import REVERSE, Chain, chain_name
from nthgrad.check._calling.maps import Map, Tensors, gradients, summary
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Subject
from nthgrad.check._reports import causes, reproducer
from nthgrad.check._reports.records import ChainResult, Failure
from nthgrad.check._reports.report import Report
from nthgrad.check._rules.yardstick import Yardstick


def with_batched(report: Report, subject: Subject, chain: Chain) -> Report:
    """Add a check that a batch of cotangents or tangents gives what a loop over them does."""
    stream = Stream(0)
    with subject.as_map() as map:
        for mode in chain[:-1]:
            map = map.derivative(mode, [stream.like(value) for value in map.values])
        try:
            cause, detail = causes.VALUE, _batched_difference(map, chain[-1], stream)
        except RuntimeError as error:
            cause, detail = causes.RAISES, summary(error)
    if not detail:
        return report
    name = f"batched {chain_name(chain)}"
    options = {"order": len(chain), "modes": sorted(set(chain))}
    saved = reproducer.describe("derivatives", report.name, subject, options)
    return dataclasses.replace(
        report,
        verdict="fail",
        chains=(*report.chains, ChainResult(len(chain), name, "fail", cause)),
        failures=(Failure(len(chain), name, cause, detail),),
        _reproducer=saved | {"batched": chain},
    )


def _batched_difference(map: Map, mode: str, stream: Stream) -> str | None:
    sources, apply = (map.values, map.pull) if mode == REVERSE else (map.point, map.push)
    seeds = [torch.stack([stream.like(source) for _ in range(2)]) for source in sources]

    def loop(point: Tensors) -> list[Tensor]:
        each = [apply(point, {i: seed[n] for i, seed in enumerate(seeds)}) for n in range(2)]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    yardstick = Yardstick(map, loop, map.derivative_slots(mode)[1], stream)
    if mode == REVERSE:
        leaves = map.leaves(map.point)
        outputs = map.call(leaves, False)
        batched = gradients(outputs, leaves, dict(enumerate(seeds)), is_grads_batched=True)
    else:
        primals = map.leaves(map.point)
        push = inspection.legacy_vmap(
            lambda *each: (*map.tangents(primals, dict(enumerate(each)), False),)
        )
        batched = list(push(*seeds))
    results = [a.expand_as(b) for a, b in zip(batched, yardstick.results, strict=True)]
    finding = yardstick.compare(results, "", "")
    return f"{finding.output} differs between a batch and a loop." if finding else None
