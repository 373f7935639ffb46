"""Linear algebra."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.routing import OperatorCall, Treatment, is_inexact
from nthgrad._core.fork import with_values_of
from nthgrad._core.private import dispatcher, transforms
from nthgrad._core.private.dispatcher import Operator
from nthgrad._core.undefined import undefined

_EXPANDED = 3  # Determinants up to this size are polynomials, and so right where they vanish.
_NEWTON_STEPS = 14  # Nine settle any matrix, and each further one doubles the exact orders.
_OTHER_DRIVER = (
    "nthgrad: lstsq has no derivative where rcond lowers the rank, with this driver. Pass "
    'driver="gelsd".'
)


def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Tensor:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    x: Tensor = torch.linalg.lu_solve(factors, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x


def with_whole_batch(treat: Treatment) -> Treatment:
    """`vmap` of a solve misaligns a right side that has fewer axes than the matrices."""

    def treat_aligned(call: OperatorCall) -> Any:
        a, b = call.args
        if transforms.active() and 1 < b.ndim < a.ndim and b.shape != a.shape[:-1]:
            b = b[(None,) * (a.ndim - b.ndim)]
        return treat(call._replace(args=(a, b)))

    return treat_aligned


def _by_minors(a: Tensor) -> Tensor:
    if not (size := a.shape[-1]):
        return a.sum((-2, -1)) + 1
    minors = (torch.cat([a[..., 1:, :n], a[..., 1:, n + 1 :]], -1) for n in range(size))
    terms: list[Tensor] = [
        (-1) ** n * a[..., 0, n] * _by_minors(minor) for n, minor in enumerate(minors)
    ]
    return sum(terms[1:], terms[0])


def det(a: Tensor) -> Tensor:
    """Turn the matrix so that its smallest singular values come last, and expand only those."""
    if (head := a.shape[-1] - _EXPANDED) <= 0:
        return _by_minors(a)
    u, _, vh = torch.linalg.svd(a.detach().nan_to_num(0, 0, 0))
    top, bottom = (u.mH @ a @ vh.mH).split([head, _EXPANDED], -2)
    rest = bottom[..., head:] - bottom[..., :head] @ solve(top[..., :head], top[..., head:])
    sign, size = slogdet(top[..., :head])
    result: Tensor = torch.linalg.det(u @ vh) * sign * size.exp() * _by_minors(rest)
    return result


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    diagonal = factors.diagonal(0, -2, -1)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    if a.is_complex():
        logarithm = diagonal.log().sum(-1)
        return (1 - swaps % 2 * 2) * (1j * logarithm.imag).exp(), logarithm.real
    return (1 - swaps % 2 * 2) * diagonal.detach().sign().prod(-1), diagonal.abs().log().sum(-1)


def _reflected(vectors: Tensor, scales: Tensor, x: Tensor, is_adjoint: bool) -> Tensor:
    """Multiply `x` by a product of the reflections I − τ v vᴴ, or by its adjoint."""
    columns = vectors.tril(-1) + torch.eye(*vectors.shape[-2:]).to(vectors)
    scales, places = scales.conj() if is_adjoint else scales, range(scales.shape[-1])
    for place in places if is_adjoint else reversed(places):
        column = columns[..., place, None]
        x = x - scales[..., place, None, None] * column @ (column.mH @ x)
    return x


def householder_product(vectors: Tensor, scales: Tensor) -> Tensor:
    identity = torch.eye(*vectors.shape[-2:]).to(vectors)
    return _reflected(vectors, scales, identity, False).expand_as(vectors)


def ormqr(
    vectors: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if left:
        return _reflected(vectors, scales, x, transpose)
    return _reflected(vectors, scales, x.mH, not transpose).mH


def cholesky_solve(operator: Operator, b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    """PyTorch's derivatives also read the triangle that the solve ignores."""
    return operator(
        b, factor if factor.ndim < 2 else factor.triu() if upper else factor.tril(), upper
    )


def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], -1, -1)


