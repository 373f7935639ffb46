"""Checks that raise, for test suites."""

import tempfile
from typing import Any

from torch.autograd.gradcheck import GradcheckError

from nthgrad.check._calling.subject import Function
from nthgrad.check._derivatives import derivatives
from nthgrad.check._kernel import kernel
from nthgrad.check._parity import parity
from nthgrad.check._reports.report import Report


class CheckError(AssertionError, GradcheckError):
    """A check did not pass. Handlers written for PyTorch's `gradcheck` catch it too.

    Attributes:
        report: What the check found.
        reproducer: The path of the file for `replay`, if the verdict is "fail".
    """

    report: Report
    reproducer: str | None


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


def assert_derivatives(fcn: Function, inputs: Any, order: int = 2, **options: Any) -> Report:
    """Run `derivatives`, and raise `CheckError` with the report unless it passes.

    A failure saves a reproducer in the temporary folder, and names it in the message.

    >>> _ = nthgrad.check.assert_derivatives(torch.exp, torch.randn(3), require="all")
    """
    __tracebackhide__ = True
    return require_pass(derivatives(fcn, inputs, order, **options))


def assert_kernel(candidate: Function, reference: Function, inputs: Any, **options: Any) -> Report:
    """Run `kernel`, and raise as `assert_derivatives` does.

    >>> _ = nthgrad.check.assert_kernel(torch.square, lambda x: x * x, torch.randn(9).half())
    """
    __tracebackhide__ = True
    return require_pass(kernel(candidate, reference, inputs, **options))


def assert_parity(
    candidate: Function, reference: Function, inputs: Any, order: int = 1, **options: Any
) -> Report:
    """Run `parity`, and raise as `assert_derivatives` does. A skipped device is not a pass.

    >>> _ = nthgrad.check.assert_parity(torch.square, lambda x: x * x, torch.randn(3))
    """
    __tracebackhide__ = True
    return require_pass(parity(candidate, reference, inputs, order, **options))
