import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from tests.foreign import zoo
from tests.foreign.chains import BATCHED, FUNCTIONAL, PLAIN, POINT, assert_chains, derivative

Fused = zoo.KERNELS["Fused"]
CHAINS = FUNCTIONAL + PLAIN + BATCHED


@pytest.mark.parametrize("name", [*zoo.KERNELS, "OverwritesInput"])
def test_a_reference_gives_the_rest(name):
    kernel = zoo.KERNELS.get(name, zoo.OverwritesInput)
    plain = (lambda x: (x.sin(), x.cos().detach())) if name == "zoo.sine" else torch.sin
    assert_chains(zoo.caller_of(kernel), torch.sin, CHAINS, references={kernel: plain})


@pytest.mark.parametrize(
    ("key", "call"),
    [
        (Fused.apply, zoo.caller_of(Fused)),
        (torch.ops.zoo.fused_sine, zoo.fused_sine),
        (torch.ops.zoo.fused_sine.default, torch.ops.zoo.fused_sine),
    ],
)
def test_each_way_to_name_a_kernel(key, call):
    assert_chains(call, torch.sin, ["rr"], references={key: torch.sin})


@pytest.mark.parametrize("kernel", [Fused, lambda x: Fused.apply(1 * x), zoo.fused_sine])
def test_with_reference_needs_no_block(kernel):
    sine = nthgrad.with_reference(kernel, torch.sin)
    for chain in CHAINS:
        assert_close(derivative(sine, chain), derivative(torch.sin, chain))


def test_the_kernel_gives_the_value_and_the_plain_gradient():
    nudge = 1 + 2.0**-40
    forward = zoo.saving(lambda x: nudge * x.cos(), lambda x: nudge * x.sin())
    sine = nthgrad.with_reference(zoo.function("Nudged", forward, zoo.times_saved), torch.sin)
    sine(x := POINT.clone().requires_grad_()).sum().backward()
    assert torch.equal(x.grad, nudge * x.cos())
    value, tangent = torch.func.jvp(sine, (POINT,), (torch.ones_like(POINT),))
    assert torch.equal(value, nudge * POINT.sin())
    assert torch.equal(tangent, POINT.cos())


@pytest.mark.parametrize(
    ("plain", "fault"),
    [
        (lambda x: 1.001 * x.sin(), "result 0 differs"),
        (lambda x: x.sin().detach() + x - x.detach(), "gradient in tensor 0 differs"),
        (lambda x: x.sin()[None], "has shape"),
        (lambda x: (x.sin(), x), "only one of them has result 1"),
    ],
)
@pytest.mark.parametrize("chain", ["b", "f", "vr"])
def test_a_reference_that_disagrees_raises(plain, fault, chain):
    with pytest.raises(ValueError, match=f"Fused and its reference disagree: .*{fault}"):
        derivative(nthgrad.with_reference(Fused, plain), chain)


def test_the_comparison_is_made_once_on_inputs_that_show_something():
    calls = []
    sine = nthgrad.with_reference(Fused, lambda x: calls.append(x) or x.sin())
    for x, count in ((0 * POINT, 1), (POINT, 2), (2 * POINT, 2), (POINT.float(), 3)):
        derivative(sine, "b", x)
        assert len(calls) == count


def test_a_kernel_in_place_stays_in_place():
    sine_ = nthgrad.with_reference(zoo.InPlace, torch.sin)

    def function(x):
        sine_(y := 1 * x)
        return y

    for chain in ("b", "ba", "f", "rr", "v", "vr"):
        assert_close(derivative(function, chain), derivative(torch.sin, chain))


def test_a_checkpoint_runs_again_only_once():
    sine, runs = nthgrad.with_reference(Fused, torch.sin), []

    def region(x):
        runs.append(x)
        return sine(sine(x).exp())

    got = derivative(lambda x: checkpoint(region, x, use_reentrant=False), "b")
    assert_close(got, derivative(lambda x: x.sin().exp().sin(), "b"))
    assert len(runs) == 2


@pytest.mark.parametrize("chain", ["b", "f"])
def test_a_captured_parameter_is_refused(chain):
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    sine = nthgrad.with_reference(lambda x: Fused.apply(weight * x), torch.sin)
    with pytest.raises(ValueError, match="not among its arguments"):
        derivative(sine, chain)


def test_a_solvers_backward_keeps_the_references():
    a = POINT.clone().requires_grad_()
    with nthgrad.any_order(references={Fused: torch.sin}):
        root = nthgrad.optimize.rootfinder(lambda y: y - Fused.apply(a), torch.zeros_like(a))
    torch.autograd.grad(root.sum(), a, create_graph=True)[0].sum().backward()
    assert_close(a.grad, -a.sin())


def test_references_end_with_their_block():
    with nthgrad.any_order():
        assert_chains(Fused.apply, torch.sin, ["ba"], references={Fused: torch.sin})
        with pytest.raises(NotImplementedError, match="Fused"):
            derivative(Fused.apply, "ba")


def test_it_can_be_pickled_with_a_model():
    sine = pickle.loads(pickle.dumps(nthgrad.with_reference(zoo.OnContext, torch.sin)))
    assert_close(derivative(sine, "rr"), derivative(torch.sin, "rr"))


@pytest.mark.parametrize(
    ("references", "message"),
    [
        ([Fused], "must map kernels"),
        ({torch.sin: torch.sin}, "use nthgrad.with_reference"),
        ({Fused: 1}, "each reference"),
    ],
)
def test_bad_references(references, message):
    with pytest.raises(TypeError, match=message):
        nthgrad.any_order(references=references)


@pytest.mark.parametrize("chain", ["b", "ba", "f", "rr"])
def test_a_buffer_is_updated_once(chain):
    def kernel(x, count):
        count.numpy()[...] += 1
        return Fused.apply(x)

    sine, count = nthgrad.with_reference(kernel, lambda x, count: x.sin()), torch.zeros(())
    assert_close(derivative(lambda x: sine(x, count), chain), derivative(torch.sin, chain))
    assert count == 1
