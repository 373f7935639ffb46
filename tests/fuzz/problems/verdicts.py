"""Judging a solver on a problem whose answer is known: it is right, it refuses, or it is wrong."""

import contextlib

import torch

from nthgrad.linalg import ConvergenceError, SingularError
from tests.derivatives import as_tuple, nested


class Refused(Exception):
    """The solver raised on a problem that has an answer. A run counts these."""


@contextlib.contextmanager
def well_posed():
    """Count a solver's own errors as refusals. Any other exception is a failure."""
    try:
        yield
    except (ConvergenceError, SingularError) as error:
        raise Refused(str(error)) from error


def assert_right(solver, answer, arguments, modes, tolerance):
    """Compare the values, and then the derivatives along a chain of modes.

    Both functions take and return numbers of about 1, so that one tolerance serves every element:
    they put on and take off the problem's units themselves. `answer` runs in double precision.
    """
    wide = [a.to(torch.promote_types(a.dtype, torch.float64)) for a in arguments]

    def widened(*given):
        results = solver(*(new.to(old.dtype) for new, old in zip(given, arguments, strict=True)))
        return tuple(r.to(torch.promote_types(r.dtype, torch.float64)) for r in as_tuple(results))

    for chain in dict.fromkeys(["", modes]):
        with well_posed():
            found = nested(widened, wide, chain)
        for got, expected in zip(found, nested(answer, wide, chain), strict=True):
            slack = tolerance * max(1, expected.abs().max().item())
            torch.testing.assert_close(
                got, expected, rtol=0, atol=slack, msg=lambda text, c=chain: f"modes {c!r}: {text}"
            )
