"""Holds a rank to the device that its report names.

Paddle only warns when it falls back to the CPU, or turns bfloat16 off on a card that lacks it. The patches
are installed once Paddle is imported, and last until the process ends. The device is checked before and after
each job.
"""

import importlib
import os
from typing import Any

import paddle
from paddle.base import core
from paddle.base.layer_helper_base import LayerHelperBase

from harness.errors import HarnessError
from harness.launch.devices import NotEnoughDevices
from harness.layout import Device
from harness.patching import around, replace

_BFLOAT16_CAPABILITY = (8, 0)


def install(device: Device) -> None:
    if device == "cpu":
        # A CUDA build sees no card here, but on a yes Paddle and PaddleNLP would still move tensors to one.
        replace(core, "is_compiled_with_cuda", lambda: False)
        return

    @around(importlib.import_module("paddle.amp.auto_cast"), "amp_guard")
    def amp_guard(original: Any, *arguments: Any, **keywords: Any) -> Any:
        names = ("enable", "custom_white_list", "custom_black_list", "level", "dtype")
        given = dict(zip(names, arguments, strict=False)) | keywords
        if given.get("enable", True):
            _require_support(given.get("dtype"))
        return original(*arguments, **keywords)

    @around(LayerHelperBase, "set_default_dtype")
    def set_default_dtype(original: Any, dtype: Any) -> None:
        _require_support(dtype)
        original(dtype)


def check(device: Device, *, after_job: bool = False) -> None:
    card = os.environ.get("FLAGS_selected_gpus", "0").split(",")[0]  # noqa: SIM112
    expected, actual = "cpu" if device == "cpu" else f"gpu:{card}", paddle.device.get_device()
    if actual == expected:
        return
    if after_job:
        raise HarnessError(
            f"the job moved Paddle from {expected} to {actual}, so its report would name the wrong device; "
            "pass rank.device to paddle.set_device, or leave that call out"
        )
    raise HarnessError(
        f"this rank must run on {expected}, but Paddle chose {actual}, as it does when CUDA cannot start; "
        "see the warning in its log, and check that the driver suits this build of Paddle"
    )


def _require_support(dtype: Any) -> None:
    if str(dtype).lower() not in ("bfloat16", "uint16"):  # The second is Paddle's name for it in NumPy.
        return
    if (capability := tuple(paddle.device.cuda.get_device_capability())) < _BFLOAT16_CAPABILITY:
        raise NotEnoughDevices(
            f"needs bfloat16, and so compute capability 8.0, but {paddle.device.cuda.get_device_name()} "
            f"has {capability[0]}.{capability[1]}"
        )
