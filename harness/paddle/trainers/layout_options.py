"""The Trainer arguments that a layout stands for."""

import importlib.util
from typing import Any

from harness.paddle.model.topology import local_rows
from harness.paddle.trainers.stage3 import slice_small_weights
from harness.rank import Rank

FORMERS_NAMES = {
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "sharding_parallel_degree": "sharding_parallel_size",
    "sep_parallel_degree": "sep_parallel_size",
    "context_parallel_degree": "context_parallel_size",
    "expert_parallel_degree": "expert_model_parallel_size",
}


def trainer_options(
    rank: Rank, *, batch_size: int, auto_parallel: bool = False, **overrides: Any
) -> dict[str, Any]:
    """Keywords for ``TrainingArguments`` that put a Trainer on the layout, saving and reporting nothing.

    `batch_size` is the global micro-batch: a single card reads it whole, and data-parallel ranks share it.
    `auto_parallel` is for ``AutoTrainingArguments``; a ``pir`` layout implies it.
    """
    layout = rank.layout
    options: dict[str, Any] = {
        "output_dir": str(rank.scratch / "trainer"),
        "device": rank.device,
        "per_device_train_batch_size": local_rows(rank, batch_size),
        "per_device_eval_batch_size": local_rows(rank, batch_size),
        "tensor_parallel_degree": layout.tp,
        "pipeline_parallel_degree": layout.pp,
        "sequence_parallel": layout.sp,
        "sharding": "",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if layout.sharding > 1:
        options |= {"sharding": f"stage{layout.stage}", "sharding_parallel_degree": layout.sharding}
    for name, degree in (("sep_parallel_degree", layout.sep), ("context_parallel_degree", layout.cp)):
        if degree > 1:
            options[name] = degree
    if layout.stage == 3:
        slice_small_weights()
    if layout.ep > 1:
        options["use_expert_parallel"] = True
    if layout.pir or (auto_parallel and layout.world_size > 1):
        options |= {"enable_auto_parallel": True, "to_static": layout.pir}
    # The two cannot be installed together, and PaddleFormers has renamed the degrees.
    if importlib.util.find_spec("paddleformers") and not importlib.util.find_spec("paddlenlp"):
        options = {FORMERS_NAMES.get(name, name): value for name, value in options.items()}
        # Its defaults refuse float32, and `split_param` needs master gradients.
        options |= {
            "amp_master_grad": bool(overrides.get("bf16") or overrides.get("fp16")),
            "split_param": False,
        }
    return options | overrides
