"""Which operators are repaired, and which refused. The others in `entries.py` are sound."""

import functools
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor

from nthgrad._catalogue import entries, numbers, routing, sparse, squares, switch
from nthgrad._catalogue.refusals import refuse
from nthgrad._catalogue.repairs import (
    accelerators,
    attention,
    constants,
    convolutions,
    distances,
    distributions,
    elementwise,
    losses,
    magnitudes,
    matrices,
    norms,
    polynomials,
    products,
    recurrent,
    reductions,
    sequences,
    spectra,
    writes,
)
from nthgrad._catalogue.routing import OperatorCall, Treatment, by_formula, has_tangents
from nthgrad._catalogue.transposed import transposed
from nthgrad._core.private import dispatcher, tangents
from nthgrad._core.private.dispatcher import Operator
from nthgrad.attention._function import scaled_dot_product_attention
from nthgrad.sampling._as_pytorch import sample_by_code

Status = Literal["sound", "repaired", "refused"]


def _or_pytorchs_error(ours: Operator, when: routing.Condition = routing.always) -> Treatment:
    """What nthgrad's operator refuses goes to PyTorch's, which takes it or words the error."""

    def function(operator: Operator, *args: Any, **kwargs: Any) -> Any:
        with suppress(TypeError, ValueError):
            return ours(*args, **kwargs)
        return operator(*args, **kwargs)

    return routing.taking_over(function, when)


def _has_dropout(*args: Any, **_: object) -> bool:
    return any(args[4:5])


def _may_be_fused(*args: Any, **_: object) -> bool:
    """With dropout on the CPU, PyTorch composes attention by itself."""
    return not (args[0].is_cpu and _has_dropout(*args))


def _recurrent(
    cell: recurrent.Cell, when: routing.Condition = accelerators.is_on_accelerator
) -> Treatment:
    treat = routing.taking_over(functools.partial(recurrent.layers, cell), when)
    return routing.Drawing(treat, recurrent.has_dropout)


def _may_run_forward(*_: object) -> bool:
    return routing.may_run_forward()


def _protected(call: OperatorCall) -> Tensor:
    result: Tensor = call.proceed()
    sparse.protect(result)
    return result


def _unless(is_sound: routing.Condition, treat: Treatment) -> Treatment:
    return lambda call: call.proceed() if is_sound(*call.args) else treat(call)


def _binary_cross_entropy(call: OperatorCall) -> Any:
    """PyTorch's gradient in the target forgets that the logarithms have a floor."""
    has_gradient = not call.args[1].requires_grad
    return by_formula(losses.binary_cross_entropy, has_gradient=has_gradient)(call)


def _batch_norm(is_training: routing.Condition) -> Treatment:
    def reads(*args: Any) -> tuple[Any, ...]:
        """In training the running statistics change in place, so they must not be saved."""
        return *args[:3], args[-1], *(() if is_training(*args) else args[3:5])

    return by_formula(
        norms.batch_norm, lambda *args: is_training(*args) or has_tangents(), reads=reads
    )


