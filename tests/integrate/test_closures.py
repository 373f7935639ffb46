"""What a function may be, for every integrator that follows its tensors."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import quad, solve_ivp
from nthgrad.optimize import rootfinder
from tests.integrate.judges import assert_derivatives, double, repeated_gradients
from tests.optimize.closures import A, OldProduct, OnceProduct, plain_derivatives


def by_quad(f, params=(), **options):
    return quad(f, double(0.0), 1, params, **options or {"resolution": 1})


def by_ode(f, params=(), **options):
    y0 = torch.zeros(2, dtype=torch.float64)
    return solve_ivp(lambda t, y, *rest: f(t, *rest), [0, 0.5, 1], y0, params, **options)[2]


# Each is exact for a cubic on both halves of (0, 1).
CAPTURING = {
    "quad": by_quad,
    "rk45": functools.partial(by_ode, max_step=0.5, rtol=1e-9),
    "rk4, adjoint": functools.partial(by_ode, method="rk4", adjoint=True),
}
INTEGRATORS = CAPTURING | {
    "leggauss": functools.partial(by_quad, n=2),
    "rk4": functools.partial(by_ode, method="rk4"),
}
every_integrator = pytest.mark.parametrize("area", INTEGRATORS.values(), ids=INTEGRATORS)
every_capturing = pytest.mark.parametrize("area", CAPTURING.values(), ids=CAPTURING)


def assert_is(function, reference, tolerance=1e-7):
    assert_close(*(plain_derivatives(f, 2) for f in (function, reference)), rtol=tolerance, atol=0)
    assert_derivatives(function, reference, [A], "rf", tolerance)
    batch = torch.stack([A, A + 1])
    slopes = (vmap(grad(lambda a, f=f: f(a).sum()))(batch) for f in (function, reference))
    assert_close(*slopes, rtol=tolerance, atol=0)


def with_autograd(x, a):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return a * torch.autograd.grad(x * x, x)[0] * a


SQUARES = {
    "nested params": lambda area, a: area(lambda x, p, k: k * x * p["a"] ** k, ({"a": a}, 2)),
    "parameter and closure": lambda area, a: area(lambda x, b: 2 * x * a * b, [a]),
    "dependent tensors": lambda area, a: (lambda b: area(lambda x: x * a * b))(2 * a),
    "from_numpy": lambda area, a: area(lambda x: a * a * torch.from_numpy(np.ones(2))),
    "autograd": lambda area, a: area(lambda x: with_autograd(x, a)),
    "func.grad": lambda area, a: area(lambda x: a * a * grad(torch.square)(x)),
}


@every_integrator
@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_every_tensor_gets_its_derivatives(area, square):
    assert_is(functools.partial(square, area), torch.square)


NESTED = {
    "quad in quad": lambda a: by_quad(lambda x: 2 * a * quad(lambda y: a, 0, x, resolution=1)),
    "fixed in adaptive": lambda a: by_quad(lambda x: 2 * a * quad(lambda y: a, 0, x, n=2)),
    "adaptive in fixed": lambda a: by_quad(lambda x: 2 * a * quad(lambda y: a, 0, x), n=2),
    "root in quad": lambda a: by_quad(lambda x: 2 * rootfinder(lambda y: y / a - a * x, A)),
    "quad in root": lambda a: rootfinder(lambda y: by_quad(lambda x: 2 * x * y / a) - a, A),
    "ODE in quad": lambda a: by_quad(lambda x: CAPTURING["rk45"](lambda t: 2 * x * a * a)),
    "ODE in root": lambda a: rootfinder(lambda y: CAPTURING["rk45"](lambda t: y / a) - a, A),
    "quad in ODE": lambda a: by_ode(lambda t: quad(lambda x: 2 * a * a, 0, t), method="euler") * 2,
}


@pytest.mark.parametrize("square", NESTED.values(), ids=NESTED)
@pytest.mark.thinned
def test_solvers_nest(square):
    assert_is(square, torch.square)


@every_capturing
def test_tensors_on_every_branch_get_their_derivatives(area):
    def piecewise(a):
        early, late = a * a, a.sin()
        return area(lambda x: (0.5 - x) * 8 * early if x < 0.5 else (x - 0.5) * 8 * late)

    assert_is(piecewise, lambda a: a * a + a.sin(), 1e-6)


def test_a_function_that_indexes_by_time():
    def driven(controls):
        listed = list(controls.unbind())
        return solve_ivp(lambda t, y: listed[min(int(t), 1)], [0, 2], double(0.0), max_step=1)[1]

    for transform in (jacrev, jacfwd):
        assert_close(transform(driven)(A), torch.ones_like(A), rtol=1e-5, atol=0)


def test_a_function_that_branches_on_the_state():
    def last(y0):
        return solve_ivp(lambda t, y: -y if y[0] > 0 else y, [0, 1], y0, rtol=1e-5)[1]

    for transform in (jacrev, jacfwd):
        assert_close(transform(last)(A), torch.eye(2).double() / math.e, rtol=1e-5, atol=0)


def test_a_branch_may_return_a_number():
    def area(a):
        return by_quad(lambda x: 2 * a * a if x > 0.5 else 0)

    assert_is(area, torch.square)


def test_python_mathematics_inside():
    assert_is(lambda a: by_quad(lambda x: a * a * math.exp(x)), lambda a: a * a * (math.e - 1))


@pytest.mark.parametrize("options", [{}, {"method": "rk4"}, {"derivatives": "steps"}])
@pytest.mark.parametrize("leak", [math.sin, lambda y: torch.tensor([y], dtype=y.dtype)[0].sin()])
def test_a_state_that_goes_around_autograd_has_no_derivative(options, leak):
    y0 = double(0.0).requires_grad_()
    y = solve_ivp(lambda t, y: 1 + leak(y) - y, [0, 1], y0, **options)[1]
    with pytest.raises(RuntimeError, match=r"slope in y.*around autograd"):
        y.backward()


def test_a_time_that_goes_around_autograd_has_one_derivative():
    def last(end):
        ts = torch.stack([0 * end, end])
        return solve_ivp(lambda t, y: math.cos(t) + 0 * y, ts, double(0.0), max_step=0.1)[1]

    assert repeated_gradients(last, 0.7, 1)[1].item() == pytest.approx(math.cos(0.7))
    with pytest.raises(RuntimeError, match=r"slope in t.*around autograd"):
        repeated_gradients(last, 0.7, 2)


class Layer(nn.Module):
    def __init__(self, area, reads_values):
        super().__init__()
        self.area, self.reads_values = area, reads_values
        self.linear = nn.Linear(1, 2, dtype=torch.float64)

    def forward(self):
        return self.area(lambda x: self.linear(x[None]) * (not self.reads_values or bool(x < 2)))


@every_capturing
@pytest.mark.parametrize("reads_values", [False, True])
def test_modules_also_under_functional_call(area, reads_values):
    layer = Layer(area, reads_values)
    own, expected = list(layer.parameters()), [double([[0.5], [0.5]]), double([1.0, 1.0])]
    assert_close(list(torch.autograd.grad(layer().sum(), own)), expected)
    copies = {name: value.detach().requires_grad_() for name, value in layer.named_parameters()}
    functional_call(layer, copies).sum().backward()
    assert_close([copy.grad for copy in copies.values()], expected)
    assert all(value.grad is None for value in own)


@every_capturing
def test_a_loop_may_rebind_what_the_function_captured(area):
    def power(a):
        old = a
        for _ in range(2):
            old = area(lambda x: 2 * x * old * a)  # noqa: B023
        return old

    assert_is(power, lambda a: a**3)


@every_capturing
@pytest.mark.on_tensors
def test_a_function_that_has_changed_raises(area):
    a = torch.zeros(2, 2, dtype=torch.float64, requires_grad=True)
    areas = [area(lambda x: a[index] * x) for index in range(2)]  # noqa: B023
    with pytest.raises(RuntimeError, match=r"has changed.*from 0 to 1.*params"):
        areas[0].sum().backward()
    activation = [torch.sin]
    result = area(lambda x: activation[0](x + 0.1 + a[0]))
    activation[0] = torch.cos
    with pytest.raises(RuntimeError, match="has changed"):
        result.sum().backward()


@every_capturing
@pytest.mark.parametrize(
    "switch",
    [
        lambda x, dose: dose if x > 0.9 else 0,
        lambda x, dose: dose if float(x) > 0.9 else 0,
        lambda x, dose: dose if x > 0.9 else math.sin(x),
        lambda x, dose: 1 if x > 1 / (1 + dose) else 0,
    ],
)
@pytest.mark.thinned
def test_a_change_on_another_branch_raises(area, switch):
    a = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    areas = [area(lambda x: (a + 1e-20) * switch(x, dose)) for dose in (1, 3)]  # noqa: B023
    with pytest.raises(RuntimeError, match="has changed"):
        areas[0].sum().backward()


@every_capturing
def test_branches_may_capture_tensors_that_are_rebound(area):
    def swapped(a):
        early, late = a * a, a.sin()
        result = area(lambda x: (0.5 - x) * 8 * early if x < 0.5 else (x - 0.5) * 8 * late)
        early, late = 0 * late, early
        return result

    assert_is(swapped, lambda a: a * a + a.sin(), 1e-6)


@pytest.mark.parametrize(
    "count",
    [
        lambda k, t: len(k[k <= t]),
        lambda k, t: k.masked_select(k <= t).numel(),
        lambda k, t: torch.ones(1).repeat_interleave((k <= t).long()).shape[0],
        lambda k, t: int(np.searchsorted(k.numpy(), t.detach().numpy())),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.thinned
def test_values_may_steer_python_in_any_way(count):
    rates, k = [double(r).requires_grad_() for r in (1.0, 3.0)], double([1.0])
    y = solve_ivp(lambda t, y: -rates[count(k, t)] * y, [0, 2], double(1.0), max_step=1)[1]
    assert_close(torch.autograd.grad(y, rates), [double(-math.exp(-4))] * 2, rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"method": "rk4"}, {"method": "rk4", "adjoint": True}])
def test_a_field_may_work_in_place(options):
    ts, y0 = double([0.0, 0.01]), double([-1.0, 1.0]).requires_grad_()
    y = solve_ivp(lambda t, y: -nn.ReLU(inplace=True)(y) + 0 * t.add_(1), ts, y0, **options)[1]
    assert_close(y, double([-1, math.exp(-0.01)]))
    assert_close(torch.autograd.grad(y.sum(), y0)[0], y.abs())
    assert (ts.tolist(), y0.tolist()) == ([0, 0.01], [-1, 1])


@every_integrator
def test_an_integrand_may_work_in_place(area):
    assert_is(lambda a: area(lambda x: x.mul_(2) * a * a), torch.square)


@every_capturing
def test_old_style_functions(area):
    def in_params(a, product=OldProduct):
        return area(lambda x, b: product.apply(2 * x * b, b), [a])

    def captured(a):
        return area(lambda x: OldProduct.apply(x.expand(2), a))

    def on_a_branch(a):
        return area(lambda x: OldProduct.apply(x.expand(2), a) if x > 0.9 else 0 * a)

    assert_close(plain_derivatives(in_params, 2), plain_derivatives(torch.square, 2))
    a = A.clone().requires_grad_()
    assert_close(torch.autograd.grad(captured(a).sum(), a)[0], torch.full_like(A, 0.5))
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(captured(forward_ad.make_dual(A, A))).tangent, A / 2)
    assert_close(torch.autograd.grad(on_a_branch(a).sum(), a)[0], on_a_branch(torch.ones_like(A)))
    (slope,) = torch.autograd.grad(in_params(a, OnceProduct).sum(), a, create_graph=True)
    assert_close(slope, 2 * A)
    assert_close(torch.autograd.grad(slope.sum(), a)[0], torch.full_like(A, 2))


@pytest.mark.parametrize("solver", [*CAPTURING.values(), lambda f: rootfinder(f, A)])
@pytest.mark.parametrize("is_small", [True, False])
def test_no_cycle_keeps_a_captured_tensor_alive(solver, is_small, monkeypatch):
    monkeypatch.setattr("nthgrad.integrate._ode.stepping.adjoint._SMALL_STATE", 48 * is_small)

    def step():
        captured = 2 * A.clone().requires_grad_()
        solver(lambda x: x - captured).sum().backward()
        return weakref.ref(captured)

    step()  # A first call's imports leave cycles of their own.
    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


@every_integrator
def test_batched_gradients_keep_their_graph(area):
    a = A.clone().requires_grad_()
    jacobian = torch.autograd.functional.jacobian(
        lambda a: area(lambda x: 2 * x * a**3), a, create_graph=True, vectorize=True
    )
    assert_close(torch.autograd.grad(jacobian.sum(), a)[0], 6 * A)


@every_integrator
def test_inference_mode_autocast_and_compile(area):
    def square(a):
        return area(lambda x: 2 * x * a * a)

    with torch.inference_mode():
        assert_close(square(A.clone()), A * A)
    with torch.autocast("cpu"):
        assert_close(square(A), A * A)
    a = A.clone().requires_grad_()
    compiled = torch.compile(lambda a: square(a + 0).sum(), backend="eager")
    assert_close(torch.autograd.grad(compiled(a), a)[0], 2 * A)
    torch.compiler.reset()


def test_a_function_that_remembers_its_last_result_raises():
    last = {}

    def fcn(t, y):
        if not (last and torch.equal(last["y"], y)):
            last.update(y=y, slope=-y.sin())
        return last["slope"]

    with pytest.raises(RuntimeError, match="kept from an earlier call"):
        solve_ivp(fcn, [0, 1], torch.ones((), dtype=torch.float64))
