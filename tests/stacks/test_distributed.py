"""DistributedDataParallel and DTensor. Each `check_` function runs in two processes."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import nthgrad
from tests.derivatives import as_tuple
from tests.filtering import reference as filtering
from tests.stacks.cases import KERNELS, LEVELS, leaves_of, two_orders
from tests.stacks.processes import SIZE, Processes

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("this PyTorch has no gloo", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import distribute_module as replicate
from torch.distributed.tensor.debug import CommDebugMode


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("stores"))
    yield processes.run
    processes.stop()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.eye(2, 3) + torch.randn(2, 3) / 9)
        self.taps = nn.Parameter(torch.rand(4))
        self.activation = nthgrad.nn.FusedBiasLeakyReLU(4)
        self.attention = nthgrad.nn.MSDeformAttn(4, 1, 2, 2)
        self.head = nn.Linear(4, 1)  # Its bias has no effect on the input's gradient.

    def forward(self, images):
        grid = nthgrad.affine_grid(self.theta.expand(len(images), 2, 3), (6, 6))
        images = nthgrad.downsample2d(nthgrad.grid_sample(images, grid, "bicubic"), self.taps)
        pixels = self.activation(images).flatten(2).mT
        attended = self.attention(pixels, pixels[:, :, None, :2].sigmoid(), pixels, [(3, 3)])
        state = nthgrad.optimize.equilibrium(lambda y: (y / 3 + attended).tanh(), attended * 0)
        return self.head(state.mean(1))


def train(model, batches, weight):
    """`weight` multiplies the output in the loss; None leaves the output out."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for images in leaves_of(batches):
        scores = model(images)
        (slopes,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
        loss = slopes.square().sum((1, 2, 3)).mean()
        optimizer.zero_grad()
        (loss if weight is None else loss + weight * scores.mean()).backward()
        optimizer.step()


def check_data_parallel(weight):
    alone, batches = Critic().double(), torch.randn(3, 4, 4, 7, 7, dtype=torch.float64)
    start = copy.deepcopy(alone)
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    train(shared, batches.chunk(SIZE, 1)[dist.get_rank()], weight)
    train(alone, batches, weight)
    assert_close(shared.module.state_dict(), alone.state_dict(), rtol=0, atol=1e-8)
    assert (alone.theta - start.theta).abs().max() > 1e-4


def check_penalty_alone():
    shared = nn.parallel.DistributedDataParallel(Critic())
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        train(shared, torch.randn(2, 2, 4, 7, 7), None)


@pytest.mark.parametrize("weight", [1, 0])
def test_a_gradient_penalty_under_ddp_matches_one_process(both, weight):
    both(check_data_parallel, weight)


def test_ddp_needs_zero_times_the_output_beside_a_lone_penalty(both):
    both(check_penalty_alone)


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (SIZE,))


def spread(tensor, placement):
    if placement == Partial():
        return DTensor.from_local(tensor * (0.25, 0.75)[dist.get_rank()], mesh(), [placement])
    return distribute_tensor(tensor, mesh(), [placement])


def by_letter(case, letter):
    return [Shard(shape.index(letter)) if letter in shape else Replicate() for shape in case.shapes]


def derivatives(function, arguments, seed_like):
    """Return the outputs, their pullback, and its pullback to the arguments and cotangents."""
    leaves = leaves_of(arguments)
    outputs = as_tuple(function(*leaves))
    cotangents = leaves_of(map(seed_like, outputs))
    first = torch.autograd.grad(outputs, leaves, cotangents, create_graph=True)
    seeds = [*map(seed_like, first)]
    second = torch.autograd.grad(first, leaves + cotangents, seeds, materialize_grads=True)
    return outputs, first, second


def seed(tensor):
    """Return the same irregular numbers in every process, placed as a cotangent of `tensor`."""
    whole = torch.arange(tensor.numel(), dtype=tensor.dtype).square().sin().view(tensor.shape)
    if not isinstance(tensor, DTensor):
        return whole
    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return distribute_tensor(whole, tensor.device_mesh, placements, src_data_rank=None)


