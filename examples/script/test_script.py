from pathlib import Path

import pytest

from harness import Script

HERE = Path(__file__).parent
SMALL = (
    "--vocab_size 100 --hidden_size 48 --intermediate_size 72 --num_hidden_layers 2 --num_attention_heads 4"
)
PRETRAIN = Script(HERE / "run_pretrain.py", HERE / "pretrain.json", *SMALL.split(), "--seq_length", 14)


@pytest.mark.multigpu
@pytest.mark.parametrize("layout", ["tp2-sp", "tp2-pp2", "dp2", "sharding2-stage2"])
def test_pretrain(parity, layout):
    result = parity(PRETRAIN, layout)
    for fused in ("self_attn.qkv_proj", "mlp.gate_up_fused_proj"):
        assert result.tensor(f"grad llama.layers.0.{fused}.weight").any()
