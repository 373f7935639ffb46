"""Files that earlier releases wrote still open, and give the same numbers."""

import pkgutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from nthgrad import check
from tests.stored import cases

pytestmark = pytest.mark.parametrize(
    "folder",
    [path.parent for path in Path(__file__).parent.glob("*/calls.pt")],
    ids=lambda p: p.name,
)


def unpickle(path):
    return torch.load(path, weights_only=False)


def test_a_pickle_of_any_public_function_or_class(folder):
    saved = unpickle(folder / "callables.pt")
    assert len(saved) > 100
    assert saved == {name: pkgutil.resolve_name(name) for name in saved}


@pytest.mark.parametrize("name", cases.MODULES)
def test_modules_and_their_state_dicts(folder, name):
    state, arguments, expected = torch.load(folder / "state_dicts.pt")[name]
    fresh = cases.MODULES[name][0]()
    fresh.load_state_dict(state)
    for module in (fresh, unpickle(folder / "modules.pt")[name]):
        assert_close(module(*arguments), expected)


@pytest.mark.parametrize("name", cases.OBJECTS)
def test_objects_that_hold_tensors(folder, name):
    saved, expected = unpickle(folder / "objects.pt")[name]
    assert_close(cases.OBJECTS[name][1](saved), expected)


@pytest.mark.parametrize("name", cases.KERNELS)
def test_exported_programs_run_and_train(folder, name):
    program = torch.export.load(folder / f"{name}.pt2")
    arguments, expected = torch.load(folder / "calls.pt")[name]
    assert f"nthgrad.{name}.default" in {str(node.target) for node in program.graph.nodes}
    leaves = [argument.requires_grad_() for argument in arguments]
    assert_close(got := program.module()(*leaves), expected)

    def gradients(outputs):
        return torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)

    assert_close(gradients(got), gradients(cases.Program(cases.KERNELS[name][0])(*leaves)))


def test_reports_and_reproducers(folder):
    report = check.load(folder / "report.json")
    assert report == unpickle(folder / "report.pt")
    assert report.failures[0].cause == "constant factor"
    again = check.replay(folder / "reproducer.pt", cases.Doubled.apply).failures[0]
    assert again.actual == pytest.approx(report.failures[0].actual)
    assert check.replay(folder / "reproducer.pt", torch.sin).verdict == "pass"
