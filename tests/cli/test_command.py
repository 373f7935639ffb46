import multiprocessing
import subprocess
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import nthgrad
from nthgrad import check, linalg, optimize
from nthgrad.cli import _catalogue, app

CASES = """
import torch
from nthgrad.check import Case

good = Case(torch.square, torch.randn(4), reference=lambda x: x * x)
bad = Case(lambda x: x * x.detach(), torch.randn(4))
broken = Case(lambda x: x.missing, torch.randn(4))

def several():
    for size in (1, 2):
        x = torch.randn(size)
        yield Case(torch.sin, x, name=f"sine {size}", require="forward over reverse")

def without_forward():
    return Case(lambda x: torch.cdist(x, x + 1), torch.randn(2, 2), order=1, require=iter(["all"]))
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # As an editor on Windows saves it.
    (tmp_path / "my_cases.py").write_text(CASES, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "raising.py").write_text("1 / 0")
    (tmp_path / "empty.py").write_text("")


@pytest.fixture(autouse=True)
def _workers_start_with_pytorch_loaded(monkeypatch):
    """Importing it takes longer than the checks. `python -m nthgrad` starts workers afresh."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        lazy = ["torch._dynamo", "torch._decomp.decompositions_for_jvp"]
        context.set_forkserver_preload(["nthgrad.cli", *lazy])
        monkeypatch.setattr(multiprocessing, "get_context", lambda _=None: context)


def run(line):
    return CliRunner().invoke(app, line.split())


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("my_cases.py:good", 0, "2 pass"),
        ("my_cases:good --dtype float32 --dtype float16", 0, "4 pass"),
        ("my_cases.py:several --order 1", 0, "sine 2"),
        ("my_cases.py:good --device cuda:99", 0, "no cuda:99 device"),
        ("my_cases.py:bad", 1, "constant factor"),
        ("my_cases.py", 1, "AttributeError"),
        ("my_cases.py:absent", 2, "has no 'absent'"),
        ("absent.py", 2, "expected a Python file"),
        ("absent_module", 2, "ModuleNotFoundError"),
        ("raising.py", 2, "ZeroDivisionError"),
        ("empty.py", 2, "Case objects"),
        ("--order 0", 2, "--order"),
        ("--dtype int8", 2, "--dtype"),
        ("--device gpu", 2, "--device"),
        ("--json absent/report.json", 2, "writable folder"),
        ("--only nothing", 2, "--only"),
        ("--jobs 0", 2, "--jobs"),
        ("my_cases.py:without_forward", 1, "required but unsupported"),
        ("my_cases.py:good --kernel --dtype bfloat16", 0, "1 pass"),
        ("my_cases.py:bad --kernel", 2, "needs a reference"),
        ("--kernel", 2, "FILE_OR_MODULE"),
        (f"my_cases.py:good --json {'x' * 300}", 2, "cannot write"),
    ],
)
def test_exit_status(line, status, words):
    result = run(f"check {line}")
    assert result.exit_code == status, result.output
    assert words in " ".join(result.output.replace("│", " ").split())


def verdicts(tmp_path, source, options=""):
    """Run a file of cases, and return the exit status and the reports by case and check."""
    header = "import os, signal, sys, torch\nfrom nthgrad.check import Case\nx = torch.randn(3)\n"
    (tmp_path / "more.py").write_text(header + textwrap.dedent(source))
    status = run(f"check more.py --order 1 --json out.json {options}").exit_code
    rows = check.load("out.json").rows
    return status, {(row.options["case"], row.options["check"]): row.report for row in rows}


def test_every_case_runs_however_it_is_nested_or_named(tmp_path):
    source = """
        good, bad = (lambda: Case(torch.sin, x)), (lambda: Case(lambda x: x * x.detach(), x))
        first, second, third = {"k": good()}, {"k": bad()}, {"k": good()}
        mixed = {"ok": good(), "group": [bad(), ({"deep": bad()},)]}
        twins = [Case(torch.sin, x, name="twin"), Case(torch.detach, x, name="twin")]
        class Suite:
            held = bad()
    """
    status, reports = verdicts(tmp_path, source)
    assert status == 1
    assert "".join(report.verdict[0] for report in reports.values()) == "pfppffpff"


def test_an_operator_that_ends_its_process_fails_and_the_others_run(tmp_path):
    source = """
        bad = Case(lambda x: x * x.detach(), x)
        exits = Case(lambda x: sys.exit(0), x)
        vanishes = Case(lambda x: os._exit(0), x)
        is_killed = Case(lambda x: os.kill(os.getpid(), signal.SIGTERM), x)
        good = Case(torch.sin, x)
    """
    status, reports = verdicts(tmp_path, source)
    assert status == 1
    assert [report.verdict for report in reports.values()] == ["fail"] * 4 + ["pass"]
    assert "status 0" in reports["vanishes", "derivatives"].failures[0].detail


