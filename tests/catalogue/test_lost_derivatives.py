"""Calls at which PyTorch would drop a derivative without a word."""

import math
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import full as fill
from torch.fx.experimental.proxy_tensor import make_fx

import nthgrad
from tests.catalogue.lines import ROUTES, derivative

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOW_ROUTES = [route for route in ROUTES if len(route[1]) < 3]
X = torch.tensor([-1.0, 2.0], dtype=torch.float64)


def taylor(function, order=1):
    return nthgrad.taylor(function, X.new_zeros(()), X.new_ones(()), order)[-1].item()


NUMBERS = {
    "full": lambda t: torch.full((2,), t),
    "full by another name": lambda t: fill((2,), t),
    "full_like": lambda t: torch.full_like(X, fill_value=t),
    "new_full": lambda t: X.abs().new_full((2,), t),
    "arange": lambda t: torch.arange(t, 3),
    "alpha": lambda t: torch.add(X, X, alpha=t),
    "a slope": lambda t: F.leaky_relu(X, t),
    "a padding": lambda t: F.pad(X, (1, 1), value=t),
    "a norm's order": lambda t: X.norm(t + 2),
    "a bound beside a number": lambda t: X.clamp(t, 3.0),
    "a scale": lambda t: F.scaled_dot_product_attention(*[X[None, :, None]] * 3, scale=t),
    "a spacing": lambda t: torch.fft.fftfreq(4, t + 1),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_tensor_in_the_place_of_a_number_is_refused(name):
    def function(t):
        return NUMBERS[name](t).sum() + t * t

    for attempt in [partial(derivative, function, *r) for r in LOW_ROUTES] + [
        partial(taylor, function)
    ]:
        with pytest.raises(TypeError):
            attempt()


def test_a_gradient_from_outside_a_transform_is_not_dropped():
    weight = torch.ones((), requires_grad=True)
    with nthgrad.any_order(), pytest.raises(TypeError, match="full takes a number"):
        torch.func.grad(lambda x: x * torch.full((), 2 * weight))(torch.ones(()))


@pytest.mark.parametrize("route", LOW_ROUTES, ids="-".join)
@pytest.mark.parametrize("make", [torch.linspace, torch.logspace])
def test_the_ends_of_a_range_are_refused(make, route):
    with pytest.raises(TypeError, match=f"{make.__name__}.* would drop"):
        derivative(lambda t: make(0, t, 3).sum() + t * t, *route)


STOPS = {
    "item": lambda t: t.item(),
    "an item among the arguments": lambda t: torch.full((), t.clamp(0, 3).item()),
    "float": lambda t: float(t),
    "math": lambda t: math.pow(t, 2),
    "a branch": lambda t: 1 if t else 0,
    "a new tensor": lambda t: torch.tensor([t]).sum(),
    "a detached number": lambda t: torch.full((), t.detach()),
    "a detached end": lambda t: torch.linspace(0, t.detach(), 3)[-1],
    "a draw": lambda t: torch.normal(t, 0 * t),
}


@pytest.mark.parametrize("name", STOPS)
def test_an_explicit_stop_stays(name):
    def function(t):
        return STOPS[name](t + 1) * t.exp()

    found = [derivative(function, *route) for route in LOW_ROUTES] + [taylor(function, 2)]
    assert found == pytest.approx([1] * len(found))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="This PyTorch has no TorchScript.")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_may_read_a_constant():
    with nthgrad.any_order():
        assert torch.jit.trace(lambda x: 0.3 * x, X)(X).tolist() == [-0.3, 0.6]


def test_a_graph_that_was_traced_in_the_block_keeps_its_gradient():
    def loss(x):
        return F.layer_norm(x, (4,))[3] + x.square().sum()

    x = torch.tensor([0, 0, 0, 0.4], dtype=torch.float64, requires_grad=True)
    with nthgrad.any_order():
        make_fx(loss)(x)(x).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(loss(x), x)[0])


def test_a_dirichlet_sample_has_only_its_first_derivative():
    def sample(t):
        torch.manual_seed(0)
        return torch.distributions.Beta(t.exp(), 2.0).rsample()

    expected = derivative(sample, "autograd", "r", block=torch.enable_grad)
    assert expected > 0
    assert [derivative(sample, "func", "f"), taylor(sample)] == pytest.approx([expected] * 2)
    with pytest.raises(RuntimeError):
        derivative(sample, "autograd", "rr")


@pytest.fixture(params=["a pool", "a thread", "a queue"])
def elsewhere(request):
    """Return a function that calls another in a second thread."""

    def in_a_thread(function, *arguments):
        outcome = []

        def run():
            try:
                outcome.append(function(*arguments))
            except RuntimeError as failure:
                outcome.append(failure)

        (thread := threading.Thread(target=run)).start()
        thread.join()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        if request.param != "a queue":
            yield (
                in_a_thread if request.param == "a thread" else lambda *a: pool.submit(*a).result()
            )
            return
        jobs = queue.Queue()

        def serve():
            for future, function, arguments in iter(jobs.get, None):
                try:
                    future.set_result(function(*arguments))
                except RuntimeError as failure:
                    future.set_exception(failure)

        def through_a_queue(function, *arguments):
            jobs.put((future := Future(), function, arguments))
            return future.result()

        pool.submit(serve)
        yield through_a_queue
        jobs.put(None)


def test_a_derivative_across_threads_is_right_or_refused(elsewhere):
    def function(t):
        return elsewhere(torch.exp, t) * t

    for way, chain in LOW_ROUTES:
        if way == "autograd":
            assert derivative(function, way, chain) == pytest.approx(len(chain))
        else:
            with pytest.raises(RuntimeError, match="another thread"):
                derivative(function, way, chain)
    with pytest.raises(NotImplementedError, match="another thread"):
        taylor(function)


def test_a_queue_within_one_thread_loses_nothing():
    def function(t):
        (waiting := queue.Queue()).put({"point": t})
        return waiting.get()["point"].exp() * t

    for way, chain in LOW_ROUTES:
        assert derivative(function, way, chain) == pytest.approx(len(chain))


def test_other_work_in_another_thread_goes_on(elsewhere):
    def function(t):
        return elsewhere(lambda: X.sum() + t.detach() + t.ndim) * t

    assert derivative(function, "func", "f") == derivative(function, "func", "r") == 1
