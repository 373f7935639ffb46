"""Each solver as a function of a matrix and a vector, beside a closed form."""

import torch

from nthgrad import copula, integrate, interpolate, linalg, optimize, special
from tests.stacks.cases import Case

TIGHT = {"f_tol": 1e-12}


def definite(a):
    return a @ a.mT / 4 + torch.eye(len(a), dtype=a.dtype)


def inverse_times(a, b):
    return definite(a).inverse() @ b


def spectrum(a, f):
    values, vectors = torch.linalg.eigh(definite(a))
    return (vectors * f(values)) @ vectors.mT


def projection(vectors, b):
    return vectors @ (vectors.mT @ b)


def operator(a):
    matrix = definite(a)
    return linalg.LinearOperator.from_function(
        lambda x: x @ matrix, a.shape, is_hermitian=True, dtype=a.dtype
    )


def solver(ours, reference=inverse_times):
    return Case(ours, reference, [("n", "n"), ("n",)])


def find_root(a, b):
    return optimize.rootfinder(lambda y: definite(a) @ y.sinh() - b, torch.zeros_like(b), **TIGHT)


def find_equilibrium(a, b):
    matrix = definite(a)
    return optimize.equilibrium(lambda y: y + (b - matrix @ y) / 2, torch.zeros_like(b), **TIGHT)


def find_minimum(a, b):
    return optimize.minimize(lambda y: y @ (definite(a) @ y / 2 - b), torch.zeros_like(b), **TIGHT)


def flow(**options):
    def run(a, b):
        tolerances = {"rtol": 1e-10, "atol": 1e-10}
        return integrate.solve_ivp(lambda t, y: a @ y, [0, 0.1], b, **tolerances, **options)[-1]

    return run


def exponential(a, b):
    return torch.linalg.matrix_exp(a * 0.1) @ b


def time_to_decay(a, b):
    start, tolerances = (b[0].sigmoid() / 10).exp(), {"rtol": 1e-10, "atol": 1e-10}
    return integrate.solve_event(
        lambda t, y: -a[0, 0].exp() * y, 0, start, lambda t, y: y - 1, t_max=1e3, **tolerances
    ).t


def knots(b):
    steps = torch.cat([b, b]).sigmoid()
    return 3 * steps.cumsum(0) / steps.sum() - 3 * steps[0] / steps.sum() + b[0].sigmoid() / 2


def unit(a):
    return a[:, :2].sigmoid()


def clayton(a, b):
    return copula.Copula(lambda t: (1 + t) ** -(-b[0]).exp()).cdf(unit(a))


SOLVERS = {
    "rootfinder": solver(find_root, lambda a, b: inverse_times(a, b).asinh()),
    "equilibrium": solver(find_equilibrium),
    "minimize": solver(find_minimum),
    "solve": solver(lambda a, b: linalg.solve(definite(a), b[:, None])[:, 0]),
    "solve by cg": solver(lambda a, b: linalg.solve(operator(a), b[:, None], method="cg")[:, 0]),
    "symeig": solver(
        lambda a, b: projection(linalg.symeig(definite(a), 2)[1], b),
        lambda a, b: projection(torch.linalg.eigh(definite(a))[1][:, :2], b),
    ),
    "svd": solver(
        lambda a, b: projection(linalg.svd(a, 2)[0], b),
        lambda a, b: projection(torch.linalg.svd(a)[0][:, :2], b),
    ),
    "matrix_function": solver(
        lambda a, b: linalg.matrix_function(definite(a), "log") @ b,
        lambda a, b: spectrum(a, torch.log) @ b,
    ),
    "jac": solver(
        lambda a, b: linalg.jac(lambda x: (a @ x).sin(), [b * 1], 0).mv(b),
        lambda a, b: (a @ b).cos() * (a @ b),
    ),
    "quad": solver(
        lambda a, b: integrate.quad(lambda x: (a[0] * x + b).exp(), 0, 1),
        lambda a, b: b.exp() * a[0].expm1() / a[0],
    ),
    "solve_ivp": solver(flow(adjoint=False), exponential),
    "solve_ivp by its adjoint": solver(flow(adjoint=True), exponential),
    "solve_event": solver(time_to_decay, lambda a, b: b[0].sigmoid() / 10 / a[0, 0].exp()),
    # Both are exact for a polynomial of this degree.
    "Interp1D": solver(
        lambda a, b: interpolate.Interp1D(knots(b), a[0, 0] * knots(b) ** 3)(b.sigmoid() + 1),
        lambda a, b: a[0, 0] * (b.sigmoid() + 1) ** 3,
    ),
    "SQuad": solver(
        lambda a, b: integrate.SQuad(knots(b), "simpson").cumsum(3 * a[0, 0] * knots(b) ** 2),
        lambda a, b: a[0, 0] * (knots(b) ** 3 - knots(b)[0] ** 3),
    ),
    "elliprf": solver(  # R_F(x, y, y) is elementary.
        lambda a, b: special.elliprf(b.exp(), b.exp() + a.exp(), b.exp() + a.exp()),
        lambda a, b: (a - b).div(2).exp().atan() / a.div(2).exp(),
    ),
    "Copula": solver(
        clayton, lambda a, b: (unit(a) ** -b[0].exp()).sum(1).sub(1) ** -(-b[0]).exp()
    ),
}
