"""The bugs of single model families, and of adapters."""

from harness.upstream.bug import FORWARD, Bug

BUGS = {
    "B9": Bug(
        "the MoE gate crashes, and leaks a gradient through its mask",
        r"in _priority.*x: int64, y: int32",
        "keeps cumsum's dtype, and stops the gradient through the MoE gate's mask",
    ),
    "B10": Bug(
        "expert gradients grow with the expert-parallel degree",
        r"first: +grad \S*expert",
        "divides the experts' gradients by the ep degree",
        lambda layout: layout.ep > 1,
        overcorrects=True,
    ),
    "B21": Bug(
        "the auto-parallel Llama's fused ffn pairs other columns under tp",
        FORWARD,
        "has one card read the fused ffn's columns as the tp ranks do",
        lambda layout: layout.tp > 1,
        overcorrects=True,
        tensor="gate_up_fused_proj",
    ),
    "B28": Bug("Qwen2-MoE crashes under sp", r"unpack \(expected 3, got 2\).*moe_layer\.py"),
    "B29": Bug(
        "PaddleFormers' MoE layer needs DeepEP even for all-to-all",
        "No module named 'paddlefleet_ops'|DeepEP is not supported",
        "builds the MoE layer without DeepEP",
    ),
    "B30": Bug(
        "PaddleFormers never sums a router's gradient under sp",
        r"first: +grad \S*gate\.weight ",
        "marks the router's weight, so that its gradient is summed",
        lambda layout: layout.sp,
    ),
    "B67": Bug(
        "Llama's pipeline takes an integer padding mask for position ids",
        r"first: +(loss|grad) ",
        "gives a pipeline its padding mask as booleans",
        lambda layout: layout.pp > 1,
    ),
    "B69": Bug(
        "Llama's flash attention attends to padding",
        r"first: +(loss|grad) ",
        "has flash attention read the padding mask",
        lambda layout: layout.sp or layout.pp > 1,
    ),
    "B70": Bug(
        "Mixtral's and Jamba's experts crash on the indexes that paddle.where gives",
        r"Broadcast dimension mismatch.*routing_weights\[top_x, idx\]",
        "has paddle.where give its indexes as columns in the MoE block",
    ),
    "B71": Bug("DeepSeek crashes without YaRN's rope_scaling", r"is expected to be equal.*\[q_nope, q_pe\]"),
    "B72": Bug(
        "Gemma crashes under sp",
        r"no attribute 'shape'.*gemma/modeling\.py.*= inputs_embeds\.shape",
        "embeds Gemma's tokens before they are scattered",
    ),
    "B73": Bug(
        "Yuan's tp ranks hold other query and key columns than its mapping says",
        r"first: +(loss |loaded yuan\S+_proj)",
        "pairs each of Yuan's heads with its own query and key columns, on one card too",
        lambda layout: layout.tp > 1,
        tensor="lf_gate",
    ),
    "B74": Bug(
        "a tensor-parallel mapping does not fit its model",
        r"state_dict for (GPT|T5|QWen|Qwen2Moe|Deepseek).*Skip loading for \S*"
        r"(lm_head|embed_tokens|fused_proj|qkv_proj|eh_proj)\.",
        "mends the tensor-parallel mapping",
    ),
    "B75": Bug("Yuan's query and key are cut twice from a single file", r"Skip loading for yuan\S+[qk]_proj"),
    "B76": Bug(
        "quick LoRA crashes under tp",
        r"_get_reduce_op\(\) takes 1.*lora_quick_layers\.py",
        "calls _get_reduce_op with one argument",
    ),
    "B77": Bug(
        "GLM and ChatGLMv2 cannot cut safetensors over tp",
        r"must be list of Tensors.*in split_(mlp|qkv)_weights|AxisError.*in naive_merged_qkv_to_tensor",
    ),
    "B78": Bug(
        "ChatGLMv2's pipeline loads no weight from a checkpoint of one card",
        r"first: +loaded chatglm_v2\.",
        "gives ChatGLMv2's pipeline the prefix of the checkpoint's names",
        lambda layout: layout.pp > 1,
    ),
    "B79": Bug(
        "DeepSeek never sums its rotary key's gradient over tp",
        r"first: +grad .*disagree",
        "sums the gradient of DeepSeek's rotary key over tp",
        lambda layout: layout.tp > 1,
        tensor="kv_a_proj_with_mqa",
    ),
    "B80": Bug(
        "DeepSeek, Mixtral and Yuan crash under sp",
        r"unpack \(expected 3, got 2\).*(deepseek_v2|mixtral)/modeling\.py"
        r"|gather_output is False.*yuan/modeling\.py",
    ),
    "B81": Bug(
        "T5 takes its loss from one rank's share of the vocabulary",
        r"label value should less than.*t5/modeling\.py",
        "gathers T5's logits",
    ),
    "B82": Bug(
        "T5's position bias is split over tp and not marked so",
        r"first: .*relative_attention_bias\.weight has shape",
        "marks T5's position bias as split",
        lambda layout: layout.tp > 1,
    ),
    "B84": Bug(
        "GLM crashes on split logits",
        "no attribute 'parallel_loss_fun'",
        "gives GLM's loss the misspelt name too",
    ),
    "B85": Bug("OPT crashes on gradient accumulation", r"'NoneType' object is not callable.*model\.no_sync"),
    "B88": Bug(
        "key-value heads that tp does not divide get a part of their gradient",
        r"first: +grad .*disagree.*[kv]_proj",
        "sums the gradients of whole key-value heads over tp",
        lambda layout: layout.tp > 1,
    ),
    "B90": Bug(
        "ChatGLMv2's pipeline leaves out RoPE when it gets no position_ids",
        FORWARD,
        "keeps RoPE in its place among the arguments of ChatGLMv2's stages",
        lambda layout: layout.pp > 1,
        tensor="chatglm_v2.",
    ),
    "B91": Bug(
        "the auto-parallel MoE layer crashes without a correction bias, and when compiled",
        r"AttributeError.*moe_layer_auto\.py.*(e_score_correction_bias|_is_initialized)",
    ),
    "B92": Bug(
        "Qwen's network class crashes under sp",
        r"Input\(Logits\) and Input\(Label\).*qwen/modeling_network\.py",
    ),
    "B98": Bug(
        "a prefix does not load under tp, and means another one there",
        r"first: +(loaded prefix_encoder|loss )",
        "splits the prefix's encoder, and gives each rank its own heads",
        lambda layout: layout.tp > 1,
        overcorrects=True,
        tensor="prefix_encoder",
    ),
    "B122": Bug(
        "refined_recompute crashes",
        r"switch_rng_state_tracker\(\) missing 2 required",
        "passes NumPy's and Python's random states too",
    ),
    "B123": Bug(
        "a pipeline under tp mixes the ranks' ALiBi slopes",
        FORWARD,
        "sends whole tensors between the stages of a model with ALiBi",
        lambda layout: layout.tp > 1 < layout.pp and not layout.sp,
    ),
    "B125": Bug(
        "negatives from other ranks divide the gradient by their number",
        r"first: +grad .*every gradient is 1/\d+ of the baseline",
        "multiplies the gathered embeddings' gradient by the number of ranks",
        lambda layout: layout.batch_shards > 1,
        overcorrects=True,
        tensor="qwen2.",
    ),
    "B124": Bug(
        "LoRA-GA crashes under plain dp", r"UnboundLocalError: .*'data_parallel_group'.*loraga_utils\.py"
    ),
}