@pytest.mark.parametrize("line", ["import sys; sys.exit(0)", "import os; os._exit(0)"])
def test_a_file_that_exits_as_it_loads_is_no_pass(tmp_path, line):
    (tmp_path / "exiting.py").write_text(line)
    assert run("check exiting.py").exit_code == 2


def test_a_float32_only_operator_needs_no_reference(tmp_path):
    source = """
        def single(x):
            assert x.dtype == torch.float32
            return x.sin()
        case = Case(single, x)
    """
    status, reports = verdicts(tmp_path, source, "--dtype float32")
    assert (status, [report.verdict for report in reports.values()]) == (0, ["pass", "skipped"])


def test_a_case_asks_for_the_kernel_check(tmp_path):
    source = """
        def wrong_above_8(x):
            return x.sin() * (1 + (torch.arange(len(x)) >= 8))
        sized = Case(wrong_above_8, lambda n=4: torch.randn(n), reference=torch.sin, kernel=True)
    """
    status, reports = verdicts(tmp_path, source)
    assert (status, reports["sized", "kernel"].sizes) == (1, (("n", 9),))


def test_reports_and_reproducers_are_saved(tmp_path):
    result = run("check my_cases.py --seed 7 --order 1 --json out.json --html out.html")
    report = check.load("out.json")
    assert [row.report.verdict for row in report.rows] == ["pass", "pass", "fail", "fail"]
    assert {(row.report.seed, row.report.order) for row in report.rows} == {(7, 1)}
    assert "constant factor" in (tmp_path / "out.html").read_text("utf-8")
    (reproducer,) = tmp_path.glob("nthgrad-*.pt")
    assert str(reproducer) in result.output
    assert check.replay(reproducer, lambda x: x * x)


def test_workers_give_the_same_report_and_reproducers():
    run("check my_cases.py --order 1 --json here.json")
    result = run("check my_cases.py --order 1 --json workers.json --jobs 2")
    assert result.exit_code == 1
    assert check.load("workers.json") == check.load("here.json")
    reproducer = result.output.split("Reproducer for bad: ")[1].splitlines()[0]
    assert check.replay(reproducer, lambda x: x * x.detach()).verdict == "fail"


def test_part_of_the_catalogue_runs():
    assert run("check --only affine_grid --json out.json").exit_code == 0
    options = [row.options for row in check.load("out.json").rows]
    assert {
        "case": "affine_grid",
        "check": "parity",
        "device": "cpu",
        "dtype": "float32",
    } in options
    assert "It needs float32" in run("check --only rootfinder --dtype float16").output


def test_every_operator_is_in_the_catalogue():
    not_operators = {"backend", "patch", "patch_transformers", "any_order"}
    not_operators |= {"jac", "hess", "sample", "with_reference", "taylor", "partials", "laplacian"}
    shorthands = {"filter2d", "upsample2d", "downsample2d", "lsymeig", "usymeig"}
    public = {
        name
        for module in (
            nthgrad,
            linalg,
            optimize,
            nthgrad.integrate,
            nthgrad.special,
            nthgrad.copula,
        )
        for name in module.__all__
        if isinstance(getattr(module, name), types.FunctionType)
    }
    assert public - not_operators - shorthands <= set(_catalogue.cases(0))


@pytest.mark.slow
def test_the_whole_catalogue_passes():
    result = run("check")
    assert result.exit_code == 0, result.output


def test_a_kernel_with_no_backward():
    Path("forward_only.py").write_text(
        "import torch\nfrom nthgrad.check import Case\n"
        "def case(order):\n"
        "    fcn, x = lambda x: x.detach().sin(), torch.randn(9)\n"
        "    return Case(fcn, x, reference=torch.sin, kernel=True, order=order)\n"
        "values, gradients = case(0), case(1)\n"
    )
    assert run("check forward_only.py:values").exit_code == 0
    assert run("check forward_only.py:gradients").exit_code == 1
    with pytest.raises(ValueError, match="order"):
        nthgrad.check.Case(torch.sin, torch.randn(9), order=0)


def test_version():
    assert run("--version").output == f"nthgrad {nthgrad.__version__}\n"


def test_info():
    output = run("info").output
    assert all(word in output for word in (nthgrad.__version__, torch.__version__, "portable"))


@pytest.mark.slow
def test_the_module_runs_a_check():
    command = [sys.executable, "-m", "nthgrad", "check", "my_cases.py:good", "--kernel"]
    assert "1 pass" in subprocess.check_output(command, encoding="utf-8")
