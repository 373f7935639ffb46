"""Check any PyTorch operator's derivatives, and its agreement across devices."""

from nthgrad.check._assertions import CheckError, assert_derivatives, assert_parity, replay
from nthgrad.check._case import Case
from nthgrad.check._derivatives import derivatives
from nthgrad.check._gradcheck import gradcheck, gradgradcheck
from nthgrad.check._json import load
from nthgrad.check._parity import parity
from nthgrad.check._report import Report, SweepReport
from nthgrad.check._sweep import sweep

__all__ = [
    "Case",
    "CheckError",
    "Report",
    "SweepReport",
    "assert_derivatives",
    "assert_parity",
    "derivatives",
    "gradcheck",
    "gradgradcheck",
    "load",
    "parity",
    "replay",
    "sweep",
]
