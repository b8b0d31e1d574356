"""Workarounds for adapters, and for the embedding trainer."""

from typing import Any

from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops

from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around


@workaround("B98", "paddlenlp.peft.prefix.prefix_model")
def _split_a_prefix_by_heads(fix: Application, module: Any) -> None:
    @around(module.PrefixModelForCausalLM, "_create_prefix_encoder")
    def create(original: Any, prefix: Any) -> Any:
        degree, config = prefix.model.config.tensor_parallel_degree, prefix.prefix_config
        splits = degree > 1 and prefix.model.base_model_prefix != "chatglm_v2"
        if splits and config.tensor_parallel_degree != degree:
            fix.note()
            config.tensor_parallel_degree = degree
        return original(prefix)

    @around(module.PrefixModelForCausalLM, "_get_past_key_values")
    def cut(original: Any, prefix: Any, *arguments: Any) -> Any:
        config = prefix.prefix_config
        if config.tensor_parallel_degree <= 1:
            return original(prefix, *arguments)

        def rank_by_rank(_: Any, __: Any, columns: Any) -> Any:
            fix.note()
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            parts = [*columns.shape[:2], 2 * config.num_hidden_layers, group.nranks, -1]
            by_layer = mp_ops._c_identity(columns, group).reshape(parts)
            return by_layer.transpose([0, 1, 3, 2, 4]).reshape(columns.shape)

        hook = prefix.prefix_encoder.register_forward_post_hook(rank_by_rank)
        try:
            return original(prefix, *arguments)
        finally:
            hook.remove()


@workaround("B125", "paddlenlp.trl.embedding_trainer", "paddlenlp.transformers.qwen2.modeling")
def _sum_the_ranks_gradients(fix: Application, module: Any) -> None:
    @around(module, "dist_gather_tensor_with_gradient")
    def gather(original: Any, own: Any) -> Any:
        whole = original(own)
        if own is None or len(whole) == len(own):
            return whole
        fix.note()
        constant = whole.detach()
        return constant + (whole - constant) * (len(whole) // len(own))
