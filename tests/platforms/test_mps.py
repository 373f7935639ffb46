"""What float32 calls ask of a device, against what PyTorch declares for Apple's GPUs (MPS).

Everything runs on the CPU here. This shows which operators are asked for, and not that they work.
"""

import functools
import traceback
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nthgrad
from nthgrad import integrate, linalg
from nthgrad.check import Case
from nthgrad.cli import _catalogue
from tests.derivatives import as_tuple

PACKAGE = Path(nthgrad.__file__).parent
# MPS has no float64. These files make it on the CPU, wherever their input is.
ON_THE_CPU = ("special/_elliptic/", "sampling/_resample.py", "integrate/_ode/stepping/radau.py")
ON_THE_CPU += ("sampling/_band/tables.py", "_stencils/boundaries.py")
PASSING_ON = "_core/private/dispatcher.py", "_catalogue/routing.py"  # Others' calls.
MISSING = {"_linalg_eigh", "_linalg_svd"}  # The manual lists these, and who needs them.
NEEDING_THEM = {"minimize", "least_squares", "covariance", "symeig", "svd", "matrix_function"}


def _system(method):
    def solve(root, b):
        return linalg.solve(root @ root.T + 9 * torch.eye(9), b, method=method)

    return Case(solve, (torch.randn(9, 9), torch.randn(9, 1)))


def _decay(**options):
    def solve(y0, rate):
        return integrate.solve_ivp(lambda t, y: -rate * y, torch.arange(2.0), y0, **options)

    return Case(solve, (torch.ones(2), torch.ones(2)))


def cases():
    """The catalogue's, and the methods that it leaves out."""
    systems = {method: _system(method) for method in ("cg", "gmres", "bicgstab")}
    odes = {"stiff": _decay(method="stiff"), "adjoint": _decay(adjoint=True)}
    return _catalogue.cases(0) | systems | odes


@functools.cache
def declarations():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def mps_has(name):
    """An operator with no kernels of its own, or a composite one, is made of others."""
    entry = declarations()[name]
    keys = ", ".join(entry.get("dispatch", ())).split(", ")
    if any(key == "MPS" or key.startswith("Composite") for key in keys):
        return True
    return mps_has(entry["structured_delegate"]) if "structured_delegate" in entry else keys == [""]


def has_float64(values):
    wide = torch.float64, torch.complex128
    return any(getattr(value, "dtype", None) in wide for value in tree_leaves(values))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if has_float64(arguments) or operator.namespace != "aten":
            return result
        if not has_float64(result):
            self.operators.add(operator.__name__.removesuffix(".default"))
            return result
        files = [Path(frame.filename) for frame in traceback.extract_stack()]
        ours = [file.relative_to(PACKAGE) for file in files if file.is_relative_to(PACKAGE)]
        ours = [file for file in ours if file.as_posix() not in PASSING_ON]
        if ours and not ours[-1].as_posix().startswith(ON_THE_CPU):
            raise TypeError("MPS has no float64.")
        return result


def two_orders(case):
    arguments = [
        each.detach().float().requires_grad_()
        if torch.is_tensor(each) and each.is_floating_point()
        else each
        for each in as_tuple(case.inputs)
    ]
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    loss = sum(output.sin().sum() for output in as_tuple(case.fcn(*arguments)))
    slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    sum(slope.square().sum() for slope in slopes).backward()
    return loss.float(), slopes


@pytest.mark.parametrize("name", cases())
@pytest.mark.thinned
def test_an_operator_asks_only_for_what_mps_has(name, monkeypatch):
    case = cases()[name]
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda t: not has_float64(t)), False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(has_float64), False)
    # Under a dispatch mode, a family is one opaque operator.
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    # PyTorch chooses its own attention kernel by the real device.
    with nthgrad.backend("portable"), sdpa_kernel(SDPBackend.MATH), Recorder() as seen:
        results = two_orders(case)
    assert len(seen.operators) > 5
    lacking = {operator for operator in seen.operators if not mps_has(operator)}
    lacking.discard("_fused_sdp_choice")  # Its error means that the device has no fused attention.
    if torch.__version__ < "2.13" and name in ("cg", "gmres", "bicgstab", "covariance"):
        lacking.discard("linalg_qr")  # The manual lists this too.
    assert lacking <= (MISSING if name in NEEDING_THEM else set())
    monkeypatch.undo()
    torch.testing.assert_close(results, two_orders(case), rtol=1e-3, atol=1e-3)
