"""A tiny Llama checkpoint, its tokenizer and made-up data, in the formats that PaddleFormers reads."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS, HEADS, KEY_HEADS = 128, 32, 48, 2, 4, 2
LENGTH = 24
ROWS = {"train": 48, "eval": 8}

_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_WORDS = [f"w{number}" for number in range(VOCABULARY - len(_SPECIAL))]


def write_assets(folder: Path) -> None:
    """``model/``, and ``sft``, ``pt`` and ``dpo`` data as in ``sft-train.jsonl``."""
    model = folder / "model"
    model.mkdir()
    _write_model(model)
    _write_tokenizer(model)
    _write_data(folder)


def _write_model(folder: Path) -> None:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "max_position_embeddings": 64,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    keys = HIDDEN // HEADS * KEY_HEADS
    layer = {
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (keys, HIDDEN),
        "self_attn.v_proj": (keys, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    shapes = {
        "model.embed_tokens": (VOCABULARY, HIDDEN),
        "model.norm": (HIDDEN,),
        "lm_head": (VOCABULARY, HIDDEN),
    }
    shapes |= {f"model.layers.{at}.{name}": shape for at in range(LAYERS) for name, shape in layer.items()}
    generator = np.random.default_rng(0)
    weights = {
        f"{name}.weight": generator.normal(1 if "norm" in name else 0, 0.1, shape).astype("float32")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _write_tokenizer(folder: Path) -> None:
    ids = {token: number for number, token in enumerate([*_SPECIAL.values(), *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(ids, _SPECIAL["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write_data(folder: Path) -> None:
    generator = np.random.default_rng(0)

    def text(parts: int) -> str:
        """Two rows never fit in one sequence, so packing leaves the sets in whole global batches."""
        words = generator.integers(LENGTH // 2 + 2, LENGTH - 4)
        return " ".join(generator.choice(_WORDS, words // parts))

    rows = {
        "sft": lambda: {"src": text(2), "tgt": text(2)},
        "pt": lambda: {"text": text(1)},
        "dpo": lambda: {"src": [text(3)], "tgt": [], "response": [text(3), text(3)], "sort": [1, 0]},
    }
    for kind, row in rows.items():
        for split, count in ROWS.items():
            lines = (json.dumps(row()) for _ in range(count))
            (folder / f"{kind}-{split}.jsonl").write_text("\n".join(lines))
