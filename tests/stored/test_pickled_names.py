"""No pickle depends on our folders: new ones have public names, and old ones outlive a move."""

import doctest
import inspect
import io
import pickle
import re
import sys
import zipfile

import pytest
import torch

import nthgrad
from tests.stored import cases
from tests.stored.test_stored import FOLDERS

PUBLIC = cases.public_callables()


def names_in(data):
    """Return what a pickle looks up in nthgrad, by module and name."""
    found = {}

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            value = super().find_class(module, name)
            if module.split(".")[0] == "nthgrad":
                found[module, name] = value
            return value

    Recorder(io.BytesIO(data)).load()
    return found


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_public_functions_and_classes_pickle_under_public_names(protocol):
    for value in PUBLIC.values():
        ((module, name),) = names_in(pickle.dumps(value, protocol))
        assert PUBLIC[f"{module}.{name}"] is value
    assert [*names_in(pickle.dumps(nthgrad.compat.mmcv1.FusedBiasLeakyReLU, protocol))] == [
        ("nthgrad.nn", "FusedBiasLeakyReLU")
    ]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_no_object_pickles_a_private_module(protocol):
    objects = [make() for make, _ in (*cases.MODULES.values(), *cases.OBJECTS.values())]
    objects += [nthgrad.check.derivatives(cases.Doubled.apply, torch.ones(2).double(), 1)]
    modules = {module for module, _ in names_in(pickle.dumps(objects, protocol))}
    assert {module for module in modules if "._" in module} == {"nthgrad._parts"}


def test_every_public_module_has_a_case():
    saved = {type(make()) for make, _ in cases.MODULES.values()}
    classes = filter(inspect.isclass, PUBLIC.values())
    assert {kind for kind in classes if issubclass(kind, torch.nn.Module)} == saved


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
@pytest.mark.parametrize("file", ["callables", "modules", "objects", "report"])
def test_a_saved_name_is_found_once_its_definition_has_moved(folder, file, monkeypatch):
    with zipfile.ZipFile(folder / f"{file}.pt") as archive:
        text = archive.read(f"{file}/data.pkl").decode("latin-1")
    names = re.findall(r"c(nthgrad[\w.]*)\n(\w+)\n", text)
    assert names
    for module, name in names:
        value = getattr(sys.modules[module], name)
        if "._" in module and module != "nthgrad._parts":
            monkeypatch.delitem(vars(sys.modules[module]), name, raising=False)
        assert getattr(sys.modules[module], name) is value


def test_source_and_examples_are_found():
    for value in map(inspect.unwrap, PUBLIC.values()):
        if inspect.isclass(value) and issubclass(value, Warning):
            assert type(value.__module__) is str  # Or pytest-xdist could not report it.
            continue
        assert re.search(rf"(def|class) {value.__name__}\b", inspect.getsource(value))
    for value in (nthgrad.grid_sample, nthgrad.linalg.LinearOperator.sparse):
        tests = doctest.DocTestFinder().find(sys.modules[value.__globals__["__name__"]])
        assert any(test.name.endswith(value.__qualname__) and test.examples for test in tests)
