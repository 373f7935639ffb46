"""Training on a derivative in two processes gives the gradients of one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from tests.stacks.processes import SIZE, Processes


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    started = Processes(tmp_path_factory.mktemp("stores"))
    yield started
    started.stop()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True) for _ in "ab")
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(8, 1, bias=False)
        self.is_checkpointed = False

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.is_checkpointed else layer(x)
        return self.head(x).sin()


def on_jvp(model, x):
    return torch.func.jvp(model, (x,), (x.cos(),))[1].square().mean()


def on_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))[1].square().mean()


def on_penalty(model, x):
    score = model(x := x.clone().requires_grad_())
    return torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().mean()


def on_functional_penalty(model, x):
    return torch.func.grad(lambda x: model(x).sum())(x).square().mean()


def on_value(model, x):
    return model(x).square().mean()


def replicate(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (SIZE,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


ENGINES = {
    "ddp": replicate,
    "ddp that looks for unused parameters": lambda m: replicate(m, find_unused_parameters=True),
    "fully_shard": shard,
}


def train(engine, is_checkpointed):
    alone = Encoder().double()
    copied = copy.deepcopy(alone)
    copied.is_checkpointed = is_checkpointed
    model = ENGINES[engine](copied)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (alone, model)]
    losses = [on_jvp, on_tangent, on_penalty, on_value, on_penalty, on_jvp]
    if engine != "ddp that looks for unused parameters":
        losses += [on_functional_penalty, on_value]
    for loss in losses:
        x = torch.randn(SIZE, 3, 8, dtype=torch.float64)
        with nthgrad.any_order():
            values = loss(alone, x), loss(model, x[dist.get_rank()][None])
        for value in values:
            value.backward()
        for expected, shared in zip(alone.parameters(), model.parameters(), strict=True):
            got = shared.grad.full_tensor() if engine == "fully_shard" else shared.grad
            assert_close(got, expected.grad, rtol=1e-10, atol=1e-12, msg=lambda m: f"{loss}: {m}")  # noqa: B023
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.thinned
def test_gradients_are_those_of_one_process(processes, engine, is_checkpointed):
    processes.run(train, engine, is_checkpointed)


def watch_memory():
    model, x = shard(Encoder()), torch.randn(1, 3, 8)
    gathered = []
    model.layers[0].register_forward_pre_hook(lambda m, _: gathered.append(m.linear1.weight))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for loss, is_kept in ((on_jvp, False), (on_penalty, True), (on_tangent, False)):
        with nthgrad.any_order():
            value = loss(model, x)
        assert bool(gathered[-1].untyped_storage().nbytes()) == is_kept, loss
        value.backward()
        optimizer.step()


def test_only_a_penalty_keeps_the_gathered_parameters(processes):
    processes.run(watch_memory)
