"""The contract, and more of `torch.func`, compilation and autocast."""

import subprocess
import sys

import pytest
import torch
from torch.func import grad, hessian, jacfwd, vmap
from torch.testing import assert_close

import nthgrad
from tests.contract import Contract
from tests.derivatives import as_tuple, loss_of, value_and_gradients
from tests.memory import channels_last
from tests.sampling.cases import OPERATORS, case, image_and_grid


def small_case(operator):
    return case(operator, 2, ("bspline2",), channels=2, size=(3, 4), points=(1, 3))


class TestContract(Contract):
    @pytest.fixture(params=OPERATORS)
    def case(self, request):
        """Each order compiles a kernel, so only one operator goes in two dimensions."""
        if request.param == "grid_sample":
            return small_case(request.param)
        return case(request.param, 1, ("bspline3", "reflection"), 2, (5,), (3,))


@pytest.mark.large
def test_jacobians_outside_vmap(backend):
    ours, reference, (image, grid) = small_case("grid_sample")

    def second(function):
        return jacfwd(jacfwd(vmap(lambda g: function(image, g))))(torch.stack([grid, grid / 2]))

    assert_close(second(ours), second(reference))


def test_a_tensor_that_outlives_its_transform(backend):
    ours, reference, (image, grid) = small_case("grid_sample")
    kept = []
    grad(lambda points: kept.append(points * 1) or points.sum())(grid)
    image.requires_grad_()
    assert_close(
        torch.autograd.grad(ours(image, kept[0]).sum(), image),
        torch.autograd.grad(reference(image, grid).sum(), image),
    )


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
class TestCompile:
    def test_inductor_with_channels_last(self):
        def model(image, theta):
            grid = nthgrad.affine_grid(theta, image.shape)
            value, slope = nthgrad.grid_sample_jet(image * 2, grid)
            return value.sin() + slope.sum(-1) + nthgrad.warp_affine(image, theta)

        image, theta = case("warp_affine").arguments
        assert_close(
            value_and_gradients(torch.compile(model, fullgraph=True), channels_last(image), theta),
            value_and_gradients(model, image, theta),
        )

    @pytest.mark.parametrize("transform", [hessian, lambda f, wrt: jacfwd(jacfwd(f, wrt), wrt)])
    def test_second_derivatives_inside(self, transform):
        ours, reference, arguments = small_case("grid_sample")
        compiled = torch.compile(transform(loss_of(ours), 1), fullgraph=True, backend="aot_eager")
        assert_close(compiled(*arguments), hessian(loss_of(reference), 1)(*arguments))

    @pytest.mark.parametrize("operator", ["grid_sample", "warp_flow"])
    def test_dynamic_shapes_compile_once(self, operator):
        compiled = torch.compile(
            getattr(nthgrad, operator), fullgraph=True, dynamic=True, backend="aot_eager"
        )
        for stance, size, points in [
            ("default", (6, 7), (4, 5)),
            ("fail_on_recompile", (9, 8), (11, 6)),
        ]:
            _, reference, arguments = case(operator, size=size, points=points)
            with torch.compiler.set_stance(stance):
                got = value_and_gradients(compiled, *arguments)
            assert_close(got, value_and_gradients(reference, *arguments))


def test_eager_use_does_not_import_the_compiler():
    program = """
import sys, torch, nthgrad
image = torch.ones(1, 1, 2, 2, requires_grad=True)
nthgrad.grid_sample(image, torch.zeros(1, 1, 1, 2)).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("operator", OPERATORS)
def test_autocast_computes_in_float32(backend, operator):
    ours, reference, (data, position) = case(operator)
    data, position = data.bfloat16(), position.float()
    with torch.autocast("cpu", torch.bfloat16):
        got = value_and_gradients(ours, data, position)
    expected = value_and_gradients(reference, data.double(), position.double())
    assert_close(got[0], expected[0].float(), rtol=1e-4, atol=1e-4)
    assert (got[-2].dtype, got[-1].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_identity_grid_under_autocast_keeps_every_column(dtype):
    with torch.autocast("cpu", torch.bfloat16):
        grid = nthgrad.affine_grid(torch.eye(2, 3, dtype=dtype)[None], (1, 1, 2, 1024))
    assert grid[..., 0].unique().numel() == 1024


def test_tensor_subclasses_see_the_public_call():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    for operator in OPERATORS:
        ours, reference, (data, position) = case(operator)
        watched, seen = data.as_subclass(Watched), []
        got = as_tuple(ours(watched, position))[0]
        assert seen[0] is getattr(nthgrad, operator)
        assert_close(got.as_subclass(torch.Tensor), as_tuple(reference(data, position))[0])


def test_lazy_tensors_are_materialised(backend):
    image, grid = image_and_grid()
    negated = torch.complex(image, image).conj().imag
    assert negated.is_neg()
    assert_close(nthgrad.grid_sample(negated, grid), -nthgrad.grid_sample(image, grid))
    zeros = torch._efficientzerotensor(image.shape, dtype=image.dtype)
    assert not nthgrad.grid_sample(zeros, grid).any()
