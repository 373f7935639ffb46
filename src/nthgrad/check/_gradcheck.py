"""PyTorch's `gradcheck` and `gradgradcheck`, by this checker's method."""

from typing import Any

import torch

from nthgrad._core.arguments import check_callable
from nthgrad.check import _arguments
from nthgrad.check._arguments import FORWARD, REVERSE, Chain
from nthgrad.check._assertions import require_pass
from nthgrad.check._calling.maps import Tensors
from nthgrad.check._calling.subject import Function, Subject
from nthgrad.check._derivatives import check_chains
from nthgrad.check._rules.batched import with_batched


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
    rtol = _arguments.as_tolerance(function, "rtol", rtol)
    arguments = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    report = check_chains(
        Subject(function, func, arguments, 0), chains, set(chains), rtol, cotangents
    )
    if all(chain.status == "skipped" for chain in report.chains) and not report.failures:
        return True  # No output is differentiable, which PyTorch accepts.
    for chain in vmapped:
        if report:
            report = with_batched(report, Subject(function, func, arguments, 0), chain)
    return bool(require_pass(report) if raise_exception else report)
