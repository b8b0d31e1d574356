"""Putting a script's Trainer arguments on a layout."""

from enum import Enum
from typing import Any

from harness import changes
from harness.errors import HarnessError
from harness.layout import Layout
from harness.paddle.trainers.layout_options import FORMERS_NAMES, trainer_options
from harness.patching import Patch, PatchError, around
from harness.rank import Rank

#: A warm-up's first updates are too small to tell from rounding.
_NO_WARM_UP = {"warmup_steps": 0, "warmup_ratio": 0.0}
#: So are the updates of a lower rate, such as the 1e-6 that preference training uses.
_MIN_LEARNING_RATE = 3e-5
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
#: These change only what is shown and where it goes, so they are not listed as overrides.
_OUTPUT = {
    "output_dir",
    "logging_dir",
    "output_signal_dir",
    "report_to",
    "disable_tqdm",
    "device",
}
#: A script keeps its own precision, and its logging interval until the overlap flags have been checked by it.
_KEPT = {"amp_master_grad", "split_param", "logging_steps"}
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
        options = {name: value for name, value in options.items() if name not in _KEPT}
        fixed = {"to_static": layout.pir, **for_model}
        # PaddleNLP's AutoTrainer insists on auto-parallel, and PaddleFormers refuses it on one card.
        if layout.world_size == 1 and _is_formers(arguments):
            fixed["enable_auto_parallel"] = False
        _override(arguments, _pipeline_flags(layout, arguments) | _visible_updates(arguments))
        if layout.pir and layout.sharding > 1 and (flags := arguments.sharding_parallel_config):
            # A compiled update of a fused buffer cannot be recorded weight by weight.
            _override(arguments, {"sharding_parallel_config": flags.replace("enable_tensor_fusion", "")})
        _override(arguments, _ONE_CARD | options | fixed | run)
        check(arguments)

    # A script would make the folder that `data_cache` names, though the index goes elsewhere.
    elsewhere = {**for_model, "data_cache": None}

    def parse(original: Any, *arguments: Any, **keywords: Any) -> Any:
        parsed = original(*arguments, **keywords)
        for group in parsed:
            _override(group, {name: value for name, value in elsewhere.items() if hasattr(group, name)})
        return parsed

    for method in ("common_parse", "parse_dict"):
        around(package.PdArgumentParser, method)(parse)

    return lay_out


def _visible_updates(arguments: Any) -> dict[str, Any]:
    too_low = 0 < arguments.learning_rate < _MIN_LEARNING_RATE
    return _NO_WARM_UP | ({"learning_rate": _MIN_LEARNING_RATE} if too_low else {})


def _pipeline_flags(layout: Layout, arguments: Any) -> dict[str, Any]:
    """A config with no pipeline of its own gets the flags that DPO and KTO scripts demand of one."""
    formers = _is_formers(arguments)
    own_degree = arguments.pipeline_model_parallel_size if formers else arguments.pipeline_parallel_degree
    added = layout.pp > 1 >= own_degree and not arguments.enable_auto_parallel
    given = flags = arguments.pipeline_parallel_config or ""
    if layout.sharding == 1:
        # Without sharding the arguments would take this flag for dp's overlap, which they refuse.
        flags = flags.replace("enable_sharding_comm_overlap", "")
    if added and not given:
        if formers:
            return {"clear_every_step_cache": True} | ({"partial_send_recv": False} if layout.sp else {})
        flags = "enable_clear_every_step_cache" + " disable_partial_send_recv" * layout.sp
    return {"pipeline_parallel_config": flags}


def _is_formers(arguments: Any) -> bool:
    return hasattr(arguments, FORMERS_NAMES["pipeline_parallel_degree"])


def _override(arguments: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        field = next(
            (each for each in (name, FORMERS_NAMES.get(name, name)) if hasattr(arguments, each)), None
        )
        if field is None and name not in _OPTIONAL:
            raise PatchError(f"the argument {name}", f"{type(arguments).__name__} does not have")
        if field is not None:
            given = getattr(arguments, field)
            given = given.value if isinstance(given, Enum) else given
            off = (-1, 1) if name.endswith(("_degree", "_parallel_size")) else (None, "", False)
            if name not in _OUTPUT and given != value and not (given in off and value in off):
                changes.note("override", f"{field}={value!r} (was {given!r})")
            setattr(arguments, field, value)
