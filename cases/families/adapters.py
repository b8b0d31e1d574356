"""Putting an adapter on a PaddleNLP model, loading it from one card's files, and merging it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
from safetensors.numpy import save_file

from harness import Rank
from harness.paddle import seed_weights

_CLASSES = {"LoRA": "LoRAModel", "VeRA": "VeRAModel", "LoKr": "LoKrModel", "Prefix": "PrefixModelForCausalLM"}
_SHARD = "peft_model-00001-of-00001.safetensors"


def save(rank: Rank, model: Any, options: Mapping[str, Any], folder: Path) -> None:
    """Write a seeded adapter as ``save_pretrained`` does, and as a unified checkpoint holds it."""
    adapted = _new(model, options, folder)
    # Without `splits`, the harness would go by the weights that it found before the adapter was added.
    seed_weights(rank, adapted, splits={})
    assert all(weight.any() for weight in map(paddle.Tensor.numpy, adapted.parameters())), (
        "zeros hide a bad load"
    )
    for files in ("pdparams", "shards"):
        adapted.save_pretrained(str(folder / f"adapter-{files}"))
    if options["kind"] in ("LoRA", "Prefix"):
        [file] = (unified := folder / "adapter-shards").glob("*.pdparams")
        weights = paddle.load(str(file), return_numpy=True)
        file.unlink()
        save_file(weights, unified / _SHARD, {"format": "np"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, _SHARD)}
        (unified / "peft_model.safetensors.index.json").write_text(json.dumps(index))


def load(model: Any, options: Mapping[str, Any], folder: Path, files: str) -> Any:
    if options.get("new"):
        return _new(model, options, folder)
    adapted = _class(options).from_pretrained(model, str(folder / f"adapter-{files}"), *_more(options))
    if options["kind"] == "VeRA":
        adapted.mark_only_vera_as_trainable(notfreezeB=True)
    if getattr(model.config, "quantisation_aware", False):
        _make_quantisation_aware(model)
    return adapted


def evaluate_merged(trainer: Any, rows: Any) -> None:
    """Evaluate LoRA added into the weights, then taken out of them again, then turned off."""
    layers = [layer for layer in trainer.model.sublayers() if "lora_A" in layer._parameters]
    changes = {
        "merged": lambda layer: layer.merge(),
        "unmerged": lambda layer: layer.unmerge(),
        "disabled": lambda layer: setattr(layer, "disable_lora", True),
    }
    for name, change in changes.items() if layers else ():
        for layer in layers:
            change(layer)
        trainer.evaluate(rows, metric_key_prefix=name)


def _make_quantisation_aware(model: Any) -> None:
    """Without quanters, whose scales would be each rank's own, these layers compute what LoRA's do."""
    from paddlenlp.peft.lora import lora_quant_layers

    for parent in model.sublayers():
        for name, layer in list(parent.named_children()):
            if "lora_A" in layer._parameters:
                aware = getattr(lora_quant_layers, type(layer).__name__.replace("LoRA", "QuantedLoRA"))
                setattr(parent, name, aware(layer, paddle.quantization.config.SingleLayerConfig(None, None)))


def _new(model: Any, options: Mapping[str, Any], folder: Path) -> Any:
    """`options` has the adapter's ``kind``, and the fields of its config."""
    from paddlenlp import peft

    fields = {name: value for name, value in options.items() if name not in ("kind", "new")}
    if options["kind"] == "LoKr":
        fields["base_model_name_or_path"] = str(folder / "pdparams")
    config = getattr(peft, f"{options['kind']}Config")(
        **fields, tensor_parallel_degree=model.config.tensor_parallel_degree
    )
    return _class(options)(model, config, *_more(options))


def _class(options: Mapping[str, Any]) -> Any:
    from paddlenlp import peft  # PaddleFormers' environment has no PaddleNLP.

    return getattr(peft, _CLASSES[options["kind"]])


def _more(options: Mapping[str, Any]) -> list[Any]:
    from paddlenlp import peft

    return [peft.prefix.llama_postprocess_past_key_value] if options["kind"] == "Prefix" else []
