"""The patches that every rank's Paddle gets, on either device.

They are installed once, right after Paddle is imported: in the warm server, or in a spawned rank. Forked
ranks inherit them, and they last until the process ends.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import sys

import paddle

from harness.errors import HarnessError
from harness.layout import Device
from harness.paddle.compiled import programs, rewriting, shortcuts
from harness.paddle.setup import own_device, stores
from harness.patching import replace


@functools.cache
def install(device: Device) -> None:
    _check_release()
    _alias_checkpoint_modules()
    stores.install()
    own_device.install(device)
    programs.install()
    rewriting.install()
    shortcuts.install()
    if device == "cpu":
        from harness.paddle.cpu import backend

        backend.install()


def forget_environment() -> None:
    """Paddle and PaddleNLP remember the rank that they read at import, which a warm server did not have."""
    replace(paddle.distributed.collective, "_global_env", None)
    replace(paddle.distributed.parallel, "_global_parallel_env", None)
    # These let the first rank of a machine build a data set's index, while the others wait.
    for package, name in itertools.product(("paddlenlp", "paddleformers"), ("causal", "blendable")):
        if module := sys.modules.get(f"{package}.data.{name}_dataset"):
            replace(module, "local_rank", int(os.environ.get("PADDLE_RANK_IN_NODE", 0)))


def _check_release() -> None:
    release = tuple(int(part) for part in paddle.__version__.split(".")[:2])
    # A build from source calls itself 0.0.
    if (0, 0) < release < (3, 1):
        raise HarnessError(f"Paddle {paddle.__version__} is too old for the harness: install Paddle 3.3")
    if (0, 0) < release < (3, 3) and int(importlib.metadata.version("protobuf").split(".")[0]) >= 7:
        raise HarnessError(
            f"fleet in Paddle {paddle.__version__} crashes on protobuf 7: install 'protobuf<7'"
        )


def _alias_checkpoint_modules() -> None:
    # Paddle 3.3 moved a package that PaddleNLP's AutoTrainer imports.
    old, new = "paddle.distributed.checkpoint", "paddle.distributed.flex_checkpoint.dcp"
    if importlib.util.find_spec(old) is None:
        for module in ("", ".load_state_dict", ".metadata", ".utils"):
            sys.modules[old + module] = importlib.import_module(new + module)
