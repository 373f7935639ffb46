import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import grid_sample as imported_earlier
from torch.testing import assert_close

import nthgrad
from tests.deformable import convolution_cases
from tests.derivatives import assert_same_derivatives
from tests.memory import channels_last, reversed_axes, spaced
from tests.sampling import reference
from tests.sampling.cases import case, image_and_grid


def functions():
    return F.grid_sample, F.affine_grid, torch.grid_sampler_2d, torch.grid_sampler_3d


@pytest.mark.parametrize(
    ("dims", "foreign"),
    [
        (2, lambda x, g: F.grid_sample(input=x, grid=g, align_corners=False)),
        (2, lambda x, g: torch.grid_sampler_2d(x, g, 0, 0, False)),
        (3, lambda x, g: torch.grid_sampler_3d(x, g, 0, 0, False)),
        (3, lambda x, g: imported_earlier(x, g, align_corners=False)),
    ],
)
def test_patched_code_gains_forward_mode(dims, foreign):
    with nthgrad.patch():
        assert_same_derivatives(foreign, reference.grid_sample, image_and_grid(dims), "ff")


def test_a_patched_spatial_transformer():
    _, expected, arguments = case("warp_affine")
    with nthgrad.patch():
        assert_same_derivatives(
            lambda x, theta: F.grid_sample(x, F.affine_grid(theta, (2, 3, 5, 7))),
            expected,
            arguments,
            "rf",
        )


def test_the_last_patch_to_end_restores_pytorch():
    originals = functions()
    first, second = nthgrad.patch(), nthgrad.patch()
    first.undo()
    first.undo()
    assert not set(functions()) & set(originals)
    second.undo()
    assert functions() == originals


def test_an_exception_ends_the_patch():
    originals = functions()
    with pytest.raises(ValueError, match="mode"), nthgrad.patch():
        F.grid_sample(*image_and_grid(), mode="unknown")
    assert functions() == originals


def test_patched_code_compiles():
    arguments = image_and_grid()
    compiled = torch.compile(
        lambda x, g: F.grid_sample(x, g, "bspline2"), fullgraph=True, backend="aot_eager"
    )
    with nthgrad.patch():
        assert_close(compiled(*arguments), reference.grid_sample(*arguments, "bspline2"))


@pytest.mark.slow
def test_a_compiler_first_used_under_the_patch_works_after_it():
    program = """
import torch, nthgrad
def model(x, g):
    return torch.grid_sampler_2d(x, g, 0, 0, False) + torch.nn.functional.grid_sample(x, g)
def run():
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)).item() == 2
with nthgrad.patch():
    run()
run()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def outcome(function, *tensors):
    """Return the result, and its gradients as the backward pass lays them out."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    weights = torch.arange(output.numel()).view(output.shape).cos()
    return [output, *torch.autograd.grad((output * weights).sum(), leaves)]


def assert_invisible(function, *tensors):
    expected = outcome(function, *tensors)
    with nthgrad.patch():
        assert_close(outcome(function, *tensors), expected, check_stride=True)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.thinned
def test_drawn_calls_have_pytorchs_values_and_strides(seed):
    draw, dims = random.Random(seed), 2 + (seed % 3 == 0)
    torch.manual_seed(seed)
    batch, channels, *lengths = (draw.randint(1, 4) for _ in range(2 + 2 * dims))
    shapes = (
        (batch, channels, *lengths[:dims]),
        (batch, *lengths[dims:], dims),
        (batch, dims, dims + 1),
    )
    image, grid, theta = (
        draw.choice([torch.clone, channels_last, reversed_axes, spaced])(
            torch.randn(shape).double()
        )
        for shape in shapes
    )
    mode = draw.choice(["bilinear", "nearest", "bicubic"][: 5 - dims])
    padding, aligned = draw.choice(["zeros", "border", "reflection"]), draw.random() < 0.5
    assert_invisible(lambda x, g: F.grid_sample(x, g, mode, padding, aligned), image, grid)
    size = [batch, channels, *(length + aligned for length in lengths[dims:])]
    assert_invisible(lambda t: F.affine_grid(t, size, aligned), theta)


def test_kornias_warps():
    from kornia.geometry import transform

    image, noise = channels_last(torch.rand(2, 3, 7, 8).double()), torch.randn(2, 3, 3).double()
    matrix = torch.eye(3) + noise / 20
    assert_invisible(lambda x, m: transform.warp_perspective(x, m, (5, 6)), image, matrix)
    assert_invisible(
        lambda x, m: transform.warp_affine(x, m[:, :2], (5, 6), "bicubic"), image, matrix
    )
    assert_invisible(transform.rotate, image, 30 * noise[:, 0, 0])
    assert_invisible(transform.remap, image, *(6 * torch.rand(2, 2, 4, 5).double()))


@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs TorchScript")
def test_monais_warps():
    from monai.data import MetaTensor
    from monai.networks import blocks, layers
    from monai.transforms import Affine

    volume, flow = (
        channels_last(torch.rand(1, 2, 4, 5, 6).double()),
        torch.randn(1, 3, 4, 5, 6).double(),
    )
    assert_invisible(blocks.Warp(), volume, flow)
    assert_invisible(layers.AffineTransform(), volume, torch.eye(4) + flow[:, 0, :, :4, 0] / 9)
    turn = Affine(rotate_params=0.3, image_only=True)
    expected = turn(MetaTensor(volume[0]))
    with nthgrad.patch():
        got = turn(MetaTensor(volume[0]))
    assert_close((got.as_tensor(), got.affine), (expected.as_tensor(), expected.affine))


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_nthgrad_lacks_goes_to_pytorch():
    image, grid = (tensor.float() for tensor in image_and_grid())
    image = torch.quantize_per_tensor(image, 0.1, 128, torch.quint8)
    expected = F.grid_sample(image, grid, align_corners=False)
    with nthgrad.patch():
        assert torch.equal(F.grid_sample(image, grid, align_corners=False), expected)


def test_errors_are_pytorchs():
    image, grid = image_and_grid()
    for given in [(image.int(), grid), (image, grid[:1]), (image, grid[..., :1]), (image, None)]:
        with pytest.raises((RuntimeError, TypeError)) as expected:
            F.grid_sample(*given, align_corners=False)
        with nthgrad.patch(), pytest.raises(expected.type) as got:
            F.grid_sample(*given, align_corners=False)
        assert (got.type, str(got.value)) == (expected.type, str(expected.value))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_scripting_under_the_patch_keeps_the_originals():
    def model(x, theta):
        grid = F.affine_grid(theta, x.shape, align_corners=False)
        return F.grid_sample(x, grid, align_corners=False) + torch.grid_sampler_2d(
            x, grid, 0, 1, True
        )

    given = case("warp_affine")[2]
    with nthgrad.patch():
        scripted = torch.jit.script(model)
    assert_close(scripted(*given), model(*given))


def test_torchvisions_operator_is_routed():
    """Its Python function ends in this call."""
    _, expected, tensors = convolution_cases.case(stride=(2, 1), padding=(1, 0))

    def foreign(x, offset, weight, bias, mask):
        steps = 2, 1, 1, 0, 1, 1
        return torch.ops.torchvision.deform_conv2d(
            x, weight, offset, mask, bias, *steps, 1, 1, True
        )

    original = vars(torch.ops.torchvision).get("deform_conv2d")
    with nthgrad.patch():
        assert_same_derivatives(foreign, expected, tensors, "rf")
    assert vars(torch.ops.torchvision).get("deform_conv2d") is original


def test_a_patch_has_a_public_type():
    with nthgrad.patch() as patch:
        assert isinstance(patch, nthgrad.Patch)
