"""What every kernel operator promises. A subclass gives `case`: (ours, reference, arguments)."""

from functools import partial

import pytest
import torch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad._core import gradients
from tests.derivatives import (
    as_tuple,
    assert_matches_float64,
    assert_same_derivatives,
    loss_of,
    sequences,
    value_and_gradients,
)
from tests.memory import channels_last, expanded, reversed_axes, spaced

_LONG_RUN = [pytest.param(modes, marks=pytest.mark.slow) for modes in ("ffff", "rffr")]


def with_gradients(function, *arguments):
    slopes = grad(loss_of(function), tuple(range(len(arguments))))(*arguments)
    return *as_tuple(function(*arguments)), *slopes


class Contract:
    @pytest.fixture(autouse=True)
    def _small_operands_are_dropped_like_large_ones(self, monkeypatch):
        monkeypatch.setattr(gradients, "_WORTH_DROPPING", 1)

    @pytest.mark.parametrize("modes", [*sequences(2), "rrrr", "frrf", *_LONG_RUN])
    @pytest.mark.pairwise
    def test_nested_modes(self, backend, case, modes):
        ours, reference, arguments = case
        assert_same_derivatives(ours, reference, arguments, modes)

    def test_each_gradient_alone(self, backend, case):
        """Less is saved then, but a second derivative still finds its way to the argument."""

        def two_orders(function, place):
            leaves = [t.clone().requires_grad_(n == place) for n, t in enumerate(arguments)]
            outputs, leaf = as_tuple(function(*leaves)), leaves[place]
            (first,) = torch.autograd.grad(loss_of(lambda: outputs)(), leaf, create_graph=True)
            (plain,) = torch.autograd.grad(outputs[0].sum(), leaf, create_graph=True)
            assert plain.requires_grad or function is reference
            return first, *torch.autograd.grad((first + plain).square().sum(), leaf)

        ours, reference, arguments = case
        for place in range(len(arguments)):
            assert_close(two_orders(ours, place), two_orders(reference, place))

    @pytest.mark.large
    def test_vmap_equals_a_loop(self, backend, case):
        ours, reference, arguments = case
        everything = tuple(range(len(arguments)))
        for batched in [everything, *zip(everything)]:
            axes = tuple(-1 if place in batched else None for place in everything)
            entries = [
                [a if axis is None else a * scale for a, axis in zip(arguments, axes, strict=True)]
                for scale in (1.0, 0.7, -0.4)
            ]
            stacked = [
                versions[0] if axis is None else torch.stack(versions, axis)
                for versions, axis in zip(zip(*entries, strict=True), axes, strict=True)
            ]
            expected = [with_gradients(reference, *entry) for entry in entries]
            got = vmap(partial(with_gradients, ours), axes)(*stacked)
            assert_close(got, (*map(torch.stack, zip(*expected, strict=True)),))

    @pytest.mark.large
    @pytest.mark.parametrize("transform", [jacfwd, jacrev])
    def test_jacobians_of_jacobians(self, backend, case, transform):
        ours, reference, arguments = case
        everything = tuple(range(len(arguments)))
        assert_close(
            transform(transform(loss_of(ours), everything), everything)(*arguments),
            hessian(loss_of(reference), everything)(*arguments),
        )

    @pytest.mark.large
    def test_pytorchs_checks_with_batched_gradients(self, backend, case):
        ours, _, arguments = case
        leaves = [argument.requires_grad_() for argument in arguments]
        options = {"check_batched_grad": True, "fast_mode": True}
        forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
        assert torch.autograd.gradcheck(ours, leaves, **options, **forward)
        assert torch.autograd.gradgradcheck(ours, leaves, check_fwd_over_rev=True, **options)

    @pytest.mark.large
    def test_batched_gradients_keep_their_graph(self, backend, case):
        def penalty_gradients(function, vectorize):
            leaves = tuple(argument.clone().requires_grad_() for argument in arguments)
            jacobians = torch.autograd.functional.jacobian(
                lambda *given: as_tuple(function(*given))[-1].sin().flatten()[:5],
                leaves,
                True,
                vectorize=vectorize,
            )
            return torch.autograd.grad(sum(j.square().sum() for j in jacobians), leaves)

        ours, reference, arguments = case
        assert_close(penalty_gradients(ours, True), penalty_gradients(reference, False))

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_compile(self, case, dynamic):
        torch.compiler.reset()
        ours, reference, arguments = case
        compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        assert_close(
            value_and_gradients(compiled, *arguments), value_and_gradients(reference, *arguments)
        )

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    @pytest.mark.pairwise
    def test_dtypes(self, backend, case, dtype):
        ours, reference, (data, *others) = case
        assert_matches_float64(ours, reference, [data.to(dtype), *(t.to(dtype) for t in others)])
        assert_matches_float64(ours, reference, [data.to(dtype), *(t.float() for t in others)])

    @pytest.mark.parametrize("layout", [channels_last, reversed_axes, spaced, expanded])
    @pytest.mark.pairwise
    def test_strides(self, backend, case, layout):
        ours, reference, arguments = case
        arguments = [layout(tensor) if tensor.ndim > 1 else spaced(tensor) for tensor in arguments]
        assert_matches_float64(ours, reference, arguments)
        output, pull = torch.func.vjp(ours, *arguments)
        cotangents = [layout(torch.randn(t.shape, dtype=t.dtype)) for t in as_tuple(output)]
        cotangent = (*cotangents,) if isinstance(output, tuple) else cotangents[0]
        assert_close(pull(cotangent), torch.func.vjp(reference, *arguments)[1](cotangent))

    def test_functionalize(self, case):
        def edited(function):
            return lambda first, *others: as_tuple(function(first.clone().mul_(2), *others))

        ours, reference, arguments = case
        expected = with_gradients(edited(reference), *arguments)
        assert_close(with_gradients(functionalize(edited(ours)), *arguments), expected)
        assert_close(functionalize(partial(with_gradients, edited(ours)))(*arguments), expected)

    def test_a_tensor_without_all_its_memory_is_refused(self, backend, case):
        """Also where the same call has succeeded before."""
        ours, _, arguments = case
        ours(*arguments)
        for place, argument in enumerate(arguments):
            for size in (0, argument.nbytes - 1):
                given = [tensor.clone() for tensor in arguments]
                given[place].untyped_storage().resize_(size)
                with pytest.raises(ValueError, match=f"bytes, got {size}"):
                    ours(*given)

    def test_meta_tensors_get_the_real_layouts(self, backend, case):
        ours, _, (data, *others) = case
        arguments = channels_last(data), *others
        real = value_and_gradients(ours, *arguments)
        meta = value_and_gradients(ours, *(argument.to("meta") for argument in arguments))
        assert all(tensor.is_meta for tensor in meta)
        assert [(t.shape, t.stride(), t.dtype) for t in meta] == [
            (t.shape, t.stride(), t.dtype) for t in real
        ]
