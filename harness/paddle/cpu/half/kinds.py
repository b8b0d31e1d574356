"""How 16 bits pass through an op. One that is not named here computes in float32 and rounds its results."""

#: These only make, move or view values, and have 16-bit CPU kernels. A view must keep its input's memory.
_MOVING = """
    as_strided assign assign_out assign_value cast coalesce_tensor copy_to diagonal empty empty_like fill
    flatten full full_like full_with_tensor index_select_strided memcpy memcpy_d2h memcpy_h2d numel ones
    ones_like reshape set set_value set_value_with_tensor shape shape64 share_data slice split split_with_num
    squeeze strided_slice tensor_unfold transpose unbind unsqueeze view_dtype view_shape view_slice zeros
    zeros_like
"""
#: What travels between ranks keeps its dtype, and is reduced in it.
_COLLECTIVE = """
    all_gather all_reduce all_to_all broadcast c_allreduce_sum c_concat c_identity c_split mp_allreduce_sum
    partial_allgather reduce reduce_scatter sync_calc_stream sync_comm_stream
"""
#: These choose their results' dtypes themselves. All but the last are stand-ins for fused kernels.
_SELF_TYPED = """
    fast_ln fast_rms_norm flash_attn flash_attn_qkvpacked flash_attn_unpadded flash_attn_varlen_qkvpacked
    flashmask_attention fused_bias_residual_layernorm fused_gemm_epilogue fused_linear_param_grad_add
    fused_rms_norm_ext fused_rms_norm_quant fused_rotary_position_embedding fused_softmax_mask_upper_triangle
    memory_efficient_attention rms_norm run_program
"""
MOVING = frozenset(_MOVING.split())
AS_THEY_ARE = MOVING.union(_COLLECTIVE.split(), _SELF_TYPED.split())

#: The first result has the first input's dtype, whatever the weights have. The rest are float32 statistics.
WITH_STATISTICS = frozenset(("batch_norm", "group_norm", "instance_norm", "layer_norm", "sync_batch_norm"))

#: Every result has the first input's dtype. Any other tensor only holds a setting.
LIKE_THE_FIRST = frozenset(("clip", "dropout", "pow", "scale"))

#: A GPU refuses these unless all their inputs have one dtype.
OF_ONE_DTYPE = frozenset(
    ("addmm", "bmm", "concat", "conv2d", "conv3d", "dot", "einsum", "linear", "linear_v2", "matmul", "stack")
)

#: Operators that `Tensor` implements in C++, by the op that each runs on two tensors.
OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "elementwise_pow",
    "matmul": "matmul",
}
#: What an operator runs instead when its other operand is a number.
WITH_A_NUMBER = {
    "add": "scale",
    "subtract": "scale",
    "multiply": "scale",
    "divide": "scale",
    "elementwise_pow": "pow",
}

#: Ops of a compiled program that only pass tensors on.
STRUCTURAL = frozenset(("data", "feed", "fetch", "if", "nop", "pylayer", "shadow_feed", "share_var", "while"))
