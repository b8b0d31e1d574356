"""The twins, in upstream's order. A case that launches twice, eager and compiled say, has two rows.

A row that is pinned to a bug may be followed by one that steers clear of it, so that the rest is compared.
"""

from dataclasses import replace

from harness import known_bug

from ..recipe import MASTER_GRADIENTS, O2, Recipe
from .twin import Twin

#: Upstream gives each data-parallel rank one row. The attention kernels need a head size of 8 or more.
SMALL = Recipe(vocabulary=52, hidden=32, intermediate=44, heads=4, length=12, batch=2)
#: Upstream's 1.0 is below the norm of these models too, which the test asserts.
CLIPPED = replace(SMALL, clip=1.0, accumulation=4)
BFLOAT16 = {"precision": "bfloat16", "arguments": MASTER_GRADIENTS}

QKV = {"fuse_attention_qkv": True}
FFN = {"fuse_attention_ffn": True}

LLAMA_FLOAT16 = replace(CLIPPED, precision="float16", arguments=MASTER_GRADIENTS)
LLAMA_SHARDED = replace(CLIPPED, layers=12, config=QKV, **BFLOAT16)
LLAMA_DP = replace(CLIPPED, accumulation=1, config=QKV | FFN, **BFLOAT16)
LLAMA_SP = replace(SMALL, **BFLOAT16)
LLAMA_MERGED = replace(SMALL, accumulation=2, config=FFN)
LLAMA_SCHEDULED = replace(SMALL, layers=8, accumulation=4, config=QKV | FFN)
LLAMA_STAGED = replace(SMALL, layers=4, accumulation=2, config=QKV | FFN, **BFLOAT16)
BAICHUAN = replace(SMALL, accumulation=4, config=QKV | FFN | {"alibi": True}, **BFLOAT16)

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT = replace(CLIPPED, config=NO_DROPOUT | {"fuse_attention_qkv": False})
GPT_FLOAT16 = replace(GPT, precision="float16", arguments=O2)
GPT_FUSED = replace(GPT_FLOAT16, config=NO_DROPOUT | QKV)

