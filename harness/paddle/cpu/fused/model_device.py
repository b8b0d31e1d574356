"""Lets PaddleNLP's models take their GPU branches.

They ask Paddle for the device before they use a fused kernel, and on a CPU they turn fused RoPE off and
misread a pipeline stage's inputs. So, until the process ends, Paddle answers "a GPU" when a model's own
module asks. Any other caller, such as Paddle itself or the Trainer, is told the truth.
"""

import inspect
import re
from typing import Any

import paddle

from harness.patching import around

_MODEL = re.compile(r"paddlenlp\.transformers\.\w+\.(modeling\w*|fusion_ops)")
#: These only pass the question on. The second holds ``get_env_device``.
_BETWEEN = ("harness.", "paddlenlp.utils.tools")


def install() -> None:
    @around(paddle, "is_compiled_with_cuda")
    def is_compiled_with_cuda(original: Any) -> Any:
        return _a_model_asks() or original()

    @around(paddle.device, "get_device")
    def get_device(original: Any, *tensor: Any, **keywords: Any) -> Any:
        return "gpu:0" if _a_model_asks() else original(*tensor, **keywords)


def _a_model_asks() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    return bool(frame and _MODEL.fullmatch(frame.f_globals.get("__name__", "")))
