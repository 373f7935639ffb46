"""The manual's programs run, and print what it shows. Run this module to rewrite what it shows."""

import contextlib
import inspect
import io
import re
import shutil
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import pytest

from tests.test_layers import LAYERS
from tests.test_public_surface import public_objects

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A program, and perhaps its output.
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def printed_by(program, page, names):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(program, page, "exec"), names)
    return output.getvalue()


def fresh_names():
    sys.modules.pop("MultiScaleDeformableAttention", None)  # Another page may have installed it.
    return {"__name__": "__main__"}


def assert_reads_the_same(printed, shown):
    """Another processor may round the last digit the other way."""
    printed, shown = (NUMBER.split(" ".join(text.split())) for text in (printed, shown))
    assert printed[::2] == shown[::2]
    for got, expected in zip(printed[1::2], shown[1::2], strict=True):
        last_digit = 10 ** Decimal(expected).as_tuple().exponent if "." in expected else 0
        assert float(got) == pytest.approx(float(expected), rel=0, abs=1.5 * last_digit)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=name_of
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = fresh_names()
    for example in EXAMPLE.finditer(page.read_text("utf-8")):
        printed = printed_by(example[1], page, names)
        if example[2] is not None:
            assert_reads_the_same(printed, example[2])


@pytest.mark.parametrize("printed", ["slope 0.53 in 2", "slope 0.50 in 3", "value 0.50 in 2", ""])
def test_another_output_is_noticed(printed):
    with pytest.raises(AssertionError):
        assert_reads_the_same(printed, "slope 0.50 in 2")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project = tmp_path_factory.mktemp("manual")
    for name in ("docs", "src"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "zensical.toml", project)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    result = subprocess.run(command, cwd=project, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    folder = project / "build" / "site"
    return {
        path.relative_to(folder).as_posix(): path.read_text("utf-8")
        for path in folder.rglob("*.html")
    }


def test_the_manual_builds_strictly_whole_and_self_contained(site):
    reference = "".join(page for name, page in site.items() if name.startswith("reference/"))
    entries = set(re.findall(r'<h\d id="(nthgrad[\w.]*)"', reference))
    names = {name for name, value in public_objects() if not inspect.ismodule(value)}
    assert names - entries == set()
    assert "<blockquote>" not in reference  # An example that was not fenced.
    fetched = r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="(?:https?:)?//'
    assert [name for name, page in site.items() if re.search(fetched, page)] == []


def test_every_page_is_in_the_menu():
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text("utf-8"))
    assert sorted(ROOT / "docs" / name for name in listed) == PAGES[1:]


def test_the_table_of_folders_is_the_enforced_one():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## Folders")[2]
    rows = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    assert [set(re.findall(r"\w+", row)) for row in rows] == LAYERS


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_the_files_that_a_page_names_exist(name):
    paths = [path.as_posix() for folder in ("src", "tests") for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`(\w[\w/]*(?:\.py|/\w+))`", (ROOT / "docs" / name).read_text("utf-8"))
    assert named
    assert [each for each in named if not any(path.endswith(f"/{each}") for path in paths)] == []


def rewrite_outputs(page):
    names = fresh_names()

    def with_output(example):
        printed = printed_by(example[1], page, names)
        shown = "" if example[2] is None else f"\n```text\n{printed}```\n"
        return f"```python\n{example[1]}```\n{shown}"

    page.write_text(EXAMPLE.sub(with_output, page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    chosen = [Path(name).resolve() for name in sys.argv[1:]] or PAGES
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for each in chosen:
            rewrite_outputs(each)
