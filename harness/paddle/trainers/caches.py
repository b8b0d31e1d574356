"""Keeps the caches that a script's libraries write before it trains in the job's scratch folder.

Each module is patched as soon as it is imported, until the job ends. A cache that jobs shared would also be a
race, since a check runs several at once.
"""

import functools
import time
import zlib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddle.distributed as dist
import wrapt

from harness import changes
from harness.patching import around, replace

_GENERATED = ".auto_generated.metadata"


def keep_caches_in(scratch: Path) -> None:
    when_imported = wrapt.register_post_import_hook
    when_imported(functools.partial(_move_data_sets, scratch), "datasets.config")
    for package in ("paddlenlp", "paddleformers"):
        when_imported(functools.partial(_move_indexes, scratch), f"{package}.data.causal_dataset")
        for kind in ("causal", "blendable"):
            when_imported(_wait_briefly_for_indexes, f"{package}.data.{kind}_dataset")
    around(dist, "load_state_dict")(functools.partial(_load_through_links, scratch))


def _move_data_sets(scratch: Path, config: Any) -> None:
    """Hugging Face converts a JSON file to Arrow, and keeps the result of each `map`."""
    replace(config, "HF_DATASETS_CACHE", scratch / "datasets")


def _move_indexes(scratch: Path, module: Any) -> None:
    """Pretraining writes an index of its corpus, by default beside it."""

    @around(module, "build_train_valid_test_datasets")
    def build(original: Any, *arguments: Any, **keywords: Any) -> Any:
        changes.note("override", "the corpus's index is in the job's scratch folder")
        return original(*arguments, **keywords | {"data_cache_path": str(scratch / "data_cache")})


def _wait_briefly_for_indexes(module: Any) -> None:
    """While one rank builds an index, the others look for it every three seconds."""
    if hasattr(module, "time"):
        replace(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: time.sleep(0.02)}))


def _load_through_links(
    scratch: Path, load: Any, state_dict: Any, path: Any, *rest: Any, **named: Any
) -> Any:
    """Paddle writes a list of the tensors into a folder of safetensors files as it loads them."""
    if named.get("safetensors") and not Path(path).absolute().is_relative_to(scratch):
        folder = Path(path).absolute()
        path = scratch / f"links-{zlib.crc32(bytes(folder))}"
        path.mkdir(exist_ok=True)
        for file in (file for file in folder.iterdir() if not file.name.endswith(_GENERATED)):
            with suppress(FileExistsError):  # Another rank has linked it.
                (path / file.name).symlink_to(file)
    return load(state_dict, str(path), *rest, **named)
