"""Workarounds for the Trainer, its data loader and fleet's pipeline."""

import functools
import inspect
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import hybrid_parallel_optimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2

from harness.paddle.recorder.flat import SLICE
from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around, replace, replaced

_TRAINERS = ("paddlenlp.trainer", "paddleformers.trainer")


@workaround("B21", "paddlenlp.trainer")
def _read_the_fused_ffn_as_tp_does(fix: Application, module: Any) -> None:
    """Each tp rank halves its own run of columns, so the whole weight is that many pairs of gate and up."""

    def gate_then_up(layer: Any, inputs: Any, out: Any) -> Any:
        return out.reshape([0, 0, fix.layout.tp, 2, -1]).transpose([0, 1, 3, 2, 4]).flatten(2)

    @around(module.Trainer, "train")
    def train(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        for name, layer in trainer.model.named_sublayers():
            if fix.rank.world_size == 1 < fix.layout.tp and name.endswith(".gate_up_fused_proj"):
                fix.note()
                layer.register_forward_post_hook(gate_then_up)
        return original(trainer, *arguments, **keywords)


@workaround("B23", *_TRAINERS)
def _accumulate_what_the_ranks_read(fix: Application, module: Any) -> None:
    shards = fix.layout.batch_shards

    @around(module.TrainingArguments, "__post_init__")
    def split_batches(original: Any, arguments: Any) -> None:
        if fix.rank.world_size == 1 < shards:
            fix.note()
            arguments.per_device_train_batch_size //= shards
            arguments.per_device_eval_batch_size = max(arguments.per_device_eval_batch_size // shards, 1)
            arguments.gradient_accumulation_steps *= shards
        original(arguments)


@workaround("B26", "paddle")
def _count_tied_weights_once(fix: Application, _: Any) -> None:
    @around(dist.fleet.meta_parallel.PipelineLayer, "_synchronize_shared_weights")
    def synchronise(original: Any, pipeline: Any) -> None:
        original(pipeline)
        for shared in pipeline.shared_comm.values():
            for weight in (getattr(shared["layer"], attribute) for attribute in shared["weight_attr"]):
                if dist.get_rank() != min(shared["ranks"]) and getattr(weight, "is_firstly_shared", True):
                    fix.note()
                    weight.is_firstly_shared = False


@workaround("B36", "paddle")
def _pass_loader_arguments_by_keyword(fix: Application, _: Any) -> None:
    """``DistDataLoader`` passes all of them by position, as they stood before ``reader_buffer_size``."""
    names = [
        name for name in inspect.signature(paddle.io.DataLoader).parameters if name != "reader_buffer_size"
    ]

    @around(paddle.io.DataLoader, "__init__")
    def build(original: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) == len(names):
            fix.note()
            arguments, keywords = (), dict(zip(names, arguments, strict=True))
        original(loader, *arguments, **keywords)


@workaround("B45", "paddle.distributed.fleet.utils.sequence_parallel_utils")
def _leave_the_fused_bias_unsummed(fix: Application, module: Any) -> None:
    @around(module.RowSequenceParallelLinear, "__init__")
    def build(original: Any, layer: Any, *arguments: Any, **keywords: Any) -> None:
        original(layer, *arguments, **keywords)
        if layer.mp_scale and module.is_sequence_parallel_parameter(layer.bias):
            fix.note()
            layer.bias.sequence_parallel = False


@workaround("B60", "paddlenlp.transformers.segment_parallel_utils")
def _swap_the_lists_of_all_to_all(fix: Application, module: Any) -> None:
    all_to_all = dist.alltoall

    def inputs_first(inputs: Any, outputs: Any, group: Any) -> Any:
        fix.note()
        return all_to_all(outputs, inputs, group)

    @around(module, "_reshard_qkv")
    def reshard(original: Any, *arguments: Any, **keywords: Any) -> Any:
        with replaced(dist, "alltoall", inputs_first):
            return original(*arguments, **keywords)


@workaround("B61", "paddle")
def _leave_sep_out_of_the_norm(fix: Application, _: Any) -> None:
    """With ``split_norm_comm`` the clip reduces over tp and then pp, not over a group that spans sep."""

    @around(hybrid_parallel_optimizer.HybridParallelClipGrad, "_global_norm")
    def reduce(original: Any, clip: Any, *norms: Any) -> Any:
        if fix.rank.layout.tp > 1 < clip._hcg.get_sep_parallel_world_size() and not clip.split_norm_comm:
            fix.note()
            clip.split_norm_comm = True
        return original(clip, *norms)


@workaround("B101", *_TRAINERS)
def _decay_slices_as_their_weights(fix: Application, module: Any) -> None:
    @around(module.Trainer, "create_optimizer")
    def create(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        optimizer = original(trainer, *arguments, **keywords)
        decays: Any = getattr(trainer.optimizer, "_apply_decay_param_fun", None)

        def decays_its_weight(name: str) -> bool:
            if not decays(name) and decays(name.removeprefix(SLICE)):
                fix.note()
            return bool(decays(name.removeprefix(SLICE)))

        if decays is not None:
            trainer.optimizer._apply_decay_param_fun = decays_its_weight
        return optimizer


@workaround("B40", "paddlenlp.trainer")
def _unscale_master_gradients(fix: Application, module: Any) -> None:
    """Paddle's plain scaler looks at ``grad`` alone, which master gradients leave empty."""

    @around(module.Trainer, "_wrap_amp_model")
    def wrap(original: Any, trainer: Any, arguments: Any, model: Any) -> None:
        original(trainer, arguments, model)
        if arguments.fp16 and arguments.amp_master_grad and "_unscale" not in vars(trainer.scaler):
            fix.note()
            replace(trainer.scaler, "_unscale", functools.partial(_unscale, trainer.scaler))


def _unscale(scaler: Any, optimizer: Any) -> None:
    held = (getattr(weight, "main_grad", None) for weight in paddle.utils.flatten(optimizer._parameter_list))
    gradients = [gradient for gradient in held if gradient is not None]
    replace(scaler, "_found_inf", paddle._C_ops.check_finite_and_unscale_(gradients, scaler._scale)[1])


@workaround("B100", "paddle")
def _wait_for_the_last_reduce(fix: Application, _: Any) -> None:
    @around(GroupShardedStage2, "forward")
    def forward(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        if model._reduce_overlap and (task := model._sharding_optimizers[0]._comm_task):
            fix.note()
            task.wait()
        return original(model, *arguments, **keywords)


@workaround("B110", *_TRAINERS)
def _decay_fused_weights_as_their_parts(fix: Application, module: Any) -> None:
    @around(module.Trainer, "create_optimizer")
    def create(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        optimizer = original(trainer, *arguments, **keywords)
        decays: Any = getattr(trainer.optimizer, "_apply_decay_param_fun", None)
        parts = [weight.name for weight in trainer.model.parameters()]

        def decays_its_first_part(name: str) -> bool:
            if not decays(name) and any(name.startswith(f"fused_{part}_") and decays(part) for part in parts):
                fix.note()
                return True
            return bool(decays(name))

        if decays is not None:
            trainer.optimizer._apply_decay_param_fun = decays_its_first_part
        return optimizer
