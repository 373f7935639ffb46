"""The rest of xitorch 0.5.1's interface: its names, its ways to swap tensors, and its options."""

import importlib
import inspect
import runpy
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from xitorch.integrate import SQuad as OriginalSQuad
from xitorch.interpolate import Interp1D as OriginalInterp1D

from nthgrad.compat import xitorch
from nthgrad.compat.xitorch import LinearOperator, Packer, linalg, optimize
from nthgrad.compat.xitorch.grad import jac
from nthgrad.compat.xitorch.integrate import SQuad
from nthgrad.compat.xitorch.interpolate import Interp1D
from tests.compat.test_xitorch import Diagonal, Editable, check_twice, leaf
from tests.interpolate.samples import normal, samples
from tests.linalg.operators import hermitian

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DEBUG = "disable_debug enable_debug is_debug_enabled set_debug_mode"
NAMES = {
    "": "ConvergenceWarning EditableModule GetSetParamsError LinearOperator MathWarning Packer "
    f"get_pure_function make_sibling {DEBUG}",
    ".debug.modes": DEBUG,
    ".grad": "hess jac",
    ".integrate": "SQuad mcquad quad solve_ivp",
    ".interpolate": "Interp1D",
    ".linalg": "lsymeig solve svd symeig usymeig",
    ".optimize": "equilibrium minimize rootfinder",
}


@pytest.mark.parametrize("package", NAMES)
def test_every_name_is_exported(package):
    module = importlib.import_module(f"nthgrad.compat.xitorch{package}")
    assert set(NAMES[package].split()) <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


def public(owner):
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("package", NAMES)
def test_names_members_and_parameters_are_xitorchs(package):
    ours = importlib.import_module(f"nthgrad.compat.xitorch{package}")
    theirs = importlib.import_module(f"xitorch{package}")
    # `xitorch.linalg` also leaks what its files import, and two of its internals.
    homes = {name: getattr(value, "__module__", "") for name, value in public(theirs).items()}
    names = [name for name, home in homes.items() if home.startswith(f"xitorch{package}")]
    exported = set(getattr(theirs, "__all__", names)) - {"custom_exactsolve", "solve_torchfcn"}
    assert exported == set(NAMES[package].split())
    for name in NAMES[package].split():
        pairs = [(getattr(ours, name), getattr(theirs, name))]
        if inspect.isclass(kind := pairs[0][1]):
            members = [*public(kind), "__init__"]
            pairs = [(getattr(pairs[0][0], member), getattr(kind, member)) for member in members]
        for mine, other in pairs:
            if inspect.isfunction(other) or inspect.ismethod(other):
                assert parameters(mine) == parameters(other), other


@pytest.mark.parametrize("method", [None, "trapz", "simpson", "CSpline"])
@pytest.mark.parametrize("count", [3, 6, 7])
def test_squad_has_xitorchs_values(method, count):
    x, y = samples(count)
    ours, theirs = SQuad(x, method), OriginalSQuad(x, method)
    assert_close(ours.cumsum(y.T, dim=0), theirs.cumsum(y.T, dim=0))
    assert_close(ours.integrate(y, keepdim=True), theirs.integrate(y, keepdim=True))


@pytest.mark.parametrize(
    "options", [{"method": "trapz"}, {"method": "cspline", "bc_type": "natural"}]
)
def test_squad_declares_its_tensors_and_passes_pytorchs_checks(options):
    def integrals(x, y):
        rule = SQuad(x, **options)
        return rule.cumsum(y, dim=-1), rule.integrate(y, dim=-1)

    x, y = (tensor.requires_grad_() for tensor in samples(6))
    check_twice(integrals, x, y, fast_mode=True)
    rule = SQuad(x, fwd_options=options)
    rule.assertparams(rule.cumsum, y, dim=-1)
    rule.assertparams(rule.integrate, y, dim=-1)
    rule.setparams("cumsum", 2 * x)
    assert_close(rule.cumsum(y), 2 * integrals(x, y)[0])


@pytest.mark.parametrize("bc_type", [None, "natural", "clamped", "periodic"])
@pytest.mark.parametrize("extrap", [None, "mirror", "bound", 2.0, torch.sin])
@pytest.mark.parametrize("method", ["cspline", "linear"])
def test_interp1d_has_xitorchs_values(method, bc_type, extrap):
    (x, y), order, xq = samples(6, "periodic"), torch.randperm(6), 3 + 6 * normal(20)
    ours, theirs = (
        kind(x[order], y[:, order], method, bc_type=bc_type, extrap=extrap)
        for kind in (Interp1D, OriginalInterp1D)
    )
    assert_close(ours(xq), theirs(xq), equal_nan=True)


