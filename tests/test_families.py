"""What follows from a family's declaration."""

import re
from collections import namedtuple
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import nthgrad
from nthgrad._core import backends
from nthgrad._core.calls import Call
from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand
from tests.deformable import attention_cases
from tests.derivatives import assert_same_derivatives
from tests.memory import saved_bytes

Form, Sizes = namedtuple("Form", ""), namedtuple("Sizes", "rows columns")
ROWS = ("rows", "columns")
# T = Σ value · x[:, order] · mask
ROLES = dict.fromkeys(("x", "value"), Operand("linear", ROWS))
ROLES |= {"mask": Operand("constant", ROWS), "order": Operand("constant", ("columns",))}
shuffle = Family("test_shuffle", Form, Sizes, lambda _: Declaration(ROLES, stacks=["rows"]))


def run_shuffle(call, given):
    def gradient(name):
        if name == "value":
            return given["x"][:, given["order"]] * given["mask"]
        terms = given["value"] * given["mask"]
        return torch.zeros_like(terms).index_add(1, given["order"], terms)

    return [gradient(name).contiguous() for name in call.wanted]


shuffle.register("portable", run_shuffle)


def shuffled(x, mask, order):
    call = Call(Form(), Sizes(*x.shape), ("value",), backends.choice.name)
    return shuffle(call, {"mask": mask, "x": x, "order": order})[0]


@pytest.mark.parametrize("axes", [(None, 0, None), (None, None, 0), (0, 0, 0), (0, 0, None)])
@pytest.mark.parametrize("count", [3, 1])
def test_integer_and_boolean_operands_may_be_batched(backend, axes, count):
    stacks = torch.randn(count, 2, 4), torch.rand(count, 2, 4) < 0.6, torch.randint(4, (count, 4))
    given = [stack[0] if axis is None else stack for stack, axis in zip(stacks, axes, strict=True)]

    def slopes(function):
        return vmap(grad(lambda *arguments: function(*arguments).sin().sum()), axes)(*given)

    assert_close(slopes(shuffled), slopes(lambda x, mask, order: x.T[order].T * mask))


def test_levels_may_differ_within_a_vmap():
    value, *others = attention_cases.inputs([(2, 3), (1, 2)])
    shapes = torch.tensor([[[2, 3], [1, 2]], [[1, 4], [2, 2]]])
    got = vmap(lambda own: nthgrad.ms_deform_attn(value, own, *others))(shapes)
    expected = [attention_cases.compose(value, own, *others) for own in shapes.tolist()]
    assert_close(got, torch.stack(expected))


@pytest.mark.parametrize(
    "operator",
    [
        partial(nthgrad.upfirdn2d, filter=torch.ones(12), up=2),
        partial(nthgrad.grid_sample, grid=torch.zeros(2, 3, 3, 2)),
        lambda x: nthgrad.ms_deform_attn(
            x, [(5, 8)], torch.rand(2, 1, 40, 1, 1, 2), torch.rand(2, 1, 40, 1, 1)
        ),
    ],
)
def test_a_linear_operand_is_not_saved_for_its_own_gradient(operator):
    image = torch.randn(2, 40, 40, 40, requires_grad=True)
    assert 0 < saved_bytes(lambda: operator(image)) < image.nbytes / 100


def test_a_new_back_end_needs_no_family_to_know_it(monkeypatch):
    monkeypatch.setattr(backends, "_registered", dict(backends._registered))
    backends.register(backends.Backend("other", "cpu", "the CPU", tuple))
    monkeypatch.setitem(shuffle._backends, "other", lambda *call: [-run_shuffle(*call)[0]])
    with nthgrad.backend("other"):
        assert shuffled(torch.ones(1, 1), torch.tensor([[True]]), torch.tensor([0])).item() == -1
        assert nthgrad.grid_sample(torch.ones(1, 1, 4), torch.zeros(1, 1, 1)).item() == 1


@pytest.fixture(scope="module")
def tone():
    """The manual's example, under a name of its own."""
    page = (Path(__file__).parent.parent / "docs" / "extending.md").read_text("utf-8")
    *blocks, _ = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    exec("".join(blocks).replace('Family("tone"', 'Family("test_tone"'), names := {})
    return names["tone"]


@pytest.mark.parametrize("modes", ["", "rr", "frf"])
def test_the_manuals_operator_has_every_back_end(tone, backend, modes):
    x = torch.rand(2100, dtype=torch.float64)[::2]
    assert_same_derivatives(tone, lambda x: x / (1 + x), [x], modes)
