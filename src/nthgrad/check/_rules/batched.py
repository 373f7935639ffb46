"""Derivatives under PyTorch's older vmap, which `gradcheck` can be asked to cover."""

import dataclasses

import torch

from nthgrad._core.private import inspection
from nthgrad.check._arguments import REVERSE, Chain, chain_name
from nthgrad.check._calling.maps import Map, coarsest, gradients, summary
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Subject
from nthgrad.check._comparing.compare import Difference
from nthgrad.check._reports import causes, reproducer
from nthgrad.check._reports.records import ChainResult, Failure
from nthgrad.check._reports.report import Report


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
    looped = [apply(map.point, {i: seed[n] for i, seed in enumerate(seeds)}) for n in range(2)]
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
    eps = coarsest([*map.point, *map.values]).eps
    slots = map.derivative_slots(mode)[1]
    for slot, actual, *parts in zip(slots, batched, *looped, strict=True):
        expected = torch.stack(parts)
        atol = eps**0.5 * max(float(expected.abs().nan_to_num(0.0, 0.0).max()), 1.0)
        if Difference(slot.name, actual.expand_as(expected), expected, eps, 0.0, atol).mismatched:
            return f"{slot.name} differs between a batch and a loop."
    return None
