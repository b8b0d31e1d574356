"""Workarounds for mixtures of experts."""

import importlib.util
import sys
from types import SimpleNamespace
from typing import Any

import paddle

from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around, replace, replaced

_FORMERS_LAYER = "paddleformers.nn.moe_deepep.modular_moe_layer"


@workaround("B9", "paddlenlp.transformers.moe_gate")
def _mend_the_gate(fix: Application, module: Any) -> None:
    cumsum = paddle.cumsum

    def cumsum_in_own_dtype(x: Any, *arguments: Any, **keywords: Any) -> Any:
        total = cumsum(x, *arguments, **keywords)
        if total.dtype != x.dtype:
            fix.note()
        return total.astype(x.dtype)

    @around(module.PretrainedMoEGate, "topkgating")
    def gate(original: Any, *arguments: Any) -> Any:
        with replaced(paddle, "cumsum", cumsum_in_own_dtype):
            capacity, weights, mask, *rest = original(*arguments)
        if not mask.stop_gradient:
            fix.note()
        return capacity, weights, mask.detach(), *rest


@workaround("B10", "paddlenlp.trainer")
def _average_expert_gradients(fix: Application, module: Any) -> None:
    degree = fix.rank.layout.ep

    @around(module.Trainer, "train")
    def train(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        for parameter in trainer.model.parameters():
            if degree > 1 and getattr(parameter, "expert", False) and not parameter.stop_gradient:
                fix.note()
                parameter.register_hook(lambda gradient: gradient / degree)
        return original(trainer, *arguments, **keywords)


@workaround("B29", "paddleformers")
def _import_without_deep_ep(fix: Application, _: Any) -> None:
    """The layer imports DeepEP and builds its dispatcher, although its all-to-all path uses neither."""
    if "paddlefleet_ops" not in sys.modules and not importlib.util.find_spec("paddlefleet_ops"):
        fix.note()
        sys.modules["paddlefleet_ops"] = SimpleNamespace(is_deep_ep_available=lambda: False)  # type: ignore[assignment]
        replace(importlib.import_module(_FORMERS_LAYER), "MoEFlexTokenDispatcher", lambda *_: None)


@workaround("B30", _FORMERS_LAYER)
def _mark_the_router(fix: Application, module: Any) -> None:
    @around(module.ModularMoELayer, "__init__")
    def build(original: Any, layer: Any, *arguments: Any, **keywords: Any) -> None:
        original(layer, *arguments, **keywords)
        if fix.rank.layout.sp and not getattr(layer.gate.weight, "is_gate", False):
            fix.note()
            layer.gate.weight.is_gate = True
