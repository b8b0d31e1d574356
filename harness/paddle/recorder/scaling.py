"""Taps on the loss scaler: the scale of each step, and whether it skips the step after an overflow.

The recorder creates them, and their patches last for the rest of the process.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.distributed.auto_parallel.api import _ShardOptimizer

from harness.errors import HarnessError
from harness.paddle.compiled import programs
from harness.paddle.model.partitioning import local
from harness.paddle.model.topology import gather_objects
from harness.paddle.recorder import eager_taps, static_taps
from harness.patching import around
from harness.rank import Rank
from harness.trace.half_names import LOSS_SCALE, SKIPPED
from harness.trace.names import name_ranks


class ScalerTaps:
    def __init__(self, rank: Rank, optimizers: Sequence[Any]) -> None:
        self._rank = rank
        self._scale: float | None = None
        #: None in a step that has no scaler.
        self._overflowed: bool | None = None
        around(paddle.amp.GradScaler, "step")(self._see_scaler)
        around(paddle.amp.AmpScaler, "minimize")(self._see_scaler)

        # A scaler tells the optimiser of an overflow here, just before the optimiser's own collectives.
        def tell_optimizer(original: Any, optimizer: Any, key: str, value: Any) -> None:
            original(optimizer, key, value)
            if key == "found_inf" and isinstance(value, paddle.Tensor):
                self._see_overflow(value)
                self._require_agreement()

        # `shard_optimizer`'s wrapper has the method from its base class, and never calls the inner one's.
        for optimizer_class in {_ShardOptimizer, *(type(eager_taps.innermost(each)) for each in optimizers)}:
            if issubclass(optimizer_class, paddle.optimizer.Optimizer):
                around(optimizer_class, "_set_auxiliary_var")(tell_optimizer)

    def tap_compiled(self, engine: Any) -> None:
        for program in programs.final_programs(engine, "train"):
            ops = programs.operations(program.global_block())
            for op in [op for op in ops if programs.op_name(op) == "update_loss_scaling"][:1]:
                with paddle.static.program_guard(program):
                    static_taps.observe_input(op, "found_infinite", self._see_overflow)
                    static_taps.observe_input(op, "prev_loss_scaling", self._see_scale)

    def end_step(self, step: int) -> bool:
        """Record what the scaler did, if there is one, and return whether it skipped the step."""
        if self._overflowed is None:
            return False
        if self._rank.layout.pir:
            self._require_agreement()
        skipped, self._overflowed = self._overflowed, None
        if self._scale is not None:
            self._rank.record(LOSS_SCALE, np.float32(self._scale), step=step)
        self._rank.record(SKIPPED, skipped, step=step)
        return skipped

    def _see_scaler(self, original: Any, scaler: Any, *arguments: Any, **keywords: Any) -> Any:
        if scaler._enable and paddle.in_dynamic_mode():
            self._see_scale(scaler._scale)
        return original(scaler, *arguments, **keywords)

    def _see_scale(self, scale: Any) -> None:
        self._scale = float(local(scale).numpy().item())

    def _see_overflow(self, found: Any) -> None:
        self._overflowed = bool(self._overflowed or local(found).numpy().any())

    def _require_agreement(self) -> None:
        overflowed = gather_objects(self._overflowed)
        skipping = [rank for rank, found in enumerate(overflowed) if found]
        if stepping := skipping and [rank for rank, found in enumerate(overflowed) if not found]:
            raise HarnessError(
                f"the gradients overflowed and the step is skipped on {name_ranks(skipping)}, but not on "
                f"{name_ranks(stepping)}: the loss scaler's found_inf is not all-reduced over all ranks; "
                "a job makes it so with fleet.distributed_scaler or dist.shard_scaler"
            )
