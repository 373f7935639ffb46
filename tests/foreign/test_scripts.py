import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nthgrad
from tests.foreign import zoo  # noqa: F401  It defines the operator.
from tests.foreign.chains import POINT, derivative
from tests.versions import needs_torchscript

pytestmark = [pytest.mark.filterwarnings("ignore:`torch.jit"), needs_torchscript]


def gate(x, gain: float = 2.0):
    return (gain * x).tanh() * x.sigmoid() + x


@pytest.mark.parametrize("how", ["script", "trace", "function"])
def test_a_script_that_has_been_optimised(how):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 3)).double()
    model = gate if how == "function" else model
    script = torch.jit.trace(model, POINT) if how == "trace" else torch.jit.script(model)
    for _ in range(3):
        derivative(script, "b")
    for chain in ["f", "f", "d", "bf", "rf", "ff", "baa", "vf"]:
        with nthgrad.any_order():
            assert_close(derivative(script, chain), derivative(model, chain))


def test_arguments_by_name_and_wrong_ones():
    script = torch.jit.script(gate)
    with nthgrad.any_order():
        assert_close(script(gain=0.5, x=POINT), gate(POINT, 0.5))
        with pytest.raises(RuntimeError, match="missing value for argument 'x'"):
            script(gain=0.5)


def squared(x):
    return torch.ops.zoo.square(x)


def test_a_custom_operator_in_a_script_has_only_its_plain_backward():
    script = torch.jit.script(squared)
    with nthgrad.any_order():
        assert_close(derivative(script, "b"), derivative(torch.square, "b"))
        for chain in ("f", "d", "ba"):
            with pytest.raises(NotImplementedError, match="TorchScript calls zoo::square"):
                derivative(script, chain)
