"""What `nthgrad check` runs on a GPU. Its workers would lack the stand-in, so this does without."""

import pytest
import torch

import nthgrad
from nthgrad.cli import _catalogue, _repairs
from nthgrad.cli._plan import CheckPlan
from tests.gpu.devices import needs_gpu

pytestmark = needs_gpu


def verdicts(name):
    plan = CheckPlan(None, [torch.device("cuda")], [], None, 0)
    case = plan.cases()[name]
    reports = [plan.run(job, case).report for job in plan.jobs({name: case})]
    return {report.verdict: str(report) for report in reports}


@pytest.mark.parametrize("name", [*_repairs.cases(0), *_catalogue._COMPOSED])
def test_a_case_passes(name):
    with nthgrad.backend("portable"):
        assert (found := verdicts(name)).keys() == {"pass"}, found


@pytest.mark.parametrize("name", ["GRU", "cuDNN's attention", "flash attention, with dropout"])
def test_it_fails_without_the_repairs(name, monkeypatch):
    monkeypatch.setattr(nthgrad, "any_order", lambda: lambda function: function)
    assert "fail" in verdicts(_repairs.PREFIX + name)
