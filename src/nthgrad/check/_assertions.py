"""Checks that raise, for test suites, and the replay of what they save."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from nthgrad._core.arguments import check_callable
from nthgrad.check import _arguments, _reproducer
from nthgrad.check._derivatives import derivatives
from nthgrad.check._parity import parity
from nthgrad.check._report import PathLike, Report
from nthgrad.check._subject import Function, Subject


class CheckError(AssertionError, GradcheckError):
    """A check did not pass. Handlers written for PyTorch's `gradcheck` catch it too."""

    report: Report
    reproducer: str | None  # The path of the saved file, after a failure.


def save_temporary_reproducer(report: Report) -> str:
    with tempfile.NamedTemporaryFile(prefix="nthgrad-", suffix=".pt", delete=False) as file:
        path = file.name
    report.save_reproducer(path)
    return path


def require_pass(report: Report) -> Report:
    __tracebackhide__ = True
    if report:
        return report
    path = save_temporary_reproducer(report) if report.verdict == "fail" else None
    error = CheckError(f"{report}\nReproducer: {path}" if path else str(report))
    error.report, error.reproducer = report, path
    raise error


def assert_derivatives(fn: Function, inputs: Any, order: int = 2, **options: Any) -> Report:
    """Run `derivatives`, and raise `CheckError` with the report unless it passes.

    A failure saves a reproducer in the temporary folder, and names it in the message.

    >>> _ = nthgrad.check.assert_derivatives(torch.exp, torch.randn(3), require="all")
    """
    __tracebackhide__ = True
    return require_pass(derivatives(fn, inputs, order, **options))


def assert_parity(
    candidate: Function, reference: Function, inputs: Any, order: int = 1, **options: Any
) -> Report:
    """Run `parity`, and raise as `assert_derivatives` does. A skipped device is not a pass.

    >>> _ = nthgrad.check.assert_parity(torch.square, lambda x: x * x, torch.randn(3))
    """
    __tracebackhide__ = True
    return require_pass(parity(candidate, reference, inputs, order, **options))


def replay(
    path: PathLike, fn: Function, reference: Function | None = None, **options: Any
) -> Report:
    """Run a saved failure again, with its inputs, parameters, options and seed.

    Args:
        path: A reproducer.
        fn: The function, or the candidate. Reproducers hold no code.
        reference: For a failure of `parity`. None means `fn`.
        options: Replace the saved ones. `accumulate` is never saved.
    """
    check_callable("replay", "fn", fn)
    saved = _reproducer.read(path)
    if saved["unsaved"]:
        raise ValueError(
            "replay: the inputs must be tensors, numbers, strings, tuples, lists and dicts, got "
            f"{', '.join(saved['unsaved'])}. Rebuild them from the file's 'tensors' entry."
        )
    for name, tensor in saved["tensors"].items():
        if not _arguments.why_absent(device := torch.device(saved["devices"][name]), None):
            tensor.data = tensor.data.to(device)
    check: Callable[..., Report] = derivatives if saved["kind"] == "derivatives" else parity
    functions = [fn] if check is derivatives else [fn, reference or fn]
    state = Subject("replay", fn, (), 0).state
    swapped = {name: tensor.data for name, tensor in state.items() if name in saved["tensors"]}
    try:
        for name in swapped:
            state[name].data = saved["tensors"][name].data
        return check(*functions, saved["inputs"], **saved["options"] | options)
    finally:
        for name, content in swapped.items():
            state[name].data = content
