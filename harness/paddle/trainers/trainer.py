"""Running a PaddleNLP or PaddleFormers Trainer under a layout, and recording it."""

from __future__ import annotations

import importlib
import importlib.util
from collections import deque
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from harness.errors import HarnessError
from harness.paddle.recorder.loop import Recorder
from harness.patching import around, replace
from harness.rank import Rank
from harness.recording.samples import sample_digest as sample_digest


def watch_trainer(rank: Rank, trainer: Any, *, metrics: Sequence[str] = ()) -> TrainerWatch:
    """Record a Trainer's run, and make it read the same global batches under any layout.

    `metrics` names logged values to compare beside the loss.
    """
    return TrainerWatch(rank, trainer, metrics)


class TrainerWatch:
    """Hooks on one Trainer. The loss is the one that it logs, before it is rounded."""

    #: Made when training begins, once there is an optimiser.
    recorder: Recorder

    def __init__(self, rank: Rank, trainer: Any, metrics: Sequence[str]) -> None:
        self._rank, self._trainer, self._metrics = rank, trainer, metrics
        self._batches: list[deque[int]] = []
        self._loss = 0.0
        self._logged: Mapping[str, Any] = {}
        arguments = trainer.args
        arguments.logging_steps = 1
        arguments.logging_strategy = type(arguments.logging_strategy)("steps")
        # Workers would collate in other processes, out of the digests' sight.
        arguments.dataloader_num_workers = 0
        rank.declare("accumulation", arguments.gradient_accumulation_steps)
        self._auto = getattr(arguments, "enable_auto_parallel", False)
        replace(trainer, "_get_train_sampler", self._ordered_sampler)
        self._required = [
            around(trainer, "get_train_dataloader")(self._digesting_loader),
            around(trainer, "_get_item_from_loss")(self._keep_loss),
        ]
        around(trainer, "log")(self._log_and_end_step)
        trainer.add_callback(self._callback())

    def _callback(self) -> Any:
        package = [c for c in type(self._trainer).__mro__ if c.__name__ == "Trainer"][-1].__module__
        watch = self

        class Watch(importlib.import_module(package).TrainerCallback):  # type: ignore[misc]
            def on_train_begin(self, *_: Any, **__: Any) -> None:
                watch.recorder = Recorder(watch._rank, watch._trainer.model, watch._trainer.optimizer)

            def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
                watch._logged = logs

        return Watch()

    def _ordered_sampler(self) -> Any:
        """The Trainers shuffle, each in its own way. This reads whole global batches in order."""
        arguments, dataset = self._trainer.args, self._trainer.train_dataset
        if not isinstance(dataset, Sized):
            return None
        rows, accumulation = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
        step_rows = rows * arguments.dataset_world_size * accumulation
        if len(dataset) < step_rows:
            raise HarnessError(
                f"one step reads {step_rows} samples, and the data set has only {len(dataset)}"
            )
        sampler = paddle.io.DistributedBatchSampler(
            range(len(dataset) - len(dataset) % step_rows),
            rows,
            arguments.dataset_world_size,
            arguments.dataset_rank,
        )
        # AutoTrainer reads all the micro-batches of a step at once.
        sampler._acc_steps = accumulation if self._auto else 1
        return sampler

    def _digesting_loader(self, make_loader: Any) -> Any:
        """Digest the samples before they are collated, since padding depends on who shares a batch."""
        collate = self._trainer.data_collator
        digests: deque[int] = deque()
        self._batches.append(digests)

        def digest_and_collate(samples: Any) -> Any:
            digests.append(sum(sample_digest(sample) for sample in samples))
            return collate(samples)

        self._trainer.data_collator = digest_and_collate
        try:
            return make_loader()
        finally:
            self._trainer.data_collator = collate

    def _keep_loss(self, to_number: Any, loss: Any) -> Any:
        self._loss = to_number(loss)
        return self._loss

    def _log_and_end_step(self, log: Any, logs: Mapping[str, Any], *arguments: Any, **keywords: Any) -> None:
        """A subclass's `log` may add metrics on its way to the callbacks, or never reach them."""
        self._logged = logs
        log(logs, *arguments, **keywords)
        if "loss" in self._logged and self._trainer.state.global_step > self.recorder.steps:
            self._end_step(self._logged)

    def _end_step(self, logs: Mapping[str, Any]) -> None:
        rank, step, arguments = self._rank, self.recorder.steps, self._trainer.args
        for patch in self._required:
            patch.require_call()
        # A loader of the Trainer's own may not use its collator. Other data then shows in the loss.
        if self._batches[0] and not getattr(arguments, "distributed_dataloader", False):
            reads = 1 if self._auto else arguments.gradient_accumulation_steps
            digest = sum(self._batches[0].popleft() for _ in range(reads))
            rank.record("input samples", digest, step=step, sum_over=("dp", "sharding"))
        rank.record("loss", np.float32(self._loss), step=step)
        for name, value in self._first_ranks(logs).items():
            rank.record(name, np.float32(value), step=step)
        self.recorder.end_step()

    def _first_ranks(self, logs: Mapping[str, Any]) -> dict[str, float]:
        """Trainers keep their own metrics on rank 0 alone."""
        shared = [{name: logs.get(name) for name in self._metrics}]
        if self._metrics and self._rank.world_size > 1:
            dist.broadcast_object_list(shared, 0)
        if missing := [name for name, value in shared[0].items() if value is None]:
            raise HarnessError(f"the Trainer logs no {', '.join(missing)}; it logs {', '.join(logs)}")
        return shared[0]  # type: ignore[return-value]
