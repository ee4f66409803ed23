"""MPS's autocast policies, by aten overload: `KERNEL_MPS` in ATen/autocast_mode.cpp."""

from placewise._sim.core.backend import Cast

CASTS = {
    Cast.LOWER_PRECISION: """
        _convolution.deprecated _convolution _mps_convolution conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d.input convolution prelu addmm addmv addr matmul einsum mm
        mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell
        scaled_dot_product_attention
    """.split(),
    # Unlike CUDA, MPS casts the inputs of reductions, and leaves their `dtype` alone.
    Cast.FLOAT32: """
        conv_transpose3d.input acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt
        sinh tan pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm
        native_layer_norm group_norm batch_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim
        cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp prod prod.dim_int
        softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
        linalg_matrix_norm.str_ord sum sum.dim_IntList
    """.split(),
    Cast.WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add
    """.split(),
}
