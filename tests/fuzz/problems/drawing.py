"""What every generator of problems draws: units, how a function holds its tensors, and modes."""

import functools

import torch
from torch import nn


def units(shape=(), decades=12):
    """Return float64 factors, spread evenly over so many orders of magnitude around 1."""
    return 10 ** (decades * (torch.rand(shape, dtype=torch.float64) - 0.5))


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


def holder(rng):
    """Return a way to turn `function(*arguments, *tensors)` and tensors into `fcn, params`."""
    return rng.choice(
        [_in_params, _in_a_dict, _in_a_closure, _in_both, _in_a_partial, _in_a_module]
    )
