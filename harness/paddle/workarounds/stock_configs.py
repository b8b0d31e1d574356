"""Workarounds for bugs that upstream's own scripts meet with their own configs."""

import functools
import re
from typing import Any

import paddle

from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around, replaced


@workaround("B39", "paddlenlp.trainer.trainer")
def _register_sp_hooks_once(fix: Application, module: Any) -> None:
    from paddlenlp import transformers

    hooked: set[int] = set()

    def register(original: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        weights = set(map(id, model.parameters()))
        if weights <= hooked:
            fix.note()
        else:
            hooked.update(weights)
            original(model, *arguments, **keywords)

    for caller in (transformers, module):
        around(caller, "register_sequence_parallel_allreduce_hooks")(register)


@workaround("B62", "paddlenlp.transformers.llama.modeling")
def _add_use_fast_layer_norm(fix: Application, module: Any) -> None:
    @around(module.LlamaRMSNorm, "__init__")
    def build(original: Any, norm: Any, config: Any, *rest: Any) -> None:
        if config.use_fused_rms_norm and not hasattr(config, "use_fast_layer_norm"):
            fix.note()
            config.use_fast_layer_norm = False
        original(norm, config, *rest)


@workaround("B62", "paddlenlp.trl")
def _add_use_sparse_head(fix: Application, module: Any) -> None:
    def predict(original: Any, trainer: Any, *arguments: Any) -> Any:
        if not hasattr(trainer.model.config, "use_sparse_head_and_loss_fn"):
            fix.note()
            for model in _pipelines(trainer):
                model.config.use_sparse_head_and_loss_fn = False
        return original(trainer, *arguments)

    for trainer in (module.KTOTrainer, module.DPOTrainer):
        around(trainer, "prediction_pipeline_step")(predict)


@workaround("B64", "paddlenlp.trainer.trainer_utils")
def _make_seeds_plain_integers(fix: Application, module: Any) -> None:
    @around(module, "_get_distributed_seeds")
    def seeds(original: Any, *arguments: Any, **keywords: Any) -> tuple[int, ...]:
        given = original(*arguments, **keywords)
        if not all(isinstance(seed, int) for seed in given):
            fix.note()
        return tuple(map(int, given))


@workaround("B65", "paddlenlp.trl")
def _give_pipelines_the_trainers_loss(fix: Application, module: Any) -> None:
    from paddlenlp.transformers.dpo_criterion import DPOCriterion
    from paddlenlp.transformers.kto_criterion import KTOCriterion

    def build(criterion: type, field: str, original: Any, trainer: Any, *given: Any, **named: Any) -> None:
        original(trainer, *given, **named)
        for model in _pipelines(trainer):
            if not isinstance(model._loss_fn[0], criterion):
                fix.note()
                config = {field: getattr(trainer, field)}
                model._loss_fn[0] = criterion(model.config, **config, use_infohub=True)

    around(module.KTOTrainer, "__init__")(functools.partial(build, KTOCriterion, "kto_config"))
    around(module.DPOTrainer, "__init__")(functools.partial(build, DPOCriterion, "dpo_config"))


@workaround("B67", "paddlenlp.transformers.llama.modeling_pp")
def _make_the_padding_mask_boolean(fix: Application, module: Any) -> None:
    @around(module.LlamaEmbeddingPipe, "forward")
    def embed(original: Any, layer: Any, inputs: Any) -> Any:
        # Only the model's own four inputs keep their places. In a shorter tuple the second may be positions.
        if (
            isinstance(inputs, tuple)
            and len(inputs) == 4
            and getattr(inputs[1], "dtype", None) == paddle.int64
        ):
            fix.note()
            inputs = (inputs[0], inputs[1].astype("bool"), *inputs[2:])
        return original(layer, inputs)


@workaround("B68", "paddlenlp.trl.dpo_trainer")
def _hand_on_the_mask_and_the_eos_setting(fix: Application, module: Any) -> None:
    # This function also looks for the mask under its older name, which it spells right.
    @around(module, "prepare_pipeline_dpo_inputs_func")
    def prepare(original: Any, inputs: Any) -> Any:
        for batch in [inputs] if isinstance(inputs, dict) else inputs:
            if (mask := batch.pop("attn_mask_startend_row_indices", None)) is not None:
                fix.note()
                batch["attn_mask_start_row_indices"] = mask
        return original(inputs)

    @around(module.DPOTrainer, "training_pipeline_step")
    def train(original: Any, trainer: Any, *arguments: Any) -> Any:
        for criterion in (model._loss_fn[0] for model in _pipelines(trainer)):
            if (
                getattr(criterion, "ignore_eos_token", None) is False
                and trainer.dpo_criterion.ignore_eos_token
            ):
                fix.note()
                criterion.ignore_eos_token = True
        return original(trainer, *arguments)


@workaround("B69", "paddlenlp.transformers.llama.fusion_ops")
def _let_flash_attention_read_its_mask(fix: Application, module: Any) -> None:
    """The model's mask is causal already."""

    def attend(original: Any, *tensors: Any, attn_mask: Any, is_causal: bool) -> Any:
        if is_causal and attn_mask is not None:
            fix.note()
            is_causal = False
        return original(*tensors, attn_mask=attn_mask, is_causal=is_causal)

    @around(module, "fusion_flash_attention")
    def flash_attention(original: Any, *arguments: Any, **keywords: Any) -> Any:
        masked = functools.partial(attend, module.F.scaled_dot_product_attention)
        with replaced(module.F, "scaled_dot_product_attention", masked):
            return original(*arguments, **keywords)


@workaround("B8", "paddlenlp.trl.kto_trainer")
def _log_no_counts_or_rewards(fix: Application, module: Any) -> None:
    @around(module.KTOTrainer, "store_metrics")
    def store(original: Any, trainer: Any, metrics: Any, *arguments: Any, **keywords: Any) -> Any:
        fix.note()
        kept = {
            name: value for name, value in metrics.items() if not re.search("count/|rewards/|logps/", name)
        }
        return original(trainer, kept, *arguments, **keywords)


def _pipelines(trainer: Any) -> list[Any]:
    return [model for model in (trainer.model, trainer.ref_model) if hasattr(model, "_loss_fn")]
