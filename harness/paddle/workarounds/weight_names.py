"""Workarounds for code that looks a weight up under the wrong name."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineLayer

from harness.paddle.workarounds.families import modeling
from harness.paddle.workarounds.registry import Application, workaround
from harness.patching import around, replace

Actions = dict[str, Any]
#: The names that a mapping lacks for a tied weight, by the name that it has.
_TIED = {
    "word_embeddings.weight": ["lm_head.weight"],
    "shared.weight": ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
}


@workaround("B74", *modeling("gpt", "t5", "qwen", "qwen2_moe", "deepseek_v2"))
def _mend_the_mapping(fix: Application, module: Any) -> None:
    method = "_get_tensor_parallel_mappings"
    own = (value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__)
    base = next(value for value in own if method in vars(value))
    original = getattr(base, method).__func__

    def mappings(cls: type, config: Any, *arguments: Any, **keywords: Any) -> Actions:
        actions = original(cls, config, *arguments, **keywords)
        mended = dict(_missing(actions, config)) | {
            key: actions[key] for key in actions if "eh_proj" not in key
        }
        if mended.keys() != actions.keys():
            fix.note()
        return mended

    replace(base, method, classmethod(mappings))
    # A pipeline class has a copy of the method, which is bound to the base class.
    pipelines = PipelineLayer.__subclasses__()
    for pipeline in (*pipelines, *(derived for each in pipelines for derived in each.__subclasses__())):
        if getattr(getattr(pipeline, method, None), "__func__", None) is original:
            replace(pipeline, method, classmethod(mappings))


def _missing(actions: Actions, config: Any) -> Iterator[tuple[str, Any]]:
    for key, action in actions.items():
        yield from ((name, action) for name in _TIED.get(key, ()))
        layer, _, kind = key.rpartition(".")
        block, _, name = layer.rpartition(".")
        if name == "q_proj" and config.fuse_attention_qkv:
            yield f"{block}.qkv_proj.{kind}", action
        if name in ("down_proj", "c_proj") and ".mlp" in block and config.fuse_attention_ffn:
            yield f"{block}.gate_up_fused_proj.{kind}", partial(action, is_column=True, is_naive_2fuse=True)


@workaround("B56", "paddlenlp.trainer", "paddleformers.trainer")
def _decay_by_single_card_names(fix: Application, module: Any) -> None:
    @around(module.Trainer, "create_optimizer")
    def create(original: Any, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        optimizer = original(trainer, *arguments, **keywords)
        if decays := getattr(optimizer, "_apply_decay_param_fun", None):
            norms = {value.name for name, value in trainer.model.state_dict().items() if "norm" in name}
            if any(map(decays, norms)):
                fix.note()
                optimizer._apply_decay_param_fun = lambda name: decays(name) and name not in norms
        return optimizer


@workaround("B78", "paddlenlp.transformers.chatglm_v2.modeling_pp")
def _give_the_pipeline_its_prefix(fix: Application, module: Any) -> None:
    if fix.rank.layout.pp > 1 and not module.ChatGLMv2ForCausalLMPipe.base_model_prefix:
        fix.note()
        replace(module.ChatGLMv2ForCausalLMPipe, "base_model_prefix", "chatglm_v2")
