"""Compiled programs in 16 bits.

Paddle builds, differentiates and partitions the very program that a GPU would get, with its own autocast.
Just before the executor first sees the finished program, `lower` puts casts around each op that computes.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import paddle
from paddle.base import core, libpaddle
from paddle.distributed.passes import auto_parallel_gradient_merge
from paddle.jit.dy2static.pir_partial_program import RunnableProgram

from harness.paddle.compiled import programs
from harness.paddle.cpu.half import kinds
from harness.paddle.cpu.half.tensors import HALF
from harness.patching import around

Value = Any

#: ``PD_DataType`` in Paddle's C interface for kernel plug-ins.
_DTYPE_CODES = {"float16": 10, "bfloat16": 13}
_NO_ARGUMENTS = (ctypes.c_size_t(0), None) * 3
_DEFINE_NOTHING = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda key, kernel: None)


class _MissingKernels(NamedTuple):
    """The 16-bit kernels that are missing, of the ops that have a float32 one."""

    #: Each kernel's name and its dtype's code.
    everywhere: list[tuple[bytes, int]]
    on_cpu: set[str]


def install() -> None:
    """The second patch serves ``jit.to_static``. The engine's programs are lowered with their collectives."""
    around(auto_parallel_gradient_merge, "_pir_append_gradient_merge_backward_op")(_merge_gradients)

    @around(RunnableProgram, "apply_pir_program_pass")
    def apply_passes(original: Any, program: Any, *arguments: Any) -> None:
        original(program, *arguments)
        for part in (program.forward_program, program.backward_program):
            lower(part)


def _merge_gradients(original: Any, program: Any, *arguments: Any) -> Any:
    """The CPU build casts a 16-bit gradient before adding it to a float32 sum. VPP needs that cast's role."""
    merged = original(program, *arguments)
    for op in program.global_block().ops:
        if op.has_attr("grad_merge_add") and (cast := op.operand_source(1).get_defining_op()).op_role == -1:
            cast.op_role = op.op_role
    return merged


@functools.cache
def declare_kernels() -> None:
    """Paddle builds an op only if some device has a kernel for its dtype.

    So declare the missing ones, without code, for oneDNN, which is never chosen over a CPU kernel.
    """
    register = ctypes.CDLL(libpaddle.__file__).PD_RegisterPhiKernel
    for name, code in missing_kernels().everywhere:
        register(name, b"OneDNN", code, 0, *_NO_ARGUMENTS, _DEFINE_NOTHING, None, None)


@functools.cache
def missing_kernels() -> _MissingKernels:
    missing = _MissingKernels([], set())
    for name, keys in core._get_registered_phi_kernels("all").items():
        dtypes = {key.strip("()").rpartition(" ")[2] for key in keys}
        on_cpu = {dtype for dtype in dtypes if f"(CPU, Undefined(AnyLayout), {dtype})" in keys}
        if "float32" in dtypes:
            missing.everywhere.extend((name.encode(), _DTYPE_CODES[d]) for d in _DTYPE_CODES.keys() - dtypes)
        if "float32" in on_cpu and _DTYPE_CODES.keys() - on_cpu:
            missing.on_cpu.add(name)
    return missing


def lower(program: Any) -> None:
    with paddle.static.program_guard(program):
        for op in programs.operations(program.global_block()):
            if _computes(op) and any(map(_is_half, [*op.operands_source(), *op.results()])):
                _compute_in_float32(op)


def _computes(op: Any) -> bool:
    name = programs.op_name(op)
    if not op.name().startswith("pd_op.") or op.has_attr("ring_id") or name in kinds.STRUCTURAL:
        return False
    # Some ops that only move values have their 16-bit kernels for eager views alone.
    return name.removesuffix("_grad") not in kinds.AS_THEY_ARE or name in missing_kernels().on_cpu


def _is_half(value: Value) -> bool:
    if not value.initialized():
        return False
    if value.is_combine():
        return any(map(_is_half, _items(value)))
    return bool(value.is_dense_tensor_type() and value.dtype in HALF)


def _items(vector: Value) -> list[Value]:
    """The tensors that were packed into a list, or that are unpacked from one."""
    if (source := vector.get_defining_op()).name() == "builtin.combine":
        return list(source.operands_source())
    return [
        item for user in vector.all_used_ops() if user.name() == "builtin.split" for item in user.results()
    ]


def _compute_in_float32(op: Any) -> None:
    inputs = dict(zip(op.get_input_names(), op.operands_source(), strict=False))
    paddle.pir.set_insertion_point(op)
    for operand in op.operands():
        if _is_half(operand.source()):
            operand.set_source(_widened(operand.source(), op))
    # An optimiser's op updates the master weight, and its result is rounded into the weight.
    if (master := inputs.get("master_param")) is not None and master.initialized():
        op.operand(0).set_source(master)
    for name, result in zip(op.get_output_names(), op.results(), strict=False):
        # An in-place op's `out` is its `x`, and its `param_out` its `param`.
        target = inputs.get("x" if name == "out" else name.removesuffix("_out"))
        overwrites = op.name().endswith("_") and programs.op_name(op) not in kinds.MOVING
        _round(op, result, target if overwrites else None)


def _widened(value: Value, reader: Any) -> Value:
    if value.is_combine():
        return paddle._C_ops.builtin_combine([_widened(item, reader) for item in _items(value)])
    if not _is_half(value):
        return value
    # A gradient op that reads only an input's shape is given a tensor whose memory has been freed.
    if reader.is_no_need_buffer(value):
        return paddle.empty(paddle.shape(value) if -1 in value.shape else value.shape, paddle.float32)
    return paddle._C_ops.cast(value, paddle.float32)


def _round(op: Any, result: Value, target: Value | None) -> None:
    """Make a result float32, and give its readers the rounded value. `target` is overwritten with that."""
    paddle.pir.set_insertion_point_after(op)
    if result.initialized() and result.is_combine():
        unpacked = _items(result) or paddle._C_ops.builtin_split(result)
        targets = [None] * len(unpacked) if target is None else _items(target)
        for item, into in zip(unpacked, targets, strict=True):
            _round(item.get_defining_op(), item, into)
        result.set_type(libpaddle.pir.create_vec_type([item.type() for item in unpacked]))
    elif _is_half(result):
        dtype = result.dtype
        result.set_type(_float32_type(result))
        rounded = paddle._C_ops.cast(result, dtype)
        stored = rounded if target is None else paddle._C_ops.assign_out_(rounded, target)
        result.replace_all_uses_with(stored)
        rounded.get_defining_op().operand(0).set_source(result)


def _float32_type(value: Value) -> Any:
    """Python can make a type only as that of an op's result."""
    wide = paddle._C_ops.cast(value, paddle.float32)
    wide_type = wide.type()
    wide.get_defining_op().erase()
    return wide_type
