"""DataParallel's reducer for float16 weights. The one in C++ needs gloo, whose float16 sums are all infinite.

DataParallel creates one, and arms it in each forward pass outside ``no_sync``. It averages the gradients when
the next backward pass ends. Its patch lasts for the rest of the process.
"""

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core

from harness import changes
from harness.paddle.cpu.process_group import ProcessGroup, Tensor
from harness.patching import around


class Float16Reducer:
    def __init__(self, weights: Sequence[Tensor], group: ProcessGroup) -> None:
        changes.note("stand-in", "DataParallel's reducer, for float16")
        self._weights, self._group = weights, group
        self._armed, self._depth = False, 0
        around(core.eager, "run_backward")(self._backward)

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        self._armed = True

    def _backward(self, run: Any, *arguments: Any, **keywords: Any) -> None:
        # Recomputation runs backward passes inside the outer one.
        self._depth += 1
        try:
            run(*arguments, **keywords)
        finally:
            self._depth -= 1
        if self._armed and not self._depth:
            self._armed = False
            with paddle.no_grad():
                self._average()

    def _average(self) -> None:
        """A weight that no rank has used keeps its lack of a gradient."""
        used = paddle.to_tensor([weight.grad is not None for weight in self._weights], "int32")
        self._group.all_reduce(used, dist.ReduceOp.MAX)
        for weight in (weight for weight, by_any in zip(self._weights, used.tolist(), strict=True) if by_any):
            if weight.grad is None:
                weight.grad = paddle.zeros_like(weight)
            self._group.all_reduce(weight.grad.scale_(1 / self._group.size()), dist.ReduceOp.SUM)
