"""PyTorch's `gradcheck` and `gradgradcheck`, by this checker's method."""

import dataclasses
from typing import Any

import torch

from nthgrad._core import inspection
from nthgrad._core.arguments import check_callable
from nthgrad.check import _arguments, _causes, _reproducer
from nthgrad.check._arguments import FORWARD, REVERSE, Chain, chain_name
from nthgrad.check._assertions import require_pass
from nthgrad.check._compare import Difference
from nthgrad.check._derivatives import check_chains
from nthgrad.check._maps import Map, Tensors, coarsest, gradients, summary
from nthgrad.check._randomness import Stream
from nthgrad.check._report import ChainResult, Failure, Report
from nthgrad.check._subject import Function, Subject


def gradcheck(
    func: Function,
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float | None = None,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Check first derivatives, with the arguments of `torch.autograd.gradcheck`.

    Steps and noise are measured, so `eps`, `atol`, `nondet_tol` and `fast_mode` change nothing.
    Undefined gradients are always covered, and autograd itself enforces gradients' dtypes.
    `rtol` is as in `derivatives`. Sparse tensors cannot be differentiated, `masked` or not.

    >>> nthgrad.check.gradcheck(torch.relu, torch.zeros(3, requires_grad=True))
    True
    """
    __tracebackhide__ = True
    wanted = {REVERSE: check_backward_ad, FORWARD: check_forward_ad}
    batched = {REVERSE: check_batched_grad, FORWARD: check_batched_forward_grad}
    if not any(wanted.values()):
        raise ValueError(
            "gradcheck: check_backward_ad or check_forward_ad must be True, got neither."
        )
    for mode in wanted:
        if batched[mode] and not wanted[mode]:
            raise ValueError(f"gradcheck: a batched check of {mode} mode needs that mode checked.")
    chains: list[Chain] = [(mode,) for mode in wanted if wanted[mode]]
    vmapped: list[Chain] = [(mode,) for mode in batched if batched[mode]]
    return _check("gradcheck", func, inputs, chains, vmapped, rtol, raise_exception)


def gradgradcheck(
    func: Function,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float | None = None,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Check first and second derivatives, with the arguments of `torch.autograd.gradgradcheck`.

    Strided cotangents are always covered. The rest is as in `gradcheck`.

    >>> nthgrad.check.gradgradcheck(torch.sin, torch.randn(3, requires_grad=True))
    True
    """
    __tracebackhide__ = True
    wanted = {REVERSE: check_rev_over_rev, FORWARD: check_fwd_over_rev}
    if not any(wanted.values()):
        raise ValueError(
            "gradgradcheck: check_rev_over_rev or check_fwd_over_rev must be True, got neither."
        )
    chains: list[Chain] = [(REVERSE,), *((REVERSE, mode) for mode in wanted if wanted[mode])]
    vmapped: list[Chain] = [(REVERSE, REVERSE)] if check_batched_grad else []
    cotangents = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs
    return _check("gradgradcheck", func, inputs, chains, vmapped, rtol, raise_exception, cotangents)


def _check(
    function: str,
    func: Function,
    inputs: Any,
    chains: list[Chain],
    vmapped: list[Chain],
    rtol: float | None,
    raise_exception: bool,
    cotangents: Tensors | None = None,
) -> bool:
    __tracebackhide__ = True
    check_callable(function, "func", func)
    _arguments.check_tolerance(function, "rtol", rtol)
    arguments = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    report = check_chains(
        Subject(function, func, arguments, 0), chains, set(chains), rtol, cotangents
    )
    if all(chain.status == "skipped" for chain in report.chains) and not report.failures:
        return True  # No output is differentiable, which PyTorch accepts.
    for chain in vmapped:
        if report:
            report = _with_batched(report, Subject(function, func, arguments, 0), chain)
    return bool(require_pass(report) if raise_exception else report)


def _with_batched(report: Report, subject: Subject, chain: Chain) -> Report:
    """Add a check that a batch of cotangents or tangents gives what a loop over them does."""
    stream = Stream(0)
    with subject.as_map() as map:
        for mode in chain[:-1]:
            map = map.derivative(mode, [stream.like(value) for value in map.values])
        try:
            cause, detail = _causes.VALUE, _batched_difference(map, chain[-1], stream)
        except RuntimeError as error:
            cause, detail = _causes.RAISES, summary(error)
    if not detail:
        return report
    name = f"batched {chain_name(chain)}"
    return dataclasses.replace(
        report,
        verdict="fail",
        chains=(*report.chains, ChainResult(len(chain), name, "fail", cause)),
        failures=(Failure(len(chain), name, cause, detail),),
        _reproducer=_reproducer.describe(
            "derivatives", report.name, subject, {"order": len(chain)}
        ),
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
