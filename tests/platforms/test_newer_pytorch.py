import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad

import nthgrad
from nthgrad._core.private import internals, soundness, transforms


@pytest.fixture(autouse=True)
def _on_an_untested_version(monkeypatch):
    monkeypatch.setattr(soundness, "NEWEST_TESTED", (2, 0))
    soundness._fault.cache_clear()
    yield
    soundness._fault.cache_clear()


def relu(x):
    return nthgrad.bias_act(x, act="relu", gain=1).sum()


def solve(x):
    return nthgrad.optimize.rootfinder(lambda y: y - x, torch.zeros_like(x))


def in_a_dual_level(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(relu(forward_ad.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "first_use",
    [
        torch.inference_mode()(relu),
        torch.func.grad(relu),
        torch.func.vmap(relu),
        torch.func.jacfwd(torch.func.grad(lambda x: relu(x) ** 2 / 2)),
        in_a_dual_level,
        torch.compile(relu, backend="eager", fullgraph=True),
        solve,
    ],
)
def test_this_pytorch_passes_wherever_the_first_use_is(first_use):
    assert first_use(torch.ones(1)).item() == pytest.approx(1)
    assert soundness._fault.cache_info().currsize == 1


@pytest.mark.parametrize("first_use", [relu, solve])
@pytest.mark.parametrize(
    ("module", "name", "changed", "words"),
    [
        (internals, "nested_forward_mode", nullcontext, "nested forward mode"),
        (internals, "gradient_is_used", lambda _: False, "reverse mode"),
        (internals, "test_of_likeness", lambda _: lambda *_: True, "told apart"),
        (internals, "_SPECIAL_KEYS", 0, "hold their values"),
        (internals, "save", lambda *_: None, "private API raised"),
        (transforms, "tangents_flow", lambda: False, "tangents are seen"),
        (transforms, "in_any_batch", lambda _: torch.tensor(False), "vmap"),
    ],
)
def test_a_changed_behaviour_is_a_clear_error(monkeypatch, first_use, module, name, changed, words):
    monkeypatch.setattr(module, name, changed)
    with pytest.raises(RuntimeError, match=f"cannot run on PyTorch.*{words}.*Upgrade nthgrad"):
        first_use(torch.ones(1))


def test_functionalize_steps_over_our_functions_and_no_others():
    assert torch.func.grad(torch.func.functionalize(solve))(torch.ones(())) == 1
    theirs = type("Theirs", (soundness._Product,), {"__module__": "theirs"})
    with pytest.raises(RuntimeError, match="NYI"):
        torch.func.functionalize(theirs.apply)(torch.ones(1), torch.ones(1))


def test_a_missing_name_is_a_clear_error():
    program = "import torch; del torch._C._len_torch_dispatch_stack; import nthgrad"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: nthgrad cannot run on PyTorch" in result.stderr
