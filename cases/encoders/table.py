"""The stacks of layers that call fleet's ``recompute`` in models without tensor or pipeline parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

HIDDEN, TOKENS, HEADS, INNER = 24, 10, 4, 40
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
}
#: The inputs that are tensors: a second sequence to attend to, and a mask that hides no token.
MEMORY, MASK = "memory", "mask"


@dataclass(frozen=True)
class Stack:
    #: Under ``paddlenlp.transformers``.
    module: str
    name: str
    config: str
    fields: Mapping[str, Any] = field(default_factory=lambda: SIZES)
    keywords: Mapping[str, Any] = field(default_factory=dict)
    #: Of one sample.
    shape: tuple[int, ...] = (TOKENS, HIDDEN)
    first_argument: str | None = None
    #: A layer that this input goes past.
    unused: str | None = None
    #: False where its layers return a nested tuple, which crashes the backward pass (B127).
    recomputes: bool = True


CROSS = {"encoder_hidden_states": MEMORY}
QUERIES = (
    SIZES | {"encoder_hidden_size": HIDDEN, "cross_attention_frequency": 1},
    CROSS | {"query_length": TOKENS},
)
SPEECH = {
    **{"hidden_size": HIDDEN, "encoder_layers": 2, "decoder_layers": 2},
    **{"encoder_attention_heads": HEADS, "decoder_attention_heads": HEADS},
    **{"encoder_ffn_dim": INNER, "decoder_ffn_dim": INNER, "encoder_layerdrop": 0, "decoder_layerdrop": 0},
    **{"conv_dim": (6, 14), "conv_stride": (3, 2), "conv_kernel": (5, 3)},
}
STACKS = [
    # These two stand for the many models on Paddle's Transformer layers, whose `forward` PaddleNLP replaces.
    Stack(
        "ernie.modeling",
        "ErnieModel",
        "ErnieConfig",
        SIZES | {"vocab_size": 7, "max_position_embeddings": TOKENS},
        {"attention_mask": MASK},
        first_argument="inputs_embeds",
        unused="embeddings.word_embeddings",
    ),
    Stack(
        "bart.modeling",
        "BartDecoder",
        "BartConfig",
        {
            "d_model": HIDDEN,
            "decoder_layers": 2,
            "decoder_attention_heads": HEADS,
            "decoder_ffn_dim": INNER,
            "vocab_size": 7,
            "max_position_embeddings": TOKENS,
        },
        {"encoder_output": MEMORY},
        first_argument="decoder_inputs_embeds",
        unused="embed_tokens",
    ),
    Stack("blip.modeling", "BlipEncoder", "BlipVisionConfig"),
    Stack("blip.modeling_text", "BlipTextEncoder", "BlipTextConfig", QUERIES[0], CROSS, recomputes=False),
    Stack("blip_2.modeling", "Blip2Encoder", "Blip2VisionConfig"),
    Stack("blip_2.modeling", "Blip2QFormerEncoder", "Blip2QFormerConfig", *QUERIES, recomputes=False),
    Stack("clap.modeling", "ClapTextEncoder", "ClapTextConfig"),
    Stack("clipseg.modeling", "CLIPSegEncoder", "CLIPSegVisionConfig"),
    Stack("dpt.modeling", "DPTViTEncoder", "DPTConfig"),
    Stack(
        "ernie_layout.modeling",
        "ErnieLayoutEncoder",
        "ErnieLayoutConfig",
        SIZES | {"has_relative_attention_bias": False, "has_spatial_attention_bias": False},
        {"attention_mask": MASK},
    ),
    Stack(
        "mamba.modeling",
        "MambaModel",
        "MambaConfig",
        {"hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": 7, "use_cache": False},
        first_argument="inputs_embeds",
        unused="embeddings",
    ),
    Stack("minigpt4.modeling", "MiniGPT4Encoder", "MiniGPT4VisionConfig"),
    Stack("minigpt4.modeling", "MiniGPT4QFormerEncoder", "MiniGPT4QFormerConfig", *QUERIES, recomputes=False),
    Stack(
        "nystromformer.modeling",
        "NystromformerEncoder",
        "NystromformerConfig",
        SIZES | {"conv_kernel_size": 3},
    ),
    Stack("speecht5.modeling", "SpeechT5Encoder", "SpeechT5Config", SPEECH),
    Stack("speecht5.modeling", "SpeechT5Decoder", "SpeechT5Config", SPEECH, CROSS),
    Stack("speecht5.modeling", "SpeechT5FeatureEncoder", "SpeechT5Config", SPEECH, shape=(50,)),
    Stack("visualglm.modeling", "VisualGLMEncoder", "VisualGLMVisionConfig"),
    Stack(
        "visualglm.modeling", "VisualGLMQFormerEncoder", "VisualGLMQFormerConfig", *QUERIES, recomputes=False
    ),
    Stack(
        "clap.modeling",
        "ClapAudioEncoder",
        "ClapAudioConfig",
        {
            **{"spec_size": 32, "num_mel_bins": 8, "window_size": 4, "patch_embeds_hidden_size": 12},
            **{"depths": [1, 1], "num_attention_heads": [2, HEADS], "num_hidden_layers": 2},
        },
        shape=(1, 128, 8),
        recomputes=False,
    ),
]
