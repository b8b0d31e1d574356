"""Places where fleet's Python assumes an accelerator although the rest of it runs on a CPU."""

import inspect
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.parallel_layers import pp_layers
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3, group_sharded_storage
from paddle.distributed.fleet.utils import hybrid_parallel_util, tensor_fusion_helper

from harness.collectives import world
from harness.paddle.cpu.process_group import MissingCollective
from harness.patching import around, replace, replaced


def install() -> None:
    # A CPU build never sets it, and PipelineLayer reads it.
    replace(dist.ParallelEnv, "_device_id", 0, new=True)
    # Both refuse a CPU. What they wait for is the collectives under way.
    for module in (paddle.device, paddle.device.cuda):
        replace(module, "synchronize", lambda *_: world.drain())
    # Stage 2's clip and checkpoint resharding move tensors to the rank's card, which here is the CPU.
    replace(paddle.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    for module in (tensor_parallel, hybrid_parallel_util):
        replace(module, "broadcast_input_data", _broadcast_input_data)
    around(dist.sharding, "group_sharded_parallel")(_group_sharded_parallel)
    # Fused gradient buffers know no alignment for a CPU. They are laid out as on a GPU.
    tensor_fusion_helper.alignment["cpu"] = tensor_fusion_helper.alignment["gpu"]
    replace(tensor_fusion_helper, "get_current_device_type", lambda: "cpu")

    around(pp_layers, "recompute_hybrid")(_as_a_custom_device)
    # To save, stage 3 copies each weight to the CPU and frees the original, which here would be the copy.
    replace(group_sharded_stage3, "_device2cpu", lambda tensor: tensor.clone())

    # Stage 2 copies its parameter buffer to a card unless it is told not to.
    @around(group_sharded_storage.ParamStorage, "add_rank_params")
    def add_rank_params(
        add: Any, storage: Any, parameters: Any, alignment: Any, convert_gpu: bool = True
    ) -> Any:
        return add(storage, parameters, alignment, False)


def _as_a_custom_device(recompute: Any, *arguments: Any, **keywords: Any) -> Any:
    """A pipeline's `recompute_interval` asserts that it is on an accelerator, and needs nothing of one."""
    with replaced(paddle.device, "get_all_custom_device_type", lambda: ["cpu"]):
        return recompute(*arguments, **keywords)


def _broadcast_input_data(hcg: Any, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    """Paddle's function, less its check of the device."""
    broadcast = hybrid_parallel_util._broadcast_nested_data
    return tuple(broadcast(hcg, "cpu", paddle.CPUPlace(), data) for data in (inputs, keywords))


def _group_sharded_parallel(
    shard: Any, model: Any, optimizer: Any, level: str, *rest: Any, **options: Any
) -> Any:
    """The sharding classes handle CPU buffers. Their entry point and their constructors refuse them."""
    given = inspect.signature(shard).bind(model, optimizer, level, *rest, **options).arguments
    if given.get("offload"):
        raise MissingCollective("sharding's offload, whose buffers are made on a CUDA place")
    # The entry point's check of the device must pass, but the CPU must not be a custom device after it.
    custom_devices = iter([["cpu"]])
    with (
        replaced(paddle, "get_device", lambda: "cpu:0"),
        replaced(paddle.device, "get_all_custom_device_type", lambda: next(custom_devices, [])),
        replaced(core, "is_compiled_with_cuda", lambda: True),
    ):
        return shard(model, optimizer, level, *rest, **options)
