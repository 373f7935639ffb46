"""Problems with no answer or no derivative, hidden among sound equations. A number is wrong."""

import pytest
import torch

from nthgrad import linalg
from nthgrad.optimize import ConvergenceError, SingularError, minimize, rootfinder
from tests.fuzz.problems import drawing
from tests.fuzz.problems.solutions import SIZES, bend
from tests.linalg.operators import MatrixFree

# Each has a multiple root at z = c when a = 0.
MULTIPLE = [
    lambda d, a: d**3 - a**3,
    lambda d, a: d**3 - a,
    lambda d, a: d * d.abs() - a,
    lambda d, a: d - d.sin() - a,
]
NO_ROOT = [lambda z: z * z + 1, lambda z: (-z).exp(), lambda z: 1 / (1 + z * z)]
NO_MINIMUM = [lambda z: -z.log(), lambda z: (-z).exp(), lambda z: z**3, lambda z: -z]


def _differentiate(rng, function, a):
    if rng.random() < 0.5:
        return torch.func.jvp(function, (a,), (torch.ones_like(a),))
    return torch.func.grad(lambda a: function(a).sum())(a)


def case(rng):
    size, dtype = rng.choice(SIZES), drawing.dtype(rng)
    y_units, f_units = (drawing.units_of_many(rng, dtype, size).to(dtype) for _ in range(2))
    is_faulty, zero = torch.arange(size) == rng.randrange(size), torch.zeros((), dtype=dtype)
    method = rng.choice([None, "dense", "gmres", "bicgstab"])
    kind = rng.choice(["multiple root", "multiple root", "no root", "no minimum", "matrix"])

    def among_sound(faulty, sound, y):
        z = y / y_units
        return f_units * torch.where(is_faulty, faulty(z[is_faulty]), sound(z - 1.3))

    if kind == "multiple root":
        faulty, centre = rng.choice(MULTIPLE), rng.choice([0, 0.7])

        def solution(a):
            def function(y):
                return among_sound(lambda z: faulty(z - centre, a), lambda d: bend(d) - a, y)

            return rootfinder(function, y_units, derivative_options={"method": method}) / y_units

        with pytest.raises((SingularError, ConvergenceError)):
            _differentiate(rng, solution, zero)
    elif kind == "no root":
        faulty = rng.choice(NO_ROOT)
        with pytest.raises(ConvergenceError):
            rootfinder(lambda y: among_sound(faulty, bend, y), y_units, maxiter=1000 // size + 60)
    elif kind == "no minimum":
        faulty, options = rng.choice(NO_MINIMUM), {"method": rng.choice([None, "lbfgs"])}
        with pytest.raises(ConvergenceError):
            minimize(lambda y: among_sound(faulty, torch.square, y).sum(), y_units, **options)
    else:
        # One equation is t · x₀ = 0, so x is determined at every t but 0.
        B = (torch.eye(size) + drawing.coupling(rng, size)).to(dtype)

        def solution(t):
            A = f_units[:, None] * torch.where(is_faulty[:, None], t * B, B) / y_units
            return linalg.solve(MatrixFree(A), f_units * ~is_faulty, method=method) / y_units

        with pytest.raises((SingularError, ConvergenceError)):
            _differentiate(rng, solution, zero)
