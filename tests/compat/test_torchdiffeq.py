"""The adapter, against torchdiffeq itself."""

import inspect
import math

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.testing import assert_close

from nthgrad.compat import torchdiffeq as ours
from tests.integrate.judges import double


class Spiral(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(double([[-0.1, 2.0], [-2.0, -0.1]]))
        self.unused = nn.Parameter(double([1.0]))

    def forward(self, t, y):
        if isinstance(y, tuple):
            return self(t, y[0]), y[0].sum()
        return y**3 @ self.matrix + t.sin()


def results(library, name, times, is_tuple=False, **options):
    model, y0, t = Spiral(), double([[1.0, 0.0]]).requires_grad_(), double(times).requires_grad_()
    found = getattr(library, name)(model, (y0, y0[0, :1]) if is_tuple else y0, t, **options)
    found = found if is_tuple else (found,)
    loss = sum(part.square().sum() for part in found)
    return *found, *torch.autograd.grad(loss, [y0, t, model.matrix])


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures(name):
    def described(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in parameters]

    assert described(ours) == described(torchdiffeq)


@pytest.mark.parametrize("times", [[0, 0.4, 1], [1, 0.7, 0.2]])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("odeint", {}),
        ("odeint", {"is_tuple": True, "method": "dopri8", "rtol": 1e-9}),
        ("odeint", {"method": "bosh3", "options": {"step_t": double([0.5, 3])}}),
        ("odeint_adjoint", {"is_tuple": True, "rtol": (1e-7, 1e-8), "adjoint_rtol": 1e-8}),
        ("odeint_adjoint", {"adjoint_options": {"norm": "seminorm"}, "adjoint_method": "dopri8"}),
        ("odeint_adjoint", {"method": "scipy_solver", "options": {"solver": "Radau"}}),
    ],
)
def test_adaptive_methods(name, options, times):
    expected = results(
        torchdiffeq, "odeint", times, options.get("is_tuple"), rtol=1e-12, atol=1e-12
    )
    assert_close(results(ours, name, times, **options), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("times", [[0, 0.43, 1], [1, 0.77, 0.2]])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, None) for method in ("euler", "midpoint", "heun2", "heun3", "rk4")),
        ("rk4", {"step_size": 0.15}),
        ("midpoint", {"step_size": 0.15, "interp": "cubic"}),
        ("euler", {"grid_constructor": lambda f, y, t: torch.stack([t[0], t.mean(), t[-1]])}),
    ],
)
def test_fixed_methods_take_the_same_steps(method, options, times):
    found, expected = (
        results(library, "odeint", times, method=method, options=options)
        for library in (ours, torchdiffeq)
    )
    assert_close(found, expected, rtol=0, atol=1e-12)


def test_the_defaults_in_single_precision():
    model = Spiral().float()
    y = ours.odeint_adjoint(model, torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]))
    y[1].sum().backward()
    exact = torchdiffeq.odeint(other := Spiral(), double([1, 0]), double([0, 1]), rtol=1e-10)
    exact[1].sum().backward()
    assert_close(model.matrix.grad, other.matrix.grad.float(), rtol=0, atol=1e-5)
    assert model.unused.grad.tolist() == [0]


def test_a_listed_jump_costs_no_rejected_steps():
    times = []

    def field(t, y):
        times.append(t.item())
        return -y * (times[-1] < 0.5)

    options = {"jump_t": [0.5], "max_step": 0.4}
    y = ours.odeint(field, double(1.0), double([0, 0.5, 1]), options=options)
    assert_close(y, double([0, -0.5, -0.5]).exp())
    assert len(times) < 150  # Narrowing the steps down to the jump takes twice as many.


@pytest.mark.parametrize("size", [1, 40])
def test_a_state_at_rest_has_its_derivative(size):
    a = double(1.0).requires_grad_()
    y = ours.odeint(lambda t, y: a - y, torch.ones(size).double(), double([0, 10]))
    assert torch.autograd.grad(y[1, 0], a)[0].item() == pytest.approx(1 - math.exp(-10), 1e-6)


def test_doses_and_their_times_have_derivatives():
    dose, start = double(3.0).requires_grad_(), double(30.0).requires_grad_()

    def field(t, y):
        return dose * ((t > start) & (t < start + 0.1)) - y / 10

    found = ours.odeint(field, double(1.0), double([0, 48]))[1]
    exact = math.exp(-4.8) + 10 * dose * math.expm1(0.01) * ((start - 48) / 10).exp()
    results = ((y, *torch.autograd.grad(y, (dose, start))) for y in (found, exact))
    assert_close(*results, rtol=1e-6, atol=0)


