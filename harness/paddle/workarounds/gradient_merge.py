"""The workaround for Paddle's gradient merge pass, which every compiled pipeline schedule uses too."""

from typing import Any

import paddle

from harness.paddle.compiled.programs import op_name
from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around


@workaround("B20", "paddle.distributed.passes.auto_parallel_gradient_merge")
def _average_before_clipping(fix: Application, module: Any) -> None:
    optimize = int(module.OpRole.Optimize)

    @around(module, "_pir_append_scale_op")
    def average(original: Any, program: Any, merged: Any, micro_batches: int) -> None:
        block = program.global_block()
        if not any(op_name(op) == "squared_l2_norm" for op in block.ops):
            original(program, merged, micro_batches)
            return
        fix.note()
        order = {op.id(): at for at, op in enumerate(block.ops)}
        for _, total in merged:
            readers = [op for op in total.all_used_ops() if op.op_role == optimize]
            paddle.pir.set_insertion_point(min(readers, key=lambda op: order[op.id()]))
            mean = paddle._C_ops.scale_(total, 1 / micro_batches, 0.0, False)
            scale = mean.get_defining_op()
            scale.op_role = scale.operand_source(1).get_defining_op().op_role = optimize
            total.replace_grad_users_with(mean, set(readers))
        paddle.pir.set_insertion_point_to_block_end(block)
