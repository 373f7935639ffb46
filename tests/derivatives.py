"""Comparing two functions' derivatives, in any sequence of modes."""

import itertools

import torch
from torch.testing import assert_close


def sequences(order):
    """Return every sequence of forward ("f") and reverse ("r") mode, innermost first."""
    return ["".join(modes) for modes in itertools.product("fr", repeat=order)]


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def differentiate(function, count, mode):
    """Return a function of the `count` arguments and of their tangents or cotangents."""

    def derivative(*arguments):
        primals, seeds = arguments[:count], arguments[count:]
        if mode == "f":
            return torch.func.jvp(function, primals, seeds)[1]
        return torch.func.vjp(function, *primals)[1](seeds)

    return derivative


def nested(function, arguments, modes):
    """Differentiate once for each mode. Each order's seeds are variables of the next."""
    generator = torch.Generator().manual_seed(1)
    arguments = tuple(arguments)
    outputs = as_tuple(function(*arguments))
    current = lambda *given: as_tuple(function(*given))  # noqa: E731
    for mode in modes:
        current = differentiate(current, len(arguments), mode)
        seeded, outputs = (arguments, outputs) if mode == "f" else (outputs, arguments)
        arguments += tuple(torch.randn(t.shape, dtype=t.dtype, generator=generator) for t in seeded)
    return current(*arguments)


def assert_same_derivatives(function, reference, arguments, modes):
    for got, expected in zip(
        nested(function, arguments, modes), nested(reference, arguments, modes), strict=True
    ):
        assert_close(got, expected, rtol=0, atol=1e-11 * max(1, expected.abs().max().item()))


def value_and_gradients(function, *arguments):
    """Return the outputs, then the arguments' gradients from fixed cotangents."""
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    outputs = as_tuple(function(*leaves))
    generator = torch.Generator().manual_seed(1)
    # Eighths are exact in every dtype.
    cotangents = [torch.randint(-8, 9, o.shape, generator=generator).to(o) / 8 for o in outputs]
    return *outputs, *torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)


def loss_of(function):
    return lambda *arguments: sum(output.sin().sum() for output in as_tuple(function(*arguments)))


def assert_matches_float64(ours, reference, arguments):
    """Allow one rounding to the result's dtype, beside float32's error in positions and sums."""
    got = value_and_gradients(ours, *arguments)
    expected = value_and_gradients(reference, *(argument.double() for argument in arguments))
    working = torch.finfo(torch.promote_types(arguments[0].dtype, torch.float32)).eps
    for mine, exact in zip(got, expected, strict=True):
        slack = 64 * working * max(1, exact.abs().max().item())
        assert_close(mine.double(), exact, rtol=torch.finfo(mine.dtype).eps / 2, atol=slack)
    assert got[0].dtype == arguments[0].dtype
