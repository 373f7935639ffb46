"""Calls of PyTorch's own operators, for the checker to survey."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import linalg

from tests.check.corpus.entry import exactly, normal, uniform

_ON_REALS = """abs acosh asinh atan cos cosh diff erf erfc exp exp2 expm1 frac hardswish hardtanh
leaky_relu logsigmoid mish prod relu selu sigmoid silu sin sinc sinh softplus softsign sort std
tanh var celu elu gelu normalize"""
_ON_FRACTIONS = """acos asin atanh digamma erfinv lgamma log log1p logit reciprocal rsqrt sqrt"""
_ALONG_AN_AXIS = """amax cummax cumprod cumsum log_softmax logsumexp median nanmedian softmax"""
_ON_PAIRS = (
    """atan2 cosine_similarity div hypot huber_loss kron l1_loss logaddexp maximum mse_loss"""
)
_ON_MATRICES = """det eigvals inv lu_factor matrix_exp matrix_norm pinv qr slogdet svdvals"""

Call = tuple[Any, ...]


def _find(name: str) -> Callable[..., Any]:
    return getattr(torch, name, None) or getattr(F, name)


def _matrix() -> torch.Tensor:
    return normal(3, 3) + 3 * torch.eye(3)


def calls() -> dict[str, Call]:
    """Return each operator with its arguments."""
    torch.manual_seed(0)
    table: dict[str, Call] = {name: (_find(name), normal(2, 4)) for name in _ON_REALS.split()}
    table |= {name: (_find(name), uniform(0.1, 0.9, 5)) for name in _ON_FRACTIONS.split()}
    table |= {name: (_find(name), normal(2, 5), 1) for name in _ALONG_AN_AXIS.split()}
    table |= {name: (_find(name), normal(2, 3), normal(2, 3)) for name in _ON_PAIRS.split()}
    table |= {name: (getattr(linalg, name), _matrix()) for name in _ON_MATRICES.split()}
    image, index = normal(2, 2, 4, 4), torch.tensor([0, 0, 1])
    return table | {
        "acosh": (torch.acosh, uniform(1.1, 3, 5)),
        "solve": (linalg.solve, _matrix(), normal(3)),
        "solve_triangular": (
            lambda a, b: linalg.solve_triangular(a, b, upper=True),
            _matrix(),
            normal(3, 1),
        ),
        "triangular_solve": (lambda b, a: torch.triangular_solve(b, a)[0], normal(3, 1), _matrix()),
        "cholesky": (lambda a: linalg.cholesky(a @ a.T), _matrix()),
        "cholesky_inverse": (lambda a: torch.cholesky_inverse(a.tril()), _matrix()),
        "eigh": (lambda a: linalg.eigh(a + a.T).eigenvectors.square(), _matrix()),
        "householder_product": (linalg.householder_product, normal(3, 2), normal(2)),
        "layer_norm": (F.layer_norm, normal(2, 4), (4,)),
        "instance_norm": (F.instance_norm, image),
        "batch_norm": (F.batch_norm, image, None, None, None, None, True),
        "group_norm": (F.group_norm, image, 1),
        "conv2d": (F.conv2d, image, normal(1, 2, 3, 3)),
        "max_pool2d": (F.max_pool2d, image, 2),
        "interpolate": (F.interpolate, image, (5, 3), None, "bicubic"),
        "grid_sample": (
            F.grid_sample,
            image,
            uniform(-1, 1, 2, 2, 2, 2),
            "bilinear",
            "zeros",
            True,
        ),
        "cross_entropy": (F.cross_entropy, normal(3, 4), index),
        "scatter_reduce": (torch.scatter_reduce, exactly(0, 2), 0, index, exactly(3, 4, 5), "prod"),
        "sinc at 0": (torch.sinc, exactly(0, 1)),
    }
