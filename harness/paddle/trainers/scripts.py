"""Running an unmodified training script in a rank.

The Trainer's package is patched as soon as the script imports it: the arguments get the layout, and the
Trainer is watched when it starts to train. From then on, what the script writes goes to the job's scratch
folder. The run ends with the script, or where it would train a second time.
"""

import functools
import importlib
import json
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paddle
import wrapt

from harness import changes
from harness.errors import HarnessError
from harness.paddle.environment import cache_folder
from harness.paddle.stages.evaluation import shorten_evaluation
from harness.paddle.trainers.arguments import lay_out_arguments
from harness.paddle.trainers.caches import keep_caches_in
from harness.paddle.trainers.trainer import watch_trainer
from harness.patching import around
from harness.rank import EndOfRun, Rank
from harness.recording.redirection import redirected_writes

#: A run trains, and leaves no trace in the folders that the script's flags name.
_ALWAYS = {"do_train": True, "logging_dir": None, "output_signal_dir": None, "save_total_limit": None}
_PLANS = "paddle.distributed.auto_parallel.intermediate.parallelize"


def run(rank: Rank, path: Path, arguments: list[str], steps: int, batch_size: int | None) -> None:
    if rank.world_size == 1:
        _allow_one_card()
    keep_caches_in(rank.scratch)
    sys.argv[:] = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    with ExitStack() as until_the_end:
        hooks = _ScriptHooks(rank, steps, batch_size, until_the_end)
        for package in ("paddlenlp", "paddleformers"):
            wrapt.register_post_import_hook(hooks.attach, f"{package}.trainer")
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    if not hooks.trained:
        raise HarnessError(
            f"{path} ended without calling train() on a PaddleNLP or PaddleFormers Trainer; "
            "for a loop of your own, write a job with seed_weights and watch"
        )


def _allow_one_card() -> None:
    """Scripts and Trainers that expect a cluster make two calls that crash on one card."""

    @around(paddle.distributed.fleet, "distributed_model")
    def hand_back(_: Any, model: Any) -> Any:
        changes.note("workaround", "B2 leaves the model unwrapped on one card")
        return model

    # An empty plan leaves the weights off the mesh, where AutoTrainer's optimiser refuses them.
    @around(importlib.import_module(_PLANS), "parallelize_model")
    def replicate(parallelize: Any, model: Any, mesh: Any = None, config: Any = None) -> Any:
        return parallelize(model, mesh, (config or {}) | {"dp_config": {"sharding_level": 0}})


class _ScriptHooks:
    def __init__(self, rank: Rank, steps: int, batch_size: int | None, until_the_end: ExitStack) -> None:
        self._rank, self._steps, self._batch_size = rank, steps, batch_size
        self._until_the_end = until_the_end
        self._run: dict[str, Any] = dict(_ALWAYS)
        self.trained = False

    def attach(self, package: Any) -> None:
        self._laid_out = lay_out_arguments(self._rank, package, self._batch_size, self._run)
        around(package.TrainingArguments, "__post_init__")(self._shorten)
        around(package.Trainer, "train")(self._train)

    def _shorten(self, lay_out: Any, arguments: Any) -> None:
        """The short run evaluates and saves after its last step, if the whole run would do so at all."""
        last = _step_of(arguments.resume_from_checkpoint) + self._steps
        self._run |= {"max_steps": last, "save_strategy": arguments.save_strategy}
        for name, strategy in (("eval_steps", "evaluation_strategy"), ("save_steps", "save_strategy")):
            every = getattr(arguments, name) or arguments.logging_steps
            reached = arguments.max_steps <= 0 or every <= arguments.max_steps
            if reached and every > last and getattr(arguments, strategy) != "epoch":
                self._run[name] = last
        if arguments.load_best_model_at_end and "save_steps" in self._run:
            self._run.setdefault("eval_steps", last)
        lay_out(arguments)
        # A pipeline's arguments insist on this, and scripts size their evaluation sets by it.
        rows = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps
        arguments.per_device_eval_batch_size = rows

    def _train(self, train: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        self._laid_out.require_call()
        rank = self._rank
        if self.trained:
            changes.note("override", "the script ends where it would train a second time")
            raise EndOfRun
        self.trained = True
        # A script may have set its own length since its arguments were made.
        checkpoint = arguments[0] if arguments else keywords.get("resume_from_checkpoint")
        trainer.args.max_steps = _step_of(checkpoint) + self._steps
        shorten_evaluation(rank, trainer)
        watch = watch_trainer(rank, trainer)
        allowed = filter(None, (rank.folder, rank.probe.save_to, cache_folder()))
        self._until_the_end.enter_context(redirected_writes(rank.scratch, *allowed))
        return watch.train(functools.partial(train, trainer), *arguments, **keywords)


def _step_of(checkpoint: Any) -> int:
    """How many steps a checkpoint has taken. The Trainer says so if it cannot resume from it."""
    state = Path(checkpoint, "trainer_state.json") if isinstance(checkpoint, str | Path) else None
    return int(json.loads(state.read_text())["global_step"]) if state and state.is_file() else 0
