"""Dropout in a recorded run. No two layouts draw the same masks, so each is drawn, noted and not applied.

The recorder installs the patches, which last for the rest of the process. The draw uses the random state that
the job's code has set up, and advances it as the real one would.
"""

import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from harness import changes
from harness.paddle.model.weights import held_values
from harness.patching import around
from harness.rank import Rank
from harness.recording.samples import sample_digest
from harness.trace.facts import Mask


class DropoutTaps:
    def __init__(self, rank: Rank, model: Any, step: Callable[[], int]) -> None:
        self._rank, self._step = rank, step
        self._names = {id(layer): name for name, layer in model.named_sublayers()}
        self._backward = 0
        for name in ("run_backward", "run_partial_grad"):
            around(core.eager, name)(self._in_backward)
        around(paddle._C_ops, "dropout")(self._dropout)
        around(paddle._C_ops, "dropout_")(self._dropout)
        around(paddle._C_ops, "fused_dropout_add")(self._dropout_add)
        around(paddle._legacy_C_ops, "dropout")(self._fleet_dropout)
        # Dropout along an axis has no op of its own.
        around(paddle.nn.functional, "dropout")(self._along_an_axis)
        around(paddle.nn.functional.common, "dropout")(self._along_an_axis)
        # On CPU ranks these run as plain ops, whose dropout the patches above see.
        for name in ("flash_attn", "flashmask_attention") if rank.device == "gpu" else ():
            around(paddle._C_ops, name)(_attend_without_dropout)

    def _in_backward(self, run: Any, *arguments: Any, **keywords: Any) -> Any:
        self._backward += 1
        try:
            return run(*arguments, **keywords)
        finally:
            self._backward -= 1

    def _dropout(self, op: Any, x: Any, seed: Any, rate: Any, is_test: bool, *rest: Any) -> Any:
        if is_test or not _is_live(rate):
            return op(x, seed, rate, is_test, *rest)
        return self._draw(x, rate, lambda ones: op(ones, seed, rate, is_test, *rest))

    def _dropout_add(self, op: Any, x: Any, y: Any, seed: Any, rate: Any, is_test: bool, *rest: Any) -> Any:
        if is_test or not _is_live(rate):
            return op(x, y, seed, rate, is_test, *rest)
        return self._draw(x, rate, lambda ones: op(ones, 0 * ones, seed, rate, is_test, *rest)[0]) + y, None

    def _fleet_dropout(self, op: Any, x: Any, *attributes: Any) -> Any:
        named = dict(zip(attributes[::2], attributes[1::2], strict=False))
        if named.get("is_test") or not _is_live(named.get("dropout_prob", 0)):
            return op(x, *attributes)
        return self._draw(x, named["dropout_prob"], lambda ones: op(ones, *attributes)[0]), None

    def _along_an_axis(
        self,
        dropout: Any,
        x: Any,
        p: Any = 0.5,
        axis: Any = None,
        training: bool = True,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if axis is None or not training or not _is_live(p):
            return dropout(x, p, axis, training, *rest, **named)
        return self._draw(x, p, lambda ones: dropout(ones, p, axis, training, *rest, **named))

    def _draw(self, x: Any, rate: Any, drop: Callable[[Any], Any]) -> Any:
        """Note the mask that `drop` draws, and return `x` as it is."""
        activation = mask = None
        if not paddle.in_dynamic_mode():
            changes.note("override", "dropout is left out of compiled code, and its masks are not checked")
        elif x._is_initialized():
            changes.note("override", "dropout's masks are drawn and checked, but not applied")
            values = held_values(x)
            activation = sample_digest(values) if values.size and values.min() != values.max() else None
            with paddle.no_grad():
                mask = sample_digest(held_values(drop(paddle.ones_like(x))) != 0)
        known = round(float(rate), 6) if isinstance(rate, int | float | paddle.Tensor) else -1.0
        self._rank.observe(Mask(self._layer(), self._step(), known, activation, mask, bool(self._backward)))
        return x

    def _layer(self) -> str:
        """The innermost layer of the model that is running."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self._names:
            frame = frame.f_back
        return self._names[id(frame.f_locals["self"])] if frame else "the model's own code"


def _attend_without_dropout(op: Any, *arguments: Any) -> Any:
    *operands, rate = arguments[:6]
    if _is_live(rate):
        changes.note("override", "flash attention runs without dropout, and its masks are not checked")
    return op(*operands, 0.0, *arguments[6:])


def _is_live(rate: Any) -> bool:
    return not (isinstance(rate, int | float) and rate == 0)
