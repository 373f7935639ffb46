"""Imports point down the layers, and PyTorch's private API stays in `_core/private`."""

import ast
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parent.parent / "src" / "nthgrad"
LAYERS = [
    {"cli", "integrations"},
    {"compat"},
    {"nn", "copula", "ndimage", "flow"},
    {"optimize", "integrate", "_taylor"},
    {"interpolate", "linalg", "check"},
    {"_switches", "_compiled"},
    {"_implicit"},
    {"_catalogue"},
    {"deformable"},
    {"sampling", "filtering", "attention", "special"},
    {"_stencils", "_products"},
    {"_graphs"},
    {"_solvers", "_jit"},
    {"_core"},
]
DEPTHS = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
TORCH_MEMBERS = {*dir(torch.Tensor), *dir(torch.nn.Module())}


def imports(tree, package):
    """Yield the line, the dotted name and the local name of each import, in functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name, alias.asname or alias.name.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                parts = filter(None, [*parents, node.module, alias.name])
                yield node.lineno, ".".join(parts), alias.asname or alias.name


def upward_imports(tree, package):
    own = package[1]
    for line, name, _ in imports(tree, package):
        root, folder, *_ = *name.split("."), None
        if root != "nthgrad" or folder == own:
            continue
        # The package itself imports every layer but the command.
        allowed = DEPTHS[folder] > DEPTHS[own] if folder in DEPTHS else own == "cli"
        if not allowed:
            yield line, name


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(tree, package):
    from_torch = set()
    for line, name, local in imports(tree, package):
        if name.split(".")[0] == "torch":
            from_torch.add(local)
            if any(map(is_private, name.split("."))):
                yield line, name
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(str(name)), *_])
            ) if is_private(name):
                owner = ast.unparse(owner)
                is_member = name in TORCH_MEMBERS and owner not in ("self", "cls", "super()")
                if is_member or owner.split(".")[0] in from_torch:
                    yield node.lineno, f"{owner}.{name}"


def faults(find, folder):
    found = []
    for path in sorted((PACKAGE / folder).rglob("*.py")):
        relative = path.relative_to(PACKAGE.parent)
        tree = ast.parse(path.read_text("utf-8"))
        found += [f"{relative}:{line}: {name}" for line, name in find(tree, relative.parts[:-1])]
    return found


def test_every_module_has_a_layer():
    assert set(FOLDERS) <= set(DEPTHS)
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_down(folder):
    assert faults(upward_imports, folder) == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_private_pytorch_stays_in_one_place(folder):
    found = faults(private_uses, folder)
    assert [fault for fault in found if "private" not in Path(fault.split(":")[0]).parts] == []


def test_no_test_imports_from_the_benchmarks():
    for path in Path(__file__).parent.rglob("*.py"):
        names = [name for _, name, _ in imports(ast.parse(path.read_text("utf-8")), ())]
        assert not any(name.startswith("benchmarks") for name in names), path


def test_every_familys_folder_looks_alike():
    folders = [path.parent for path in PACKAGE.rglob("form.py")]
    assert len(folders) == 8
    for folder in folders:
        names = {path.stem for path in folder.iterdir()} - {"__init__", "__pycache__", "formulas"}
        assert {"function", "form", "portable"} <= names, folder
        assert "cpu" in names or folder.name == "_convolution", folder  # It uses the samplers'.
        names -= {"tables", "running"} if folder.name == "_band" else set()  # Its back ends share.
        assert names <= {"function", "form", "portable", "cpu", "standard", "triton"}, folder


@pytest.mark.parametrize(
    ("find", "source", "count"),
    [
        (upward_imports, "from nthgrad._core import memory; from . import _solve", 0),
        (upward_imports, "from nthgrad import optimize, check, grid_sample", 3),
        (upward_imports, "def late():\n import nthgrad.nn, nthgrad", 2),
        (upward_imports, "from ..optimize import _fit", 1),
        (private_uses, "import torch; torch.__version__; self._apply; operator._mv", 0),
        (private_uses, "from torch.utils import _pytree; import torch._dynamo", 2),
        (private_uses, "from torch.autograd import forward_ad as ad; ad._current_level", 1),
        (private_uses, "import torch; getattr(torch, '_C'); x._version; layer._modules", 3),
    ],
)
def test_a_breach_is_noticed(find, source, count):
    assert len([*find(ast.parse(source), ("nthgrad", "linalg"))]) == count
