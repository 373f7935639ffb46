import ast
import graphlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from nthgrad import check
from nthgrad.check._reports import progress
from tests.check.corpus.entry import custom, exactly, normal
from tests.test_layers import imports

SAVED = Path(__file__).parent / "saved"
DOUBLED = custom(torch.sin, lambda g, x: 2 * g * x.cos())


@pytest.fixture(autouse=True)
def _reproducers_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def reports():
    return {
        "derivatives": check.derivatives(DOUBLED, normal(3, 4)),
        "parity": check.parity(lambda x: x / 0, torch.sin, normal(3, 4)),
        "kernel": check.kernel(
            DOUBLED, torch.sin, lambda rows=3: normal(rows, 4), dtype=torch.half
        ),
        "sweep": check.sweep(lambda n: check.parity(DOUBLED, torch.sin, normal(n)), n=[1, 2]),
    }


def test_json_is_strict_and_round_trips(tmp_path):
    for kind, report in reports().items():
        report.save_json(tmp_path / "report.json")
        saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
        assert (saved["version"], saved["kind"], saved["verdict"]) == (1, kind, "fail")
        assert check.load(tmp_path / "report.json") == report


def test_version_1_files_still_open():
    first, second = (row.report for row in check.load(SAVED / "report-1.json").rows)
    assert first.failures[0].cause == "constant factor"
    assert second.comparisons[1].worst[0].actual == 2 * second.comparisons[1].worst[0].expected
    assert check.replay(SAVED / "reproducer-1.pt", DOUBLED).verdict == "fail"
    assert check.replay(SAVED / "reproducer-1.pt", torch.sin).verdict == "pass"


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": "nthgrad.check.report", "version": 2}', '{"a": 1}']
)
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match="path must hold a saved report"):
        check.load(tmp_path / "file")
    with pytest.raises(ValueError, match="path must hold a reproducer"):
        check.replay(tmp_path / "file", torch.sin)


def _changed(value, change):
    """Yield copies of nested data, each with one part replaced by what `change` gives for it."""
    yield from change(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: other} for other in _changed(item, change))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in _changed(value[0], change))


@pytest.mark.parametrize("kind", ["derivatives", "kernel", "sweep"])
def test_a_report_with_any_part_of_the_wrong_type_is_refused(tmp_path, kind):
    reports()[kind].save_json(path := tmp_path / "report.json")
    for broken in _changed(json.loads(path.read_text()), lambda _: [[[[[[]]]]]]):
        path.write_text(json.dumps(broken))
        with pytest.raises(ValueError, match="path must hold a saved report"):
            check.load(path)


@pytest.mark.parametrize(
    "change",
    [{"kind": "other"}, {"options": {"order": -1}}, {"options": {"new": 1}}, {"tensors": 3}],
)
def test_a_malformed_reproducer_is_refused(tmp_path, change):
    torch.save(torch.load(SAVED / "reproducer-1.pt") | change, tmp_path / "file")
    with pytest.raises(ValueError, match="path must hold a reproducer"):
        check.replay(tmp_path / "file", torch.sin)


def test_text_fits_100_columns():
    for report in reports().values():
        assert max(map(len, str(report).splitlines())) <= 100


def test_the_page_gives_the_settings_after_its_heat_maps():
    page = reports()["kernel"].to_html()
    places = [page.index(w) for w in ("<svg", "axis 1", "float16 [1, 4]", torch.__version__)]
    assert places == sorted(places)


def test_a_long_check_shows_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.0)
    check.derivatives(torch.sin, normal(3), order=1)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    check.derivatives(torch.sin, normal(3), order=1)
    assert "Checking: 1 calls" in capsys.readouterr().err


def test_the_page_has_heat_maps_and_needs_no_other_file():
    for report in reports().values():
        page = report.to_html()
        assert "× the tolerance</title>" in page
        assert not any(word in page for word in ("src=", "href=", "<script"))


def test_names_stay_text():
    name = "<script>[/bold]\x1b[2J"
    report = check.sweep(
        lambda key: check.derivatives(lambda x: {key: DOUBLED(x)}, normal(2)), key=[name]
    )
    assert "<script>" not in report.to_html()
    assert "<script>[/bold]\\x1b[2J" in str(report)
    assert "\x1b" not in str(report)


def test_an_assertion_gives_the_report_and_a_reproducer():
    inputs = {"pair": [normal(3), 2.0], "index": torch.tensor([2, 0])}

    def fn(pair, index):
        return DOUBLED(pair[0])[index] * pair[1]

    with pytest.raises(AssertionError, match="constant factor") as caught:
        check.assert_derivatives(fn, inputs, seed=5)
    error = caught.value
    assert str(error).startswith(str(error.report))
    assert error.reproducer in str(error)
    saved = torch.load(error.reproducer, weights_only=True)
    assert torch.equal(saved["inputs"]["pair"][0], inputs["pair"][0])
    assert check.replay(error.reproducer, fn) == error.report


