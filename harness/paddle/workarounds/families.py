"""Workarounds for the forward passes of single model families."""

import random
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops

from harness.paddle.model.topology import hybrid_group
from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around, replace, replaced


def modeling(*families: str) -> list[str]:
    return [f"paddlenlp.transformers.{family}.modeling" for family in families]


def _with_gradient_summed_over_tp(tensor: Any) -> Any:
    return mp_ops._c_identity(tensor, group=hybrid_group().get_model_parallel_group())


@workaround("B70", *modeling("mixtral", "jamba"))
def _give_indexes_as_columns(fix: Application, module: Any) -> None:
    where = paddle.where

    def where_in_columns(condition: Any, *choices: Any) -> Any:
        found = where(condition, *choices)
        if choices or found[0].ndim == 2:
            return found
        fix.note()
        return tuple(index.unsqueeze(-1) for index in found)

    block = getattr(module, "MixtralSparseMoeBlock", None) or module.JambaSparseMoeBlock

    @around(block, "forward")
    def forward(original: Any, *arguments: Any) -> Any:
        with replaced(paddle, "where", where_in_columns):
            return original(*arguments)


@workaround("B72", *modeling("gemma"))
def _embed_before_scattering(fix: Application, module: Any) -> None:
    @around(module.GemmaModel, "forward")
    def forward(original: Any, model: Any, input_ids: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if model.sequence_parallel and input_ids is not None:
            fix.note()
            input_ids, keywords["inputs_embeds"] = None, model.embed_tokens(input_ids)
        return original(model, input_ids, *arguments, **keywords)


@workaround("B73", *modeling("yuan"))
def _pair_each_heads_query_and_key(fix: Application, module: Any) -> None:
    concat = paddle.concat
    replace(module.YuanPretrainedModel, "_get_fuse_or_split_param_mappings", classmethod(lambda *_: {}))

    @around(module.YuanAttention, "forward")
    def forward(original: Any, attention: Any, *arguments: Any, **keywords: Any) -> Any:
        def by_head(parts: Any, axis: int = 0) -> Any:
            if axis != -1 or parts[0].ndim != 3:
                return concat(parts, axis)
            fix.note()
            return concat([part.reshape([0, 0, attention.num_heads, -1]) for part in parts], -1).flatten(2)

        with replaced(paddle, "concat", by_head):
            return original(attention, *arguments, **keywords)


@workaround("B79", *modeling("deepseek_v2"))
def _sum_the_shared_keys_gradient(fix: Application, module: Any) -> None:
    @around(module.DeepseekV2Attention, "__init__")
    def build(original: Any, attention: Any, *arguments: Any, **keywords: Any) -> None:
        def summed(layer: Any, inputs: Any, out: Any) -> Any:
            fix.note()
            latent, key = out.split([attention.kv_lora_rank, attention.qk_rope_head_dim], -1)
            return paddle.concat([latent, _with_gradient_summed_over_tp(key)], -1)

        original(attention, *arguments, **keywords)
        if attention.config.tensor_parallel_degree > 1:
            attention.kv_a_proj_with_mqa.register_forward_post_hook(summed)


@workaround("B81", *modeling("t5"))
def _gather_the_tied_heads_logits(fix: Application, module: Any) -> None:
    matmul = paddle.matmul

    @around(module.T5ForConditionalGeneration, "forward")
    def forward(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        def gathered(x: Any, y: Any, *rest: Any, **more: Any) -> Any:
            if y is not model.t5.shared.weight or not y.is_distributed:
                return matmul(x, y, *rest, **more)
            fix.note()
            logits = matmul(_with_gradient_summed_over_tp(x), y, *rest, **more)
            return mp_ops._c_concat(logits, group=hybrid_group().get_model_parallel_group())

        with replaced(paddle, "matmul", gathered):
            return original(model, *arguments, **keywords)


@workaround("B82", *modeling("t5"))
def _mark_the_position_bias(fix: Application, module: Any) -> None:
    @around(module.T5Attention, "__init__")
    def build(original: Any, attention: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        original(attention, config, *arguments, **keywords)
        if config.tensor_parallel_degree > 1 and attention.has_relative_attention_bias:
            weight = attention.relative_attention_bias.weight
            if not weight.is_distributed:
                fix.note()
                weight.is_distributed = True


@workaround("B84", *modeling("glm"))
def _answer_to_the_misspelt_name(fix: Application, module: Any) -> None:
    def loss(model: Any, *arguments: Any) -> Any:
        fix.note()
        return model.parallel_loss_func(*arguments)

    replace(module.GLMForConditionalGeneration, "parallel_loss_fun", loss, new=True)


@workaround("B88", *modeling("gemma", "llama"))
def _sum_whole_kv_heads_gradients(fix: Application, module: Any) -> None:
    def summed(layer: Any, inputs: Any, out: Any) -> Any:
        fix.note()
        return _with_gradient_summed_over_tp(out)

    @around(getattr(module, "GemmaAttention", None) or module.LlamaAttention, "__init__")
    def build(original: Any, attention: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        original(attention, config, *arguments, **keywords)
        if config.tensor_parallel_degree > 1 and not config.sequence_parallel:
            for name, layer in attention.named_children():
                if name in ("k_proj", "v_proj") and not layer.weight.is_distributed:
                    layer.register_forward_post_hook(summed)


@workaround("B90", "paddlenlp.transformers.chatglm_v2.modeling_pp")
def _keep_the_place_of_the_positions(fix: Application, module: Any) -> None:
    @around(module, "return_args")
    def return_args(original: Any, hidden: Any, mask: Any = None, positions: Any = None, *rest: Any) -> Any:
        if positions is None and any(value is not None for value in rest):
            fix.note()
            positions = paddle.zeros([1], "int64")  # Only the embedding reads them.
        return original(hidden, mask, positions, *rest)


@workaround("B9", "paddlenlp.transformers.moe_gate_auto")
def _detach_the_auto_parallel_gates_mask(fix: Application, module: Any) -> None:
    @around(module.PretrainedMoEGate, "topkgating_part2")
    def gate(original: Any, *arguments: Any) -> Any:
        weights, mask = original(*arguments)
        if not mask.stop_gradient:
            fix.note()
        return weights, mask.detach()


@workaround("B76", "paddlenlp.peft.lora.lora_quick_layers")
def _ask_for_the_reduce_op_alone(fix: Application, module: Any) -> None:
    @around(module, "_get_reduce_op")
    def reduce_op(original: Any, op: Any, *rest: Any) -> Any:
        if rest:
            fix.note()
        return original(op)


@workaround("B122", "paddlenlp.transformers.refined_recompute")
def _pass_the_other_random_states(fix: Application, module: Any) -> None:
    @around(module, "switch_rng_state_tracker")
    def switch(original: Any, state: Any, tracker: Any, *others: Any) -> Any:
        if not others:
            fix.note()
        return original(state, tracker, *others or (np.random.get_state(), random.getstate()))


@workaround("B123", "paddlenlp.transformers.llama.modeling_pp", "paddlenlp.transformers.gemma.modeling_pp")
def _send_whole_tensors_between_stages(fix: Application, module: Any) -> None:
    @around(getattr(module, "LlamaForCausalLMPipe", None) or module.GemmaForCausalLMPipe, "__init__")
    def build(original: Any, model: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        strategy = fleet.fleet._user_defined_strategy
        in_parts = config.tensor_parallel_degree > 1 and strategy.pipeline_configs["enable_partial_send_recv"]
        if config.alibi and in_parts:
            fix.note()
            strategy.pipeline_configs = {"enable_partial_send_recv": False}
        original(model, config, *arguments, **keywords)