def test_the_budget_of_steps_is_for_each_output():
    t = torch.linspace(0, 20, 41).double()
    y = ours.odeint(lambda t, y: 1j * y, 1 + 0j * t[0], t, options={"max_num_steps": 10})
    assert_close(y, (1j * t).exp(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("speed", [1.0, -1.0])
def test_an_event_that_starts_at_zero_hides_no_other(speed):
    def events(t, y):
        return torch.stack([y, t - 2, y.abs() - 1.5])

    t, _ = ours.odeint_event(lambda t, y: speed + 0 * y, double(0.0), double(0.0), event_fn=events)
    assert t.item() == pytest.approx(1.5)


@pytest.mark.parametrize("reverse_time", [False, True])
@pytest.mark.parametrize("interface", ["odeint", "odeint_adjoint"])
def test_events(interface, reverse_time):
    def run(library):
        model, y0, t0 = Spiral(), double([1.0, 0.0]).requires_grad_(), double(0.1).requires_grad_()
        t, y = library.odeint_event(
            model,
            y0,
            t0,
            event_fn=lambda t, y: torch.stack([y[1] - 0.5, y[1] + 0.6 + t / 9]),
            reverse_time=reverse_time,
            odeint_interface=getattr(library, interface),
            rtol=1e-9,
        )
        return t, y, *torch.autograd.grad(t + y[1].sum(), [y0, model.matrix])

    assert_close(run(ours), run(torchdiffeq), rtol=0, atol=1e-6)


def test_an_event_has_second_derivatives():
    def landing(height):
        def falling(t, y):
            return y[1], torch.tensor(-2.0)

        return ours.odeint_event(
            falling, (height, 0 * height), double(0.0), event_fn=lambda t, y: y[0]
        )[0]

    assert torch.func.hessian(landing)(double(4.0)).item() == pytest.approx(-1 / 32)


def with_callback(t, y):
    return y


with_callback.callback_step = print


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"method": "implicit_adams"}, ValueError, "method must be one of"),
        ({"options": {"norm": max}}, NotImplementedError, "norm=.* is not offered"),
        ({"options": {"step_size": 0.1}}, NotImplementedError, "with method 'dopri5'"),
        ({"method": "rk4", "options": {"step_size": 0}}, ValueError, "step_size positive"),
        ({"func": with_callback}, NotImplementedError, "callback_step"),
        ({"func": lambda t, y: 1.0}, TypeError, "must return tensors"),
        ({"t": double([0, 1, 2]), "event_fn": torch.sub}, ValueError, "must have 2 times"),
        ({"func": lambda t, y: y * math.nan}, AssertionError, "NaN"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        ours.odeint(**{"func": torch.mul, "y0": double(1.0), "t": double([0, 1])} | changes)


def test_a_dense_solution():
    model, y0, t = Spiral(), double([2.0, 0.0]), double([0.0, 0.7, 2.0])
    solution = ours.odeint_dense(model, y0, t[0], t[2])
    assert_close(solution(t), torchdiffeq.odeint(model, y0, t), rtol=0, atol=1e-5)
    with pytest.raises(ValueError, match="between t0 and t1"):
        solution(t[2] + 1)


def test_min_step_overrules_the_tolerance():
    def last(odeint, **options):
        options |= {"first_step": 0.5, "max_step": 0.5}
        return odeint(lambda t, y: -4 * y, double(1.0), double([0.0, 2.0]), options=options)[1]

    assert_close(last(ours.odeint, min_step=0.5), last(torchdiffeq.odeint, min_step=0.5))
    assert last(ours.odeint, min_step=0.5) > 2 * last(ours.odeint)


@pytest.mark.parametrize("size", [1, 100])
def test_a_switch_in_the_state_moves(size):
    mark = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    y0, t = mark.new_zeros(size), mark.new_tensor([0, 1])
    level = ours.odeint(lambda t, y: torch.where(y < mark, 2.0, 1.0).to(y), y0, t)[1, 0]
    assert torch.autograd.grad(level, mark)[0].item() == pytest.approx(0.5)


def test_a_small_state_meets_a_thin_barrier():
    def field(t, y):
        return torch.stack([torch.ones_like(t), torch.exp(-torch.pi * (y[0] - 100) ** 2)])

    y0 = torch.zeros(2, dtype=torch.float64)
    assert ours.odeint(field, y0, y0.new_tensor([0, 168]))[1, 1].item() == pytest.approx(1, 1e-5)