def test_a_replay_uses_the_saved_parameters(tmp_path):
    def model():
        layer = torch.nn.Linear(2, 2).double()
        layer.register_forward_hook(lambda module, inputs, output: DOUBLED(output))
        return layer

    report = check.derivatives(model(), normal(2))
    report.save_reproducer(tmp_path / "failure.pt")
    assert check.replay(tmp_path / "failure.pt", model()) == report


def test_numpys_numbers_leave_a_reproducer_loadable(tmp_path):
    report = check.derivatives(
        DOUBLED, normal(2), np.int64(1), rtol=np.float32(0.01), seed=np.int8(3)
    )
    report.save_reproducer(tmp_path / "failure.pt")
    assert check.replay(tmp_path / "failure.pt", DOUBLED) == report


def test_a_replay_repeats_a_batched_check():
    unbatchable = custom(torch.sum, lambda g, x: torch.full_like(x, g.item()))
    with pytest.raises(check.CheckError) as caught:
        check.gradcheck(unbatchable, normal(2), check_batched_grad=True)
    assert check.replay(caught.value.reproducer, unbatchable).failures[0].chain == "batched reverse"
    assert check.replay(caught.value.reproducer, torch.sum)


def test_assert_parity():
    assert check.assert_parity(torch.square, lambda x: x * x, normal(3))
    with pytest.raises(check.CheckError, match="no cuda:99"):
        check.assert_parity(torch.sin, torch.sin, normal(3), device="cuda:99")
    with pytest.raises(check.CheckError) as caught:
        check.assert_parity(DOUBLED, torch.sin, normal(3), dtype=torch.float32)
    assert check.replay(caught.value.reproducer, DOUBLED, torch.sin) == caught.value.report


def test_a_sweep_covers_the_product_and_keeps_the_random_state():
    def run(fn, size):
        return check.derivatives(fn, normal(size), order=1)

    state = torch.get_rng_state()
    table = check.sweep(run, fn=[torch.sin, DOUBLED], size=range(1, 4))
    assert [row.report.verdict for row in table.rows] == ["pass"] * 3 + ["fail"] * 3
    assert (table.verdict, table.rows[1].options) == ("fail", {"fn": "sin", "size": "2"})
    assert torch.equal(state, torch.get_rng_state())
    assert check.sweep(run, fn=[DOUBLED], size=[3]).rows[0] == table.rows[-1]


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"a": "text"}, "a must be a list"),
        ({"a": []}, "a must have at least one"),
        ({"a": range(1000), "b": range(1000)}, "at most 100000"),
        ({"a": [1]}, "must return a Report"),
    ],
)
def test_bad_sweeps_are_refused(axes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        check.sweep(lambda **options: None, **axes)


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck"])
def test_pytorchs_arguments_are_all_taken(name):
    ours, theirs = (inspect.signature(getattr(m, name)) for m in (check, torch.autograd))
    assert [(p.name, p.kind) for p in ours.parameters.values()] == [
        (p.name, p.kind) for p in theirs.parameters.values()
    ]
    run, x = getattr(check, name), normal(3).requires_grad_()
    assert run(torch.sin, x, eps=1e-4, atol=1e-3, fast_mode=True, check_batched_grad=True) is True
    assert run(DOUBLED, [x], raise_exception=False) is False
    with pytest.raises(torch.autograd.gradcheck.__globals__["GradcheckError"]):
        run(DOUBLED, (x,))


def test_gradcheck_checks_the_modes_asked_for():
    x = exactly(0.5, 1).requires_grad_()
    reverse_only = custom(torch.sin, lambda g, x: g * x.detach().cos())
    assert check.gradcheck(reverse_only, x)
    assert not check.gradcheck(reverse_only, x, check_forward_ad=True, raise_exception=False)
    assert check.gradcheck(torch.sin, x, check_forward_ad=True, check_batched_forward_grad=True)
    assert not check.gradgradcheck(reverse_only, x, raise_exception=False)
    assert check.gradgradcheck(torch.sin, x, normal(2), check_fwd_over_rev=True)
    unbatchable = custom(torch.sum, lambda g, x: torch.full_like(x, g.item()))
    assert check.gradcheck(unbatchable, x)
    assert not check.gradcheck(unbatchable, x, check_batched_grad=True, raise_exception=False)
    assert check.gradcheck(lambda x: (x.sin(), x.detach()), x)
    with pytest.raises(ValueError, match="grad_outputs must have the shapes"):
        check.gradgradcheck(torch.sin, x, normal(3))


def test_importing_is_light():
    program = """
import sys, nthgrad.check
print(*{"rich", "typer", "jinja2", "torch._dynamo"} & {*sys.modules})
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""


def test_the_checkers_modules_import_in_no_cycle():
    package = Path(check.__file__).parent
    trees = {
        ".".join(path.relative_to(package.parents[1]).with_suffix("").parts): path.read_text(
            "utf-8"
        )
        for path in package.rglob("*.py")
    }
    needs = {
        module: {
            next((each for each in (name, name.rpartition(".")[0]) if each in trees), name)
            for _, name, _ in imports(ast.parse(source), ())
        }
        for module, source in trees.items()
    }
    assert "nthgrad.check._reports.text" in needs["nthgrad.check._reports.report"]
    graphlib.TopologicalSorter(needs).prepare()
