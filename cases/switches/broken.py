"""Combinations that meet an upstream bug. Each is pinned alone, so that it hides no other pair of a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Broken:
    bug: str
    #: The words that meet it, the smallest row that has them, and how that row fails.
    words: str
    row: str
    symptom: str


BROKEN = (
    Broken(
        "B100",
        "accumulation sharding:enable_stage2_overlap",
        "sharding2-stage2 accumulation sharding:enable_stage2_overlap",
        r"at step 0: .*\n +first: +grad lm_head\.weight ",
    ),
    Broken(
        "B102",
        "fuse_sequence_parallel_allreduce",
        "tp2-sp fuse_sequence_parallel_allreduce",
        r"GradNodePyLayer_\w+:Get backward function failed",
    ),
    *(
        Broken("B103", f"lora {flag}", f"sharding2 lora master_gradients {flag}", "param must be trainable")
        for flag in (
            "sharding:split_param",
            "sharding:enable_stage1_tensor_fusion",
            "sharding:enable_stage1_overlap",
        )
    ),
    Broken(
        "B104",
        "lora tensor:enable_sp_async_reduce_scatter",
        "tp2-sp lora tensor:enable_sp_async_reduce_scatter",
        "SPInnerOverlapLinear's backward function should return None",
    ),
    Broken(
        "B105",
        "pipeline:enable_sharding_comm_overlap sharding:enable_release_grads -pipeline:enable_release_grads",
        "pp2-sharding2 master_gradients pipeline:enable_sharding_comm_overlap sharding:split_param "
        "sharding:enable_release_grads",
        "_has_grad .* returned a result with an exception set",
    ),
)
