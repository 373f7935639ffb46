"""The catalogue is complete, and what it does not vouch for is refused."""

import re
import subprocess
import sys

import pytest
import torch
from torch import special

import nthgrad
from nthgrad._catalogue import entries, table
from nthgrad._core.private import dispatcher
from tests.catalogue.lines import ROUTES, derivative


def test_every_operator_with_a_derivative_has_an_entry():
    names = dispatcher.differentiable_operators()
    assert len(names) > 600
    assert [name for name in names if not entries.find(name)] == []


def test_every_treatment_meets_an_operator():
    in_some_versions = "torch_nn::.*|linalg_polar|linalg_matrix_sqrth|cholesky"
    names = [name for name in table.treatments() if not re.fullmatch(in_some_versions, name)]
    assert [name for name in names if not dispatcher.overloads(name)] == []


def test_statuses():
    found = [*map(table.status, ["sin", "pow_.Tensor", "_foreach_norm", "geqrf", "invented"])]
    assert found == ["sound", "repaired", "repaired", "refused", "refused"]


@pytest.mark.parametrize("route", [r for r in ROUTES if len(r[1]) < 3], ids="-".join)
def test_a_refusal_names_the_operator(route):
    with pytest.raises(RuntimeError, match="special_airy_ai"):
        derivative(lambda t: special.airy_ai(t) + t * t, *route)


def test_a_missing_slope_is_refused():
    a = torch.tensor(2.0, requires_grad=True)
    with nthgrad.any_order(), pytest.raises(RuntimeError, match=r"igamma.* in argument 0"):
        torch.igamma(a, a).backward()


_WITHOUT_SINH = """
import math, pytest, torch
from nthgrad._catalogue import entries
from tests.catalogue.lines import ROUTES, derivative

del entries._ENTRIES["sinh"]
for function in lambda t: (t + 1).sinh() + t * t, lambda t: (t + 1).sinh_() + t * t:
    for way, chain in ROUTES:
        if chain == "r":
            assert derivative(function, way, chain) == pytest.approx(math.cosh(1))
        else:
            with pytest.raises(RuntimeError, match="derivative of aten.sinh"):
                derivative(function, way, chain)
"""


def test_an_unknown_operator_has_only_its_plain_gradient():
    subprocess.run([sys.executable, "-c", _WITHOUT_SINH], check=True)
