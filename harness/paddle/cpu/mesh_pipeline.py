"""Eager auto-parallel with pipeline stages, on CPU ranks.

Every rank runs every op, and holds no data for those of other stages. The backend installs these patches
with the rest, and they act from the first tensor that is placed on a mesh without this rank.
"""

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer

from harness.collectives import world
from harness.collectives.operations import Collectives
from harness.paddle.cpu.half.tensors import HALF, cast
from harness.paddle.cpu.process_group import MissingCollective, Tensor, memory
from harness.patching import around

#: ``phi::distributed::GetDefaultPlace()``
_DEFAULT_PLACE = "_ZN3phi11distributed15GetDefaultPlaceEv"
#: ``mov eax, 0x100; xor edx, edx; ret``, which returns a ``CPUPlace``.
_RETURN_CPU_PLACE = bytes.fromhex("b800010000 31d2 c3")


def install() -> None:
    @around(dist.ProcessMesh, "__init__")
    def make_mesh(original: Any, mesh: Any, *arguments: Any, **keywords: Any) -> None:
        original(mesh, *arguments, **keywords)
        if len(mesh.process_ids) < dist.get_world_size():
            _default_to_the_cpu()

    for module in (dist, dist.auto_parallel.api):
        around(module, "reshard")(_reshard)


@functools.cache
def _default_to_the_cpu() -> None:
    """Paddle asks this function where to put the empty result of another stage's op.

    The CPU build's version reads the first of no custom devices, and segfaults. No flag or Python function
    leads around it, so its code is overwritten in this process's memory.
    """
    if platform.machine() == "x86_64":
        library = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / "libphi_core.so"))
        with Path("/proc/self/mem").open("r+b", buffering=0) as own:
            own.seek(ctypes.cast(library[_DEFAULT_PLACE], ctypes.c_void_p).value or 0)
            own.write(_RETURN_CPU_PLACE)


def _reshard(reshard: Any, tensor: Tensor, mesh: Any, placements: Any) -> Tensor:
    """The C++ that moves a tensor between meshes needs send and receive kernels, which a CPU lacks."""
    if (
        paddle.in_dynamic_mode()
        and tensor.is_dist()
        and not {*mesh.process_ids} & {*tensor.process_mesh.process_ids}
    ):
        if tensor.dtype in HALF:
            # A tied weight has a reader on its own stage too, and the two gradients must meet in float32.
            tensor = cast(_Move.apply(cast(tensor, paddle.float32), mesh), tensor.dtype)
        else:
            tensor = _Move.apply(tensor, mesh)
    return reshard(tensor, mesh, placements)


class _Move(PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Tensor, mesh: Any) -> Tensor:
        # A tensor's `process_mesh` points into the tensor, and would dangle by the backward pass.
        meshes = (
            dist.ProcessMesh(np.reshape(m.process_ids, m.shape), m.dim_names)
            for m in (tensor.process_mesh, mesh)
        )
        context.route = (*meshes, tensor.shape, tensor.dtype)
        return _sent_whole(tensor, *context.route)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # Outside its mesh, a gradient does not even have a shape.
        source, target, shape, dtype = context.route
        return _sent_whole(gradient, target, source, shape, dtype)


def _sent_whole(tensor: Tensor, source: Any, target: Any, shape: list[int], dtype: Any) -> Tensor:
    """Each rank of one mesh sends the whole tensor to the rank at the same place in the other."""
    if len(source.process_ids) != len(target.process_ids):
        raise MissingCollective("reshard between meshes of different sizes")
    value = paddle.zeros(shape, dtype)
    for ranks in zip(source.process_ids, target.process_ids, strict=True):
        pair = Collectives(world.transport(), ranks, ("moved", ranks))
        if dist.get_rank() == ranks[0]:
            pair.send(memory(dist.reshard(tensor, source, [dist.Replicate()] * source.ndim)), 1).wait()
        elif dist.get_rank() == ranks[1]:
            pair.recv(memory(value), 0, functools.partial(np.copyto, memory(value))).wait()
    return dist.shard_tensor(value, target, [dist.Replicate()] * target.ndim)