def test_interp1d_declares_warns_and_raises_as_xitorch_does():
    x, y = samples(5)
    curve = Interp1D(x, y)
    curve.assertparams(curve.__call__, x)
    with pytest.warns(UserWarning, match="ignored"):
        assert_close(curve(x, 2 * y), y)
    with pytest.raises(RuntimeError, match="neither"):
        Interp1D(x)(x)
    with pytest.raises(TypeError, match="no option 'kind'"):
        Interp1D(x, kind="cubic")


def test_classes_as_methods_for_samples():
    class Steps:
        def __init__(self, x, y=None, *, gain):
            self.x, self.gain = x, gain

        def __call__(self, xq, y):
            return self.gain * y[torch.searchsorted(self.x, xq)]

        def integrate(self, y):
            return self.gain * y[..., 1:] @ self.x.diff()

    x = torch.tensor([3.0, 0.0, 1.0])
    assert Interp1D(x, method=Steps, gain=2)(torch.tensor([0.5]), 10 * x).item() == 20
    assert SQuad(x, Steps, gain=2).integrate(x[:, None], 0, True).tolist() == [[2]]


def test_callables_as_methods_of_optimisers():
    def descend(fcn, y, params, *, start):
        y = y + start
        for _ in range(20):
            step = fcn(y, *params)
            y = y - 0.2 * (step[1] if isinstance(step, tuple) else step)
        return y

    # Each problem has the solutions ±√a, and only the method's option leads to the negative one.
    def roots(a):
        given = {"y0": torch.ones_like(a), "params": [a], "method": descend, "start": -2}
        return (
            optimize.rootfinder(lambda y, a: a - y * y, **given),
            optimize.equilibrium(lambda y, a: y + y * y - a, **given),
            optimize.minimize(lambda y, a: (a * y - y**3 / 3).sum(), **given),
        )

    a = leaf(2, plus=1)
    assert_close(roots(a), (-a.sqrt(),) * 3)
    gradient = torch.autograd.grad(sum(roots(a)).sum(), a, create_graph=True)[0]
    assert_close(
        (gradient, *torch.autograd.grad(gradient.sum(), a)), (-1.5 / a**0.5, 0.75 / a**1.5)
    )


def test_callables_as_methods_of_linear_algebra():
    def divide(A, B, E, M, calls):
        calls.append(A)
        return torch.linalg.solve(A.fullmatrix() - E * M.fullmatrix(), B)

    def decompose(A, neig, mode, M, first=0):
        values, vectors = torch.linalg.eigh(A.fullmatrix())
        part = slice(first, first + neig) if mode == "lowest" else slice(-neig, None)
        return values[part], -vectors[:, part]

    def results(matrix, B):
        A, S = LinearOperator.m(matrix), LinearOperator.m(hermitian(matrix), True)
        options = {"method": divide, "calls": calls, "bck_options": {"method": divide}}
        values, X = linalg.lsymeig(S, 2, method=decompose)
        assert_close((values, X), decompose(S, 2, "lowest", None))
        U, sigma, Vh = linalg.svd(LinearOperator.m(matrix[:2]), method=decompose)
        assert_close(U * sigma @ Vh, matrix[:2])
        return linalg.solve(A, B, B[0] / 4, S, **options), values, X, sigma

    calls, matrix = [], leaf(3, 3, plus=torch.arange(2.0, 8, 2).diag())
    check_twice(results, matrix, leaf(3, 1), fast_mode=True)
    assert calls
    with pytest.raises(RuntimeError, match="outside their span"):
        linalg.lsymeig(LinearOperator.m(hermitian(matrix)), 1, method=decompose, first=1)


