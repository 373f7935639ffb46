"""The public names and signatures, which users rely on, equal `public_surface.txt`.

After a deliberate addition, rewrite the list with `python -m tests.test_public_surface`.
It leaves out annotations and what PyTorch's classes hand down, since those vary by version.
"""

import functools
import importlib
import inspect
import re
from pathlib import Path

import typer

import nthgrad
from nthgrad.cli import app

LIST = Path(__file__).with_name("public_surface.txt")
OPERATORS = "add sub mul rmul truediv neg matmul bool call enter exit getitem iter len"
HOOKS = {"_mv", "_mm", "_rmv", "_rmm", "_fullmatrix"}  # What a LinearOperator's subclass defines.
UNDERSCORED = HOOKS | {f"__{name}__" for name in OPERATORS.split()}


def public_modules():
    """Yield every module that has no private part in its name."""
    package = Path(nthgrad.__file__).parent
    paths = (path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py"))
    for parts in sorted((p.parent if p.name == "__init__" else p).parts for p in paths):
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def public_objects():
    for module in public_modules():
        for name in sorted(getattr(module, "__all__", ())):
            yield f"{module.__name__}.{name}", getattr(module, name)


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_") and parameter.name not in ("self", "cls")
    ]
    others = getattr(function, "_also_spelled", {}).items()
    spellings = "".join(f", {other} for {name}" for other, name in others)
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters))) + spellings


def is_ours(value):
    return value.__module__.split(".")[0] == "nthgrad"


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    members = {}
    for base in reversed(ours):
        members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    # `torch.linalg.LinAlgError` calls itself _LinAlgError.
    bases = {parent.__name__.lstrip("_") for base in ours for parent in base.__bases__}
    bases -= {"object", *(b.__name__.lstrip("_") for b in ours if b.__name__.startswith("_"))}
    constructor = next((members[key] for key in ("__init__", "__new__") if key in members), None)
    parameters = signature(getattr(constructor, "__func__", constructor)) if constructor else ""
    yield f"class {name}{parameters}" + (f": {', '.join(sorted(bases))}" if bases else "")
    for key in sorted(members):
        if not key.startswith("_") or key in UNDERSCORED:
            member = getattr(kind, key, None)
            yield f"    .{key}{signature(member) if inspect.isroutine(member) else ''}"


def describe_command(name, command):
    for parameter in command.params:
        yield f"command {name} {'/'.join(parameter.opts)} = {parameter.default!r}"
    for key, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield f"command {name} {key}"
        yield from describe_command(f"{name} {key}", subcommand)


def surface():
    for name, value in public_objects():
        if inspect.ismodule(value):
            yield f"module {name}"
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        elif inspect.isroutine(value) or isinstance(value, functools.partial):
            yield f"def {name}{signature(value)}"
        else:
            yield f"value {name}"
    yield from describe_command("nthgrad", typer.main.get_command(app))


def test_the_surface_is_the_listed_one():
    assert list(surface()) == LIST.read_text("utf-8").splitlines()


def test_a_public_module_says_what_it_exports():
    for module in public_modules():
        values = [value for name, value in vars(module).items() if not name.startswith("_")]
        assert hasattr(module, "__all__") or all(map(inspect.ismodule, values)), module.__name__


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()), "utf-8", newline="\n")
