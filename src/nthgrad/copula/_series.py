"""Taylor mode: a truncated power series that passes through a function as a tensor would.

Its terms are ordinary tensors, so every term can itself be differentiated in any mode. The cost
is cubic in the degree at worst, where nested autograd's is exponential.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms

Rule = Callable[..., Any]


def _mode() -> tuple[bool, int]:
    return torch.is_grad_enabled(), transforms.current_level()


class Series:
    """Σ terms[k] sᵏ up to `degree`. The terms have one shape, and missing ones are zero."""

    def __init__(self, terms: Sequence[Tensor], degree: int) -> None:
        self.terms, self.degree, self._mode = list(terms[: degree + 1]), degree, _mode()

    @property
    def value(self) -> Tensor:
        return self.terms[0]

    def like(self, terms: Sequence[Tensor], degree: int | None = None) -> "Series":
        if _mode() != self._mode:  # Inside an `autograd.Function`, the terms' graphs would be lost.
            raise NotImplementedError("a series cannot enter an autograd.Function")
        return Series(terms, self.degree if degree is None else degree)

    def term(self, k: int) -> Tensor:
        return self.terms[k] if k < len(self.terms) else torch.zeros_like(self.value)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__.removeprefix("special_")
        name = name[2:-2] if name.startswith("__") else name
        if name in _QUESTIONS:
            return func(*map(_value, args), **(kwargs or {}))
        return _RULES[name](*args, **(kwargs or {})) if name in _RULES else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name in _RULES:
            return functools.partial(_RULES[name], self)
        if name in _QUESTIONS:
            return getattr(self.value, name)
        raise AttributeError(f"a series has no rule for {name!r}")

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Series) else x


def _terms(x: Any) -> list[Any]:
    return x.terms if isinstance(x, Series) else [x]


def _first_series(*operands: Any) -> Series:
    return next(x for x in operands if isinstance(x, Series))


def _add(a: Any, b: Any) -> Series:
    long, short = sorted((_terms(a), _terms(b)), key=len, reverse=True)
    sums = [x + y for x, y in zip(long, short, strict=False)]
    return _first_series(a, b).like([*sums, *(x.expand_as(sums[0]) for x in long[len(sums) :])])


def _bilinear(product: Rule) -> Rule:
    def rule(a: Any, b: Any) -> Series:
        left, right, series = _terms(a), _terms(b), _first_series(a, b)
        terms = []
        for k in range(min(series.degree + 1, len(left) + len(right) - 1)):
            pairs = range(max(0, k + 1 - len(right)), min(k + 1, len(left)))
            terms.append(
                functools.reduce(torch.add, (product(left[i], right[k - i]) for i in pairs))
            )
        return series.like(terms)

    return rule


def _linear(name: str) -> Rule:
    def rule(x: Series, *args: Any, **kwargs: Any) -> Series:
        return x.like([getattr(term, name)(*map(_value, args), **kwargs) for term in x.terms])

    return rule


def _joined(join: Rule) -> Rule:
    def rule(parts: Sequence[Any], dim: int = 0) -> Series:
        series = _first_series(*parts)
        parts = [part if isinstance(part, Series) else series.like([part]) for part in parts]
        return series.like(
            [join([p.term(k) for p in parts], dim) for k in range(series.degree + 1)]
        )

    return rule


def _where(condition: Tensor, a: Any, b: Any) -> Series:
    left, right = _terms(a), _terms(b)
    count = max(len(left), len(right))
    left, right = ([*terms, *[0] * (count - len(terms))] for terms in (left, right))
    terms = [torch.where(condition, x, y) for x, y in zip(left, right, strict=True)]
    return _first_series(a, b).like([term.expand_as(terms[0]) for term in terms])


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _where(_value(x) < _value(min), min, x)
    return x if max is None else _where(_value(x) > _value(max), max, x)


def _chain(function: Callable[[Tensor], Tensor], derivative: Rule) -> Rule:
    """f(x) = f(x₀) + ∫ f′(x) x′ ds, in which f′ is needed to one degree less."""

    def rule(x: Series) -> Series:
        if len(x.terms) == 1:
            return x.like([function(x.value)])
        rate = x.like([k * term for k, term in enumerate(x.terms) if k], x.degree - 1)
        product = derivative(x.like(x.terms, x.degree - 1)) * rate
        return x.like([function(x.value), *(t / k for k, t in enumerate(product.terms, 1))])

    return rule


def _normalised(x: Any) -> tuple[Any, Tensor]:
    """Split off the size of x, whose high negative powers could leave the floating-point range."""
    size = x.value.detach().abs()
    size = torch.where(size == 0, 1, size)
    return x / size, size


def _plain_power(x: Series, a: Any) -> Any:
    return _chain(lambda v: v**a, lambda u: a * _plain_power(u, a - 1))(x)


def _power(x: Any, a: Any) -> Any:
    if isinstance(a, Series):
        return _exponential(
            _RULES["mul"](a, math.log(x) if isinstance(x, (int, float)) else x.log())
        )
    if isinstance(a, (int, float)) and a in range(1, 9):
        return functools.reduce(operator.mul, [x] * int(a))
    unit, size = _normalised(x)
    # A float32 exponent would be rounded at each step down.
    return _plain_power(unit, a.to(size.dtype) if isinstance(a, Tensor) else a) * size**a


def _divide(a: Any, b: Any) -> Any:
    if isinstance(b, Series):
        unit, size = _normalised(b)
        return a / size * _plain_power(unit, -1)
    return a.like([term / b for term in a.terms])


def _logarithm(x: Series, value: Tensor) -> Series:
    terms = _chain(torch.log, lambda u: _plain_power(u, -1))(_normalised(x)[0]).terms
    return x.like([value, *terms[1:]])


def _exponential(x: Series) -> Series:
    # y′ = x′ y
    rates, y = [k * term for k, term in enumerate(x.terms) if k], [x.value.exp()]
    for k in range(1, x.degree + 1 if rates else 0):
        products = (rate * earlier for rate, earlier in zip(rates, y[::-1], strict=False))
        y.append(functools.reduce(torch.add, products) / k)
    return x.like(y)


def _softplus(x: Any) -> Any:
    positive: Any = _where(x.value > 0, x, 0)
    return positive + (x - 2 * positive).exp().log1p()


def _sigmoid(x: Any) -> Any:
    return (-_softplus(-x)).exp()


def _logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    shift = x.value.detach().amax(dim, keepdim=True)
    total = (x - shift).exp().sum(dim, keepdim=True).log() + shift
    return total if keepdim else total.squeeze(dim)


def _affine(x: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = _bilinear(torch.nn.functional.linear)(x, weight)
    return product if bias is None else product + bias


def _swapped(rule: Rule) -> Rule:
    return lambda a, b: rule(b, a)


_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_QUESTIONS = {
    *("shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_floating_point"),
    *("ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full", "new_tensor"),
    *("isfinite", "isnan", "isinf"),
}
_ARITHMETIC: dict[str, Rule] = {
    "add": _add,
    "sub": lambda a, b: _add(a, -b),
    "mul": _bilinear(operator.mul),
    "matmul": _bilinear(operator.matmul),
    "truediv": _divide,
    "pow": _power,
}
_OPERATORS: dict[str, Rule] = {
    **_ARITHMETIC,
    **{f"r{name}": _swapped(rule) for name, rule in _ARITHMETIC.items()},
    **{
        name: functools.partial(
            lambda test, a, b: test(_value(a), _value(b)), getattr(operator, name)
        )
        for name in _COMPARISONS
    },
    "neg": _linear("neg"),
    "abs": lambda x: _where(x.value < 0, -x, x),
    "getitem": _linear("__getitem__"),
}
_RULES: dict[str, Rule] = {
    **_OPERATORS,
    **{
        name: _linear(name)
        for name in (
            *("sum", "mean", "cumsum", "clone", "contiguous", "to", "double", "float", "type_as"),
            *("reshape", "view", "flatten", "squeeze", "unsqueeze", "expand", "repeat"),
            *("reshape_as", "view_as", "expand_as", "transpose", "permute", "t"),
        )
    },
    **{name: _bilinear(getattr(torch, name)) for name in ("mm", "mv", "outer")},
    "div": _divide,
    "linear": _affine,
    "cat": _joined(torch.cat),
    "stack": _joined(torch.stack),
    "where": lambda a, b, c: _where(b, a, c) if isinstance(a, Series) else _where(a, b, c),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "exp": _exponential,
    "expm1": lambda x: x.like([x.value.expm1(), *_exponential(x).terms[1:]]),
    "log": lambda x: _logarithm(x, x.value.log()),
    "log1p": lambda x: _logarithm(1 + x, x.value.log1p()),
    "square": lambda x: x * x,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: 1 / x,
    "sinh": _chain(torch.sinh, lambda u: u.cosh()),
    "cosh": _chain(torch.cosh, lambda u: u.sinh()),
    "tanh": _chain(torch.tanh, lambda u: 4 * _sigmoid(2 * u) * _sigmoid(-2 * u)),
    "atan": _chain(torch.atan, lambda u: 1 / (1 + u * u)),
    "erf": _chain(torch.erf, lambda u: 2 / math.sqrt(math.pi) * (-u * u).exp()),
    "erfc": _chain(torch.erfc, lambda u: -2 / math.sqrt(math.pi) * (-u * u).exp()),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "logsumexp": _logsumexp,
}


def _as_method(rule: Rule) -> Rule:
    return lambda *operands: rule(*operands)


for _name, _rule in _OPERATORS.items():
    setattr(Series, f"__{_name}__", _as_method(_rule))