def test_packer():
    a, b, layer = leaf(2) * 1, leaf(), nn.Linear(1, 1, bias=False).double()
    packer = Packer(given := {"a": a, "more": [b, a, "text"], "layer": layer})
    assert [*map(id, packer.get_param_tensor_list())] == [id(a), id(b), id(layer.weight)]
    rebuilt = packer.construct_from_tensor(2 * packer.get_param_tensor())
    assert rebuilt["a"] is rebuilt["more"][1]
    assert_close((rebuilt["more"][:2], rebuilt["layer"].weight), ([2 * b, 2 * a], 2 * layer.weight))
    assert torch.autograd.grad(rebuilt["layer"](a[:1]), layer.weight)[0] == 2 * a[0]
    apart = packer.construct_from_tensor(torch.arange(6.0), unique=False)
    assert [apart["a"].tolist(), apart["more"][1].tolist(), apart["more"][2]] == [
        [0, 1],
        [3, 4],
        "text",
    ]
    assert given["a"] is a
    assert Packer([1]).get_param_tensor() is None
    assert Packer(a).construct_from_tensor_list([b.expand(2)]).shape == (2,)
    with pytest.raises(RuntimeError, match="shapes"):
        packer.construct_from_tensor_list([a, b])


def test_setting_a_modules_tensors():
    shared, first, second = leaf(3), leaf(3), leaf(3)
    module = Editable(shared, shared)
    assert module.setuniqueparams("forward", first) == 2
    assert module.weight is module.state["gains"][0] is first
    module.setparams("forward", first, second)
    assert [*map(id, module.getparams("forward"))] == [id(first), id(second)]


def test_pure_functions_swap_and_restore_their_objects_tensors():
    layer, module = nn.Linear(3, 3).double(), Editable(leaf(3, 3), leaf(3))
    x, before = leaf(3), [*layer.parameters(), module.weight, module.state["gains"][0]]

    @xitorch.make_sibling(xitorch.get_pure_function(layer), module.forward)
    def both(x):
        return layer(x) + module.forward(x)

    with both.useobjparams([0 * tensor for tensor in both.objparams()]):
        assert not both(x).any()
    assert [*map(id, both.objparams())] == [*map(id, before)]
    assert [*map(id, layer.parameters())] == [*map(id, before[:2])]
    with both.disable_state_change(), pytest.raises(RuntimeError, match="disable_state_change"):
        both.useobjparams(before).__enter__()


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: LinearOperator.m(a.outer(b)),
        lambda a, b: (2 * Diagonal(a).H).matmul(Diagonal(b) - Diagonal(a)),
        lambda a, b: Diagonal(a).matmul(LinearOperator.m(b.outer(b).triu())).H,
        lambda a, b: jac(Editable(b.diag(), b).forward, [a, 0.0], 0),
        lambda a, b: jac(lambda x, y: x * x * y, [a, b], 0),
    ],
)
def test_operators_swap_their_tensors(make):
    operator, other = make(leaf(3), leaf(3)), make(leaf(3), leaf(3))
    before = operator.fullmatrix()
    with operator.uselinopparams(*other.getlinopparams()):
        assert_close(operator.fullmatrix(), other.fullmatrix())
    assert_close(operator.fullmatrix(), before)
    assert operator.is_getparamnames_implemented
    assert not Diagonal(leaf(2)).is_mm_implemented


def test_debug_mode_checks_operators_and_methods():
    class Squaring(Diagonal):
        def _mv(self, x):
            return self.entries * x * x

    class Forgetful(Editable):
        def getparamnames(self, methodname, prefix=""):
            return ["weight"]

        def count(self):
            self.weight = self.weight + 1

    module = Forgetful(leaf(2, 2), leaf(2))
    with xitorch.enable_debug():
        with xitorch.disable_debug():
            optimize.equilibrium(module.forward, leaf(2))
        with pytest.warns(UserWarning, match="does not include"):
            optimize.equilibrium(module.forward, leaf(2))
        assert_close(linalg.solve(Diagonal(d := leaf(2)), d[:, None]), torch.ones_like(d[:, None]))
        with pytest.raises(AssertionError, match="disagrees"):
            linalg.symeig(Squaring(leaf(2)))
    assert not xitorch.is_debug_enabled()
    with pytest.raises(xitorch.GetSetParamsError, match="weight"):
        module.assertparams(module.count)


def test_running_a_script_in_debug_mode(tmp_path, monkeypatch, capsys):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, nthgrad.compat.xitorch as x\nprint(x.is_debug_enabled(), sys.argv[1:])"
    )
    monkeypatch.setattr(sys, "argv", ["debug", str(script), "--flag"])
    monkeypatch.delitem(sys.modules, "nthgrad.compat.xitorch.debug.__main__", raising=False)
    runpy.run_module("nthgrad.compat.xitorch.debug", run_name="__main__")
    assert capsys.readouterr().out == "True ['--flag']\n"