_RANGES = [
    f"{name}.{ends}"
    for name in ("linspace", "logspace")
    for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
]
_SLOPES: dict[str, Treatment] = {
    name: magnitudes.in_own_units(name, slopes) if name in magnitudes.NAMES else slopes
    for name, slopes in elementwise.SLOPES.items()
}
# The keys are names as in `entries.py`. In-place and `_foreach` twins follow their operators.
_REPAIRS: dict[str, Treatment] = {
    **_SLOPES,
    **{name: magnitudes.in_double(_SLOPES.get(name)) for name in magnitudes.WIDENED},
    **writes.TREATMENTS,
    "pow.Tensor_Scalar": squares.power_of_length(
        _unless(elementwise.has_natural_exponent, _SLOPES["pow.Tensor_Scalar"])
    ),
    **{name: by_formula(f, has_gradient=False) for name, f in polynomials.FORMULAS.items()},
    " ".join(_RANGES): numbers.read_ends,
    "view.dtype": constants.view_as_dtype,
    "embedding": by_formula(constants.embedding, constants.has_own_gradient),
    "cosine_similarity": by_formula(
        constants.cosine_similarity, constants.has_short_vector, has_gradient=False
    ),
    "_local_scalar_dense": numbers.read,
    "log_sigmoid_forward": by_formula(elementwise.log_sigmoid),
    "ldexp": by_formula(elementwise.ldexp, elementwise.has_integer_exponent, has_gradient=False),
    "mish": by_formula(elementwise.mish),
    "logit": by_formula(elementwise.logit),
    "polar": by_formula(elementwise.polar, has_gradient=False),
    "sgn": by_formula(elementwise.complex_sign, Tensor.is_complex),
    "rrelu_with_noise": OperatorCall.proceed,  # Only its in-place twin is at fault.
    "silu": by_formula(elementwise.silu, has_tangents),
    "hardsigmoid": by_formula(elementwise.hardsigmoid),
    "glu": by_formula(elementwise.glu),
    "scaled_dot_product_attention": routing.Drawing(
        _or_pytorchs_error(scaled_dot_product_attention, _may_be_fused), _has_dropout
    ),
    "grid_sampler grid_sampler_2d grid_sampler_3d": _or_pytorchs_error(sample_by_code),
    "conv_transpose#": by_formula(convolutions.transposed, convolutions.has_output_padding),
    "native_layer_norm": by_formula(norms.layer_norm),
    "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm": _batch_norm(
        lambda *args: args[-3]
    ),
    "_batch_norm_with_update": _batch_norm(routing.always),
    "_native_batch_norm_legit_no_training _batch_norm_no_update": _batch_norm(lambda *_: False),
    "native_group_norm": by_formula(norms.group_norm),
    "native_layer_norm_backward": by_formula(norms.layer_norm_backward, has_gradient=False),
    "native_batch_norm_backward batch_norm_backward": by_formula(
        norms.batch_norm_backward, has_gradient=False
    ),
    "_weight_norm_interface": by_formula(norms.weight_norm),
    "_linalg_det": by_formula(matrices.det),
    "_linalg_slogdet": by_formula(matrices.slogdet),
    "_linalg_solve_ex": matrices.with_whole_batch(by_formula(matrices.solve)),
    "linalg_householder_product": by_formula(matrices.householder_product, has_gradient=False),
    "ormqr": by_formula(matrices.ormqr, has_gradient=False),
    "cholesky_solve": routing.taking_over(matrices.cholesky_solve),
    "cholesky_inverse": by_formula(matrices.cholesky_inverse, has_gradient=False),
    "triangular_solve": by_formula(matrices.triangular_solve),
    "linalg_pinv.atol_rtol_tensor": by_formula(
        matrices.truncated_pinv, matrices.truncates, has_gradient=False
    ),
    "linalg_polar": by_formula(matrices.polar),
    "linalg_matrix_sqrth": by_formula(matrices.square_root),
    "linalg_lstsq": matrices.lstsq,
    "_linalg_svd": spectra.svd,
    "linalg_eig _linalg_eigh": spectra.eig,
    "linalg_eigvalsh linalg_svdvals linalg_eigvals": spectra.values_alone,
    "abs": by_formula(distances.modulus, Tensor.is_complex),
    "linalg_vector_norm norm": by_formula(distances.vector_norm),
    "dist": by_formula(distances.dist),
    "renorm": by_formula(distances.renorm),
    "hypot": by_formula(distances.hypot, has_gradient=False),
    "std.correction": by_formula(distances.std),
    "std_mean.correction": by_formula(distances.std_mean),
    "_cdist_forward": by_formula(distances.cdist),
    "_euclidean_dist": by_formula(distances.euclidean_dist),
    "_pdist_forward": by_formula(distances.pdist),
    "prod": by_formula(products.prod),
    "cumprod": by_formula(products.cumprod),
    "logcumsumexp": by_formula(products.logcumsumexp, has_gradient=False),
    "cosine_embedding_loss": by_formula(losses.cosine_embedding),
    "binary_cross_entropy": _binary_cross_entropy,
    "poisson_nll_loss": by_formula(losses.poisson, has_gradient=False),
    "mse_loss": by_formula(losses.mse),
    "huber_loss": by_formula(losses.huber),
    "soft_margin_loss": by_formula(losses.soft_margin),
    "multi_margin_loss": by_formula(losses.multi_margin),
    "multilabel_margin_loss_forward": by_formula(losses.multilabel_margin),
    """torch_nn::_linear_cross_entropy_batch_chunked
    torch_nn::_linear_cross_entropy_batch_chunked_no_reduction""": by_formula(
        losses.linear_cross_entropy
    ),
    "_ctc_loss": routing.taking_over(sequences.ctc_loss),
    "ctc_loss": routing.taking_over(
        sequences.with_readable_lengths, sequences.has_unreadable_lengths
    ),
    "_cudnn_ctc_loss": by_formula(sequences.cudnn_ctc_loss),
    "lstm": _recurrent(recurrent.lstm_cell, routing.always),
    "gru": _recurrent(recurrent.gru_cell),
    "rnn_tanh": _recurrent(recurrent.simple_cell(torch.tanh)),
    "rnn_relu": _recurrent(recurrent.simple_cell(torch.relu)),
    "_pack_padded_sequence": routing.taking_over(recurrent.pack, _may_run_forward),
    "_pad_packed_sequence": routing.taking_over(recurrent.unpack, _may_run_forward),
    "_thnn_fused_lstm_cell": by_formula(recurrent.fused_lstm_cell),
    "_thnn_fused_gru_cell": by_formula(recurrent.fused_gru_cell),
    " ".join(attention.KERNELS): attention.fused_kernel,
    "_fused_rms_norm": by_formula(accelerators.rms_norm, accelerators.is_on_accelerator),
    "cudnn_batch_norm_backward miopen_batch_norm_backward": by_formula(
        accelerators.batch_norm_backward, has_gradient=False
    ),
    "native_dropout": accelerators.native_dropout,
    "_fused_dropout": accelerators.fused_dropout,
    "native_dropout_backward": by_formula(accelerators.dropout_backward, has_tangents),
    "cudnn_grid_sampler": _or_pytorchs_error(lambda x, grid: sample_by_code(x, grid, 0, 0, True)),
    "cudnn_affine_grid_generator": by_formula(accelerators.affine_grid),
    "max_pool2d": routing.taking_over(accelerators.max_pool2d, lambda x, *_: x.is_mps),
    "_embedding_bag _embedding_bag_forward_only": by_formula(reductions.embedding_bag),
    "logsumexp.default": by_formula(reductions.logsumexp, has_tangents),
    "_softmax": by_formula(reductions.softmax, has_tangents),
    "_safe_softmax": by_formula(reductions.softmax_or_zeros, has_tangents),
    "_log_softmax": by_formula(reductions.log_softmax, has_tangents),
    "max_unpool2d max_unpool3d": routing.taking_over(reductions.max_unpool),
    "as_strided_scatter": by_formula(reductions.as_strided_scatter, has_gradient=False),
    "segment_reduce": by_formula(reductions.segment_reduce),
    "index_reduce": by_formula(reductions.index_reduce),
    "scatter_reduce": by_formula(reductions.scatter_reduce, reductions.is_product),
    "to_dense": routing.taking_over(sparse.already_dense, lambda x, *_, **__: routing.is_dense(x)),
    "_sparse_addmm": routing.taking_over(sparse.addmm, sparse.has_constant_matrix),
    "sparse_coo_tensor.indices sparse_coo_tensor.indices_size": _protected,
    """cholesky linalg_cholesky_ex conv_tbc _grouped_mm _masked_softmax
    slow_conv_transpose2d slow_conv_transpose3d slow_conv_dilated2d slow_conv_dilated3d
    _slow_conv2d_forward slow_conv3d_forward
    huber_loss_backward soft_margin_loss_backward
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams""": transposed,
}
_REFUSED = """
    special_airy_ai geqrf _standard_gamma _standard_gamma_grad
    _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
    _cudnn_rnn miopen_rnn _lstm_mps miopen_ctc_loss
    _flash_attention_forward _efficient_attention_forward _cudnn_attention_forward
"""
# A transform may have a rule of its own for these, which calls some other operator.
_BEFORE_TRANSFORMS = (
    *("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler", "_pack_padded_sequence"),
    *attention.KERNELS,
)