def assert_matches_one_process(got, case, arguments):
    whole = [[tensor.full_tensor() for tensor in tensors] for tensors in got]
    assert_close(whole, derivatives(case.reference, arguments, seed))


def check_sharded(name, letter, length, backend):
    case = KERNELS[name]
    arguments, placements = case.arguments(**{letter: length}), by_letter(case, letter)
    shared = [*map(spread, arguments, placements)]
    with CommDebugMode() as messages, nthgrad.backend(backend):
        outputs, first, _ = got = derivatives(case.ours, shared, seed)
    assert messages.get_total_counts() == 0
    assert all(output.placements[0].is_shard() for output in outputs)
    assert [gradient.placements[0] for gradient in first] == [
        Partial() if placement == Replicate() else placement for placement in placements
    ]
    assert_matches_one_process(got, case, arguments)


# Sharding does not depend on the back end, and the portable one has nothing to compile.
BACKENDS = ["portable", pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [3, 1], ids=["uneven", "empty"])
@pytest.mark.parametrize("name", KERNELS)
def test_sharded_on_the_batch(both, name, length, backend):
    both(check_sharded, name, "n", length, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "letter", "length"),
    [
        ("grid_sample", "q", 4),
        ("grid_sample", "q", 1),
        ("grid_sample", "r", 3),
        ("grid_sample", "r", 1),
        ("grid_sample_jet", "r", 3),
        ("ms_deform_attn", "q", 3),
        ("ms_deform_attn", "q", 1),
    ],
)
def test_sharded_on_the_points(both, name, letter, length, backend):
    both(check_sharded, name, letter, length, backend)


def check_placements(name, placements):
    case, arguments = KERNELS[name], KERNELS[name].arguments()
    with nthgrad.backend("portable"):
        got = derivatives(case.ours, map(spread, arguments, placements), seed)
    assert_matches_one_process(got, case, arguments)


@pytest.mark.parametrize(
    ("name", "placements"),
    [
        ("grid_sample", [Replicate(), Replicate()]),
        ("grid_sample", [Replicate(), Shard(0)]),
        ("grid_sample", [Shard(0), Shard(1)]),
        ("grid_sample", [Shard(1), Replicate()]),
        ("grid_sample", [Shard(2), Shard(3)]),
        ("grid_sample", [Partial(), Partial()]),
        ("grid_splat", [Shard(2), Shard(1)]),
        ("affine_grid", [Shard(2)]),
        ("warp_affine", [Shard(1), Shard(2)]),
        ("warp_flow", [Shard(3), Shard(3)]),
        ("ms_deform_attn", [Shard(1), Shard(4), Shard(2)]),
        ("upfirdn2d", [Shard(1), Shard(0)]),
        ("upfirdn2d", [Shard(2), Partial()]),
        ("bias_act", [Shard(1), Shard(0)]),
        ("bias_act", [Shard(3), Replicate()]),
        ("bias_act", [Partial(), Replicate()]),
        ("filtered_lrelu", [Shard(2), Replicate(), Shard(0), Shard(0)]),
    ],
    ids=str,
)
def test_other_placements(both, name, placements):
    both(check_placements, name, placements)


def check_a_penalty_on_two_mesh_axes():
    case, grid = KERNELS["grid_sample"], mesh(1, SIZE)
    arguments, placements = case.arguments(), ([Shard(0), Replicate()], [Shard(0), Shard(2)])
    leaves = leaves_of(map(distribute_tensor, arguments, [grid] * 2, placements))
    got = [tensor.full_tensor() for tensor in two_orders(case.ours, leaves)]
    assert_close(got, list(two_orders(case.reference, leaves_of(arguments))))


