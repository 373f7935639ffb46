"""Every ATen operator that PyTorch differentiates, with what kind of function it is.

An operator gets a line here once it has been audited. One that `table.py` neither repairs nor
refuses is thereby declared sound, and one that has no line is refused.
"""

from typing import Literal, NamedTuple

# "linear" allows a constant term. "multilinear" is linear in each factor, plus perhaps a bias.
# "selection" is linear once indices, found from the values, are fixed. "constant" has slope zero.
Form = Literal["linear", "multilinear", "elementwise", "selection", "constant", "other"]
# Inside its domain. At a kink some derivative jumps, and at a jump the value itself does.
Continuity = Literal["smooth", "kinks", "jumps"]


class Entry(NamedTuple):
    form: Form
    continuity: Continuity


# A name stands for its overloads and its in-place twin. "name+" includes `name_backward`, and "#"
# each of 1d, 2d and 3d.
_OPERATORS = {
    Entry("linear", "smooth"): """
        add sub rsub neg deg2rad rad2deg fill zero complex _conj _conj_physical conj_physical
        _neg_view view_as_real view_as_complex where masked_fill clone _lazy_clone _to_copy lift
        lift_fresh _pin_memory copy detach alias view _unsafe_view _reshape_alias _reshape_copy
        as_strided expand permute t transpose squeeze unsqueeze select+ slice+ slice_inverse
        diagonal+ unfold+ narrow_copy split unsafe_split split_with_sizes unsafe_split_with_sizes
        chunk unbind cat stack block_diag diag_embed repeat flip roll rot90 tril triu
        slice_scatter select_scatter diagonal_scatter as_strided_scatter
        gather take index _unsafe_index index_select masked_select _unsafe_masked_index
        scatter scatter_add put index_add index_copy index_fill index_put _unsafe_index_put
        _index_put_impl masked_scatter+ _unsafe_masked_index_put_accumulate
        embedding embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward
        sum mean cumsum trace _fft_r2c _fft_c2r _fft_c2c
        constant_pad_nd reflection_pad#+ replication_pad#+ pixel_shuffle pixel_unshuffle
        channel_shuffle im2col col2im avg_pool#+ _adaptive_avg_pool#+ max_unpool#
        upsample_nearest#+ _upsample_nearest_exact#+ upsample_linear1d+ upsample_bilinear2d+
        upsample_trilinear3d+ upsample_bicubic2d+ _upsample_bilinear2d_aa+ _upsample_bicubic2d_aa+
        _philox_uniform _upsample_inter_area2d
        _upsample_lanczos2d_aa+ affine_grid_generator cudnn_affine_grid_generator
        nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward lu_unpack
        native_dropout+ _fused_dropout _pack_padded_sequence max_pool#_with_indices_backward
        adaptive_max_pool#_backward fractional_max_pool#_backward
        _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce
        values sparse_mask _sparse_sum _sparse_coo_tensor_with_dims_and_tensors
        sparse_compressed_tensor to_mkldnn _mkldnn_reshape mkldnn_adaptive_avg_pool2d
        _nested_tensor_from_tensor_list _nested_tensor_from_mask _nested_from_padded
        _nested_from_padded_tensor _nested_view_from_buffer _nested_view_from_jagged
        _nested_get_values to_padded_tensor
        _test_warn_in_autograd _test_autograd_multiple_dispatch
        _test_autograd_multiple_dispatch_view
    """,
    Entry("multilinear", "smooth"): """
        mul addcmul dot vdot mv mm bmm matmul addr addmv addmm addbmm baddbmm linalg_cross
        linear+ _trilinear _grouped_mm _foreach_mm mkldnn_linear
        _sparse_addmm _sparse_sparse_matmul sparse_sampled_addmm
        convolution+ _convolution conv_tbc convolution_overrideable
        convolution_backward_overrideable slow_conv_transpose# slow_conv_dilated#
        _slow_conv2d_forward _slow_conv2d_backward slow_conv3d_forward _conv_depthwise2d
        conv_depthwise3d mkldnn_convolution _nnpack_spatial_convolution cudnn_convolution
        cudnn_convolution_transpose miopen_convolution miopen_convolution_transpose
        miopen_depthwise_convolution _mps_convolution _mps_convolution_transpose
        mps_convolution_backward
    """,
    Entry("elementwise", "smooth"): """
        div addcdiv reciprocal lerp ldexp pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
        logaddexp logaddexp2 xlogy logit sin cos tan asin acos atan sinh cosh tanh+ asinh acosh
        atanh sinc polar erf erfc erfinv lgamma mvlgamma digamma polygamma igamma igammac i0
        sigmoid+ silu mish gelu+ softplus+ log_sigmoid_forward log_sigmoid_backward
        special_erfcx special_ndtri special_log_ndtr special_entr special_xlog1py special_zeta
        special_i1 special_airy_ai special_spherical_bessel_j0
        special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
        special_modified_bessel_i0 special_modified_bessel_i1
        special_modified_bessel_k0 special_modified_bessel_k1
        special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
        special_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_t
        special_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_u
        special_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_v
        special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_w
        special_hermite_polynomial_h special_hermite_polynomial_he
        special_laguerre_polynomial_l special_legendre_polynomial_p
        _foreach_div _foreach_pow
    """,
    Entry("elementwise", "kinks"): """
        abs hypot maximum minimum fmax fmin clamp clamp_min clamp_max relu leaky_relu elu celu
        _prelu_kernel rrelu_with_noise rrelu_with_noise_functional hardtanh hardsigmoid hardswish
        softshrink special_i0e special_i1e _foreach_maximum _foreach_minimum
    """,
    Entry("elementwise", "jumps"): """
        sgn angle atan2 copysign frac fmod remainder frexp nextafter nan_to_num threshold+
        hardshrink+ softshrink_backward hardtanh_backward hardswish_backward leaky_relu_backward
        elu_backward _prelu_kernel_backward rrelu_with_noise_backward
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
    """,
    Entry("selection", "kinks"): """
        max min amax amin aminmax cummax cummin median nanmedian kthvalue topk sort
        max_pool2d max_pool#_with_indices adaptive_max_pool# fractional_max_pool# mkldnn_max_pool#
    """,
    Entry("selection", "jumps"): """
        mode nansum max_pool2d_backward _unique _unique2 unique_dim unique_consecutive
        unique_dim_consecutive
    """,
    Entry("constant", "jumps"): """
        sign floor ceil round trunc div.Tensor_mode div.Scalar_mode eq ne lt le gt ge isnan any all
        _is_any_true _is_all_true nonzero count_nonzero histc one_hot hash_tensor view.dtype
        bernoulli poisson multinomial
    """,
    Entry("constant", "smooth"): """
        uniform random cauchy exponential geometric log_normal normal _efficientzerotensor
        _new_zeros_with_same_feature_meta indices _indices _values crow_indices col_indices
        ccol_indices row_indices
    """,
    Entry("other", "smooth"): """
        prod cumprod var var_mean logsumexp logcumsumexp glu+ _softmax _log_softmax _safe_softmax
        _masked_softmax _softmax_backward_data _log_softmax_backward_data _sparse_softmax
        _sparse_log_softmax mse_loss+ soft_margin_loss+ binary_cross_entropy+
        binary_cross_entropy_with_logits _ctc_loss _cudnn_ctc_loss miopen_ctc_loss
        native_layer_norm+ native_group_norm _fused_rms_norm _weight_norm_interface
        native_batch_norm+ _native_batch_norm_legit _native_batch_norm_legit_no_training
        _batch_norm_with_update _batch_norm_no_update batch_norm_backward cudnn_batch_norm+
        miopen_batch_norm+ _standard_gamma _standard_gamma_grad
        cholesky linalg_cholesky_ex cholesky_solve cholesky_inverse triangular_solve
        linalg_solve_triangular _linalg_solve_ex linalg_lu_solve linalg_inv_ex _linalg_det
        linalg_matrix_exp linalg_matrix_sqrth linalg_polar linalg_householder_product ormqr
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable _flash_attention_forward
        _efficient_attention_forward _cudnn_attention_forward
        _thnn_fused_lstm_cell _thnn_fused_gru_cell mkldnn_rnn_layer+ _lstm_mps lstm_mps_backward
    """,
    Entry("other", "kinks"): """
        norm linalg_vector_norm _foreach_norm dist renorm embedding_renorm std std_mean
        _cdist_forward _pdist_forward _euclidean_dist smooth_l1_loss+ huber_loss+ multi_margin_loss
        multilabel_margin_loss_forward scatter_reduce index_reduce segment_reduce _embedding_bag
        _sparse_mm_reduce_impl grid_sampler_# _grid_sampler_2d_cpu_fallback cudnn_grid_sampler
        _cudnn_rnn miopen_rnn
    """,
    Entry("other", "jumps"): """
        _linalg_slogdet _linalg_eigh _linalg_svd linalg_eig linalg_qr geqrf linalg_lu
        linalg_lu_factor_ex linalg_pinv linalg_lstsq _cdist_backward _pdist_backward
        grid_sampler_#_backward _grid_sampler_2d_cpu_fallback_backward cudnn_grid_sampler_backward
        _cudnn_rnn_backward miopen_rnn_backward _fused_moving_avg_obs_fq_helper
    """,
}


def spelled_out(words: str) -> list[str]:
    names = [word.replace("#", axes) for word in words.split() for axes in ("1d", "2d", "3d")]
    return [*{name.replace("+", end): None for name in names for end in ("", "_backward")}]


_ENTRIES = {name: entry for entry, words in _OPERATORS.items() for name in spelled_out(words)}


def find(name: str) -> Entry | None:
    """Look up an operator by a name such as "sin", "add_.Tensor" or "div.Tensor_mode"."""
    base, _, overload = name.partition(".")
    base = base.removesuffix("_")
    return _ENTRIES.get(f"{base}.{overload}") or _ENTRIES.get(base)