def _unitary_factor(a: Tensor, sizes: Tensor) -> Tensor:
    """Newton's iteration takes the singular values, `sizes`, to 1, and divides by no gap.

    For a Hermitian matrix, the result is its sign.
    """
    for _ in range(_NEWTON_STEPS):
        scale = sizes.amin(-1, True).rsqrt() * sizes.amax(-1, True).rsqrt()
        a, sizes = scale[..., None] * a, scale * sizes
        a, sizes = (a + torch.linalg.inv_ex(a).inverse.mH) / 2, (sizes + 1 / sizes) / 2
    return a


def polar(a: Tensor) -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(a)
    unitary = _unitary_factor(r, torch.linalg.svdvals(r.detach())) if r.numel() else r
    return q @ unitary, unitary.mH @ r


def square_root(a: Tensor) -> Tensor:
    return polar(torch.linalg.cholesky(a).mH)[1]


def _cutoff(values: Tensor, atol: Tensor | None, rtol: Tensor | None) -> Tensor:
    relative = values[..., :1] * (0 if rtol is None else rtol[..., None])
    return (relative if atol is None else relative.maximum(atol[..., None])).to(values.dtype)


def truncates(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> bool:
    """Whether a tolerance above the default drops a singular value."""
    if a.ndim < 2 or not a.numel() or not is_inexact(a):
        return False
    if not dispatcher.has_values(a):
        return False
    default = torch.finfo(a.dtype).eps * max(a.shape[-2:])
    limits = (atol, 0), (rtol, default)
    if not any(t is not None and transforms.in_any_batch(t > least).any() for t, least in limits):
        return False
    values = torch.linalg.svdvals(a.detach())
    return bool(transforms.in_any_batch(values <= _cutoff(values, atol, rtol)).any())


def truncated_pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    """PyTorch's derivatives take the dropped values for zeros. So project them out first.

    The projector is (I + sign(AᴴA − cutoff²)) / 2.
    """
    if a.shape[-2] < a.shape[-1]:
        return truncated_pinv(a.mH, atol=atol, rtol=rtol).mH
    _, values, vh = torch.linalg.svd(a.detach(), full_matrices=False)
    # Any cutoff between the same two values gives the same result. The middle is the safest.
    is_kept, top = values > _cutoff(values, atol, rtol), values[..., :1]
    cutoff = values.where(is_kept, 3 * top).amin(-1, True) + values.where(~is_kept, 0).amax(
        -1, True
    )
    cutoff = (cutoff / 2).masked_fill(top == 0, 1)
    turned, identity = a @ vh.mH / cutoff[..., None], torch.eye(a.shape[-1]).to(a)
    sign = _unitary_factor(turned.mH @ turned - identity, ((values / cutoff) ** 2 - 1).abs())
    kept = a @ vh.mH @ (identity + sign) @ vh / 2
    with dispatcher.passing():
        inverse: Tensor = torch.linalg.pinv(kept, atol=cutoff[..., 0])
    return inverse


def lstsq(call: OperatorCall) -> Any:
    """PyTorch gives the residuals and the singular values no derivative, and ignores `rcond`."""
    (a, b), rcond = call.args[:2], (*call.args, None)[2]
    with dispatcher.passing():
        x, residuals, rank, singular = call.proceed()
    columns = b if x.ndim == a.ndim else b[..., None]
    if rcond is not None and truncates(a, rtol=(rtol := torch.tensor(rcond, dtype=torch.float64))):
        exact = (torch.linalg.pinv(a, rtol=rtol.to(a.device)) @ columns).view_as(x)
        # The default driver truncates a QR decomposition instead, which is another function.
        slack = torch.finfo(a.dtype).eps ** 0.5 * exact.detach().abs().amax()
        differs = (exact - x).detach().abs() > slack
        x = with_values_of(x.detach(), exact - undefined(exact, differs, 1, _OTHER_DRIVER))
    if residuals.numel():
        errors = a @ (x if x.ndim == a.ndim else x[..., None]) - columns
        residuals = with_values_of(residuals.detach(), (errors * errors.conj()).real.sum(-2))
    if singular.numel():
        singular = with_values_of(singular, torch.linalg.svdvals(a).expand_as(singular))
    return x, residuals, rank, singular
