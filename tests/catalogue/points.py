"""The points at which derivatives tend to fail, made from a tensor that an operator accepts.

Each function returns the new tensor, and a mask of the elements that it set.
"""

import torch


def _third(x):
    return (torch.randperm(x.numel()) % 3 == 0).view(x.shape)


def _slice(axis):
    def mask(x):
        marked = torch.zeros(x.shape or (1,), dtype=torch.bool)
        marked.select(axis if x.ndim > 1 else 0, 0).fill_(True)
        return marked.view(x.shape)

    return mask


def _filled(value, where=_third):
    return lambda x: (x.masked_fill(mask := where(x), value), mask)


def _whole(x):
    return torch.randint(1, 4, x.shape).to(x).where(mask := _third(x), x), mask


def _tied(x):
    return x.flatten()[-1].where(mask := ~_third(x), x), mask


def _far(size):
    return lambda x: ((size * x.sgn()).where(mask := _third(x), x), mask)


def _with_spectrum(change):
    def point(x):
        if x.ndim < 2:
            return x, None
        u, values, vh = torch.linalg.svd(x.nan_to_num(0, 0, 0), full_matrices=False)
        return u * change(values)[..., None, :] @ vh, None

    return point


def _identity(x):
    return (torch.eye(*x.shape[-2:]).to(x).expand(x.shape).clone() if x.ndim > 1 else x), None


# The function, whether the marked elements stay where they are, and the precision.
_DOUBLE, _SINGLE = torch.float64, torch.float32
POINTS = {
    "zeros": (_filled(0), False, _DOUBLE),
    "held zeros": (_filled(0), True, _DOUBLE),
    "a row of zeros": (_filled(0, _slice(-2)), False, _DOUBLE),
    "a padded row": (_filled(0, _slice(-2)), True, _DOUBLE),
    "a padded column": (_filled(0, _slice(-1)), True, _DOUBLE),
    "padding alone": (_filled(0, lambda x: torch.ones(x.shape, dtype=torch.bool)), True, _DOUBLE),
    "ones": (_filled(1), False, _DOUBLE),
    "held ones": (_filled(1), True, _DOUBLE),
    "whole numbers": (_whole, False, _DOUBLE),
    "ties": (_tied, False, _DOUBLE),
    "held ties": (_tied, True, _DOUBLE),
    "tiny numbers": (_far(1e-9), False, _DOUBLE),
    "far numbers": (_far(40), False, _DOUBLE),
    "masked by -inf": (_filled(-torch.inf), True, _DOUBLE),
    "masked by -1e9": (_filled(-1e9, _slice(-2)), True, _DOUBLE),
    "the identity": (_identity, False, _DOUBLE),
    "repeated values": (
        _with_spectrum(lambda s: s.clamp(max=s[..., 1:2] if s.shape[-1] > 1 else s)),
        False,
        _DOUBLE,
    ),
    "low rank": (_with_spectrum(lambda s: s * (s > s[..., -1:])), False, _DOUBLE),
    "float32 at 90": (_far(90), False, _SINGLE),
    "float32 at 1e15": (_far(1e15), False, _SINGLE),
}
COMPLEX_POINTS = "zeros", "held zeros", "a padded row", "ones", "the identity"
