"""Which of the installed package's models have parallel code, and of what kinds."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineLayer

from harness import Rank

#: A folder is imported only if its text has one of these, or imports the models of a folder that has.
_PARALLEL = re.compile(
    r"tensor_parallel|tensor_model_parallel|PipelineLayer|CausalLMPipe|auto_dist_config|dist\.shard_"
)
_MESH_MODULES = {"modeling_auto": "auto", "modeling_network": "network"}
_PLAN_PARTS = {"tp": "mp_config", "sp": "sp_config", "pp": "pp_config"}
_MESH_SIGNS = {"tp": "dist.Shard(", "sp": "sequence_parallel", "pp": "get_mesh(self.ipp)"}


def supported(rank: Rank, package: str) -> dict[str, set[str]]:
    """Words such as "fleet tp" and "auto pp", by folder. A module that does not import gives none."""
    root = Path(importlib.import_module(f"{package}.transformers").__path__[0])
    texts = {file: file.read_text(encoding="utf-8") for file in root.glob("*/modeling*.py")}
    parallel = {file.parent.name for file, text in texts.items() if _PARALLEL.search(text)}
    borrowing = re.compile(rf"\.({'|'.join(parallel)})\.modeling\w* import")
    found: dict[str, set[str]] = {}
    for file, text in texts.items():
        if file.parent.name in parallel or borrowing.search(text):
            for model in _models(package, file):
                found.setdefault(file.parent.name, set()).update(_words(model, _MESH_MODULES.get(file.stem)))
    return {family: words for family, words in found.items() if words}


def _models(package: str, file: Path) -> list[type]:
    base = importlib.import_module(f"{package}.transformers.model_utils").PretrainedModel
    name = f"{package}.transformers.{file.parent.name}.{file.stem}"
    try:
        members = vars(importlib.import_module(name)).values()
    except (ImportError, NameError):
        return []
    return [
        each
        for each in members
        if inspect.isclass(each) and each.__module__ == name and issubclass(each, base)
    ]


def _words(model: Any, api: str | None) -> Iterator[str]:
    # The modules of the class and of the other families' classes that it derives from.
    modules = {
        inspect.getmodule(each)
        for each in model.__mro__
        if re.search(r"transformers\.\w+\.modeling", each.__module__)
    }
    text = "".join(map(inspect.getsource, modules))
    if api is None:
        if issubclass(model, PipelineLayer):
            yield "fleet pp"
        elif "def _get_tensor_parallel_mappings" in text or "tensor_model_parallel_size" in text:
            yield "fleet tp"
            if re.search(r"ScatterOp|SequenceParallelLinear", text):
                yield "fleet sp"
    elif hasattr(model, "auto_dist_config"):
        plan = model.auto_dist_config(None)
        yield from (f"{api} {word}" for word, part in _PLAN_PARTS.items() if plan.get(part))
    elif "ForCausalLM" in model.__name__:
        yield from (f"{api} {word}" for word, sign in _MESH_SIGNS.items() if sign in text)
