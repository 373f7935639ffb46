"""Jacobians and Hessians as operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import switch
from nthgrad._core.arguments import check_callable, check_integer
from nthgrad._core.private import transforms
from nthgrad._implicit import leaks
from nthgrad._implicit.calculus import Pull, is_continuous, pullback, restricted, transpose
from nthgrad._implicit.peeking import Exports
from nthgrad._implicit.trees import is_tree, joined, leaves_of
from nthgrad._implicit.values import examine_first
from nthgrad._solvers import arguments
from nthgrad._solvers.vectors import epsilon, norm, probe
from nthgrad.linalg._kinds import map_product
from nthgrad.linalg._operator import LinearOperator

Indices = int | Sequence[int] | None


def jac(fcn: Callable[..., Tensor], params: Sequence[Any], idxs: Indices = None) -> Any:
    """Return the Jacobians of `fcn(*params)`, as operators on flattened tensors.

    `idxs` picks the parameters: an integer gives one operator, a sequence gives a list, and
    None a list for every real or complex tensor. A dict, tuple or list of tensors counts as one,
    flattened in order, and so it does in the result. A complex `fcn` must be holomorphic.

    >>> x = torch.tensor([1.0, 2.0])
    >>> nthgrad.linalg.jac(lambda x: x * x.sum(), [x], 0).fullmatrix()
    tensor([[4., 1.],
            [2., 5.]])
    """
    return _operators("jac", fcn, params, idxs)


def hess(fcn: Callable[..., Tensor], params: Sequence[Any], idxs: Indices = None) -> Any:
    """Return the Hessians of the real number `fcn(*params)`, as `jac` returns Jacobians.

    >>> nthgrad.linalg.hess(lambda x: (x**3).sum(), [torch.tensor([1.0, 2.0])], 0).mv(torch.ones(2))
    tensor([ 6., 12.])
    """
    return _operators("hess", fcn, params, idxs)


@transforms.isolated
def _operators(name: str, fcn: Callable[..., Tensor], params: Sequence[Any], idxs: Indices) -> Any:
    check_callable(name, "fcn", fcn)
    arguments.check_params(name, params)
    if idxs is None:
        idxs = [i for i, value in enumerate(params) if _is_variable(value)]
    chosen = []
    for given in idxs if isinstance(idxs, Sequence) else [idxs]:
        index = check_integer(name, "idxs", given, -len(params), len(params) - 1)
        chosen.append(index % len(params))
    operators = []
    for index in chosen:
        function, point = _on_tensor(name, restricted(fcn, params, [index]), index, params[index])
        with Exports() as exports:
            result, pull = pullback(function, point)
        if name == "hess" and (result.numel() != 1 or result.is_complex() or point.is_complex()):
            raise ValueError(
                f"hess: fcn must take real tensors to one real number, got {point.dtype} to "
                f"{result.dtype} of shape {tuple(result.shape)}."
            )
        if name == "jac" and result.dtype != point.dtype:
            raise TypeError(
                f"jac: fcn must return the dtype of params[{index}], {point.dtype}, "
                f"got {result.dtype}."
            )
        if exports.seen and examine_first(functools.partial(leaks.leaks, function), point):
            raise RuntimeError(f"{name}: fcn's slope in params[{index}] {leaks.REMEDY}")
        if point.is_complex():
            _require_holomorphic(pull, result)
        operators.append(_Derivative(function, point, result.numel(), is_hessian=name == "hess"))
    return operators if isinstance(idxs, Sequence) else operators[0]


def _require_holomorphic(pull: Pull, result: Tensor) -> None:
    """Otherwise no complex matrix is its Jacobian."""
    seed = probe(result.shape, result)
    with torch.no_grad():
        plain, turned = (pull(factor * seed)[0].flatten() for factor in (1, 1j))
    gap = (turned - 1j * plain).abs() > epsilon(plain) ** 0.25 * norm(plain)
    if transforms.in_any_batch(gap).any():
        raise ValueError(
            "jac: a complex fcn must be holomorphic, with no conj, abs, real or imag. Pass the "
            "real and imaginary parts as real tensors."
        )


def _is_variable(value: Any) -> bool:
    leaves = transforms.flatten(value)[0]
    return bool(leaves) and all(isinstance(t, Tensor) and is_continuous(t) for t in leaves)


def _on_tensor(
    name: str, function: Callable[..., Any], index: int, value: Any
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Return `function` of one tensor, and that tensor, whatever the form of `value`."""
    leaves = leaves_of(name, f"params[{index}]", value)
    if len(dtypes := {leaf.dtype for leaf in leaves}) > 1:
        raise TypeError(
            f"{name}: params[{index}] must have one dtype, got {sorted(map(str, dtypes))}."
        )
    shapes, structure = [leaf.shape for leaf in leaves], transforms.flatten(value)[1]
    is_flat = not is_tree(value)

    def call(x: Tensor) -> Tensor:
        parts = [x] if is_flat else x.split([shape.numel() for shape in shapes])
        # It may work in place.
        copies = [part.reshape(shape).clone() for part, shape in zip(parts, shapes, strict=True)]
        with switch.in_this_thread():
            result = function(transforms.unflatten(copies, structure))
        what = "the result of fcn"
        return arguments.check_tensor(name, what, joined(name, what, result))

    return call, joined(name, f"params[{index}]", value)


class _Derivative(LinearOperator):
    """Each product evaluates the function anew, so that solvers see the tensors it uses."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], point: Tensor, rows: int, is_hessian: bool
    ) -> None:
        shape = (point.numel() if is_hessian else rows, point.numel())
        super().__init__(shape, is_hessian, point.dtype, point.device)
        self._function, self._point = function, point

    def _flat(self, z: Tensor) -> Tensor:
        if not self.is_hermitian:
            return self._function(z.reshape(self._point.shape)).reshape(-1)
        value, pull = pullback(self._function, z.reshape(self._point.shape))
        return pull(torch.ones_like(value))[0].reshape(-1)

    def _mv(self, x: Tensor) -> Tensor:
        return self._product(x, transposed=self.is_hermitian)

    def _rmv(self, x: Tensor) -> Tensor:
        return self._product(x, transposed=True)

    @transforms.isolated
    def _product(self, x: Tensor, transposed: bool) -> Tensor:
        point = self._point.reshape(-1)
        output, pull = pullback(self._flat, point)
        push = pull if transposed else transpose(pull, output)
        tracked = torch.is_grad_enabled() and (
            transforms.active() or point.requires_grad or x.requires_grad or _has_other_leaf(output)
        )
        with torch.set_grad_enabled(tracked):
            stack = map_product(
                lambda v: push(v if transposed else (v,))[0], x.reshape(-1, x.shape[-1])
            )
        return stack.reshape(*x.shape[:-1], stack.shape[-1])


def _has_other_leaf(output: Tensor) -> bool:
    """Whether the graph leads anywhere but to the one leaf that `pullback` made for itself."""
    return sum(hasattr(node, "variable") for node in transforms.graph_nodes([output])) > 1
