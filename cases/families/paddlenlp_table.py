"""Every PaddleNLP model that has parallel code, and the layouts that it is checked under."""

import numpy as np

from ..data import Sample
from . import marks
from .family import Family, Run

# These make another model.
GROUPED = {"num_key_value_heads": 4}
WHOLE_KV_HEAD = {"num_key_value_heads": 1}
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
UNFUSED = {"fuse_attention_qkv": False}
FUSED_ON_LOADING = FUSED | {"saved_unfused": True}
ALIBI = {"alibi": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
AUXILIARY_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}

# These only change how a step is run.
GATHERED = {"tensor_parallel_output": False}
RECOMPUTE = {"recompute": True}
FLASH = {"use_flash_attention": True}
#: The layers are recomputed, but for these parts of them.
REFINED = RECOMPUTE | {
    "recompute_use_reentrant": False,
    "refined_recompute": "attention_column_ln:-1,attention_row_ln:-1,mlp_column_ln:-1,mlp_row_ln:1",
}
#: Some auto-parallel classes read another field.
AUTO_RECOMPUTE = RECOMPUTE | {"use_recompute": True}
DECODE = Run("tp2", job="decode")
#: tp does not divide it, so the embedding and the head stay whole.
ODD_VOCABULARY = Run("tp2", "odd_vocabulary", recipe={"vocabulary": 131}, job="predict")

DEEPSEEK = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 22,
    "q_lora_rank": 34,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 14,
    "v_head_dim": 12,
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 14},
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 26,
    "n_shared_experts": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "topk_method": "greedy",
    "aux_loss_alpha": 0.1,
}
GPT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "ignore_index": -100}
V3_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_group": 2, "topk_group": 1}


