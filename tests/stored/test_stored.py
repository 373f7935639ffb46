"""Files that earlier releases wrote still open, and give the same numbers."""

import pkgutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from nthgrad import check
from tests.stored import cases

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/calls.pt"))
in_each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)


def each_file(pattern):
    paths = [path for folder in FOLDERS for path in sorted(folder.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def unpickle(path):
    return torch.load(path, weights_only=False)


@in_each_folder
def test_a_pickle_of_any_public_function_or_class(folder):
    saved = unpickle(folder / "callables.pt")
    assert len(saved) > 100
    assert saved == {name: pkgutil.resolve_name(name) for name in saved}


@in_each_folder
def test_modules_and_their_state_dicts(folder):
    pickled = unpickle(folder / "modules.pt")
    for name, (state, arguments, expected) in torch.load(folder / "state_dicts.pt").items():
        fresh = cases.MODULES[name][0]()
        fresh.load_state_dict(state)
        for module in (fresh, pickled[name]):
            assert_close({name: module(*arguments)}, {name: expected})


@in_each_folder
def test_objects_that_hold_tensors(folder):
    for name, (saved, expected) in unpickle(folder / "objects.pt").items():
        assert_close({name: cases.OBJECTS[name][1](saved)}, {name: expected})


@each_file("*.pt2")
def test_exported_programs_run_and_train(path):
    folder, name, program = path.parent, path.stem, torch.export.load(path)
    arguments, expected = torch.load(folder / "calls.pt")[name]
    assert f"nthgrad.{name}.default" in {str(node.target) for node in program.graph.nodes}
    leaves = [argument.requires_grad_() for argument in arguments]
    assert_close(got := program.module()(*leaves), expected)

    def gradients(outputs):
        return torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)

    function, _ = cases.KERNELS["bands" if name == "band" else name]  # As 0.1.0 called it.
    assert_close(gradients(got), gradients(cases.Program(function)(*leaves)))


@in_each_folder
def test_reports_and_reproducers(folder):
    report = check.load(folder / "report.json")
    assert report == unpickle(folder / "report.pt")
    assert report.failures[0].cause == "constant factor"
    again = check.replay(folder / "reproducer.pt", cases.Doubled.apply).failures[0]
    assert again.actual == pytest.approx(report.failures[0].actual)
    assert check.replay(folder / "reproducer.pt", torch.sin).verdict == "pass"


@each_file("kernel-report.json")
def test_a_kernels_report_and_reproducer(path):
    report, reproducer = check.load(path), path.with_name("kernel-reproducer.pt")
    assert report == unpickle(path.with_suffix(".pt"))
    assert (report.kind, report.verdict, report.sizes) == ("kernel", "fail", (("n", 1),))
    again = check.replay(reproducer, cases.short_sum, cases.whole_sum).failures[0]
    assert again.expected == pytest.approx(report.failures[0].expected)
    assert check.replay(reproducer, cases.whole_sum, cases.whole_sum).verdict == "pass"
