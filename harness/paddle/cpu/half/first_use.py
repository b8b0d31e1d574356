"""Turns the 16-bit backend on at the first sign of 16 bits, so that a float32 job never has it.

`install` runs with the rest of the CPU backend. It watches autocast, the loss scaler and the few places where
a 16-bit tensor can first come from. Once on, the backend stays until the rank's process ends.
"""

import functools
import importlib
import os
from typing import Any

import paddle
import wrapt
from paddle.base.layer_helper_base import LayerHelperBase

from harness import changes
from harness.paddle.cpu.half import aliases, autocast, compiled, eager, mesh
from harness.paddle.cpu.half.tensors import HALF, named_dtype
from harness.paddle.model import products
from harness.patching import around, replace

#: The ops that are given the dtype of their result.
_MAKERS = """
    arange assign_value_ cast cast_ empty empty_like eye full full_ full_like full_with_tensor gaussian
    linspace logspace ones ones_like truncated_gaussian_random uniform view_dtype zeros zeros_like
"""


def install() -> None:
    amp, scaler = map(importlib.import_module, ("paddle.amp.auto_cast", "paddle.amp.grad_scaler"))
    for module in (amp, scaler):
        around(module, "_dygraph_tracer")(lambda tracer: _Tracer(found) if (found := tracer()) else None)
    replace(amp, "_is_custom_device_bfloat16_supported", lambda: True)
    # A warm server works these out once, for all its ranks.
    for prepare in (aliases.known, compiled.missing_kernels):
        os.register_at_fork(before=prepare)

    # While a program is built, autocast does not ask about the device.
    @around(amp, "amp_guard")
    def amp_guard(original: Any, enable: bool = True, *arguments: Any, **keywords: Any) -> Any:
        if enable:
            turn_on()
        return original(enable, *arguments, **keywords)

    for name in _MAKERS.split():
        around(paddle._C_ops, name)(functools.partial(_make, name))

    @around(LayerHelperBase, "set_default_dtype")
    def set_default_dtype(original: Any, dtype: Any) -> None:
        original(dtype)
        if named_dtype(dtype) in HALF:
            turn_on()

    # Parameters, arrays and checkpoints all become tensors here.
    @around(paddle.Tensor, "__init__")
    def construct(original: Any, tensor: Any, *arguments: Any, **keywords: Any) -> None:
        original(tensor, *arguments, **keywords)
        if tensor.dtype in HALF:
            turn_on()


@functools.cache
def turn_on() -> None:
    changes.note("stand-in", "16-bit kernels: each op computes in float32 and rounds its result")
    autocast.install()
    eager.install()
    mesh.install()
    products.observe()
    compiled.install()


def is_on() -> bool:
    return bool(turn_on.cache_info().currsize)


def _make(name: str, op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if is_on() or not any(named_dtype(given) in HALF for given in (*arguments, *keywords.values())):
        return op(*arguments, **keywords)
    # Fleet's clip keeps 16-bit copies of its coefficient in every job.
    if name == "cast" and arguments[0].shape in ([], [1]):
        return op(*arguments, **keywords)
    turn_on()
    return getattr(paddle._C_ops, name)(*arguments, **keywords)


class _Place(wrapt.ObjectProxy):  # type: ignore[misc]
    def is_custom_place(self) -> bool:
        """Paddle asks this only when autocast or a scaler is wanted, and turns them off on a no."""
        turn_on()
        return True


class _Tracer(wrapt.ObjectProxy):  # type: ignore[misc]
    @property
    def _expected_place(self) -> Any:
        return _Place(self.__wrapped__._expected_place)