QWEN = replace(CLIPPED, accumulation=2, config={"kv_channels": SMALL.hidden // SMALL.heads})
QWEN_BFLOAT16 = replace(QWEN, precision="bfloat16", arguments=O2)
QWEN_COMPILED = replace(QWEN, clip=0.0, **BFLOAT16)

ALL_KERNELS = "use_flash_attention use_fused_rope use_fused_rms_norm"
ALIGNED = {"FLAGS_enable_auto_parallel_align_mode": True}
RECOMPUTE = {"recompute": True}
LATE_SYNC = {"data_parallel_config": "gradient_sync_after_accumulate"}
#: PaddleNLP has since renamed ``enable_stage1_overlap`` and ``enable_stage2_overlap`` to ``enable_overlap``.
OVERLAPS = {
    "data_parallel_config": "enable_allreduce_avg_in_gradinent_scale gradient_sync_after_accumulate",
    "sharding_parallel_config": "enable_overlap",
    "tensor_parallel_config": "enable_mp_async_allreduce",
    "pipeline_parallel_config": "enable_send_recv_overlap",
}
FUSED_ADD = {"fused_linear_param_grad_add": True}
SPLIT_BACKWARD = {"pipeline_parallel_config": "enable_send_recv_overlap enable_split_backward"}

SHARDED_VPP = Twin(
    "llama_dy2st_auto_bs4_bf16_DP1-MP1-PP4-SD2",
    "pp4-vpp3-sharding2-stage2-pir",
    LLAMA_SHARDED,
    ALL_KERNELS,
    "VPP",
    OVERLAPS | FUSED_ADD,
    workarounds="B20",
)
SPLIT_VPP = replace(
    SHARDED_VPP,
    upstream=f"{SHARDED_VPP.upstream}-VPP3_split_bw",
    switches=OVERLAPS | FUSED_ADD | SPLIT_BACKWARD,
)
FUSING_PASS = Twin(
    "llama_pir_auto_fuse_ffn_attention_qkv_MP2",
    "tp2-pir",
    SMALL,
    "use_fused_rope use_fused_rms_norm",
    flags=ALIGNED | {"FLAGS_enable_fused_ffn_qkv_pass": True},
)

NO_MAIN_GRAD = known_bug("B112", symptom=r"(?s)Value' object has no attribute 'main_grad'.*in _finish_update")
STILL_SCALED = known_bug("B113", symptom=r"first: +grad \S+norm\.bias .*\n.*\n +its error reached grad_norm")
NO_DECAY = known_bug(
    "B110", symptom=r"first: +weight \S+q_proj\.weight .*\n +it is 1\.0001 times the baseline"
)
NO_LOCAL_SHAPE = known_bug("B111", symptom=r"(?s)resuming .*KeyError: LocalTensorIndex.*ckpt_converter\.py")


def _eager_and_compiled(twin: Twin) -> tuple[Twin, Twin]:
    return twin, replace(twin, layout="pir" if twin.layout == "single" else f"{twin.layout}-pir")


TWINS = (
    Twin("llama_dygraph_auto_bs8_fp32_DP2", "dp2", CLIPPED),
    Twin("llama_dygraph_auto_bs8_fp32_DP2-MP2", "dp2-tp2", CLIPPED),
    Twin("llama_dygraph_auto_bs8_fp32_DP2-MP2-PP2", "dp2-tp2-pp2", CLIPPED),
    Twin("llama_dygraph_auto_bs8_fp16_DP2-MP2-PP2", "dp2-tp2-pp2", LLAMA_FLOAT16, workarounds="B40"),
    replace(SPLIT_VPP, bug=NO_MAIN_GRAD),
    replace(SPLIT_VPP, layout="pp4-vpp3-sharding2-stage1-pir"),
    replace(SHARDED_VPP, bug=NO_MAIN_GRAD),
    *_eager_and_compiled(
        Twin("llama_align_dygraph_dy2st_auto_bs2_bf16_DP2-MP1-PP1", "dp2", LLAMA_DP, "use_fused_rms_norm")
    ),
    replace(FUSING_PASS, bug=NO_DECAY),
    replace(FUSING_PASS, workarounds="B110"),
    Twin(
        "llama_convert_hybrid_ckpt_to_auto_parallel_bs2_fp32_DP2-MP1-PP1",
        "dp2-pir",
        replace(SMALL, config=FFN),
        switches={"auto_parallel_resume_form_hybrid_parallel": True},
        saved_under="dp2",
        bug=NO_LOCAL_SHAPE,
    ),
    *_eager_and_compiled(
        Twin(
            "llama_align_dygraph_dy2st_pir_auto_bs2_bf16_DP2-MP2-PP1-SP",
            "dp2-tp2-sp",
            LLAMA_SP,
            flags=ALIGNED,
        )
    ),
    *_eager_and_compiled(
        Twin(
            "llama_align_dygraph_dy2st_pir_auto_bs2_bf16_DP2-MP2-PP2-SP",
            "dp2-tp2-pp2-sp",
            LLAMA_SP,
            flags=ALIGNED,
        )
    ),
    *_eager_and_compiled(
        Twin(
            "llama_align_dygraph_dy2st_pir_auto_grad_merge_bs2_fp32_DP1-MP1-PP1",
            "single",
            LLAMA_MERGED,
            switches=LATE_SYNC,
        )
    ),
    *(
        Twin(
            "llama_align_dy2st_fthenb_and_vpp_auto_bs2_fp32_DP1-MP1-PP4",
            layout,
            LLAMA_SCHEDULED,
            "",
            schedule,
            LATE_SYNC,
        )
        for layout, schedule in (("pp4-pir", "FThenB"), ("pp4-vpp2-pir", "VPP"))
    ),
    *_eager_and_compiled(
        Twin(
            "llama_align_dygraph_dy2st_pir_auto_pp_bs2_bf16_DP1-MP1-PP4",
            "pp4",
            LLAMA_STAGED,
            "",
            "FThenB",
            LATE_SYNC,
        )
    ),
    Twin(
        "llama_baichuan_pir_auto_fuse_ffn_attention_qkv_DP2_MP2_PP2",
        "tp2-pp2-sharding2-stage1-pir",
        BAICHUAN,
        switches=OVERLAPS,
        workarounds="B21",
    ),
    Twin("llm_gpt_dygraph_auto_bs8_fp32_DP2", "dp2", GPT),
    Twin("llm_gpt_dygraph_auto_bs8_fp32_DP2-MP2", "dp2-tp2", GPT),
    Twin("llm_gpt_dygraph_auto_bs8_fp32_DP2-MP2-PP2", "dp2-tp2-pp2", GPT),
    Twin("llm_gpt_dygraph_auto_bs8_fp16_DP2-MP2-PP2", "dp2-tp2-pp2", GPT_FLOAT16),
    Twin("llm_gpt_pir_auto_bs4_TP2", "tp2-pir", GPT, workarounds="B20"),
    Twin("llm_gpt_pir_auto_bs4_TP2_PP2", "tp2-pp2-pir", GPT_FUSED, workarounds="B20"),
    Twin(
        "llm_gpt_pir_auto_bs8_DP2_TP2_PP2",
        "tp2-pp2-sharding2-stage1-pir",
        GPT_FUSED,
        switches=OVERLAPS | FUSED_ADD | SPLIT_BACKWARD,
        workarounds="B20",
        bug=STILL_SCALED,
    ),
    Twin("llm_qwen_dygraph_auto_bs1_fp32_DP2", "dp2", QWEN, switches=RECOMPUTE),
    Twin("llm_qwen_dygraph_auto_bs1_fp32_DP2-MP2", "dp2-tp2", QWEN, switches=RECOMPUTE),
    Twin("llm_qwen_dygraph_auto_bs1_fp32_DP2-MP2-PP2", "dp2-tp2-pp2", QWEN, switches=RECOMPUTE),
    Twin("llm_qwen_dygraph_auto_bs1_bf16_DP2-MP2-PP2", "dp2-tp2-pp2", QWEN_BFLOAT16, switches=RECOMPUTE),
    Twin("llm_qwen_pir_auto_bs1_bf16_TP2", "tp2-pir", QWEN_COMPILED, "use_flash_attention use_fused_rope"),
    Twin(
        "llm_qwen_pir_auto_bs1_bf16_TP2_PP2",
        "tp2-pp2-pir",
        replace(QWEN_COMPILED, accumulation=4),
        "use_flash_attention use_fused_rope",
    ),
)
