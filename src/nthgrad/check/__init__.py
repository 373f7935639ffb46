"""Check any PyTorch operator's derivatives, and its agreement across devices."""

from nthgrad.check._assertions import CheckError, assert_derivatives, assert_kernel, assert_parity
from nthgrad.check._case import Case
from nthgrad.check._derivatives import derivatives
from nthgrad.check._gradcheck import gradcheck, gradgradcheck
from nthgrad.check._kernel import kernel
from nthgrad.check._parity import parity
from nthgrad.check._replay import replay
from nthgrad.check._reports.records import (
    ChainResult,
    Comparison,
    Culprit,
    Element,
    Failure,
    HeatMap,
)
from nthgrad.check._reports.report import Report, SweepReport, SweepRow, load
from nthgrad.check._sweep import sweep

__all__ = [
    "Case",
    "ChainResult",
    "CheckError",
    "Comparison",
    "Culprit",
    "Element",
    "Failure",
    "HeatMap",
    "Report",
    "SweepReport",
    "SweepRow",
    "assert_derivatives",
    "assert_kernel",
    "assert_parity",
    "derivatives",
    "gradcheck",
    "gradgradcheck",
    "kernel",
    "load",
    "parity",
    "replay",
    "sweep",
]
