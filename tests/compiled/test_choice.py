"""When a solve is compiled, and what a kernel may cost."""

import concurrent.futures
import math
import pickle
import signal
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad._compiled import recording
from nthgrad._jit.llvm import target
from nthgrad.integrate import Status, solve_ivp
from nthgrad.optimize import minimize, rootfinder
from tests.compiled.kernels import at_once

ONE = torch.ones((), dtype=torch.float64)


def decay(rate=1.0, end=1.0, **options):
    return solve_ivp(lambda t, y: -rate * y, [0, end], ONE, return_status=True, **options)


def square_root(a):
    return rootfinder(
        lambda y: y * y - a, torch.ones_like(a), batch_dims=a.ndim, return_status=True
    )


def test_an_odes_second_solve_is_compiled_and_agrees():
    (first, before), (second, after) = decay(), decay()
    assert not before.compiled
    assert after.compiled
    assert second[1].item() == pytest.approx(first[1].item(), rel=1e-7)


@pytest.mark.parametrize("is_refused", [False, True])
def test_both_runs_of_a_checkpoint_take_one_path(is_refused):
    def end(rate):
        def slope(t, y):
            return -rate.exp() * (y.cummax(0).values if is_refused else y)

        return solve_ivp(slope, [0, 1], ONE[None])[-1].log()

    for _ in range(4):
        rate = (ONE / 2).requires_grad_()
        checkpoint(end, rate, use_reentrant=False).backward()
        assert rate.grad.item() == pytest.approx(-math.exp(0.5), rel=1e-6)


def test_a_root_is_compiled_after_some_dozens():
    paths = [square_root(ONE * (2 + n))[1].compiled.item() for n in range(60)]
    assert paths == sorted(paths)
    assert 10 < paths.index(True) < 40


def test_a_long_solve_changes_to_a_kernel_midway():
    def field(t, y):
        return torch.stack([y[1], -y[0]])

    states, status = solve_ivp(field, [0, 300], torch.eye(2).double()[0], return_status=True)
    assert status.compiled
    assert states[1, 0].item() == pytest.approx(math.cos(300), abs=1e-4)


def test_a_large_batch_is_compiled_at_once():
    assert square_root(torch.rand(10_000).double() + 1)[1].compiled.all()
    assert not square_root(torch.rand(10).double() + 1)[1].compiled.any()


def test_the_portable_back_end_turns_it_off():
    with at_once(), nthgrad.backend("portable"):
        assert not decay()[1].compiled


def test_another_solvers_function_stays_on_one_path():
    paths = set()

    def cost(rate):
        states, status = decay(rate, method="rk4")
        paths.add(bool(status.compiled))
        return (states[1] - 0.5) ** 2

    with at_once():
        minimize(cost, ONE)
    assert paths == {False}


def test_a_function_that_was_refused_is_seldom_recorded():
    proxies = []

    def equation(y):
        proxies.append(type(y) is recording.Proxy)
        return y - 2 if y > 0 else y

    for _ in range(40):
        rootfinder(equation, ONE)
    assert 1 <= sum(proxies) <= 6


def test_the_tapes_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_KEPT", 20)
    for n in range(30):
        rootfinder(lambda y: y - torch.full_like(y, n + 0.5), ONE)  # noqa: B023
        assert recording.thread.count <= 30


@pytest.fixture
def _keyboard():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_keyboard")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_kernel_can_be_interrupted(threads, set_threads):
    set_threads(threads)
    rates = torch.full((64,), 1e-12, dtype=torch.float64)

    def solve(end):
        options = {"method": "rk4", "max_step": 1, "maxiter": 10**15}
        return torch.func.vmap(lambda rate: decay(rate, end, **options)[0])(rates)

    with at_once():
        solve(1)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            solve(3e8)
        assert caught.traceback[-1].name == "raise_if_stopped"  # And not after the kernel's end.
        assert solve(1)[0, 1].item() == pytest.approx(1)


def test_threads_solve_side_by_side():
    with at_once(), concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda n: square_root(ONE * n * n), range(1, 200))]
    assert [y.item() for y, _ in found] == pytest.approx([*range(1, 200)])
    assert all(status.compiled for _, status in found)


@pytest.mark.parametrize("bits", [128, 256])
def test_narrower_vectors(bits, monkeypatch):
    host = target.host()._replace(vector_bits=bits)
    monkeypatch.setattr(target, "host", lambda: host)
    with at_once():
        states, status = torch.func.vmap(decay)(rates := torch.linspace(0, 2, 7).double())
    assert status.compiled.all()
    torch.testing.assert_close(states[:, 1], (-rates).exp(), rtol=1e-6, atol=0)


def test_a_status_with_three_fields_still_opens():
    old = pickle.dumps(Status(ONE > 0, ONE.long(), 0 * ONE)[:3])
    assert not Status(*pickle.loads(old)).compiled
