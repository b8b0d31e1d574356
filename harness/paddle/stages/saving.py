"""Comparing what a job saved with the weights that its ranks held at that moment.

A save is noted when it returns, with a copy of the rank's weights. Other ranks may still be writing then, and
some may not save at all, so the files are read when all ranks next meet: after a Trainer's checkpoint, or at
the end of the job.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist

from harness import changes
from harness.paddle.model.naming import unwrapped
from harness.paddle.model.partitioning import Weight, place_weights
from harness.paddle.model.weights import held_values
from harness.paddle.stages.checkpoint_files import read_weights
from harness.patching import around
from harness.rank import Rank
from harness.recording.redirection import destination
from harness.recording.saved_weights import what_is_lost
from harness.trace.arrays import Array
from harness.trace.facts import Save

#: A weight, and its value on this rank.
Held = Sequence[tuple[Weight, Any]]
_FOLDER_KEYWORDS = ("output_dir", "save_dir", "save_directory")


@dataclass(frozen=True)
class _Expected:
    """What a folder should hold."""

    step: int
    weights: Sequence[tuple[Weight, Array]]
    #: The weights that may be absent.
    optional: frozenset[str]
    #: PaddleFormers renames, cuts and transposes what it exports, so that is compared with one card's export.
    exported: bool = False
    #: The 16-bit weights that may be stored as their master weights.
    spared: frozenset[str] = frozenset()


def check_saved(rank: Rank, model: Any, folder: str | os.PathLike[str], *, step: int = 0) -> None:
    """Have the comparison check that `folder` holds the model's weights. Call it on every rank."""
    held = [(weight, weight.parameter) for weight in place_weights(model)]
    _meet(rank)
    _compare(rank, model, Path(folder), _expect(model, held, step))


class SaveWatch:
    """Hooks on a Trainer's ways to save, and on its model's."""

    def __init__(self, rank: Rank, trainer: Any, held: Callable[[], Held]) -> None:
        self._rank, self._trainer, self._held = rank, trainer, held
        self._pending: dict[Path, _Expected] = {}
        self._depth = 0
        self._watch(trainer, "save_model")
        self._watch(trainer, "_save_checkpoint", checkpoint=True)
        if hasattr(trainer.model, "save_pretrained"):
            self._watch(trainer.model, "save_pretrained")
        rank.at_end(self.compare)

    def after_checkpoint(self) -> None:
        """The next checkpoint may delete this one. One that is written in the background is not whole yet."""
        if "async_save" not in str(getattr(self._trainer.args, "unified_checkpoint_config", "")):
            self.compare()

    def after_training(self) -> None:
        """A Trainer that has loaded its best checkpoint must hold what is in it."""
        arguments, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if arguments.load_best_model_at_end and best and not getattr(arguments, "save_to_hf", False):
            self._note(best, checkpoint=True)

    def compare(self) -> None:
        """Every rank must call this."""
        _meet(self._rank)
        for folder, expected in self._pending.items():
            if folder.is_dir():
                _compare(self._rank, self._trainer.model, folder, expected)
            else:
                changes.note("override", f"{folder.name} was deleted before it could be checked")
        self._pending.clear()
        _meet(self._rank)

    def _watch(self, owner: Any, method: str, *, checkpoint: bool = False) -> None:
        @around(owner, method)
        def save(original: Any, *arguments: Any, **keywords: Any) -> Any:
            self._depth += 1
            try:
                result = original(*arguments, **keywords)
            finally:
                self._depth -= 1
            if not self._depth:
                named = (*arguments, *(keywords[key] for key in _FOLDER_KEYWORDS if key in keywords), None)
                self._note(self._checkpoint() if checkpoint else named[0], checkpoint=checkpoint)
            return result

    def _checkpoint(self) -> Path:
        return Path(self._trainer.args.output_dir, f"checkpoint-{self._trainer.state.global_step}")

    def _note(self, folder: Any, *, checkpoint: bool) -> None:
        arguments = self._trainer.args
        # With these, a checkpoint leaves out the weights that have master weights.
        spare = getattr(arguments, "should_save_sharding_stage1_model", False) or (
            checkpoint
            and "skip_save_model_weight" in str(getattr(arguments, "unified_checkpoint_config", ""))
        )
        step = max(self._trainer.state.global_step - 1, 0)
        expected = _expect(
            self._trainer.model, self._held(), step, spare, getattr(arguments, "save_to_hf", False)
        )
        self._pending[destination(Path(folder or arguments.output_dir).absolute())] = expected


def _expect(model: Any, held: Held, step: int, spare: bool = False, exported: bool = False) -> _Expected:
    # An adapter is saved without the frozen model under it.
    adapter = any(".peft." in type(layer).__module__ for layer in model.sublayers(include_self=True))
    frozen = frozenset(weight.name for weight, _ in held if adapter and weight.parameter.stop_gradient)
    spared = frozenset(weight.name for weight, value in held if spare and value.element_size() == 2)
    weights = [(weight, held_values(value).copy()) for weight, value in held]
    return _Expected(step, weights, frozen | spared, exported, spared)


def _compare(rank: Rank, model: Any, folder: Path, expected: _Expected) -> None:
    if rank.probe.perturbation and not expected.exported:
        return
    with paddle.base.dygraph.guard():
        saved = read_weights(folder)
    if expected.exported and any(folder.glob("*.safetensors")):
        for name, (tensor, *_) in sorted(saved.items()):
            rank.record(f"saved {folder.name}/{name}", tensor.values, step=expected.step)
        return
    keys: dict[int, list[str]] = {}
    for key, value in unwrapped(model).state_dict().items():
        # Prefix tuning saves its encoder as if that were the model.
        keys.setdefault(id(value), []).append(key.removeprefix("prefix_encoder."))
    lost = {}
    for weight, values in expected.weights:
        # A tied weight may be saved under any of its names.
        names = dict.fromkeys((weight.name, *keys.get(id(weight.parameter), ())))
        tensors = [tensor for name in names for tensor in saved.get(name, ())]
        if weight.name in expected.spared:
            tensors = [replace(each, values=_rounded(each.values, weight)) for each in tensors]
        if (tensors or weight.name not in expected.optional) and (
            problem := what_is_lost(values, weight.region, rank.coordinates["tp"], tensors)
        ):
            lost[weight.name] = f"{problem} ({folder.name})"
    rank.observe(Save(folder.name, expected.step, lost))


def _rounded(master: Array, weight: Weight) -> Array:
    with paddle.base.dygraph.guard():
        return held_values(paddle.to_tensor(master).astype(weight.parameter.dtype))


def _meet(rank: Rank) -> None:
    if rank.world_size > 1 and dist.is_initialized():
        with paddle.base.dygraph.guard():
            dist.barrier()