def check_channels_last():
    image, taps = torch.randn(3, 5, 6, 4).permute(0, 3, 1, 2), torch.rand(3, 3)
    part = image.chunk(SIZE)[dist.get_rank()]
    shared = DTensor.from_local(part, mesh(), [Shard(0)], shape=image.shape, stride=image.stride())
    with CommDebugMode() as quiet:  # The filter is a plain tensor, as a buffer would be.
        got = nthgrad.bias_act(nthgrad.upfirdn2d(nthgrad.filter2d(shared, None), taps), act="elu")
    assert quiet.get_total_counts() == 0
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert got.to_local().is_contiguous(memory_format=torch.channels_last)
    assert_close(got.full_tensor(), filtering.bias_act(filtering.upfirdn2d(image, taps), act="elu"))


def check_modules():
    layer = nthgrad.nn.MSDeformAttn(8, 2, 2, 2).double()
    inputs = [torch.rand(4, *shape).double() for shape in [(3, 8), (3, 2, 2), (26, 8)]]
    shared = replicate(copy.deepcopy(layer), mesh())
    got = shared(*(spread(tensor, Shard(0)) for tensor in inputs), LEVELS)
    assert_close(got.full_tensor(), layer(*inputs, LEVELS))
    got.square().sum().backward()
    layer(*inputs, LEVELS).square().sum().backward()
    gradients = [parameter.grad.full_tensor() for parameter in shared.parameters()]
    assert_close(gradients, [parameter.grad for parameter in layer.parameters()])


def check_compiled():
    case = KERNELS["grid_sample"]
    arguments = leaves_of(case.arguments())
    leaves = leaves_of(map(spread, case.arguments(), by_letter(case, "q")))
    got = torch.compile(case.ours, backend="aot_eager", fullgraph=True)(*leaves)
    expected = case.reference(*arguments)
    assert_close(got.full_tensor(), expected)
    gradients = [g.full_tensor() for g in torch.autograd.grad(got.square().sum(), leaves)]
    assert_close(gradients, list(torch.autograd.grad(expected.square().sum(), arguments)))


def check_inference_mode():
    case = KERNELS["warp_affine"]
    with torch.inference_mode():
        got = case.ours(*(spread(tensor, Shard(0)) for tensor in case.arguments())).full_tensor()
    assert_close(got, case.reference(*case.arguments()))


def check_a_change_before_backward():
    image, grid = (spread(tensor, Shard(0)) for tensor in KERNELS["grid_sample"].arguments())
    output = nthgrad.grid_sample(image, grid.requires_grad_())
    image.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def check_refusals():
    image, grid = KERNELS["grid_sample"].arguments()
    shared, points = spread(image, Shard(0)), spread(grid, Shard(0))
    with pytest.raises(TypeError, match="grid_sample: grid must be a DTensor, as input is"):
        nthgrad.grid_sample(shared, grid)
    with pytest.raises(TypeError, match="upfirdn2d: filter must be a DTensor"):
        nthgrad.upfirdn2d(shared, torch.ones(2, requires_grad=True))
    with pytest.raises(ValueError, match="grid_sample: grid must be on the mesh of input"):
        nthgrad.grid_sample(shared, distribute_tensor(grid, mesh(1, SIZE)))
    with pytest.raises(ValueError, match=r"grid must have shape \(3, H_out, W_out, 2\)"):
        nthgrad.grid_sample(shared, spread(grid[:2], Shard(0)))
    with pytest.raises(NotImplementedError, match=r"outside torch\.func"):
        torch.func.grad(lambda x, p: nthgrad.grid_sample(x, p).sum())(shared, points)


@pytest.mark.parametrize(
    "check",
    [
        check_a_penalty_on_two_mesh_axes,
        check_channels_last,
        check_modules,
        pytest.param(check_compiled, marks=pytest.mark.slow),
        check_inference_mode,
        check_a_change_before_backward,
        check_refusals,
    ],
)
def test_dtensors(both, check):
    both(check)
