"""Makes sharding stage 3 slice the weights of a small model."""

import functools
from typing import Any

from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from harness import changes
from harness.patching import around

#: Matrices are above it and most vectors below, so sliced and whole weights both occur, as at full size.
SEGMENT_SIZE = 256


@functools.cache
def slice_small_weights() -> None:
    """Stage 3 leaves whole each weight of up to a million elements, and no Trainer argument changes that."""

    @around(GroupShardedStage3, "__init__")
    def shard(original: Any, *arguments: Any, **keywords: Any) -> None:
        changes.note(
            "override", f"segment_size={SEGMENT_SIZE}, so that sharding stage 3 slices small weights"
        )
        original(*arguments, **keywords | {"segment_size": SEGMENT_SIZE})
