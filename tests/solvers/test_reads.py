"""On a GPU, each read of a number waits for the device. Solvers read about once in an iteration."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nthgrad.integrate import quad, solve_ivp
from nthgrad.optimize import equilibrium, least_squares, minimize, rootfinder

SPARE = 15  # Reads that a call may make besides, to check its arguments and its answer.


class Reads(TorchDispatchMode):
    """Counts what PyTorch must bring to the host, with no tensor claiming to be there already."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
        return func(*args, **(kwargs or {}))

    def of(self, call):
        def counted(method):
            def read(*args, **kwargs):
                self.count += 1
                return method(*args, **kwargs)

            return read

        exports = {name: counted(getattr(torch.Tensor, name)) for name in ("tolist", "numpy")}
        with mock.patch.multiple(torch.Tensor, is_cpu=property(lambda _: False), **exports), self:
            return call()


def valley(y):
    return (1 - y[0]) ** 2 + 100 * (y[1] - y[0] ** 2) ** 2


def predators(t, y):
    return torch.stack([y[0] * (1.5 - y[1]), y[1] * (y[0] - 3)])


ONES = torch.ones(2, dtype=torch.float64)
TIMES = torch.linspace(0, 4, 20, dtype=torch.float64)
SEEN = 2 * (-1.3 * TIMES).exp() + (9 * TIMES).sin() / 100
# Each with its options, and the reads that one iteration may take: a line search tries about 1.3
# points, and an implicit step takes about three iterations of its own.
CALLS = {
    "root": (rootfinder, (lambda y: y.flip(0).tanh() + 2 * y - 1, ONES), {}, 1),
    "broyden": (rootfinder, (lambda y: y.tanh() + 2 * y - 1, ONES), {"method": "broyden1"}, 1),
    "fixed point": (equilibrium, (torch.cos, ONES), {}, 1),
    "minimum": (minimize, (valley, -ONES), {}, 1.3),
    "lbfgs": (minimize, (valley, -ONES), {"method": "lbfgs"}, 1.3),
    "fit": (least_squares, (lambda y: y[0] * (-y[1] * TIMES).exp() - SEEN, ONES), {}, 1),
    "integral": (quad, (torch.cos, ONES[0], 3), {}, 1),
    "ode": (solve_ivp, (predators, [0, 5], ONES), {}, 1.1),
    "steps": (solve_ivp, (predators, [0, 5], ONES), {"derivatives": "steps"}, 1.1),
    "stiff": (solve_ivp, (predators, [0, 1], ONES), {"method": "stiff"}, 4),
}


@pytest.mark.parametrize(("solver", "arguments", "options", "each"), CALLS.values(), ids=CALLS)
def test_about_one_read_for_each_iteration(solver, arguments, options, each):
    reads = Reads()
    _, status = reads.of(lambda: solver(*arguments, return_status=True, **options))
    assert status.converged
    assert 0 < reads.count <= each * status.iterations + SPARE
