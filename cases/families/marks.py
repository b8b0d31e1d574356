"""The upstream bugs that the tables pin, each with its symptom."""

from harness import known_bug


def _crash(bug: str, error: str, where: str):
    return known_bug(bug, symptom=rf"(?s)raised {error}.*{where}")


def _differs(bug: str, first: str):
    return known_bug(bug, symptom=rf"differs from .*\n +first: +{first}")


def unmapped(weight: str):
    return known_bug("B74", symptom=rf"Skip loading for \S*{weight}\. .* but the expected shape is")


QWEN2_MOE_SP = _crash("B28", r"ValueError: not enough values to unpack", r"moe_layer\.py")
WHERE = _crash("B70", r"ValueError: .*Broadcast dimension mismatch", r"routing_weights\[top_x, idx\]")
PLAIN_ROPE = _crash("B71", r"ValueError: .*shape = \[1, 28, 3, 28, 8, 4\]", r"concat\(\[q_nope, q_pe\]")
GEMMA_SP = _crash("B72", "AttributeError: 'NoneType' object has no attribute 'shape'", "inputs_embeds.shape")
YUAN_COLUMNS = _differs("B73", r"loaded \S+\.self_attn\.[qk]_proj\.weight ")
CUT_TWICE = known_bug("B75", symptom=r"q_proj\.weight receives a shape \[80, 20\], but .* \[80, 40\]")
NORM_DECAY = _differs("B56", r"weight \S+norm\.weight .*\n +it is 0\.9999 times the baseline")
SLICE_CONCAT = _crash("B77", "ValueError: .*must be list of Tensors", r"in split_(mlp|qkv)_weights")
SLICE_SPLIT = _crash("B77", "AxisError", "in naive_merged_qkv_to_tensor_parallel_qkv")
NOT_LOADED = _differs("B78", r"loaded chatglm_v2\.embedding\.word_embeddings\.weight ")
SHARED_KEY = _differs("B79", r"grad (?s:.*copies on ranks 0 and 1 disagree.*kv_a_proj_with_mqa)")
THREE_AXES = _crash(
    "B80", r"ValueError: not enough values to unpack", r"(q_len, _|hidden_dim) = hidden_states"
)
YUAN_SP = _crash("B80", "AssertionError: If sequence_parallel is True", r"self\.lm_head = ")
T5_HEAD = _crash("B81", "IndexError: .*label value should less than", r"t5/modeling\.py")
T5_BIAS = _differs("B82", r"loaded \S+relative_attention_bias\.weight has shape \(32, 4\)")
MEAN_OF_ALL = _differs("B83", "loss ")
GLM_TYPO = _crash("B84", "AttributeError", "no attribute 'parallel_loss_fun'")
NO_SYNC = _crash("B85", "TypeError: 'NoneType' object is not callable", r"model\.no_sync\(\)")
QKV_ORDER = _differs("B86", "loss ")
WHOLE_KV = _differs("B88", r"grad (?s:.*copies on ranks 0 and 1 disagree.*self_attn\.[kv]_proj)")
WHOLE_KV_REPEATED = _crash("B88", "ValueError: .*has error dim", "in scaled_dot_product_attention")
PAD_ROW = _differs("B89", "loss ")
NO_ROPE = _differs("B90", "loss ")
NO_CORRECTION_BIAS = _crash("B91", "AttributeError: .*'e_score_correction_bias'", r"moe_layer_auto\.py")
COMPILED_MOE = _crash("B91", "AttributeError", r"moe_layer_auto\.py.*_is_initialized")
QWEN_SP = _crash("B92", r"ValueError: .*Input\(Logits\) and Input\(Label\)", r"qwen/modeling_network\.py")
QUICK_LORA = _crash("B76", r"TypeError: _get_reduce_op\(\) takes 1", r"lora_quick_layers\.py")
UNWEIGHTED_LOSS = _differs("B94", r"grad deepseek_v2\.layers\.1\.(post_attention_layernorm|mlp\.gate)")
NESTED = _crash("B97", "ValueError: .*only one pair of hooks", r"gpt/modeling\.py")
PREFIX_NOT_LOADED = _differs("B98", r"loaded prefix_encoder\.0\.weight ")
SINKS = _differs("B82", r"loaded \S+\.sinks has shape \(4,\)")
NOT_CAUSAL = _differs("B99", "loss ")
PREFIX_COLUMNS = _differs("B98", "loss ")
FFN_ORDER = _differs("B96", r"loaded \S+\.up_gate_proj\.weight (?s:.*)only the region \[:, 60:180\]")
REFINED = known_bug("B122", symptom=r"switch_rng_state_tracker\(\) missing 2 required")
MIXED_SLOPES = _differs("B123", "loss ")
