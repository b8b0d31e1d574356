"""Paddle's part in a rank's life. Importable without Paddle.

The launching process asks the hook for each rank's variables. The warm server calls it to import and patch
Paddle. In the rank it opens the CPU transport before the job, and waits for all calls to end after it.
"""

import importlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from harness.collectives import world
from harness.launch.devices import NotEnoughDevices
from harness.launch.hooks import Hook, RankSpec
from harness.layout import Device
from harness.paddle.setup.libraries import STARTS_CUDA, libraries_of, packages_of

#: What a warm server imports unless it is told otherwise, where it is installed.
PRELOAD = (
    "paddle",
    "paddlenlp.trl",
    "paddlenlp.trl.llm_utils",
    "paddlenlp.trainer.auto_trainer",
    "paddlenlp.transformers.llama.modeling_auto",
    "paddleformers.trainer.trainer",
    "paddleformers.transformers.llama.modeling",
    "harness.paddle.trainers.scripts",
    "harness.paddle.workarounds.apply",
    "paddle.optimizer.fusion_utils",
    "paddle.distributed.auto_parallel.fully_shard_fusion",
)

_CPU = {
    "PADDLE_DISTRI_BACKEND": "gloo",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Paddle frees each tensor at once. Without these, glibc would fault the next one in page by page.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
_REPEATABLE_GPU = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "FLAGS_cudnn_deterministic": "1",
    "FLAGS_embedding_deterministic": "1",
}


@dataclass(frozen=True)
class PaddleHook(Hook):
    """Makes a rank look to Paddle as ``paddle.distributed.launch`` would."""

    preload: tuple[str, ...] | None = None

    def import_environment(self, device: Device) -> dict[str, str]:
        return {"OMP_NUM_THREADS": "1", **(_REPEATABLE_GPU if device == "gpu" else _CPU)}

    def rank_environment(self, spec: RankSpec) -> dict[str, str]:
        master, *endpoints = (f"127.0.0.1:{port}" for port in spec.ports[: spec.world_size + 1])
        ranks = ("TRAINER_ID", "RANK_IN_NODE", "GLOBAL_RANK", "LOCAL_RANK")
        sizes = ("TRAINERS_NUM", "GLOBAL_SIZE", "LOCAL_SIZE")
        return {
            **{f"PADDLE_{name}": str(spec.index) for name in ranks},
            **{f"PADDLE_{name}": str(spec.world_size) for name in sizes},
            "PADDLE_NNODES": "1",
            "PADDLE_MASTER": master,
            # Paddle prefers these two, so a cluster's own values must not reach the rank.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(spec.ports[0]),
            # A cluster's own values would open these libraries' ports to the network.
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "PADDLE_CURRENT_ENDPOINT": endpoints[spec.index],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            **({"FLAGS_selected_gpus": str(spec.index)} if spec.device == "gpu" else {}),
        }

    def libraries(self) -> tuple[str, ...]:
        return libraries_of(self.rank_packages())

    def rank_packages(self) -> tuple[str, ...]:
        return packages_of(PRELOAD if self.preload is None else self.preload)

    def belongs_in_rank(self, package: str) -> bool:
        return package in STARTS_CUDA

    def warm(self, device: Device) -> None:
        modules = PRELOAD if self.preload is None else self.preload
        if not modules or importlib.util.find_spec("paddle") is None:
            modules = self.preload or ()
        else:
            with warnings.catch_warnings(record=True):
                _adapt(device)
        for module in modules:
            # A default that is absent or broken must not fail the jobs that never use it.
            with suppress(Exception) if self.preload is None else nullcontext():
                importlib.import_module(module)

    @contextmanager
    def around(self, spec: RankSpec) -> Iterator[None]:
        with (
            running_on(spec.device),
            world.joined(spec.index, spec.world_size, spec.scratch)
            if spec.device == "cpu"
            else nullcontext(),
        ):
            yield

    def is_skip(self, error: BaseException) -> bool:
        return isinstance(error, NotEnoughDevices)

    def diagnostics(self) -> str:
        return world.recent_calls()


@contextmanager
def running_on(device: Device) -> Iterator[None]:
    """Adapt Paddle now, or as soon as it is imported. Check its device then, and again after the job."""
    import wrapt

    def check(*, after_job: bool) -> None:
        from harness.paddle.setup import own_device

        own_device.check(device, after_job=after_job)

    def on_import(_: object) -> None:
        _adapt(device)
        check(after_job=False)

    wrapt.register_post_import_hook(on_import, "paddle")
    yield
    if "paddle" in sys.modules:
        check(after_job=True)


def _adapt(device: Device) -> None:
    from harness.paddle.setup import adapt

    adapt.install(device)
    adapt.forget_environment()
