"""Walking the PIR programs that Paddle's auto-parallel engine runs, and adding Python ops to them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from harness.patching import around

_serial = itertools.count()
_raised: list[Exception] = []


def install() -> None:
    # The executor reports that a Python op failed, and drops the reason.
    @around(paddle.static.Executor, "run")
    def run(original: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return original(*arguments, **keywords)
        except Exception:
            if _raised:
                raise _raised.pop() from None
            raise


def final_programs(engine: Any, mode: str) -> list[Any]:
    """What the executor runs: one program, or those of an accumulation or pipeline schedule."""
    plan = engine._job_plan
    if plan is None:
        return [engine._pir_dense_main_progs[mode]]
    return [plan.ir_program(job_type) for job_type in plan.job_types()]


def operations(block: Any) -> Iterator[Any]:
    """Every op, those inside ``if`` and ``while`` too. Ops may be added and erased meanwhile."""
    for op in list(block.ops):
        for inner in op.blocks():
            yield from operations(inner)
        yield op


def op_name(op: Any) -> str:
    """``adamw`` for both ``pd_op.adamw`` and its in-place form."""
    return str(op.name()).removeprefix("pd_op.").rstrip("_")


def python_op(function: Callable[[Any], Any], value: Any, like: Any) -> Any:
    """Insert an op that calls a function on a value's tensor. Its result has the type of `like`."""
    shape, dtype = list(like.shape), like.dtype

    def run(x: Any) -> Any:
        try:
            return function(x)
        except Exception as error:
            _raised.append(error)
            raise

    def meta(x: Any) -> Any:
        return paddle.static.MetaTensor(shape=shape, dtype=dtype)

    name = f"multigpu_{next(_serial)}"
    return paddle.static.register_op(run, name=name, infer_meta=meta, input_names=["x"], output_names=["y"])(
        value
    )


def keep(value: Any) -> None:
    """Stop the executor from pruning the op behind a value that nothing reads."""
    paddle._C_ops.set_persistable_value(value, f"multigpu_kept_{next(_serial)}")
