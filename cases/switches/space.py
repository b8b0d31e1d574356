"""What can be switched on, and in which combinations.

A row is a layout and the words that are on. ``tensor:sync_grad`` is a flag of ``tensor_parallel_config``.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from harness import Layout

ROWS = Path(__file__).with_name("rows.txt")
LAYOUTS = (
    "dp2",
    "tp2",
    "dp2-tp2-sp",
    "tp2-pp2",
    "tp2-pp2-sp",
    "pp3-vpp2",
    "pp2-sharding2",
    "tp2-sharding2",
    "sharding2-stage2",
    "sharding2-stage3",
)

#: Each word, and the words without which the Trainer refuses or ignores it.
NEEDS = {
    "recompute": "",
    "accumulation": "",
    "clipping": "",
    "fused": "",
    "lora": "",
    "master_gradients": "",
    "fuse_sequence_parallel_allreduce": "sp",
    "tensor:enable_mp_async_allreduce": "tp",
    "tensor:enable_mp_skip_c_identity": "tp tensor:enable_mp_async_allreduce",
    "tensor:enable_mp_fused_linear_param_grad_add": "tp tensor:enable_mp_async_allreduce",
    "tensor:enable_sp_async_reduce_scatter": "sp",
    "tensor:enable_delay_scale_loss": "tp accumulation",
    "tensor:sync_param": "tp",
    "tensor:sync_grad": "tp",
    "tensor:sync_moment": "tp",
    "pipeline:disable_p2p_cache_shape": "pp",
    "pipeline:disable_partial_send_recv": "pp tp",
    "pipeline:disable_batch_p2p_comm": "pp",
    "pipeline:enable_delay_scale_loss": "pp accumulation",
    "pipeline:enable_sharding_comm_overlap": "pp stage1 master_gradients",
    "pipeline:enable_timer": "pp",
    "pipeline:enable_release_grads": "pp",
    "pipeline:enable_clear_every_step_cache": "pp",
    "pipeline:enable_overlap_p2p_comm": "vpp pipeline:disable_batch_p2p_comm",
    "pipeline:best_unbalanced_scheduler": "vpp",
    "sharding:enable_stage1_tensor_fusion": "stage1",
    "sharding:enable_stage1_overlap": "stage1",
    "sharding:enable_stage2_overlap": "stage2",
    "sharding:split_param": "stage1 master_gradients",
    "sharding:disable_stage1_reduce_avg": "stage1",
    "sharding:enable_stage1_broadcast_overlap": "stage1",
    "sharding:enable_stage1_allgather_overlap": "stage1 sharding:split_param",
    "sharding:enable_release_grads": "stage1 sharding:split_param",
}

#: Words that the Trainer or fleet refuses or ignores together. A word after `-` is one that is off.
REFUSED = (
    "vpp -accumulation",
    "vpp pipeline:disable_p2p_cache_shape",
    "pp tensor:enable_delay_scale_loss",
    "pp sharding:enable_stage1_tensor_fusion",
    "pp sharding:enable_stage1_overlap",
    "sharding:split_param sharding:enable_stage1_broadcast_overlap",
    "sharding:split_param sharding:enable_stage1_tensor_fusion",
)

#: Flags that no row has, and why.
LEFT_OUT = {
    "pipeline:enable_dp_comm_overlap": "refused under dp, and otherwise enable_sharding_comm_overlap",
    "pipeline:use_dualpipev": "needs a model that is written for that schedule",
    "sharding:enable_fuse_optimizer_states": "its buffer is shared between processes through CUDA",
}


@dataclass(frozen=True)
class Row:
    layout: str
    on: frozenset[str]

    @classmethod
    def parse(cls, line: str) -> Row:
        layout, *on = line.split()
        return cls(layout, frozenset(on))

    def __str__(self) -> str:
        return " ".join([self.layout, *(word for word in NEEDS if word in self.on)])

    def flags(self, config: str) -> str:
        return ",".join(word.partition(":")[2] for word in sorted(self.on) if word.startswith(f"{config}:"))

    def has(self, words: str) -> bool:
        on = self.on | _words_of(self.layout)
        return all(word[1:] not in on if word[0] == "-" else word in on for word in words.split())


def stored_rows() -> list[Row]:
    return [Row.parse(line) for line in ROWS.read_text().splitlines()]


@functools.cache
def _words_of(text: str) -> set[str]:
    layout = Layout.parse(text)
    words = {name for name in ("dp", "tp", "pp", "vpp", "sharding") if getattr(layout, name) > 1}
    return (
        words
        | ({"sp"} if layout.sp else set())
        | ({f"stage{layout.stage}"} if "sharding" in words else set())
    )
