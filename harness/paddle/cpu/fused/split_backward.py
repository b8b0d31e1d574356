"""Keeps the products inside a stand-in from VPP's pass that splits backward passes.

That pass takes every product for a linear layer's. On a GPU it never sees those inside a fused kernel. The
patch lasts until the process ends.
"""

from typing import Any

import paddle
from paddle.distributed.passes.pipeline_scheduler_pass import pipeline_vpp

from harness.paddle.cpu.process_group import Tensor
from harness.patching import around

_MARK = "multigpu_inside_kernel"


def kernel_matmul(x: Tensor, y: Tensor, **options: bool) -> Tensor:
    """``paddle.matmul``, marked as a part of a kernel."""
    product = paddle.matmul(x, y, **options)
    if not paddle.in_dynamic_mode():
        product.get_defining_op().set_bool_attr(_MARK, True)
    return product


def install() -> None:
    @around(pipeline_vpp, "_pir_split_matmul_grad_to_matmul")
    def split(original: Any, block: Any, at: int) -> None:
        if not any(op.has_attr(_MARK) for op in block.ops[at].operand_source(1).all_used_ops()):
            original(block, at)
