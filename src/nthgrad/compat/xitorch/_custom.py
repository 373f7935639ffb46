"""A callable `method` finds the numbers, and nthgrad's solvers give them their derivatives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad import linalg, optimize
from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import pullback
from nthgrad.compat.xitorch._operator import LinearOperator, flagged

Method = Callable[..., Any]


def run(method: Method, *arguments: Any, **options: Any) -> Any:
    with torch.no_grad(), transforms.without_tangents():
        return method(*arguments, **options)


def objective(caller: str, fcn: Callable[..., Tensor]) -> Callable[..., Any]:
    """Return the function that xitorch hands to a method of `caller`."""

    def value_and_gradient(y: Tensor, *params: Any) -> tuple[Tensor, Tensor]:
        value, pull = pullback(lambda z: fcn(z, *params), y)
        return value.detach(), pull(torch.ones_like(value))[0]

    if caller == "equilibrium":
        return lambda y, *params: y - fcn(y, *params)
    return value_and_gradient if caller == "minimize" else fcn


def solve(
    method: Method, system: Sequence[Any], options: Mapping[str, Any], later: Mapping[str, Any]
) -> Tensor:
    A, B, E, M = system

    def residual(X: Tensor) -> Any:
        shifted = 0 if E is None else (X if M is None else M.mm(X)) * E.unsqueeze(-2)
        return A.mm(X) - shifted - B

    start = run(method, A, B, E, M, **options)
    X: Tensor = optimize.rootfinder(residual, start, derivative_options=later, on_failure="warn")
    return X


def symeig(
    method: Method, problem: Sequence[Any], options: Mapping[str, Any], later: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    A, neig, end, M = problem
    mode = "lowest" if end == "smallest" else "uppest"
    found, basis = run(method, A, neig or A.shape[-1], mode, M, **options)
    if not transforms.derivatives_are_possible():
        return found, basis
    # Derivatives need whole clusters, which a method does not return.
    values, X = linalg.symeig(flagged(A), neig, end, flagged(M), **later)
    with torch.no_grad(), transforms.without_tangents():
        turn = X.mH @ (basis if M is None else M.mm(basis))  # Signs, and rotations in a cluster.
        differs = ~((X @ turn - basis).abs() <= 0.01 * basis.abs().amax(-2, keepdim=True))
    if transforms.in_any_batch(differs).any():
        raise RuntimeError(
            f"symeig: method must return the {mode} eigenpairs, in whole clusters, for them to "
            "have derivatives. Its vectors lie outside their span."
        )
    shares = turn.abs().square()
    return (values.unsqueeze(-1) * shares).sum(-2) / shares.sum(-2), X @ turn


def svd(
    eigenpairs: Callable[[LinearOperator], tuple[Tensor, Tensor]], A: LinearOperator
) -> tuple[Tensor, Tensor, Tensor]:
    """xitorch's methods are eigensolvers, so they get the smaller of AᴴA and A Aᴴ."""
    is_wide = A.shape[-2] < A.shape[-1]
    tall = A.H if is_wide else A
    squares, V = eigenpairs(tall.H.matmul(tall, is_hermitian=True))
    sigma = squares.clamp(min=0).sqrt()
    U = tall.mm(V) / sigma.unsqueeze(-2)
    return (V, sigma, U.mH) if is_wide else (U, sigma, V.mH)
