"""The Triton back end on a GPU (`pytest -m gpu`), in the emulator, and in the interpreter."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nthgrad
from nthgrad._core.operands import Layout
from nthgrad._jit.triton import launch
from nthgrad.deformable._attention import triton as attention
from tests.deformable import attention_cases
from tests.deformable.attention_cases import LEVELS
from tests.derivatives import (
    as_tuple,
    assert_matches_float64,
    assert_same_derivatives,
    loss_of,
    value_and_gradients,
)
from tests.filtering import reference as filtering
from tests.gpu.cases import CASES, make
from tests.gpu.devices import needs_gpu
from tests.memory import HOSTILE
from tests.sampling.cases import case, randn
from tests.sampling.reference import PADDINGS

on_gpu_only = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=needs_gpu)], indirect=True
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    with nthgrad.backend("triton"):
        yield request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def on(device, function):
    """Return a function of CPU tensors that computes on `device`."""
    return lambda *given: tuple(t.cpu() for t in as_tuple(function(*(g.to(device) for g in given))))


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    ours, reference, arguments = make(name)
    assert_matches_float64(on(device, ours), reference, arguments)


@pytest.mark.parametrize("name", ["bilinear", "attention", "up by 2", "tanh"])
@pytest.mark.parametrize("modes", ["frr"])
@pytest.mark.thinned
def test_order_three(device, name, modes):
    ours, reference, arguments = CASES[name][0]()
    assert_same_derivatives(on(device, ours), reference, arguments, modes)


@pytest.mark.parametrize("name", ["bilinear", "attention", "up by 2", "tanh"])
@pytest.mark.thinned
def test_vmap_over_the_second_tensor(device, name):
    def batched(function):
        axes = (None, 0, *[None] * len(others))
        return torch.func.vmap(torch.func.grad(loss_of(function), (0, 1)), axes)

    ours, reference, (data, second, *others) = CASES[name][0]()
    arguments = data, torch.stack([second, second * 0.9]), *others
    assert_close(on(device, batched(ours))(*arguments), batched(reference)(*arguments))


@pytest.mark.parametrize("padding", PADDINGS)
def test_hostile_coordinates_act_as_on_the_cpu(device, padding):
    ours, _, (image, grid) = case("grid_sample", 2, ("bilinear", padding))
    hostile = torch.tensor(HOSTILE)[torch.randint(len(HOSTILE), grid.shape)]
    arguments = image.float(), grid.float().where(torch.rand_like(grid) < 0.7, hostile)
    got = value_and_gradients(on(device, ours), *arguments)
    with nthgrad.backend("cpu"):
        assert_close(got, value_and_gradients(ours, *arguments), equal_nan=True)


def test_ties_fall_into_the_cells_that_the_cpu_picks(device):
    def warp(image, theta):
        return nthgrad.warp_affine(image, theta, (3 * 13, 3 * 19), "nearest", "reflection")

    arguments = torch.randn(1, 1, 26, 38), torch.eye(2, 3)[None] * 3
    (got,) = on(device, warp)(*arguments)
    with nthgrad.backend("cpu"):
        assert torch.equal(got, warp(*arguments))


@pytest.mark.usefixtures("deterministic")
class TestDeterministic:
    @pytest.mark.parametrize(
        "name", ["bilinear", "nearest", "channels-last", "attention", "attention, discrete"]
    )
    def test_values_and_gradients(self, device, name):
        ours, reference, arguments = make(name)
        assert_matches_float64(on(device, ours), reference, arguments)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_the_order_of_the_terms_does_not_matter(self, device, dtype):
        count = 600 if device == "cpu" else 1_000_000
        values, grid = (
            torch.randn(1, 1, count, dtype=dtype),
            torch.rand(1, count, 1, dtype=dtype) - 0.5,
        )
        splat, order = (
            on(device, lambda v, g: nthgrad.grid_splat(v, g, (4,))),
            torch.randperm(count),
        )
        assert_close(splat(values, grid), splat(values[..., order], grid[:, order]), rtol=0, atol=0)

    def test_each_pixel_keeps_its_own_scale_and_its_infinities(self, device):
        pairs = [(1e-30, 2e-30), (1e30, 2e30), (math.inf, 1), (math.inf, -math.inf), (0, 0)]
        values = torch.tensor(pairs)
        centres = ((torch.arange(5) * 2 + 1) / 5 - 1).repeat_interleave(2).view(1, -1, 1)
        (got,) = on(device, lambda v, g: nthgrad.grid_splat(v, g, (5,), "nearest"))(
            values.view(1, 1, -1), centres
        )
        assert_close(got.flatten(), values.sum(1), rtol=1e-6, atol=0, equal_nan=True)


class TestLevelsOnTheDevice:
    @pytest.fixture
    def attend(self, device, monkeypatch):
        if device == "cpu":
            monkeypatch.setattr(attention, "_stays_on_device", lambda _: True)

        def bind(shapes, starts):
            shapes, starts = (torch.tensor(given, device=device) for given in (shapes, starts))
            return on(
                device,
                lambda v, *p: nthgrad.ms_deform_attn(v, shapes, *p, level_start_index=starts),
            )

        return bind

    def test_good_ones(self, attend):
        _, composed, arguments = attention_cases.case()
        assert_matches_float64(attend(LEVELS, [0, 35, 47]), composed, arguments)

    @pytest.mark.parametrize(
        ("last", "starts"),
        [
            ((900, 900), 47),
            ((-1, -2), 47),
            ((1, 1), 47),
            ((2**62 + 1, 2**63 - 2), 47),
            ((1, 2), 10**9),
        ],
    )
    def test_bad_ones_give_nan_and_reach_nothing(self, attend, last, starts):
        function = attend([*LEVELS[:2], last], [0, 35, starts])
        output, value_gradient, *others = value_and_gradients(function, *attention_cases.inputs())
        assert all(result.isnan().all() for result in (output, *others))
        assert not value_gradient.any()


def test_new_sizes_reuse_the_kernels(device):
    def run(height, width):
        image, grid = torch.randn(2, 3, height, width), torch.randn(2, width, height, 2)
        value, *points = attention_cases.inputs([(height, width)], queries=height)
        for function, arguments in [
            (nthgrad.grid_sample, (image, grid)),
            (nthgrad.upsample2d, (image, torch.ones(4, 4))),
            (nthgrad.bias_act, (image, torch.ones(3))),
            (lambda v, *p: nthgrad.ms_deform_attn(v, [(height, width)], *p), (value, *points)),
        ]:
            value_and_gradients(on(device, function), *arguments)

    run(5, 5)
    built = launch._kernel.cache_info().misses
    run(7, 9)
    assert launch._kernel.cache_info().misses == built


def test_new_numbers_reuse_the_kernels(device):
    def run(number):
        image, filter, padding = randn(1, 2, 9, 8), randn(4, 3), (number, 2, 3 - number, number)
        for name, arguments, options in [
            ("bias_act", (image,), {"act": "lrelu", "clamp": 0.3 * number}),
            ("bias_act", (image,), {"act": "tanh", "gain": 0.7 - number}),
            (
                "upfirdn2d",
                (image, filter),
                {"up": (3, 3), "down": (2, 2), "padding": padding, "gain": number},
            ),
        ]:
            ours, reference = (partial(getattr(m, name), **options) for m in (nthgrad, filtering))
            assert_matches_float64(on(device, ours), reference, arguments)

    run(1)
    built = launch._kernel.cache_info().misses
    for number in (2, 3, 6):
        run(number)
    assert launch._kernel.cache_info().misses == built


def _divide(program, _):
    at = program.lanes([128], 0)
    number, divisor = program.load("numbers", at), program.integer("divisor")
    program.store("results", at, number // divisor)
    program.store("results", at + 128, number % divisor)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16, 2**16 + 1, 2**30 - 1])
def test_division_by_a_reciprocal_is_exact(device, divisor):
    multiples = torch.linspace(1, (2**31 - 1) // divisor, 63, dtype=torch.float64).long() * divisor
    numbers = torch.cat([multiples, multiples - 1, torch.tensor([0, 2**31 - 1])]).int()
    tensors = {"numbers": numbers.to(device), "results": numbers.new_empty(256).to(device)}
    layouts = {name: Layout(t.shape, t.stride(), t.dtype) for name, t in tensors.items()}
    start = launch.Launch(_divide, (), layouts, {"divisor": divisor}, 1).by_place([*tensors])
    start([*tensors.values()])
    assert torch.equal(tensors["results"].cpu(), torch.cat([numbers // divisor, numbers % divisor]))


def test_a_repeated_call_follows_its_tensors_alignment(device):
    memory = torch.randn(1 + 2 * 8 * 16, device=device)
    for start in (0, 0, 1, 1, 0):
        image = memory[start : start + 256].view(2, 8, 16)
        assert_close(nthgrad.bias_act(image, act="relu", gain=1), image.relu())


@on_gpu_only
def test_the_default_matches_pytorch_on_a_large_image(device):
    image, grid = (
        torch.randn(4, 3, 345, 456).double().cuda(),
        torch.randn(4, 300, 400, 2).double().cuda(),
    )
    with nthgrad.backend("auto"):
        got = value_and_gradients(nthgrad.grid_sample, image, grid)
    assert_close(
        got, value_and_gradients(lambda *a: F.grid_sample(*a, align_corners=False), image, grid)
    )


@on_gpu_only
@pytest.mark.parametrize("name", ["bilinear", "affine", "attention", "up by 2", "lrelu"])
def test_a_cuda_graph_captures_a_step_on_a_side_stream(device, name):
    ours, _, arguments = make(name)
    if name == "attention":
        shapes = torch.tensor(LEVELS, device=device)
        ours = lambda value, *points: nthgrad.ms_deform_attn(value, shapes, *points)  # noqa: E731
    inputs = [argument.cuda() for argument in arguments]

    def step():
        output, pull = torch.func.vjp(ours, *inputs)
        return output, *pull(torch.ones_like(output))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    inputs[0].mul_(0.5)
    graph.replay()
    assert_close(captured, step())
