"""Running a PaddleNLP or PaddleFormers Trainer under a layout, and recording it.

`watch_trainer` patches one Trainer for the rest of its life. The sampler is checked when the loader is made,
the weights once fleet has wrapped the model, and each evaluation and save as it happens.
"""

from __future__ import annotations

import importlib
from collections import ChainMap, deque
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import paddle.distributed as dist

from harness import changes
from harness.errors import HarnessError
from harness.paddle.recorder.loop import Recorder
from harness.paddle.stages import resuming
from harness.paddle.stages.evaluation import watch_evaluation
from harness.paddle.stages.loading import settle_weights
from harness.paddle.stages.sampling import ordered_sampler, watch_data
from harness.paddle.stages.saving import SaveWatch
from harness.patching import around
from harness.rank import EndOfRun, Rank
from harness.recording.samples import sample_digest as sample_digest


def watch_trainer(rank: Rank, trainer: Any, *, metrics: Sequence[str] = ()) -> TrainerWatch:
    """Record a Trainer's whole run, and make it read the same global batches under any layout.

    `metrics` names logged values to compare beside the loss.
    """
    return TrainerWatch(rank, trainer, metrics)


class TrainerWatch:
    """Hooks on one Trainer. The loss is the one that it logs, before it is rounded."""

    #: Made when training begins, once there is an optimiser.
    recorder: Recorder

    def __init__(self, rank: Rank, trainer: Any, metrics: Sequence[str]) -> None:
        self._rank, self._trainer, self._metrics = rank, trainer, metrics
        #: For each loader, the digests of the batches that it has collated and the Trainer has not yet taken.
        self._collated: list[deque[int]] = []
        self._taken: list[int] = []
        self._sampler_asked = self._ends_after_saving = False
        self._first_step, self._loss = 0, 0.0
        self._logged: Mapping[str, Any] = {}
        arguments = trainer.args
        _log_every_step_without_workers(arguments)
        rank.declare("accumulation", arguments.gradient_accumulation_steps)
        self._auto = getattr(arguments, "enable_auto_parallel", False)
        around(trainer, "train")(self.train)
        around(trainer, "_get_train_sampler")(self._ordered_sampler)
        self._required = [
            around(trainer, "get_train_dataloader")(self._digesting_loader),
            around(trainer, "_get_item_from_loss")(self._keep_loss),
        ]
        around(trainer, "log")(self._log_and_end_step)
        trainer.add_callback(self._callback())

    def train(self, train: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call a Trainer's `train`, from the probe's checkpoint if it has one."""
        if checkpoint := self._rank.probe.resume_from:
            # Seeding comes before the checkpoint is loaded, which may hold adapters alone.
            settle_weights(self._rank, self._trainer)
            arguments, keywords = arguments[1:], keywords | {"resume_from_checkpoint": str(checkpoint)}
        return train(*arguments, **keywords)

    def _callback(self) -> Any:
        package = [c for c in type(self._trainer).__mro__ if c.__name__ == "Trainer"][-1].__module__
        watch = self

        class Watch(importlib.import_module(package).TrainerCallback):  # type: ignore[misc]
            def on_train_begin(self, *_: Any, **__: Any) -> None:
                watch._begin()

            def on_load_data_end(self, *_: Any, **__: Any) -> None:
                if watch._collated and watch._collated[0]:
                    watch._taken.append(watch._collated[0].popleft())

            def on_optimizer_begin(self, *_: Any, **__: Any) -> None:
                watch._before_update()

            def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
                if watch._rank.probe.save_to and resuming.is_midway(watch._trainer, watch._first_step):
                    resuming.save_elsewhere(watch._rank, watch._trainer)
                    control.should_save = watch._ends_after_saving = True

            def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
                watch._logged = logs

            def on_save(self, *_: Any, **__: Any) -> None:
                watch._after_checkpoint()

            def on_train_end(self, *_: Any, **__: Any) -> None:
                watch._saves.after_training()

        return Watch()

    def _begin(self) -> None:
        rank, trainer = self._rank, self._trainer
        if not rank.probe.resume_from:
            settle_weights(rank, trainer)
        self.recorder = Recorder(rank, trainer.model, trainer.optimizer)
        self.recorder.steps = self._first_step = trainer.state.global_step
        self._saves = SaveWatch(rank, trainer, self.recorder.held)
        watch_evaluation(rank, trainer)
        around(trainer, "_load_from_checkpoint")(self._paused)

    def _paused(self, load: Any, *arguments: Any, **keywords: Any) -> None:
        """AutoTrainer loads after training has begun, and its optimiser makes a dummy update for that."""
        self.recorder.paused = True
        load(*arguments, **keywords)
        self.recorder.paused = False

    def _before_update(self) -> None:
        if self._rank.probe.resume_from and self.recorder.steps == self._first_step:
            resuming.record_state(self._rank, self._trainer, self.recorder.held())

    def _after_checkpoint(self) -> None:
        self._saves.after_checkpoint()
        if self._ends_after_saving:
            resuming.record_state(self._rank, self._trainer, self.recorder.held())
            resuming.finish_saving(self._trainer)
            raise EndOfRun

    def _ordered_sampler(self, make_sampler: Any) -> Any:
        own = make_sampler()
        if not isinstance(self._trainer.train_dataset, Sized):
            return own
        # Under auto-parallel every rank has the same global batches, and `shard_dataloader` cuts them.
        if own is not None and not self._sampler_asked and (not self._auto or hasattr(own, "nranks")):
            watch_data(self._rank, own)
        self._sampler_asked = True
        return ordered_sampler(self._trainer, own)

    def _digesting_loader(self, make_loader: Any) -> Any:
        """Digest the samples before they are collated, since padding depends on who shares a batch."""
        collate = self._trainer.data_collator
        digests: deque[int] = deque()
        self._collated.append(digests)

        def digest_and_collate(samples: Any) -> Any:
            digests.append(sum(sample_digest(sample) for sample in samples))
            return collate(samples)

        self._trainer.data_collator = digest_and_collate
        try:
            loader = make_loader()
        finally:
            self._trainer.data_collator = collate
        # A stream has no sampler, and a Trainer may build a loader without asking for one.
        if not self._sampler_asked and not self._auto and hasattr(loader, "batch_sampler"):
            watch_data(self._rank, loader)
        return loader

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
        rank, step = self._rank, self.recorder.steps
        for patch in self._required:
            patch.require_call()
        if (digest := self._step_digest()) is not None:
            rank.record("input samples", digest, step=step, sum_over=("dp", "sharding"))
        self._taken.clear()
        rank.record("loss", np.float32(self._loss), step=step)
        for name, value in self._first_ranks(logs).items():
            rank.record(name, np.float32(value), step=step)
        self.recorder.end_step()

    def _step_digest(self) -> int | None:
        """None where the loader does not use the Trainer's collator. Other data then shows in the loss."""
        arguments = self._trainer.args
        # A resumed run has also taken the batches that it skipped.
        reads = 1 if self._auto else arguments.gradient_accumulation_steps
        own = sum(self._taken[-reads:]) if self._taken else None
        if not arguments.distributed_dataloader:
            return own
        # One rank of each model reads, and sends its batches to the others.
        readers: list[dict[int, int | None]] = []
        dist.all_gather_object(
            readers, {arguments.dataset_rank: own} if arguments.should_load_dataset else {}
        )
        return ChainMap(*readers)[arguments.dataset_rank]

    def _first_ranks(self, logs: Mapping[str, Any]) -> dict[str, float]:
        """Trainers keep their own metrics on rank 0 alone."""
        shared = [{name: logs.get(name) for name in self._metrics}]
        if self._metrics and self._rank.world_size > 1:
            dist.broadcast_object_list(shared, 0)
        if missing := [name for name, value in shared[0].items() if value is None]:
            raise HarnessError(f"the Trainer logs no {', '.join(missing)}; it logs {', '.join(logs)}")
        return shared[0]  # type: ignore[return-value]


def _log_every_step_without_workers(arguments: Any) -> None:
    # Workers would collate in other processes, out of the digests' sight.
    wanted = {"logging_steps": 1, "dataloader_num_workers": 0}
    for name, value in (wanted | {"logging_strategy": type(arguments.logging_strategy)("steps")}).items():
        if (given := getattr(arguments, name)) != value:
            changes.note(
                "override", f"{name}={getattr(value, 'value', value)} (was {getattr(given, 'value', given)})"
            )
            setattr(arguments, name, value)
