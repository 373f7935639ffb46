"""A solver's root. Each step of Newton's method on jets settles the rows of one more degree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each
from nthgrad._taylor.jet import Jet, jet_among, value_of


def root(
    follow: Callable[..., Jet | Tensor], attach: Any, equation: Any, _y: Any, *tensors: Any
) -> Jet:
    """`follow` calls a function of tensors on jets, and `attach` gives a root its derivatives."""
    like, values = jet_among(_y, *tensors), [*map(value_of, tensors)]
    y = attach(equation, value_of(_y), *values)
    algebra, stack = like.algebra, like.stack_for(y)
    degrees = algebra.row_degrees(like.rows)
    for degree in range(1, algebra.order + 1):
        start, count = degrees.index(degree), degrees.count(degree)
        residual = like.stack_for(follow(equation.residual, like.of(stack), *tensors))
        steps = for_each(
            lambda row: equation.divide(False, row, y, *values), residual[start : start + count]
        )
        stack = torch.cat([stack[:start], -steps, stack[start + count :]])
    return like.of(stack)
