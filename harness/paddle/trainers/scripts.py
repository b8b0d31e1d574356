"""Running an unmodified training script in a rank.

The Trainer's package is patched as soon as the script imports it: the arguments get the layout, and the
Trainer is watched when it starts to train. The script is left once it has trained.
"""

import functools
import re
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
from harness.paddle.trainers.trainer import FORMERS_NAMES, trainer_options, watch_trainer
from harness.patching import PatchError, around, replace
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
#: A warm-up's first updates are too small to tell from rounding.
_NO_WARM_UP = {"warmup_steps": 0, "warmup_ratio": 0.0}
#: What a layout has no word for is off, as are the layout's own dimensions until it turns them on.
_ONE_CARD = {
    "sharding": "",
    "sharding_degree": -1,
    "sharding_parallel_degree": -1,
    "sep_parallel_degree": -1,
    "context_parallel_degree": -1,
    "expert_parallel_degree": -1,
    "use_expert_parallel": False,
}
#: Paddle's CPU build has no half-precision matmul.
_ON_CPU = {"bf16": False, "fp16": False, "amp_master_grad": False}
_NEED_MASTER_GRADIENTS = {"split_param", "enable_sharding_comm_overlap"}
#: With these a step ends before its weights are whole again.
_LATE_GATHERING = {
    "enable_stage1_allgather_overlap",
    "enable_stage1_broadcast_overlap",
    "enable_stage2_overlap",
}
#: Not every release of the Trainer has these. Any other argument that is absent has been renamed.
_OPTIONAL = {"virtual_pp_degree", "sharding_degree"}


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
    layout = rank.layout
    # Scripts keep these two with their model's arguments as often as with the Trainer's.
    for_model = {"sequence_parallel": layout.sp, "virtual_pp_degree": layout.vpp}

    @around(package.TrainingArguments, "__post_init__")
    def lay_out(check: Any, arguments: Any) -> None:
        if layout.pir and not arguments.enable_auto_parallel:
            raise HarnessError(f"{layout} needs a script for AutoTrainer, with --enable_auto_parallel 1")
        options = trainer_options(rank, batch_size=batch_size or arguments.per_device_train_batch_size)
        fixed = {"max_steps": steps, "to_static": layout.pir, **for_model}
        _refuse_late_gathering(rank, arguments)
        _override(arguments, _TRAIN_ONLY | _NO_WARM_UP | _ONE_CARD | options | fixed)
        # Without sharding the arguments would take this flag for dp's overlap, which they refuse.
        if layout.sharding == 1 and (pipeline := getattr(arguments, "pipeline_parallel_config", None)):
            arguments.pipeline_parallel_config = pipeline.replace("enable_sharding_comm_overlap", "")
        precision = _ON_CPU if rank.device == "cpu" else {}
        if layout.sharding > 1 and _flags(arguments) & _NEED_MASTER_GRADIENTS:
            # The arguments allow master gradients only in half precision, though they work in float32 too.
            check(arguments)
            _override(arguments, precision | {"amp_master_grad": arguments.amp_master_grad})
        else:
            _override(arguments, precision)
            check(arguments)

    def parse(original: Any, *arguments: Any, **keywords: Any) -> Any:
        parsed = original(*arguments, **keywords)
        for group in parsed:
            _override(group, {name: value for name, value in for_model.items() if hasattr(group, name)})
        return parsed

    for method in ("common_parse", "parse_dict"):
        around(package.PdArgumentParser, method)(parse)

    @around(package.Trainer, "train")
    def train(original: Any, trainer: Any, *_: Any, **__: Any) -> None:
        lay_out.require_call()
        _seed_models(rank, trainer)
        # A script may have set its own length since its arguments were made.
        trainer.args.max_steps = steps
        # Master gradients ask for it, and the Trainer sets it only in half precision.
        vars(trainer).setdefault("amp_dtype", "bfloat16")
        watch_trainer(rank, trainer)
        original(trainer)
        raise _Trained


def _flags(arguments: Any) -> set[str]:
    """The words of the Trainer's sharding and pipeline settings."""
    settings = (getattr(arguments, f"{kind}_parallel_config", "") for kind in ("sharding", "pipeline"))
    return set(re.findall(r"\w+", " ".join(map(str, settings))))


def _refuse_late_gathering(rank: Rank, arguments: Any) -> None:
    if rank.layout.sharding > 1 and not rank.layout.pir and (late := _flags(arguments) & _LATE_GATHERING):
        raise HarnessError(
            f"with {min(late)} a step's weights are gathered during the next, too late to be recorded; "
            "take it out of sharding_parallel_config"
        )


def _override(arguments: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if known := [each for each in (name, FORMERS_NAMES.get(name, name)) if hasattr(arguments, each)]:
            setattr(arguments, known[0], value)
        elif name not in _OPTIONAL:
            raise PatchError(f"the argument {name}", f"{type(arguments).__name__} does not have")


def _seed_models(rank: Rank, trainer: Any) -> None:
    """The trained model, and each other one that the Trainer holds, such as a reference."""
    precision = "bfloat16" if trainer.args.bf16 else "float16" if trainer.args.fp16 else None
    seed_weights(rank, trainer.model, precision=precision)
    seeded = set(map(id, trainer.model.parameters()))
    for name, held in sorted(vars(trainer).items()):
        if isinstance(held, paddle.nn.Layer) and seeded.isdisjoint(map(id, held.parameters())):
            seed_weights(rank, held, seed=zlib.crc32(name.encode()), precision=precision)
            seeded.update(map(id, held.parameters()))
