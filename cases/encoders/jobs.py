"""A stack of layers under dp, once recomputed and once plain in each step. One card never recomputes."""

import importlib
import inspect
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from harness import Rank
from harness.paddle import init_fleet, local_batch, seed_weights, watch

from .table import HIDDEN, MASK, MEMORY, Stack

BATCH = 6
_SWITCHES = ("gradient_checkpointing", "enable_recompute")


class TwoPasses(paddle.nn.Layer):
    def __init__(self, stack: Stack, recomputes: bool) -> None:
        super().__init__()
        module = importlib.import_module(f"paddlenlp.transformers.{stack.module}")
        configs = importlib.import_module(f"{module.__package__}.configuration")
        self._row, self._recomputes = stack, recomputes
        self.stack = getattr(module, stack.name)(getattr(configs, stack.config)(**stack.fields))
        if stack.unused:
            attrgetter(stack.unused)(self.stack).weight.stop_gradient = True
        # A batch norm would take its statistics from each rank's own rows.
        for layer in self.stack.sublayers():
            if isinstance(layer, paddle.nn.BatchNorm2D):
                layer.eval()

    def forward(self, inputs: Any, memory: Any) -> Any:
        accepted = inspect.signature(self.stack.forward).parameters
        tensors = {MEMORY: memory, MASK: paddle.zeros([len(inputs), 1, 1, inputs.shape[1]])}
        given = {name: tensors.get(value, value) for name, value in self._row.keywords.items()}
        outputs = []
        for first in (True, False):
            for owner in (
                *self.stack.sublayers(include_self=True),
                getattr(self.stack, "config", self.stack),
            ):
                for switch in _SWITCHES:
                    setattr(owner, switch, first and self._recomputes)
            # The plain pass also returns all that the stack can.
            wanted = {"output_attentions": not first, "output_hidden_states": not first, "return_dict": first}
            keywords = given | {name: value for name, value in wanted.items() if name in accepted}
            output = self.stack(**{self._row.first_argument or next(iter(accepted)): inputs}, **keywords)
            outputs += (
                [output[0]]
                if first and not isinstance(output, paddle.Tensor)
                else paddle.utils.flatten(output)
            )
        return sum((each + 1).sin().mean() for each in outputs if isinstance(each, paddle.Tensor))


def train(rank: Rank, stack: Stack) -> int:
    """Returns how many times a layer ran in the backward pass."""
    init_fleet(rank)
    parallel = rank.world_size > 1
    model = net = TwoPasses(stack, parallel and stack.recomputes)
    seed_weights(rank, model)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    if parallel:
        model = fleet.distributed_model(model)
    recorder, calls = watch(rank, model, optimizer), []
    random = np.random.default_rng(rank.seed)
    batch = (random.standard_normal((BATCH, *shape), "float32") for shape in (stack.shape, (7, HIDDEN)))
    inputs, memory = (paddle.to_tensor(each, stop_gradient=False) for each in local_batch(rank, tuple(batch)))
    # As in PaddleNLP's Trainer, since DataParallel's reducer does not see into a recomputed layer.
    with model.no_sync() if parallel else nullcontext():
        loss = model(inputs, memory)
        for layer in net.stack.sublayers():
            layer.register_forward_pre_hook(lambda *_: calls.append(None))
        loss.backward()
    if parallel:
        fused_allreduce_gradients(net.parameters(), None)
    optimizer.step()
    recorder.step(loss)
    return len(calls)
