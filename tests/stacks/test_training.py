"""Activation checkpointing, inference mode and dynamic shapes, for kernels and solvers."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from tests.derivatives import as_tuple, value_and_gradients
from tests.stacks.cases import KERNELS, leaves_of, quick_only, two_orders
from tests.stacks.solvers import SOLVERS

CASES = KERNELS | SOLVERS
# No two first sizes are equal, or the compiler would take them to be one size.
# Dynamo ties together axes of equal length, so the first sizes equal no fixed one.
SIZES = {"n": 13, "h": 7, "w": 8, "q": 9, "r": 10}, {"n": 5, "h": 11, "w": 6, "q": 7, "r": 3}


@pytest.fixture(params=["portable", pytest.param("cpu", marks=pytest.mark.slow)])
def either_backend(request):
    """What surrounds a kernel does not depend on it, and the portable ones need no compiling."""
    with nthgrad.backend(request.param):
        yield


def squashed(function):
    """Give the function an activation to save on each side."""
    return lambda *given: tuple(y.sin() for y in as_tuple(function(*map(torch.sin, given))))


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("name", CASES)
class TestEveryOperator:
    def test_reentrant_checkpoint(self, name):
        ours, reference, _ = case = CASES[name]
        results = []
        for function in (lambda *x: checkpoint(squashed(ours), *x, use_reentrant=True),
                         squashed(reference)):  # fmt: skip
            leaves = leaves_of(case.arguments())
            outputs = function(*leaves)
            sum(output.sum() for output in outputs).backward()
            results.append([*outputs, *(leaf.grad for leaf in leaves)])
        assert_close(*results)

    def test_second_order_through_a_checkpoint(self, name):
        ours, reference, _ = case = CASES[name]
        leaves = leaves_of(case.arguments())
        got = two_orders(lambda *x: checkpoint(squashed(ours), *x, use_reentrant=False), leaves)
        assert_close(got, two_orders(squashed(reference), leaves))

    def test_inference_mode(self, name):
        ours, reference, _ = case = CASES[name]
        trained = leaves_of(case.arguments())
        with torch.inference_mode():
            fresh = case.arguments()
            got = ours(*fresh), ours(*trained)
        assert_close(got, (reference(*trained),) * 2)
        # Nothing that inference mode left in a cache may get in the way of training.
        assert_close(value_and_gradients(ours, *trained), value_and_gradients(reference, *trained))


def assert_compiles_once(case, **options):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, dynamic=True, **options)
    for stance, sizes in zip(["default", "fail_on_recompile"], SIZES, strict=True):
        arguments = case.arguments(**sizes)
        with torch.compiler.set_stance(stance):
            got = value_and_gradients(compiled, *arguments)
        assert_close(got, value_and_gradients(case.reference, *arguments))


QUICK = [
    "grid_sample_jet",
    "ms_deform_attn",
    "upfirdn2d",
    "bias_act",
    "rootfinder",
    "symeig",
    "jac",
]


# A cubic spline's fit is specialised on the number of knots.
@pytest.mark.parametrize("name", quick_only([n for n in CASES if n != "Interp1D"], *QUICK))
@pytest.mark.thinned
def test_new_sizes_need_no_recompiling(name):
    with nthgrad.backend("portable"):
        assert_compiles_once(CASES[name], fullgraph=name in KERNELS, backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KERNELS, "rootfinder", "solve"])
def test_new_sizes_need_no_recompiling_by_inductor(name):
    assert_compiles_once(CASES[name], fullgraph=name in KERNELS)


@pytest.mark.parametrize("name", ["grid_sample", "ms_deform_attn", "filtered_lrelu", "rootfinder"])
def test_a_checkpoint_keeps_only_its_inputs(name):
    def kept_elements(function):
        counts = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: counts.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            function(*leaves)
        return sum(counts)

    ours, leaves = squashed(CASES[name].ours), leaves_of(CASES[name].arguments())
    inputs = sum(leaf.numel() for leaf in leaves)
    assert kept_elements(lambda *x: checkpoint(ours, *x, use_reentrant=False)) <= inputs
    assert kept_elements(ours) >= 2 * inputs  # The operator's own tensors pass through the hooks.
