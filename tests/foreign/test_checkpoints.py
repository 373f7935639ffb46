import functools
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import nthgrad
from tests.foreign import zoo
from tests.foreign.chains import BATCHED, FUNCTIONAL, PLAIN, POINT, assert_chains, derivative


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


saving = functools.partial(checkpoint, use_reentrant=False)


def with_argument(run, sine):
    return lambda x: run(lambda y, power: sine(y**power).exp(), x, 2)


def with_captured_tensor(run, sine):
    def function(x):
        scale = x.cos()
        return run(lambda y: {"out": sine(y * scale), "same": scale}, x)["out"]

    return function


def with_swapped_parameters(run, sine):
    class Layer(nn.Linear):
        def forward(self, x):
            return run(lambda y: sine(super(Layer, self).forward(y)), x)

    layer = Layer(3, 3, dtype=torch.float64)
    return lambda x: functional_call(layer, {"weight": x.outer(x), "bias": x.exp()}, (x,))


def nested(run, sine):
    return lambda x: run(lambda y: run(sine, y * x).tanh() * run(torch.cos, y), x)


@pytest.mark.parametrize(
    "make", [with_argument, with_captured_tensor, with_swapped_parameters, nested]
)
def test_every_order_and_mode(make):
    chains = [*FUNCTIONAL, *BATCHED, "bf", "bd", "bff", "bvf", "bfv", "br", "bfr"]
    # PyTorch's own second run reads a module's parameters anew, and this one is left to it.
    chains += [] if make is with_swapped_parameters else PLAIN
    assert_chains(make(saving, zoo.sine), make(directly, torch.sin), chains)


@pytest.mark.parametrize("chain", ["ba", "bf", "rr"])
def test_the_reentrant_kind(chain):
    with nthgrad.any_order():
        got = derivative(lambda x: checkpoint(torch.sin, x, use_reentrant=True), chain)
    assert_close(got, derivative(torch.sin, chain))


@pytest.mark.parametrize("chain", ["bf", "bd", "rr", "fr", "rf"])
def test_dropout_keeps_its_mask(chain):
    def result(run):
        torch.manual_seed(1)
        function = lambda x: run(lambda y: torch.dropout(y, 0.5, True).sin(), x)  # noqa: E731
        return derivative(function, chain, POINT.repeat(8)), torch.rand(1)

    with nthgrad.any_order():
        got = result(saving)
    assert_close(got, result(directly))


def test_the_backward_may_come_after_the_block():
    kernel, x = zoo.KERNELS["Fused"], POINT.clone().requires_grad_()
    with nthgrad.any_order(references={kernel: torch.sin}):
        y = saving(lambda x: kernel.apply(x * x), x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()
    assert_close(x.grad, 2 * (x * x).cos() - 4 * x * x * (x * x).sin())


def test_a_result_that_the_function_stores_keeps_its_derivative():
    def function(x):
        extra = []
        y = saving(lambda y: extra.append(y.sin()) or y.cos(), x)
        return y * extra[0]

    with nthgrad.any_order():
        for chain in ("rr", "bf"):
            assert_close(
                derivative(function, chain), derivative(lambda x: x.sin() * x.cos(), chain)
            )


def test_a_function_that_caches_is_refused():
    def loss(x):
        cache = functools.cache(lambda: x.exp())
        return saving(lambda y: y * cache(), 2 * x).sum()

    with nthgrad.any_order(), pytest.raises(RuntimeError, match="used other tensors"):
        grad(loss)(POINT)


class Peak(TorchDispatchMode):
    """The most bytes that operators' results have held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result._is_zerotensor():
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.most = max(self.most, sum(self.sizes.values()))
        return result


def train_on_jvp(model, run, x):
    jvp(run, (x,), (x,))[1].square().sum().backward()


def train_on_duals(model, run, x):
    with torch.autograd.forward_ad.dual_level():
        output = run(torch.autograd.forward_ad.make_dual(x, x))
        tangent = torch.autograd.forward_ad.unpack_dual(output).tangent
    tangent.square().sum().backward()


def functional_gradient(model, run, x):
    grad(lambda x: run(x).square().sum())(x)


@pytest.mark.parametrize("step", [train_on_jvp, train_on_duals, functional_gradient])
def test_it_still_saves_memory(step):
    model = nn.Sequential(*(m for _ in range(36) for m in (nn.Linear(4, 4), nn.Tanh())))
    x, peaks = torch.randn(4096, 4), []
    for run in (model, lambda x: checkpoint_sequential(model, 9, x, use_reentrant=False)):
        with nthgrad.any_order(), Peak() as peak:
            step(model, run, x)
        peaks.append(peak.most)
    # One of the nine segments is in memory at a time, beside the inputs of all.
    assert peaks[1] < 0.5 * peaks[0]


@pytest.mark.parametrize("chain", ["d", "f", "bd", "bf", "fr"])
def test_an_operator_whose_forward_mode_is_its_transposed_backward(chain):
    def factor(x):
        return torch.linalg.cholesky(x.outer(x) + torch.eye(3))[-1]

    assert_chains(lambda x: saving(factor, x), factor, [chain])


def test_a_block_within_a_checkpoint_holds_for_its_own_part_alone():
    def region(x):
        with nthgrad.any_order():
            y = zoo.sine(x)
        return zoo.SavesOutput.apply(y)

    got = derivative(lambda x: saving(region, x), "ba")
    assert_close(got, derivative(lambda x: x.sin().tanh(), "ba"))


@pytest.mark.parametrize("chain", ["ba", "baa", "bd", "bf", "br"])
def test_the_checkpoint_of_torch_distributed(chain):
    from torch.distributed._composable import checkpoint as as_hooks

    class Sine(nn.Module):
        def forward(self, x):
            return zoo.sine(x).exp()

    assert_chains(as_hooks(Sine()), lambda x: x.sin().exp(), [chain])