def _two_positions(length: int) -> Sample:
    """The GLM models take a whole mask, and a second position within a block."""
    at = np.arange(length)
    return {"attention_mask": np.tri(length, dtype=np.float32)[None], "position_ids": np.stack([at, at // 2])}


def _two_positions_and_loss_mask(length: int) -> Sample:
    return _two_positions(length) | {"loss_mask": np.ones(length, np.float32)}


def _two_positions_and_image(length: int) -> Sample:
    """The image is in the embeddings already, as its place in a row is a number that no batch can hold."""
    embedded = np.random.default_rng(0).standard_normal((length, 96), np.float32)
    return _two_positions(length) | {"image_features": embedded[:1], "inputs_embeds": embedded}


FAMILIES = (
    Family(
        "artist",
        "ArtistForConditionalGeneration",
        GPT,
        [Run("tp2", "gathered", GATHERED), Run("tp2-sp")],
        "B74",
    ),
    Family(
        "bloom",
        "BloomForCausalLM",
        {"n_layer": 2, "n_head": 8},
        [DECODE, Run("tp2", "flash-recompute", FLASH | RECOMPUTE)],
    ),
    Family(
        "chatglm",
        "ChatGLMForCausalLM",
        {"inner_hidden_size": 120},
        [
            Run("tp2", "recompute", RECOMPUTE),
            Run("tp2", "gathered", GATHERED),
            Run("tp2", job="predict", bug=marks.MEAN_OF_ALL),
        ],
        inputs=_two_positions,
        recipe={"hidden": 96, "uneven": False},
    ),
    Family(
        "chatglm_v2",
        "ChatGLMv2ForCausalLM",
        {"ffn_hidden_size": 120, "kv_channels": 12, "multi_query_group_num": 4, "add_qkv_bias": True}
        | {"max_sequence_length": 28},
        [
            Run("tp2", "gathered", GATHERED, files="pdparams"),
            Run("tp2-sp", "recompute", RECOMPUTE, files="pdparams"),
            Run("tp2-pp2-sp", files="pdparams"),
            Run("tp2", bug=marks.SLICE_CONCAT),
            Run("pp2", bug=marks.NOT_LOADED),
            Run("pp2", bug=marks.NO_ROPE),
        ],
        "B56 B78 B90",
        recipe={"hidden": 96},
    ),
    Family(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        DEEPSEEK,
        [
            DECODE,
            Run("tp2", "gathered-recompute", GATHERED | RECOMPUTE),
            Run("pp2", "flash-recompute", FLASH | RECOMPUTE),
            Run("tp2", "flash", FLASH, api="auto", config=V3_ROUTER | {"aux_loss_alpha": 1.0}),
            Run("single", switches={"rope_scaling": None}, bug=marks.PLAIN_ROPE),
            Run("tp2", bug=marks.SHARED_KEY),
            Run("tp2-sp", bug=marks.THREE_AXES),
            Run("tp2", api="auto", bug=marks.NO_CORRECTION_BIAS),
            Run("tp2", api="auto", config=V3_ROUTER, bug=marks.UNWEIGHTED_LOSS),
        ],
        "B9 B79",
    ),
    Family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        DEEPSEEK | V3_ROUTER | {"q_lora_rank": None, "num_nextn_predict_layers": 1},
        [
            Run("tp2"),
            Run("pp2"),
            Run("tp2", bug=marks.unmapped(r"eh_proj\.weight")),
            Run("tp2-sp", bug=marks.THREE_AXES),
            Run("pp2-pir", api="auto", bug=marks.COMPILED_MOE),
        ],
        "B9 B74 B79",
        recipe={"layers": 1, "batch": 2},
    ),
    Family(
        "gemma",
        "GemmaForCausalLM",
        GROUPED | {"head_dim": 10},
        [
            ODD_VOCABULARY,
            DECODE,
            Run("pp2", "whole_kv-alibi-recompute", RECOMPUTE, config=WHOLE_KV_HEAD | ALIBI),
            Run("tp2-sp", "gathered-recompute", GATHERED | RECOMPUTE),
            Run("tp2-pp2-sp", "flash", FLASH),
            Run("sep2", recipe={"uneven": False}),
            Run("tp2", "whole_kv-alibi", config=WHOLE_KV_HEAD | ALIBI),
            Run("tp2", config=WHOLE_KV_HEAD | ALIBI, bug=marks.WHOLE_KV),
            Run("tp2-sp", bug=marks.GEMMA_SP),
        ],
        "B26 B60 B72 B88",
    ),
    Family(
        "glm",
        "GLMForConditionalGeneration",
        {"num_layers": 2, "embedding_dropout_prob": 0, "attention_dropout_prob": 0, "output_dropout_prob": 0},
        [
            Run("tp2", "recompute", RECOMPUTE, files="pdparams"),
            Run("tp2", "gathered", GATHERED, files="pdparams"),
            Run("tp2", bug=marks.SLICE_SPLIT),
            Run("tp2", files="pdparams", bug=marks.GLM_TYPO),
        ],
        "B84",
        _two_positions_and_loss_mask,
    ),
    Family(
        "gpt",
        "GPTForCausalLM",
        GPT | {"fuse_attention_qkv": True},
        [
            DECODE,
            Run("tp2-sp"),
            Run("tp2-pp2-sp"),
            Run("tp2-sp", api="auto"),
            Run("pp2-pir", api="auto"),
            Run("tp2", api="network"),
            # The plan for tp names only the fused weight, and would leave q, k and v whole.
            Run("pp2-pir", "unfused", api="network", config=UNFUSED),
            Run("pp2", "unfused", config=UNFUSED),
            Run("tp2", bug=marks.unmapped(r"lm_head\.weight")),
            Run("pp2", bug=marks.NORM_DECAY),
            Run("single", switches=RECOMPUTE | {"recompute_granularity": "full_attn"}, bug=marks.NESTED),
        ],
        "B26 B74 B56",
    ),
    Family(
        "jamba",
        "JambaForCausalLM",
        GROUPED
        | EXPERTS
        | AUXILIARY_LOSS
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "mamba_d_state": 5}
        | {"num_logits_to_keep": None},
        [
            ODD_VOCABULARY,
            Run("tp2", "recompute", RECOMPUTE),
            Run("single", bug=marks.WHERE),
            Run("tp2", job="predict", bug=marks.PAD_ROW),
        ],
        "B70",
        recipe={"uneven": False},
    ),
    Family(
        "llama",
        "LlamaForCausalLM",
        GROUPED,
        [
            ODD_VOCABULARY,
            DECODE,
            Run("tp2", job="reload"),
            Run("tp2", "refined", REFINED),
            Run("tp2-pp2", "fused-alibi", config=FUSED_ON_LOADING | ALIBI),
            Run("tp2", "whole_kv-tied-gathered", GATHERED | FLASH, config=WHOLE_KV_HEAD | TIED),
            Run("tp2-sp", "fused-alibi-refined", REFINED, config=FUSED_ON_LOADING | ALIBI),
            Run("pp2", "refined", REFINED, files="safetensors"),
            Run("tp2-sp", "recompute", AUTO_RECOMPUTE, api="auto"),
            Run("pp2-pir", api="auto"),
            Run("tp2-sp", "recompute", AUTO_RECOMPUTE, api="network"),
            Run("pp2-pir", api="network"),
            Run("tp2", config=WHOLE_KV_HEAD | TIED, bug=marks.WHOLE_KV_REPEATED),
            Run("tp2", switches=REFINED, bug=marks.REFINED),
            Run("tp2-pp2", config=FUSED_ON_LOADING | ALIBI, bug=marks.MIXED_SLOPES),
        ],
        "B88 B122 B123",
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        GROUPED,
        [DECODE, Run("tp2", "recompute", RECOMPUTE), Run("tp2", "gathered", GATHERED, files="safetensors")],
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        GROUPED | AUXILIARY_LOSS | {"num_local_experts": 4},
        [
            ODD_VOCABULARY,
            DECODE,
            Run("tp2", "flash", FLASH),
            Run("tp2", "gathered-recompute", GATHERED | RECOMPUTE),
            Run("single", bug=marks.WHERE),
            Run("tp2-sp", bug=marks.THREE_AXES),
        ],
        "B70",
    ),
    Family(
        "opt",
        "OPTForCausalLM",
        {"word_embed_proj_dim": 80, "hidden_dropout_prob": 0},
        [Run("tp2"), Run("single", recipe={"accumulation": 2}, bug=marks.NO_SYNC)],
    ),
    Family(
        "qwen",
        "QWenForCausalLM",
        {"kv_channels": 10},
        [
            DECODE,
            Run("pp2", "recompute", RECOMPUTE),
            Run("tp2", "fused-gathered", GATHERED, config={"fuse_attention_ffn": True}),
            Run("tp2-sp", "flash-refined", FLASH | REFINED),
            Run("tp2-pp2-sp"),
            Run("tp2", "recompute", AUTO_RECOMPUTE, api="auto", against="network"),
            Run("pp2-pir", api="auto", against="network"),
            Run("tp2", "recompute", AUTO_RECOMPUTE, api="network", against="network"),
            Run("pp2-pir", api="network", against="network"),
            Run("tp2", config={"fuse_attention_ffn": True}, bug=marks.unmapped(r"fused_proj\.weight")),
            Run("single", api="network", bug=marks.QKV_ORDER),
            Run("tp2-sp", api="network", against="network", bug=marks.QWEN_SP),
        ],
        "B74 B122",
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        GROUPED | TIED,
        [
            ODD_VOCABULARY,
            DECODE,
            Run("pp2", "recompute", RECOMPUTE),
            Run("tp2", "fused-untied-gathered-refined", GATHERED | REFINED, config=FUSED | UNTIED),
            Run("tp2-sp", "refined", REFINED),
            Run("tp2-pp2-sp"),
        ],
        "B26 B122",
    ),
    Family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        GROUPED | EXPERTS | FUSED | {"moe_intermediate_size": 26, "shared_expert_intermediate_size": 36},
        [
            ODD_VOCABULARY,
            DECODE,
            Run("tp2", "gathered-recompute", GATHERED | RECOMPUTE),
            Run("pp2", "flash-recompute", FLASH | RECOMPUTE),
            Run("tp2", bug=marks.unmapped(r"qkv_proj\.weight")),
            Run("tp2-sp", bug=marks.QWEN2_MOE_SP),
        ],
        "B9 B74",
    ),
    Family(
        "t5",
        "T5ForConditionalGeneration",
        # Its attention does not divide by the root of `d_kv`, so wider heads are too noisy to judge.
        {"d_model": 80, "d_kv": 2, "d_ff": 120, "num_layers": 2, "num_heads": 8, "dropout_rate": 0}
        | {"bos_token_id": 0},
        [
            Run("tp2"),
            Run("tp2", "gated", config={"feed_forward_proj": "gated-gelu"}),
            Run("tp2", bug=marks.unmapped(r"embed_tokens\.weight")),
            Run("tp2", bug=marks.T5_HEAD),
            Run("tp2", bug=marks.T5_BIAS),
        ],
        "B74 B81 B82",
    ),
    Family(
        "visualglm",
        "ChatGLMForConditionalGenerationWithImage",
        {"inner_hidden_size": 120},
        [Run("tp2")],
        inputs=_two_positions_and_image,
        recipe={"hidden": 96, "layers": 1, "uneven": False},
    ),
    Family(
        "yuan",
        "YuanForCausalLM",
        {"num_key_value_heads": 8, "pad_token_id": None, "eod_token": 1, "sep_token": 2, "causal_mask": True}
        | {"use_loss_mask": False, "reset_attention_mask": False, "reset_position_ids": False},
        [
            Run("tp2"),
            Run("tp2", "stock", stock=True, job="predict"),
            Run("tp2", stock=True, bug=marks.YUAN_COLUMNS),
            Run("tp2", stock=True, job="predict", files="safetensors", bug=marks.CUT_TWICE),
            Run("tp2-sp", bug=marks.YUAN_SP),
        ],
        "B73",
    ),
)
