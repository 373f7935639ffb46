"""Counting the calls of users' functions on tensors, to tell when a kernel would be cheaper."""

import math
import threading


class Repaid(BaseException):
    """Stops a solve on tensors that has done the work of a compilation."""


class _Meter(threading.local):
    depth = 0  # Of functions that are running for a solver.
    left = math.inf  # Calls.


meter = _Meter()


class SolverCall:
    """A block around one call."""

    def __enter__(self) -> None:
        meter.left -= 1
        if meter.left < 0 and not meter.depth:  # No user's function is stopped midway.
            meter.left = math.inf
            raise Repaid
        meter.depth += 1

    def __exit__(self, *_: object) -> None:
        meter.depth -= 1
