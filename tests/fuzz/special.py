"""Random calls of the elliptic kernels. Results span many decades, so each has its own bound."""

import math
from unittest import mock

import torch

import nthgrad
from nthgrad import special
from nthgrad.special._elliptic.cpu import plan
from nthgrad.special._elliptic.form import PARAMETERS
from tests.derivatives import differentiate
from tests.fuzz import draws
from tests.memory import HOSTILE
from tests.special import reference

_EDGES = [*HOSTILE, 0.0, -0.0, 1.0, -1.0, math.pi / 2, -math.pi]


def _argument(rng, parameter, shape, dtype):
    size = (torch.randn(shape, dtype=torch.float64) * rng.choice([0.3, 1, 8])).exp()
    if parameter in ("m", "n"):
        size = 1 - size
    if rng.random() < (0.5 if parameter in ("phi", "p", "n") else 0.1):
        size = size * torch.randn(shape).sign()
    return draws.with_hostile(rng, size.to(dtype), _EDGES)


def case(rng):
    name, dtype = rng.choice([*PARAMETERS]), rng.choice(draws.DTYPES)
    modes, rank = rng.choice(["", "", "", "r", "r", "f", "rr", "rf"]), rng.randint(0, 3)
    shape = [draws.maybe_empty(rng, draws.length(rng, int(5e3 ** (1 / rank)))) for _ in range(rank)]
    arguments = []
    for parameter in PARAMETERS[name]:
        own = [1 if rng.random() < 0.2 else n for n in shape][rng.choice([0, 0, 0, 1, rank]) :]
        arguments.append(draws.place(rng, _argument(rng, parameter, own, dtype)))
    free = rng.randrange(len(arguments))
    # A derivative in one whole argument is a single partial at each point, with no sum to cancel.
    if modes:
        whole = torch.broadcast_tensors(*arguments)[free]
        arguments[free] = draws.place(rng, whole, overlapping=False)

    def function(variable):
        return (getattr(special, name)(*arguments[:free], variable, *arguments[free + 1 :]),)

    variables = (arguments[free],)
    for mode in modes:
        function = differentiate(function, len(variables), mode)
        seeds = range(len(variables) if mode == "f" else 1)
        like = variables[0]
        variables += tuple(
            draws.place(rng, torch.full_like(like, float(k == 0)), overlapping=False) for k in seeds
        )
    with mock.patch.dict(plan.FEWEST_POINTS, {2: 0}):
        got = function(*variables)[0]
    with nthgrad.backend("portable"):
        expected = function(*variables)[0]

    partial = tuple(len(modes) * (place == free) for place in range(len(arguments)))
    _require_mpmaths(rng, name, arguments, partial, got)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-10 if modes else 1e-13)
    floor = torch.finfo(dtype).tiny / min(1, torch.finfo(dtype).eps * 2**23)
    agree = torch.isclose(got.double(), expected.double(), tolerance, floor, equal_nan=True)
    # Near a zero of a principal value, or the edge of the domain, rounding is amplified alike.
    for index in (~agree).nonzero():
        _require_ill_conditioned(name, arguments, free, len(modes), (*index,), got, expected)


def _require_mpmaths(rng, name, arguments, partial, got):
    """Hold one ordinary point to mpmath, which is too slow for more."""
    points = torch.stack(torch.broadcast_tensors(*arguments), -1).double()
    sizes, limits = points.abs(), torch.finfo(got.dtype)
    is_ordinary = ((sizes > 1e-4) & (sizes < 1e4) & (sizes != 1)).all(-1)
    is_ordinary &= got.isfinite() & (got.abs() > limits.tiny)
    if len(candidates := is_ordinary.nonzero()):
        index = (*rng.choice(candidates),)
        point = (*points[index].tolist(),)
        error, condition = reference.relative_error(name, point, partial, got[index].item())
        allowed = max(reference.bound(partial), 16 * condition * reference.EPS, 4 * limits.eps)
        assert error <= allowed, (name, point, partial, got[index])


def _require_ill_conditioned(name, arguments, free, order, index, got, expected):
    """Require that a last-place change of an argument moves the result as far."""
    point = torch.stack([a[index] for a in torch.broadcast_tensors(*arguments)]).double()
    nudges = torch.eye(len(point), dtype=torch.float64) * torch.finfo(got.dtype).eps
    leaves = [c.requires_grad_() for c in (point * (1 + torch.cat([nudges, -nudges]))).T.clone()]
    with nthgrad.backend("portable"):
        nearby = getattr(special, name)(*leaves)
    for _ in range(order):
        (nearby,) = torch.autograd.grad(nearby.sum(), leaves[free], create_graph=True)
    spread = (nearby.max() - nearby.min()).item()
    gap = abs(got[index].item() - expected[index].item())
    assert gap <= 16 * spread, (name, point.tolist(), free, order, got[index], expected[index])