@functools.cache
def treatments() -> dict[str, Treatment]:
    table = {
        name: treat for words, treat in _REPAIRS.items() for name in entries.spelled_out(words)
    }
    for name, (square, when) in distances.SQUARES.items():
        table[name] = squares.noting(table[name], square, when, name == "_euclidean_dist")
    unknown = [name for name in dispatcher.differentiable_operators() if not entries.find(name)]
    return table | dict.fromkeys([*_REFUSED.split(), *unknown], refuse)


def status(name: str) -> Status:
    """Say how `any_order` treats an operator with a name such as "sin" or "pow_.Scalar"."""
    base = name.partition(".")[0].removesuffix("_").removeprefix("_foreach_")
    found = {treat for key, treat in treatments().items() if key.partition(".")[0] == base}
    if refuse in found or not entries.find(name):
        return "refused"
    return "repaired" if found else "sound"


def install() -> None:
    routes: dict[Any, Treatment] = {}
    for name, treat in treatments().items():
        base = name.partition(".")[0]
        for overload in dispatcher.overloads(name):
            routes[overload] = treat
            for twin in dispatcher.twins(overload, base + "_"):
                routes[twin] = routing.in_place(overload)
                if isinstance(treat, routing.Only):
                    routes[twin] = routing.Only(treat.when, routes[twin])
        for end in ("", "_") if "::" not in base else ():
            for twin in dispatcher.overloads(f"_foreach_{base}{end}"):
                routes[twin] = routing.each_in_turn(base + end)
    for overload, treat in routes.items():
        is_early = (
            dispatcher.is_composite(overload) or str(overload).split(".")[1] in _BEFORE_TRANSFORMS
        )
        is_early = is_early or overload.namespace != "aten"
        keys = dispatcher.AUTOGRAD + dispatcher.FRONT * is_early
        dispatcher.intercept(overload, functools.partial(routing.handle, treat, overload), keys)
    for overload in (each for name in _RANGES for each in dispatcher.overloads(name)):
        handle = functools.partial(numbers.below_autograd, overload)
        dispatcher.intercept(overload, handle, dispatcher.BELOW_AUTOGRAD)
    recurrent.spare_transformed_weights()
    distributions.install()
    tangents.store_like_primals(switch.is_on)
    tangents.allow_sparse_constants()
    aten = torch.ops.aten
    dispatcher.intercept(aten.add_.Tensor, norms.count_batch, dispatcher.FRONT)
    if torch.__version__ < "2.16":
        backward = aten.native_group_norm_backward.default
        dispatcher.intercept(backward, norms.group_norm_backward, ["AutogradCPU"])
