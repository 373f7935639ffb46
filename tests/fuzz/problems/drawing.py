"""What every generator of problems draws: units, how a function holds its tensors, and modes."""

import functools

import torch
from torch import nn


def units(dtype, shape=()):
    """Return float64 factors from 1e-15 to 1e15, or from 1e-6 to 1e6 for single precision."""
    decades = 12 if dtype.to_real() == torch.float32 else 30
    return 10 ** (decades * (torch.rand(shape, dtype=torch.float64) - 0.5))


def units_of_many(rng, dtype, count):
    """Return `count` factors: all alike, alike but for one, or each its own."""
    kind, common = rng.choice(["alike", "one apart", "each its own"]), units(dtype)
    if kind == "each its own":
        return units(dtype, count)
    factors = common.repeat(count)
    if kind == "one apart":
        factors[rng.randrange(count)] = units(dtype)
    return factors


def coupling(rng, size):
    """Return a full, banded, triangular or zero matrix whose norm is at most 0.5."""
    matrix = torch.randn(size, size, dtype=torch.float64)
    matrix = rng.choice([matrix, matrix.tril(1).triu(-1), matrix.tril(), 0 * matrix])
    return 0.5 * matrix / torch.linalg.matrix_norm(matrix, 2).clamp(min=1)


def dtype(rng):
    return rng.choice([torch.float32, torch.float64, torch.float64])


def modes(rng, deepest=3):
    """Return a chain of forward ("f") and reverse ("r") mode, innermost first."""
    order = rng.choice([order for order in (1, 1, 1, 2, 2, 3) if order <= deepest])
    return "".join(rng.choices("fr", k=order))


class _Holder(nn.Module):
    def __init__(self, function, tensors):
        super().__init__()
        self.function, self.nested = function, {"tensors": list(tensors)}

    def forward(self, *arguments):
        return self.function(*arguments, *self.nested["tensors"])


def _in_params(function, tensors):
    return function, tuple(tensors)


def _in_a_dict(function, tensors):
    return lambda *given: function(*given[:-1], *given[-1].values()), (
        {**dict(enumerate(tensors))},
    )


def _in_a_closure(function, tensors):
    return lambda *arguments: function(*arguments, *tensors), ()


def _in_both(function, tensors):
    return lambda *given: function(*given, *tensors[1:]), tuple(tensors[:1])


def _in_a_partial(function, tensors):
    return functools.partial(lambda *given, held: function(*given, *held), held=tensors), ()


def _in_a_module(function, tensors):
    return _Holder(function, tensors), ()


def _working_in_place(function, tensors):
    def scribble(*arguments):
        result = function(*(x.clone() for x in arguments), *tensors)
        arguments[-1].zero_()
        return result

    return scribble, ()


def holder(rng):
    """Return a way to turn `function(*arguments, *tensors)` and tensors into `fcn, params`."""
    return rng.choice(
        [
            _in_params,
            _in_a_dict,
            _in_a_closure,
            _in_both,
            _in_a_partial,
            _in_a_module,
            _working_in_place,
        ]
    )
