"""Running an unmodified training script in a rank.

The Trainer's package is patched as soon as the script imports it: the arguments get the layout, and the
Trainer is watched when it starts to train. The script is left once it has trained.
"""

import functools
import runpy
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import paddle
import wrapt

from harness.errors import HarnessError
from harness.paddle.model.weights import seed_weights
from harness.paddle.trainers.arguments import lay_out_arguments
from harness.paddle.trainers.trainer import watch_trainer
from harness.patching import around, replace
from harness.rank import Rank

#: A run trains from its first step, and leaves no trace in the folders that the script's flags name.
_TRAIN_ONLY = {
    "do_train": True,
    "do_eval": False,
    "evaluation_strategy": "no",
    "load_best_model_at_end": False,
    "resume_from_checkpoint": None,
    "logging_dir": None,
    "output_signal_dir": None,
}


class _Trained(BaseException):
    """Leaves the script once its Trainer has trained, before it saves or evaluates."""


def run(rank: Rank, path: Path, arguments: list[str], steps: int, batch_size: int | None) -> None:
    for package in ("paddlenlp", "paddleformers"):
        wrapt.register_post_import_hook(
            functools.partial(_attach, rank, steps, batch_size), f"{package}.trainer"
        )
    if rank.world_size == 1:
        # Scripts and Trainers that expect a cluster call this, which crashes on one card.
        replace(paddle.distributed.fleet, "distributed_model", lambda model: model)
    sys.argv[:] = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    with suppress(_Trained):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
        raise HarnessError(
            f"{path} ended without calling train() on a PaddleNLP or PaddleFormers Trainer; "
            "for a loop of your own, write a job with seed_weights and watch"
        )


def _attach(rank: Rank, steps: int, batch_size: int | None, package: Any) -> None:
    laid_out = lay_out_arguments(rank, package, batch_size, _TRAIN_ONLY | {"max_steps": steps})

    @around(package.Trainer, "train")
    def train(original: Any, trainer: Any, *_: Any, **__: Any) -> None:
        laid_out.require_call()
        _seed_models(rank, trainer)
        # A script may have set its own length since its arguments were made.
        trainer.args.max_steps = steps
        # Master gradients ask for it, and the Trainer sets it only in half precision.
        vars(trainer).setdefault("amp_dtype", "bfloat16")
        watch_trainer(rank, trainer)
        original(trainer)
        raise _Trained


def _seed_models(rank: Rank, trainer: Any) -> None:
    """The trained model, and each other one that the Trainer holds, such as a reference."""
    precision = "bfloat16" if trainer.args.bf16 else "float16" if trainer.args.fp16 else None
    seed_weights(rank, trainer.model, precision=precision)
    seeded = set(map(id, trainer.model.parameters()))
    for name, held in sorted(vars(trainer).items()):
        if isinstance(held, paddle.nn.Layer) and seeded.isdisjoint(map(id, held.parameters())):
            seed_weights(rank, held, seed=zlib.crc32(name.encode()), precision=precision)
            seeded.update(map(id, held.parameters()))
