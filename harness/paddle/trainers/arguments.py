"""Putting a script's Trainer arguments on a layout."""

import re
from typing import Any

from harness import changes
from harness.errors import HarnessError
from harness.paddle.trainers.layout_options import FORMERS_NAMES, trainer_options
from harness.patching import Patch, PatchError, around
from harness.rank import Rank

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
_ON_CPU = {"bf16": False, "fp16": False, "amp_master_grad": False}
#: With these a step ends before its weights are whole again.
_LATE_GATHERING = {
    "enable_stage1_allgather_overlap",
    "enable_stage1_broadcast_overlap",
    "enable_stage2_overlap",
}
#: These change only what is shown and where it goes, so they are not listed as overrides.
_OUTPUT = {
    "output_dir",
    "logging_dir",
    "output_signal_dir",
    "report_to",
    "disable_tqdm",
    "logging_steps",
    "device",
}
#: Not every release of the Trainer has these. Any other argument that is absent has been renamed.
_OPTIONAL = {"virtual_pp_degree", "sharding_degree"}


def lay_out_arguments(rank: Rank, package: Any, batch_size: int | None, run: dict[str, Any]) -> Patch:
    """Patch a Trainer package's arguments. `run` holds the fields that say how long it trains, and so on."""
    layout = rank.layout
    # Scripts keep these two with their model's arguments as often as with the Trainer's.
    for_model = {"sequence_parallel": layout.sp, "virtual_pp_degree": layout.vpp}

    @around(package.TrainingArguments, "__post_init__")
    def lay_out(check: Any, arguments: Any) -> None:
        if layout.pir and not arguments.enable_auto_parallel:
            raise HarnessError(f"{layout} needs a script for AutoTrainer, with --enable_auto_parallel 1")
        options = trainer_options(rank, batch_size=batch_size or arguments.per_device_train_batch_size)
        # Those are the defaults for a new Trainer. A script keeps its own precision.
        options = {
            name: value for name, value in options.items() if name not in ("amp_master_grad", "split_param")
        }
        fixed = {"to_static": layout.pir, **for_model}
        _refuse_late_gathering(rank, arguments)
        _override(arguments, _NO_WARM_UP | _ONE_CARD | options | fixed | run)
        # Without sharding the arguments would take this flag for dp's overlap, which they refuse.
        if layout.sharding == 1 and (pipeline := getattr(arguments, "pipeline_parallel_config", None)):
            _override(
                arguments, {"pipeline_parallel_config": pipeline.replace("enable_sharding_comm_overlap", "")}
            )
        precision = _ON_CPU if rank.device == "cpu" else {}
        if layout.sharding > 1 and _flags(arguments) & {"split_param", "enable_sharding_comm_overlap"}:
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

    return lay_out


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
        field = next(
            (each for each in (name, FORMERS_NAMES.get(name, name)) if hasattr(arguments, each)), None
        )
        if field is None and name not in _OPTIONAL:
            raise PatchError(f"the argument {name}", f"{type(arguments).__name__} does not have")
        if field is not None:
            given = getattr(arguments, field)
            off = (-1, 1) if name.endswith("_degree") else (None, "", False)
            if name not in _OUTPUT and given != value and not (given in off and value in off):
                changes.note("override", f"{field}={value!r} (was {getattr(given, 'value', given)!r})")
            setattr(arguments, field, value)
