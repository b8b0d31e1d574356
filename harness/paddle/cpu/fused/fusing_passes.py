"""Stand-ins for the fused ops that Paddle's C++ passes put into a compiled program.

The passes run as they do for a GPU. Once the auto-parallel engine has finished a program, each such op is
replaced by the ordinary ops of its stand-in. The patch lasts until the process ends.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed.auto_parallel.static import engine

from harness.paddle.compiled import programs
from harness.patching import around

#: For each op, the attributes that follow its inputs in a call.
_ATTRIBUTES = {
    "fused_gemm_epilogue": ("trans_x", "trans_y", "activation"),
    "fused_gemm_epilogue_grad": ("trans_x", "trans_y", "activation_grad"),
    "fused_linear_param_grad_add": ("multi_precision", "has_bias"),
}


def install() -> None:
    @around(engine.Engine, "_parallel_pir")
    def finish(original: Callable[..., Any], self: Any, mode: str) -> None:
        original(self, mode)
        for program in programs.final_programs(self, mode):
            expand(program)


def expand(program: Any) -> None:
    with paddle.static.program_guard(program), paddle.amp.auto_cast(False):
        for op in programs.operations(program.global_block()):
            if (name := programs.op_name(op)) in _ATTRIBUTES:
                paddle.pir.set_insertion_point(op)
                inputs = [value if value.initialized() else None for value in op.operands_source()]
                results = getattr(paddle._C_ops, name)(*inputs, *map(op.attrs().get, _ATTRIBUTES[name]))
                for old, new in zip(op.results(), results, strict=True):
                    if not old.use_empty():
                        old.replace_all_uses_with(new)
                op.erase()
