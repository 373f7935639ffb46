"""An Archimedean copula. With tᵢ = φ⁻¹(yᵢ), their sum T, and L_k = log((−1)ᵏ φ⁽ᵏ⁾):

    C = φ(T)        log c = L_d(T) − Σ L₁(tᵢ)        log C(· | k dimensions) = L_k(T) − L_k(S)

where S sums over those k dimensions.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import (
    FLOAT_DTYPES,
    as_integers,
    check_callable,
    check_choice,
    check_count,
    check_integer,
)
from nthgrad._core.pickling import pickled_part
from nthgrad._core.private.transforms import isolated
from nthgrad.copula._bracket import falling_root
from nthgrad.copula._derivatives import Phi, anywhere, log_derivative, working_dtype
from nthgrad.copula._edge import near_zero, no_slope
from nthgrad.copula._inverse import PhiInv, invert, read_probabilities

_NAME = "Copula"


class Copula(nn.Module):
    """The Archimedean copula C(y) = φ(Σ φ⁻¹(yᵢ)), in any number of dimensions.

    `y` has shape `(..., d)` and lies in [0, 1], and results have shape `(...)` and its dtype.
    They are differentiable to any order in `y` and in every tensor that `phi` uses.

    Args:
        phi: A completely monotone module or callable with φ(0) = 1, which acts on each element
            of a vector. If it has a method `log_derivative(t, order)` that returns
            log((−1)ᵏ φ⁽ᵏ⁾(t)), that is used in place of Taylor mode.

    >>> from nthgrad.copula import Copula
    >>> clayton = Copula(lambda t: 1 / (1 + t))
    >>> y = torch.tensor([[0.5, 0.5]])
    >>> clayton.cdf(y), clayton.pdf(y), clayton.cond_cdf(y, [0])
    (tensor([0.3333]), tensor([1.1852]), tensor([0.4444]))
    """

    def __init__(self, phi: Phi) -> None:
        super().__init__()
        check_callable(_NAME, "phi", phi)
        self.phi = phi
        self.register_load_state_dict_pre_hook(_drop_second_copy)  # type: ignore[no-untyped-call]

    @property
    def phi_inv(self) -> PhiInv:
        """The generator's inverse."""
        return PhiInv(self.phi)

    def forward(
        self,
        y: Tensor,
        mode: str = "cdf",
        others: Mapping[str, Any] | None = None,
        tol: float = 0.0,
    ) -> Tensor:
        """Call the method that `mode` names: "cdf", "pdf", "log_pdf" or "cond_cdf".

        "cond_cdf" needs `others={"cond_dims": [...]}`. `tol` is ACNet's, and changes nothing:
        the inverse is always solved to rounding.
        """
        check_choice(_NAME, "mode", mode, ("cdf", "pdf", "log_pdf", "cond_cdf"))
        if mode != "cond_cdf":
            result: Tensor = getattr(self, mode)(y)
            return result
        if not isinstance(others, Mapping) or "cond_dims" not in others:
            raise ValueError(
                f"{_NAME}: mode 'cond_cdf' needs others={{'cond_dims': [...]}}, got {others!r}."
            )
        return self.cond_cdf(y, others["cond_dims"])

    def cdf(self, y: Tensor) -> Tensor:
        """Return P(Y ≤ y). A coordinate of 1 leaves its dimension out."""
        return self.cond_cdf(y, ())

    def pdf(self, y: Tensor) -> Tensor:
        """Return the density. It is taken as 0 where a coordinate is 0."""
        density = self._log_pdf(y).exp()
        if anywhere(y == 0):  # The logarithm's refusal would get a cotangent of 0.
            density = density + no_slope(y)
        return density.to(y.dtype)

    def log_pdf(self, y: Tensor) -> Tensor:
        """Return the density's logarithm, even where the density overflows or underflows."""
        return self._log_pdf(y).to(y.dtype)

    @isolated
    def cond_cdf(self, y: Tensor, cond_dims: Sequence[int]) -> Tensor:
        """Return P(Yᵢ ≤ yᵢ for the other i | Yⱼ = yⱼ for j in `cond_dims`).

        It is NaN where a coordinate in `cond_dims` is 0.
        """
        wide = self._read(y)
        given = _read_dimensions(cond_dims, y.shape[-1])
        is_zero = wide == 0
        t = invert(_NAME, self.phi, torch.where(is_zero, 0.5, wide))
        logs = log_derivative(self.phi, t.sum(-1), len(given))
        condition = log_derivative(self.phi, t[..., given].sum(-1), len(given)) if given else 0
        value = (logs - condition).exp()
        if anywhere(is_zero):
            edge = near_zero(self.phi, wide, t, len(given), condition)
            value = torch.where(is_zero.any(-1), edge, value)
        return torch.where(is_zero[..., given].any(-1), math.nan, value).to(y.dtype)

    @isolated
    @torch.no_grad()
    def sample(
        self,
        ndims: int,
        N: int,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Draw `N` points in `ndims` dimensions, by inverting one conditional after another.

        The result has shape `(N, ndims)` and no derivatives.

        Args:
            ndims: The number of dimensions.
            N: The number of points.
            generator: The random stream, on any device. The default is PyTorch's.
            dtype: The default is that of `phi`'s parameters, or else PyTorch's.
            device: Likewise.
        """
        shape = check_integer(_NAME, "N", N, 0, 2**62), check_count(_NAME, "ndims", ndims)
        owned = itertools.chain(self.parameters(), self.buffers())
        like = next((t for t in owned if t.is_floating_point()), torch.empty(0))
        dtype, device = dtype or like.dtype, torch.device(device or like.device)
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"{_NAME}: dtype must be a real floating-point dtype, got {dtype}.")
        source = device if generator is None else generator.device
        levels = torch.rand(shape, generator=generator, dtype=dtype, device=source).to(device)
        levels = levels.clamp(min=torch.finfo(dtype).eps / 4)  # `rand` can give 0.
        levels = levels.to(working_dtype(_NAME, self.phi, dtype, device))
        columns, total = [levels[:, 0]], invert(_NAME, self.phi, levels[:, 0])
        for given in range(1, ndims):
            t = _conditional_quantile(self.phi, total, given, levels[:, given])
            columns.append(self.phi(t).clamp(max=1))
            total = total + t
        return torch.stack(columns, -1).to(dtype)

    def _read(self, y: Tensor) -> Tensor:
        wide = read_probabilities(_NAME, self.phi, y)
        if y.ndim == 0 or y.shape[-1] == 0:
            raise ValueError(
                f"{_NAME}: y must have shape (..., d) with d of 1 or more, got {tuple(y.shape)}."
            )
        return wide

    @isolated
    def _log_pdf(self, y: Tensor) -> Tensor:
        wide = self._read(y)
        is_zero = wide == 0
        t = invert(_NAME, self.phi, torch.where(is_zero, 0.5, wide))
        joint = log_derivative(self.phi, t.sum(-1), y.shape[-1])
        logs = joint - log_derivative(self.phi, t, 1).sum(-1)
        if not anywhere(is_zero):
            return logs
        edge = no_slope(wide) - math.inf
        return torch.where(is_zero.any(-1), edge, logs)


def sample(net: Copula, ndims: int, N: int, seed: int = 142857) -> Tensor:
    """Draw `N` points from `net` with a private random stream. See `Copula.sample`.

    >>> from nthgrad.copula import Copula, MixExpPhi, sample
    >>> sample(Copula(MixExpPhi()), 3, 100, seed=0).shape
    torch.Size([100, 3])
    """
    if not isinstance(net, Copula):
        raise TypeError(f"sample: net must be a Copula, got {type(net).__name__}.")
    seed = check_integer("sample", "seed", seed, -(2**63), 2**64 - 1)
    return net.sample(ndims, N, generator=torch.Generator().manual_seed(seed))


def _read_dimensions(cond_dims: Sequence[int], count: int) -> list[int]:
    dimensions = as_integers(_NAME, "cond_dims", cond_dims)
    distinct = {dimension % count for dimension in dimensions if -count <= dimension < count}
    if len(distinct) != len(dimensions):
        raise ValueError(
            f"{_NAME}: cond_dims must be distinct dimensions from {-count} to {count - 1}, "
            f"got {list(dimensions)}."
        )
    return sorted(distinct)


def _conditional_quantile(phi: Phi, total: Tensor, given: int, level: Tensor) -> Tensor:
    """Solve L_k(S + t) − L_k(S) = log(level) for t, with k = `given` and S = `total`."""
    limits = torch.finfo(total.dtype)
    start = log_derivative(phi, total, given)
    if not start.isfinite().all():
        raise ValueError(
            f"{_NAME}: phi's derivative of order {given} is not finite at a drawn point."
        )

    def excess(t: Tensor) -> Tensor:
        return log_derivative(phi, total + t, given) - start - level.log()

    # For every generator t / S is an exponential over a Gamma(k) variable, so few steps reach it.
    low, high = torch.zeros_like(total), (4 * total / given).clamp(min=limits.tiny)
    while (is_short := (excess(high) > 0) & (high < limits.max / 16)).any():
        low, high = torch.where(is_short, high, low), torch.where(is_short, 16 * high, high)
    size = 1 + start.abs() + given * total.clamp(min=limits.tiny).log().abs() - level.log()
    return falling_root(_NAME, excess, low, high, 4 * limits.eps * size)


@pickled_part
def _drop_second_copy(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """ACNet saves the generator twice."""
    for key in [key for key in state if key.startswith(f"{prefix}phi_inv.phi.")]:
        del state[key]
