import gc
import random
import subprocess
import sys
import weakref

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import nthgrad
from tests.foreign import zoo
from tests.foreign.chains import BATCHED, FUNCTIONAL, PLAIN, POINT, assert_chains, derivative

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
SECOND = ["ba", "rr", "fr", "da", "rf", "ff", "bd", "br"]


@pytest.mark.parametrize("name", zoo.FOLLOWED)
def test_every_order_and_mode(name):
    assert_chains(*zoo.FOLLOWED[name], FUNCTIONAL + PLAIN)


@pytest.mark.parametrize("name", [name for name in zoo.FOLLOWED if "no batch" not in name])
def test_under_vmap(name):
    assert_chains(*zoo.FOLLOWED[name], BATCHED)


@pytest.mark.parametrize("name", zoo.KERNELS)
def test_a_kernel_has_its_first_derivative_and_refuses_the_next(name):
    kernel = zoo.caller_of(zoo.KERNELS[name])
    assert_chains(kernel, torch.sin, ["b", "a", "r"])
    for chain in SECOND:
        with nthgrad.any_order(), pytest.raises(NotImplementedError, match=f"{name}: plain"):
            derivative(kernel, chain)


def test_outside_the_block_nothing_changes():
    with nthgrad.any_order():
        pass
    with pytest.raises(RuntimeError, match="setup_context"):
        derivative(zoo.sine, "r")
    assert not torch.allclose(derivative(zoo.sine, "ba"), derivative(torch.sin, "ba"))


