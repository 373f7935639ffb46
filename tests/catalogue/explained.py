"""The findings of the audit that are no faults, each under its reason.

A pair of patterns matches an entry of OpInfo, and the label of a line through its inputs.
"""

import re

from tests.catalogue.samples import DEVICE

# Some of their derivatives raise. They must still never give a wrong number.
REFUSED = "to_sparse", "sparse.sampled_addmm", "sparse.mm.reduce", "tensor_split"

_LINES = {
    "An infinite factor makes the result infinite, and 0 · ∞ has no value.": [
        (r"ldexp|tensordot|.*trapezoid|trapz", "-inf"),
        (r".*\.(normalize|rms_norm|bilinear|triplet_.*|linear_cross_entropy.*)", "-inf"),
        (r".*\.scaled_dot_product_attention", "-inf in argument 2"),
    ],
    "Rounding in terms of 1e18 and more hides the result, or the terms overflow.": [
        (r".*\.(linear_cross_entropy.*|ctc_loss|multi_head_attention_forward)", "1e9|1e15"),
        (r".*\.scaled_dot_product_attention", "(1e9|1e15) in argument [01]"),
        (r"cholesky_solve|linalg\.(pinv\.hermitian|polar)|(svd|pca)_lowrank", "1e9|1e15"),
    ],
    "Power iterations cost the third derivative half of its digits, as outside the block.": [
        ("(svd|pca)_lowrank", "complex"),
    ],
    "The point lies outside the operator's domain, though it returns numbers there.": [
        ("cholesky_inverse", "complex"),  # A factor's diagonal must be real.
        (r"linalg\.(cholesky_ex|matrix_sqrth)", "^(?!.*(sample|identity|repeated))"),
        (r"linalg\.(polar|slogdet)", "padd|held zeros"),  # The matrix is singular.
    ],
    "The operator draws random numbers, or rounds.": [(r"normal(\..*)?|bfloat16", "")],
}
# Outside the block their first gradient is wrong. The audit's lines show ours to be right.
_WRONG_OUTSIDE = (
    r"cholesky_(inverse|solve)|as_strided_scatter|.*max_unpool.d|.*ctc_loss|linalg\.lstsq"
    r"|logcumsumexp|polar|.*\.binary_cross_entropy"
)
# nthgrad's own kernels give their values, or LAPACK's rounding changes from call to call.
_ROUNDED = r".*grid_sample.*|.*\.scaled_dot_product_attention|linalg\.lstsq.*"


def derivative(name, label, faults):
    if name in REFUSED and all(text.startswith("raises") for text in faults):
        return True
    if "complex" in label and all("has_fw_view" in text for text in faults):
        return True  # PyTorch raises at nested tangents of a complex tensor with one element.
    pairs = (pair for group in _LINES.values() for pair in group)
    return any(re.fullmatch(entry, name) and re.search(line, label) for entry, line in pairs)


def has_wrong_gradient_outside(name):
    return bool(re.fullmatch(_WRONG_OUTSIDE, name))


def agrees_only_to_rounding(name):
    return bool(re.fullmatch(_ROUNDED, name))


def draws_its_own_mask(name):
    """On a GPU, PyTorch's mask for attention with no fused kernel is as large as the scores.

    The tiles draw another. So its derivatives are held against the block's own values, and the
    block against the outside without dropout.
    """
    return DEVICE != "cpu" and name.endswith(".scaled_dot_product_attention")


def is_coarser(name, dtype):
    """Whether PyTorch rounds the positions of its samples to this dtype, which nthgrad does not."""
    return "grid_sample" in name and dtype.itemsize < 4
