"""The bugs of KTO, DPO and their heads."""

from harness.upstream.bug import Bug

BUGS = {
    "B1": Bug(
        "one card does not clamp KTO's KL at 0",
        r"first: +(evaluated )?\S*(loss|kl) ",
        "clamps KTO's KL at 0 on one card",
        lambda layout: layout.world_size > 1,
    ),
    "B2": Bug(
        "the KTO and DPO trainers crash without fleet",
        r"no attribute '(_user_defined_strategy|_hcg)'.*(in _wrap_ref_model|kto_criterion)",
        "starts fleet under plain dp, and leaves the model unwrapped on one card",
    ),
    "B3": Bug(
        "KTO crashes under pure pipeline parallelism",
        r"The group should not be None.*in _nested_gather",
        "lets a group of one rank gather",
    ),
    "B5": Bug(
        "the sparse head transposes its weight by the wrong flag",
        r"In operator matmul, the \[1\] dimension.*in (kto|dpo)_logps",
    ),
    "B6": Bug(
        "the fused head crashes without a bias",
        r"FusedHeadAndCrossEntropy.*zeros_like",
        "gives the fused head a bias of zeros",
    ),
    "B7": Bug(
        "KTO's fused head crashes under sp",
        r"Too many indices \(1\).*in kto_logps",
        "gathers the tokens before KTO's fused head, where stock PaddleNLP crashes",
    ),
    "B8": Bug(
        "KTO's logged counts and rewards depend on the layout",
        r"first: +(evaluated eval_)?(count|rewards|logps)/",
        "leaves KTO's counts, rewards and log-probabilities out of its logs",
        lambda layout: layout.batch_shards * layout.pp > 1,
    ),
    "B12": Bug(
        "KTO's fused head reads a config field that does not exist",
        "has no attribute 'fused_linear'",
        "adds fused_linear to the config",
    ),
    "B14": Bug(
        "the fused head mistakes which inputs take a gradient",
        "FusedHeadAndCrossEntropy's backward function should return None",
    ),
    "B32": Bug(
        "PaddleFormers' KTO crashes with the filtered head",
        "UnboundLocalError: .*'transpose_y'.*in kto_logps",
    ),
    "B33": Bug(
        "PaddleFormers' CriterionLayer cannot compute KTO", r"kto_loss_forward\(\) takes 3 positional"
    ),
    "B62": Bug(
        "fused RMS norm, and KTO's and DPO's pipelines, read config fields that do not exist",
        "'LlamaConfig' object has no attribute '(use_fast_layer_norm|use_sparse_head_and_loss_fn)'",
        "adds the missing fields to the config",
    ),
    "B65": Bug(
        "the KTO and DPO scripts give a pipeline the pretraining loss",
        r"'tuple' object has no attribute 'unsqueeze'.*(kto|dpo)_trainer\.py",
        "gives the policy's and the reference's pipelines the Trainer's loss",
    ),
    "B68": Bug(
        "DPO's pipeline drops the flash mask and ignore_eos_token",
        r"first: +(loss|grad) ",
        "hands the flash mask and ignore_eos_token to DPO's pipeline",
        lambda layout: layout.pp > 1,
    ),
}