def test_what_was_bound_before_the_first_block_is_reached():
    program = """
import functools, torch, nthgrad
from tests.foreign import zoo
class Holder:
    shared = zoo.Sine.apply
    static = staticmethod(zoo.Sine.apply)
    def __init__(self):
        self.own = zoo.Sine.apply
def main(default=zoo.Sine.apply):
    local, holder, nested = zoo.Sine.apply, Holder(), [((zoo.Sine.apply,),)]
    bound = functools.partial(zoo.Sine.apply)
    with nthgrad.any_order():
        for f in (zoo.sine, Holder.shared, Holder.static, holder.own, default, local,
                  nested[0][0][0], bound):
            print(torch.func.grad(f)(torch.zeros(())).item(), end=" ")
main()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "1.0 " * 8, run.stderr


def test_a_plain_step_runs_each_rule_once_in_the_usual_node():
    calls = []
    Counted = zoo.function(
        "Counted",
        lambda ctx, x: calls.append("forward") or 2 * x,
        lambda ctx, g: calls.append("backward") or 2 * g,
    )
    with nthgrad.any_order():
        y = Counted.apply(POINT.clone().requires_grad_())
        y.sum().backward()
    assert (y.grad_fn.name(), calls) == ("CountedBackward", ["forward", "backward"])


@pytest.mark.parametrize("chain", ["b", "ba", "bd"])
@pytest.mark.parametrize("function", [zoo.sine, zoo.square, zoo.SavesOutput.apply])
def test_nothing_outlives_the_graph(function, chain):
    inputs = []

    def watched(x):
        inputs.append(weakref.ref((y := 2 * x).untyped_storage()))
        inputs.append(weakref.ref((result := function(y)).untyped_storage()))
        return result

    gc.disable()
    try:
        with nthgrad.any_order():
            derivative(watched, chain)
        assert [each() for each in inputs] == [None, None]
    finally:
        gc.enable()


def test_the_backward_pass_frees_the_inputs():
    x = 2 * POINT.clone().requires_grad_()
    memory = weakref.ref(x.untyped_storage())
    with nthgrad.any_order():
        loss = zoo.sine(x).sum()
    del x
    loss.backward()
    assert memory() is None


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        noise = torch.rand_like(x) * torch.empty_like(x).bernoulli_(0.7)
        ctx.save_for_backward((x * noise).cos() * noise)
        return (x * noise).sin()

    backward = staticmethod(zoo.times_saved)


def noisy(x):
    return (x * (torch.rand_like(x) * torch.empty_like(x).bernoulli_(0.7))).sin()


@pytest.mark.parametrize("chain", [*SECOND, "baa", "frf"])
def test_a_random_function_keeps_its_draws(chain):
    def result(function):
        torch.manual_seed(1)
        return derivative(function, chain, POINT.repeat(4)), torch.rand(1)

    with nthgrad.any_order():
        got = result(Noisy.apply)
    assert_close(got, result(noisy))


def test_each_entry_of_a_vmap_has_draws_of_its_own():
    def both(x):
        y, slope = jvp(Noisy.apply, (x,), (torch.ones_like(x),))
        return y, slope

    with nthgrad.any_order():
        y, slope = vmap(both, randomness="different")(torch.ones(16, 1, dtype=torch.float64))
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(both)(torch.ones(2, 1))
    assert len(y.unique()) > 4
    assert_close(slope, y.asin() * y.asin().cos())


def test_a_mask_from_another_generator_is_the_first_runs():
    def forward(ctx, x):
        ctx.mask = torch.tensor([random.random() < 0.5 for _ in x])
        ctx.save_for_backward(x.cos())
        return x.sin() * ctx.mask

    Masked = zoo.function("Masked", forward, lambda ctx, g: zoo.times_saved(ctx, g) * ctx.mask)
    x = POINT.repeat(8).requires_grad_()
    with nthgrad.any_order():
        y = Masked.apply(x)
    torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum().backward()
    assert_close(x.grad, -y)


def test_a_function_that_has_changed_since_is_refused():
    rate = [1.0]
    forward = zoo.saving(lambda x: rate[0] * (rate[0] * x).cos(), lambda x: (rate[0] * x).sin())
    x = POINT.clone().requires_grad_()
    with nthgrad.any_order():
        y = zoo.function("Drifting", forward, zoo.times_saved).apply(x)
    rate[0] = 2.0
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(slope, x.cos())
    with pytest.raises(NotImplementedError, match="another result when it runs again"):
        slope.sum().backward()


@pytest.mark.parametrize("chain", ["ba", "bd", "rr"])
def test_running_statistics_are_updated_once(chain):
    def forward(ctx, x, count):
        count += 1
        ctx.save_for_backward(x.cos())
        return x.sin()

    Counting = zoo.function("Counting", forward, lambda ctx, g: (zoo.times_saved(ctx, g), None))
    count = torch.zeros(())
    assert_chains(lambda x: Counting.apply(x, count), torch.sin, [chain])
    assert count == 1


def test_an_input_may_be_overwritten_unless_it_is_needed():
    def residual(function):
        return lambda x: (y := 1 * x).add_(function(y))

    assert_chains(residual(zoo.SavesOutput.apply), lambda x: x + x.tanh(), ["b", "ba", "baa"])
    assert_chains(residual(zoo.sine), lambda x: x + x.sin(), ["b", "a"])
    with nthgrad.any_order(), pytest.raises(NotImplementedError, match="has been overwritten"):
        derivative(residual(zoo.sine), "ba")


def test_one_tensor_as_two_arguments():
    def forward(ctx, a, b):
        ctx.save_for_backward(b.detach(), a.detach())
        return a * b

    Times = zoo.function("Times", forward, lambda ctx, g: (*(g * t for t in ctx.saved_tensors),))
    assert_chains(lambda x: Times.apply(x, x), torch.square, SECOND)
    assert_chains(lambda x: Times.apply(x, x.detach()), lambda x: x * x.detach(), SECOND)


def test_arguments_by_name():
    assert_chains(
        lambda x: zoo.ReturnsIntermediate.apply(x, scale=2.0)[0], lambda x: 2 * x.sin(), SECOND
    )


def test_complex_numbers():
    forward = zoo.saving(lambda z: z.exp().conj(), torch.exp)
    Exp = zoo.function("Exp", forward, zoo.times_saved)
    assert_chains(lambda x: Exp.apply(x * (1 + 2j)).imag, lambda x: x.exp() * (2 * x).sin(), SECOND)


def test_a_backward_that_is_not_linear_has_no_forward_mode():
    Signs = zoo.function("Signs", lambda ctx, x: x.clone(), lambda ctx, g: g.sign())
    with nthgrad.any_order():
        assert_close(grad(lambda x: -3 * Signs.apply(x).sum())(POINT), -torch.ones_like(POINT))
        with pytest.raises(NotImplementedError, match="not linear"):
            derivative(Signs.apply, "f")


def test_a_branch_on_values():
    def forward(ctx, x):
        is_large = bool(x.max() > 2)
        ctx.save_for_backward(x.exp() if is_large else x.cos())
        return x.exp() if is_large else x.sin()

    Branching = zoo.function("Branching", forward, zoo.times_saved)
    assert_chains(Branching.apply, torch.sin, SECOND)
    with nthgrad.any_order(), pytest.raises(NotImplementedError, match="branches"):
        derivative(Branching.apply, "v")


def test_a_backward_that_accumulates_by_itself_does_so_once():
    weight = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)

    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            (weight * x * x).backward(g.detach())
        return x.grad

    Reversible = zoo.function("Reversible", zoo.saving(lambda x: x, lambda x: 2 * x * x), backward)
    with nthgrad.any_order():
        y = Reversible.apply(x := POINT.clone().requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close((slope, weight.grad), (4 * x, x.square().sum()))
    with pytest.raises(NotImplementedError, match=r"calls backward\(\)"):
        slope.sum().backward()


class Projection(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type=POINT.device.type)
    def forward(ctx, x, weight):
        y = x @ weight
        ctx.save_for_backward(x, weight, y.cos())
        return y.sin()

    @staticmethod
    @torch.amp.custom_bwd(device_type=POINT.device.type)
    def backward(ctx, g):
        x, weight, slope = ctx.saved_tensors
        return (g * slope) @ weight.T, x.T @ (g * slope)


@pytest.mark.parametrize("chain", ["ba", "bf", "rr"])
def test_under_autocast(chain):
    weight = torch.nn.Parameter(torch.eye(3) / 2 + 0.125)

    def mixed(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = Projection.apply(x[None], weight)[0]
        assert y.dtype == torch.bfloat16
        return y

    with nthgrad.any_order():
        got = derivative(mixed, chain, POINT.float())
    expected = derivative(lambda x: (x @ weight.detach().double()).sin(), chain)
    slack = 4 * torch.finfo(torch.bfloat16).eps * expected.abs().max().item()
    assert_close(got.double(), expected, rtol=0, atol=slack)


def test_batched_gradients_of_plain_autograd():
    def hessian(function):
        def loss(x):
            return (x + function(x)).square().sum()

        return torch.autograd.functional.hessian(loss, POINT, create_graph=True, vectorize=True)

    with nthgrad.any_order():
        assert_close(hessian(zoo.sine), hessian(torch.sin))


def test_an_operator_with_no_backward_is_not_skipped():
    with nthgrad.any_order(), pytest.raises(NotImplementedError, match="times_cosine"):
        derivative(lambda x: zoo.times_cosine(x, x), "f")


@pytest.mark.parametrize("name", ["saves an intermediate", "an operator that saves its output"])
def test_the_solvers_need_no_block(name):
    function, plain = zoo.FOLLOWED[name]

    def root(a):
        return nthgrad.optimize.rootfinder(lambda y: y.sinh() - function(a), torch.zeros_like(a))

    def area(a):
        return nthgrad.integrate.quad(lambda t: 2 * t * function(a), 0.0, 1.0)

    for chain in ("ba", "fr"):
        assert_close(derivative(root, chain), derivative(lambda a: plain(a).asinh(), chain))
        assert_close(derivative(area, chain), derivative(plain, chain))


def test_a_hessian_operator_needs_no_block():
    x = torch.ones(1, dtype=torch.float64, requires_grad=True)
    operator = nthgrad.linalg.hess(lambda x: (x + zoo.sine(x)).square().sum(), [x], 0)
    expected = 2 * (1 + x.cos()) ** 2 - 2 * (x + x.sin()) * x.sin()
    assert_close(operator.fullmatrix()[0], expected)
