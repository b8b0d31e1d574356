"""Where Paddle runs: the device, the ranks' endpoints and the cache. Importable without Paddle."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Literal

from harness.errors import HarnessError
from harness.layout import Device


def choose_device(requested: Literal["auto", "gpu", "cpu"] | str) -> Device:
    """``auto`` follows the installed build. A CUDA build never moves to the CPU unasked."""
    builds = importlib.metadata.distributions(name="paddlepaddle-gpu")
    cuda = next(iter(builds), None) is not None
    if requested == "cpu" or (requested == "auto" and not cuda):
        return "cpu"
    if not cuda and importlib.util.find_spec("paddle"):
        raise HarnessError(
            "GPUs were asked for, but the installed Paddle is a CPU build; install paddlepaddle-gpu"
        )
    from harness.launch.devices import visible_gpus

    if not visible_gpus():
        why = "GPUs were asked for" if requested == "gpu" else "the installed Paddle is a CUDA build"
        raise HarnessError(
            f"{why}, but no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or pass --multigpu-device=cpu"
        )
    return "gpu"


def endpoints() -> tuple[tuple[str, int], ...]:
    """In a rank: the host and port of every rank."""
    pairs = (endpoint.rpartition(":") for endpoint in os.environ["PADDLE_TRAINER_ENDPOINTS"].split(","))
    return tuple((host, int(port)) for host, _, port in pairs)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-multigpu"
