"""A user's model needs no hints where it says how its weights are named and cut."""

import pytest

from cases.recipe import Recipe


def gradients(result):
    return {check.name.removeprefix("grad ") for check in result.verdict.checks if check.name[:5] == "grad "}


def stock_model(family, name, lora=False, **config):
    """A job that seeds and trains a stock model, with nothing that is special to it."""

    def job(rank):
        import importlib

        from paddlenlp.peft import LoRAConfig, LoRAModel
        from paddlenlp.trainer import Trainer, TrainingArguments

        from cases.training import arguments, model_config, train_on_text
        from harness.paddle import seed_weights

        recipe = Recipe(hidden=96, steps=1, batch=3, config=config, arguments={"weight_decay": 0})
        options = TrainingArguments(**arguments(rank, recipe))
        module, suffix = ("modeling_pp", "Pipe") if rank.layout.pp > 1 else ("modeling", "")
        built = getattr(importlib.import_module(f"paddlenlp.transformers.{family}.{module}"), name + suffix)
        model = built(model_config(built.config_class, rank, recipe))
        if lora:
            seed_weights(rank, model)  # The adapters are added to a model that the helpers know already.
            model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=6))
        seed_weights(rank, model)
        train_on_text(rank, recipe, Trainer, model=model, args=options)

    return job


@pytest.mark.parametrize("layout", ["pp2", "tp2-pp2"])
def test_a_tied_head_that_is_registered_first_takes_the_embeddings_name(parity, layout):
    names = gradients(
        parity(stock_model("gemma", "GemmaForCausalLM", num_key_value_heads=4, head_dim=12), layout)
    )
    assert "gemma.embed_tokens.weight" in names
    assert "lm_head.weight" not in names


def test_a_mapping_that_takes_only_tensors_and_a_pipeline_without_the_models_prefix(parity):
    sizes = {"ffn_hidden_size": 120, "kv_channels": 12, "multi_query_group_num": 4}
    job = stock_model("chatglm_v2", "ChatGLMv2ForCausalLM", **sizes)
    for layout in ("tp2", "pp2"):
        assert "chatglm_v2.output_layer.weight" in gradients(parity(job, layout, workarounds="B90"))


def test_lora_on_fused_layers_is_cut_as_their_weights_are(parity):
    job = stock_model(
        "llama", "LlamaForCausalLM", lora=True, fuse_attention_qkv=True, fuse_attention_ffn=True
    )
    assert "llama.layers.0.mlp.gate_up_fused_proj.lora_B" in gradients(parity(job, "tp2"))


def test_a_tied_weights_name_does_not_depend_on_the_order_of_registration(launch):
    def job(rank):
        import itertools

        from paddle import nn

        from harness.paddle.model.naming import parameter_names

        def names(layers):
            found = set()
            for order in itertools.permutations(layers):
                model = nn.Layer()
                for name in order:
                    layers[name].weight = layers[order[0]].weight
                    model.add_sublayer(name, layers[name])
                found.add(tuple(parameter_names(model)))
            return found

        def linear():
            return nn.Linear(3, 3, bias_attr=False)

        return [
            names({"head": linear(), "words": nn.Embedding(3, 3), "more": linear()}),
            names({"encoder": linear(), "decoder": linear()}),
            names({"2": linear(), "10": linear()}),
        ]

    assert launch(job, "single") == [[{("words.weight",)}, {("decoder.weight",)}, {("2.weight",)}]]
