"""Installing the CPU backend into Paddle, once, when a CPU rank or its warm server imports Paddle.

The backend replaces gloo's process groups and supplies missing kernels until the process ends. PaddleNLP,
the sharding passes and the schedules stay as they are.
"""

import functools
import os
import socket
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from harness.collectives import world
from harness.errors import HarnessError
from harness.paddle.cpu import auto_parallel, device_checks, kernels, mesh_pipeline
from harness.paddle.cpu.half import first_use
from harness.paddle.cpu.half.reducer import Float16Reducer
from harness.paddle.cpu.process_group import ProcessGroup
from harness.paddle.environment import endpoints
from harness.patching import around, replace

#: The release whose insides these hooks know. A build from source calls itself 0.0.
KNOWN_RELEASES = ("3.3", "0.0")

_create_gloo = core.ProcessGroupGloo.create


def install() -> None:
    replace(core.ProcessGroupGloo, "create", staticmethod(_create_group))
    if _release() not in KNOWN_RELEASES:
        return
    _load_math_library()
    kernels.install()
    auto_parallel.install()
    mesh_pipeline.install()
    device_checks.install()
    first_use.install()

    # DataParallel's reducer is C++ and takes no Python group, so it alone gets one of gloo's.
    @around(core, "EagerReducer")
    def reducer(create: Any, *arguments: Any) -> Any:
        weights, _, _, group, *_ = arguments
        if any(weight.dtype == paddle.float16 for weight in weights):
            return Float16Reducer(weights, group)
        return create(*(_gloo_twin(a) if isinstance(a, ProcessGroup) else a for a in arguments))


def _load_math_library() -> None:
    """Paddle loads MKL at the first op that needs it. A warm server does that for all its ranks."""
    # With more than one thread MKL would start them, and they do not survive a fork.
    if (
        os.environ.get("OMP_NUM_THREADS") == os.environ.get("MKL_NUM_THREADS") == "1"
        and paddle.in_dynamic_mode()
    ):
        ones = paddle.ones([2, 2], "float32")
        paddle.einsum("ij,jk->ik", ones @ ones, ones / ones)


def _release() -> str:
    return ".".join(paddle.__version__.split(".")[:2])


def _create_group(store: Any, rank: int, world_size: int, group_id: int = 0) -> ProcessGroup:
    if _release() not in KNOWN_RELEASES:
        raise HarnessError(
            f"the CPU backend knows Paddle {KNOWN_RELEASES[0]}, not {paddle.__version__}: it hooks into "
            "Paddle's insides and needs paddle.static.register_op. "
            f"Install paddlepaddle {KNOWN_RELEASES[0]}, or use GPUs"
        )
    return ProcessGroup(world.transport(), rank, world_size, group_id)


@functools.cache
def _gloo_twin(group: ProcessGroup) -> Any:
    # Gloo's groups all use the same rendezvous keys, so each needs a store of its own.
    host, _ = endpoints()[group.collectives.ranks[0]]
    port = np.zeros(1, np.int64)
    store = None
    if group.rank() == 0:
        with socket.socket() as held:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind((host, 0))
            port[0] = held.getsockname()[1]
            store = core.TCPStore(host, int(port[0]), True, 1)
    group.collectives.broadcast(port, 0, functools.partial(np.copyto, port)).wait()
    store = store or core.TCPStore(host, int(port[0]), False, 1)
    return _create_gloo(store, group.rank(), group.size(), group.collectives.key)
