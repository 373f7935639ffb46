"""Every solver runs its function with PyTorch's operators repaired, unasked."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from nthgrad import integrate, linalg, optimize
from nthgrad._catalogue import switch
from tests.integrate.judges import assert_derivatives, double

START = double([0.3, -1.1, 0.8])


def by_hand(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def by_pytorch(x):
    return F.layer_norm(x, (3,))


def mean(norm, a):
    generator = torch.Generator().manual_seed(0)
    options = {"samples": 1, "burn_in": 0, "generator": generator}
    return integrate.mcquad(lambda x: norm(a + x), lambda x: -x @ x, START, **options)


def system(norm, a):
    A = linalg.LinearOperator.from_function(lambda x: (3 + norm(a)) * x, (3, 3), dtype=a.dtype)
    return linalg.solve(A, START)


def flow(norm, a, **options):
    return integrate.solve_ivp(lambda t, y: norm(a) + 0 * y, [0, 1], START, **options)


CALLS = {
    "jac": lambda norm, a: linalg.jac(norm, [a], 0).mv(START),
    "hess": lambda norm, a: linalg.hess(lambda x: norm(x)[0], [a], 0).mv(START),
    "solve": system,
    "rootfinder": lambda norm, a: optimize.rootfinder(lambda y: y - norm(a), START),
    "quad": lambda norm, a: integrate.quad(lambda x: x * norm(a), 0, 1),
    "leggauss": lambda norm, a: integrate.quad(lambda x: x * norm(a), 0, 1, n=2),
    "mcquad": mean,
    "rk45": flow,
    "steps": lambda norm, a: flow(norm, a, derivatives="steps"),
    "rk4": lambda norm, a: flow(norm, a, method="rk4"),
}


@pytest.mark.parametrize("name", CALLS)
def test_derivatives_through_layer_norm(name):
    assert not switch.is_on()
    ours, reference = (lambda a, n=n: CALLS[name](n, a) for n in (by_pytorch, by_hand))
    assert_derivatives(ours, reference, [START], "r" if name == "hess" else "fr", 1e-8)
    assert not switch.is_on()


def test_the_first_call_of_a_process():
    program = """
import torch
from nthgrad.integrate import solve_ivp

def slope(a):
    end = lambda a: solve_ivp(lambda t, y: a.softmax(0), [0, 1], 0 * a, method="rk4")[-1, 0]
    return torch.func.jvp(end, (a,), (torch.tensor([1.0, 0.0]),))[1]

p = torch.tensor(1.0).sigmoid()
found = torch.func.grad(slope)(torch.tensor([1.0, 0.0]))[0]
torch.testing.assert_close(found, p * (1 - p) * (1 - 2 * p))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
