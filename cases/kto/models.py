"""PaddleNLP's Llama as a setup's policy and reference."""

from __future__ import annotations

import functools
from typing import Any

from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import LlamaForCausalLM, LlamaForCausalLMPipe
from paddlenlp.transformers.llama.modeling import LlamaLMHead
from paddlenlp.trl import KTOCriterion

from harness import Rank
from harness.paddle import seed_weights

from . import heads
from .settings import Kto, Setup


def policy(rank: Rank, setup: Setup) -> Any:
    model = _llama(rank, setup)
    if setup.lora:
        adapters = LoRAConfig(
            target_modules=[".*(q|v|down)_proj"], r=5, lora_alpha=2, lora_dropout=setup.lora_dropout
        )
        model = LoRAModel(model, adapters)
    seed_weights(rank, model, precision=setup.recipe.precision)
    return model


def reference(rank: Rank, setup: Setup) -> Any:
    """With LoRA it is the policy without its adapters, which only the baseline builds apart."""
    model = _llama(rank, setup)
    seed_weights(rank, model, seed=0 if setup.lora else 1, precision=setup.recipe.precision)
    if not setup.lora:
        # Larger logits make random tokens less likely, which keeps the KL above 0.
        for name, weight in model.state_dict().items():
            if name == "llama.norm.weight":
                weight.set_value(3 * weight)
    return model


def _llama(rank: Rank, setup: Setup) -> Any:
    config = heads.config_for(rank, setup)
    model = LlamaForCausalLM(config) if rank.layout.pp == 1 else _pipeline(config, setup)
    if not setup.head.dense:
        for layer in model.sublayers():
            if isinstance(layer, LlamaLMHead):
                layer.forward = functools.partial(heads.operands, setup, weight=layer.weight)
        if rank.layout.pp == 1:
            model.register_forward_post_hook(lambda _, __, outputs: outputs[0])
    return model


def _pipeline(config: Any, setup: Setup) -> Any:
    if isinstance(setup, Kto):
        config.kto_config = setup
        return KtoPipeline(config)
    config.dpo_config = setup
    return LlamaForCausalLMPipe(config)


class KtoPipeline(LlamaForCausalLMPipe):
    """The stock pipeline has a DPO loss, and none for KTO."""

    def get_loss_fn(self, config: Any) -> Any:
        return KTOCriterion(config, use_infohub=True)
