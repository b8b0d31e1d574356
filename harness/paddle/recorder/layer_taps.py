"""Records each layer's input, output and their gradients, in the rerun that finds where a failure begins."""

import functools
from collections import defaultdict
from typing import Any

import paddle
from paddle.autograd import ir_backward

from harness.paddle.compiled import programs
from harness.paddle.model.naming import layer_names
from harness.paddle.model.partitioning import local, place_weights
from harness.paddle.recorder import static_taps
from harness.patching import around
from harness.rank import Rank
from harness.trace.arrays import join_rows

#: The attribute that marks an op through Paddle's passes. It holds the name to record its result under.
_LABEL = "multigpu_records"


class LayerTaps:
    """Keeps the values that a rank sees, as rows in calling order. Nothing says how they are split."""

    def __init__(self, rank: Rank, model: Any) -> None:
        self._rank = rank
        self._seen: defaultdict[str, list[Any]] = defaultdict(list)
        weights = place_weights(model)
        if any(weight.parameter.is_dist() for weight in weights):
            rank.declare("partial_activations", True)
        for name, layer in layer_names(model, {weight.name: weight.parameter for weight in weights}).items():
            layer.register_forward_pre_hook(self._pre_hook(name))
            layer.register_forward_post_hook(self._hook(name))
        around(ir_backward, "calc_gradient_helper")(self._label_gradients)

    def tap_compiled(self, engine: Any) -> None:
        for program in programs.final_programs(engine, "train"):
            with paddle.static.program_guard(program):
                for op in programs.operations(program.global_block()):
                    for position, name in _labels(op):
                        if op.result(position).initialized():
                            static_taps.observe(op.result(position), functools.partial(self._see, name))

    def record(self, step: int) -> None:
        for name, values in self._seen.items():
            self._rank.record(name, join_rows(values), step=step)
        self._seen.clear()

    def _see(self, name: str, tensor: Any) -> None:
        if tensor._is_initialized():
            values = local(tensor).detach()
            array = (values if values.dtype == paddle.float64 else values.astype("float32")).numpy()
            self._seen[name].append(array.reshape(-1, array.shape[-1] if array.size > 1 else 1))

    def _pre_hook(self, layer: str) -> Any:
        def before_forward(_: Any, inputs: Any) -> Any:
            first = inputs[0] if inputs else None
            if not isinstance(first, paddle.Tensor) or first.is_dist() or first.stop_gradient:
                return None
            # Layers may share an input. The gradient of a copy is this layer's part alone.
            own = first.clone()
            if not own.stop_gradient:
                own.register_hook(functools.partial(self._see, f"input_grad {layer}"))
            return (own, *inputs[1:])

        return paddle.jit.not_to_static(before_forward)

    def _hook(self, layer: str) -> Any:
        def after_forward(_: Any, inputs: Any, output: Any) -> None:
            # An evaluation, a reference pass, or a pass that will be recomputed, trains nothing.
            if paddle.in_dynamic_mode() and not paddle.is_grad_enabled():
                return
            self._tap(f"input to {layer}", inputs)
            output = self._tap(f"output {layer}", output)
            if isinstance(output, paddle.Tensor) and not output.stop_gradient:
                output.register_hook(functools.partial(self._see, f"output_grad {layer}"))

        return paddle.jit.not_to_static(after_forward)

    def _tap(self, name: str, value: Any) -> Any:
        while isinstance(value, tuple | list) and value:
            value = value[0]
        if isinstance(value, paddle.pir.Value):
            _label(value, name)
        elif isinstance(value, paddle.Tensor):
            self._see(name, value)
        return value

    def _label_gradients(self, differentiate: Any, outputs: Any, *arguments: Any, **keywords: Any) -> Any:
        gradients = differentiate(outputs, *arguments, **keywords)
        for op in programs.operations(paddle.static.default_main_program().global_block()):
            for position, name in _labels(op):
                value = op.result(position)
                if name.startswith("output ") and value in gradients and gradients[value]:
                    _label(gradients[value][0][0], name.replace("output", "output_grad", 1))
        return gradients


def _labels(op: Any) -> list[tuple[int, str]]:
    entries = op.str_attr(_LABEL).splitlines() if op.has_attr(_LABEL) else []
    return [(int(entry.partition(" ")[0]), entry.partition(" ")[2]) for entry in entries]


def _label(value: Any, name: str) -> None:
    op = value.get_defining_op()
    entries = [*_labels(op), (value.index(), name)]
    op.set_str_attr(_LABEL, "\n".join(f"{position} {label}" for position, label in entries))
