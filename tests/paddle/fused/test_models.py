"""Whole models with fused kernels: what Paddle's passes fuse, and what counts as covered."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from harness import changes


def compiled_mlp(rank, passes, precision):
    import paddle
    import paddle.distributed as dist

    from harness.paddle import init_mesh, seed_weights

    mesh, nn = init_mesh(rank), paddle.nn

    class Linear(nn.Linear):
        def forward(self, x):
            return paddle.matmul(x, self.weight) + self.bias  # The passes look for these two ops.

    model = nn.Sequential(Linear(6, 8), nn.GELU(True), Linear(8, 128), nn.ReLU(), Linear(128, 4))
    dist.shard_layer(model, mesh)
    seed_weights(rank, model)
    before = [weight.numpy() for weight in model.parameters()]
    rows = [(row[:6], row[6:]) for row in np.random.default_rng(0).standard_normal((24, 10), np.float32)]
    loader = dist.shard_dataloader(paddle.io.DataLoader(rows, batch_size=6), mesh, shard_dims="dp")
    strategy = dist.Strategy(
        {
            "gradient_merge": {"enable": True, "k_steps": 2},
            "amp": {
                "enable": precision != "float32",
                "dtype": "bfloat16",
                "level": "O1",
                "custom_white_list": ["elementwise_add"],
            },
        }
    )
    step = dist.to_static(
        model,
        loader,
        lambda out, y: ((out.astype("float32") - y) ** 2).mean(),
        paddle.optimizer.SGD(0.1, model.parameters()),
        strategy,
    )
    step._engine._strategy.fused_passes.fused_passes_list = passes  # The public strategy knows only one.
    step.train()
    for inputs, targets in loader():
        step(inputs, targets)
    after = step.state_dict("param")
    return [
        after[name].numpy() - old for name, old in zip(model.state_dict(), before, strict=True)
    ], changes.noted()


@pytest.mark.parametrize(
    ("fusing", "kernels", "precision", "tolerance"),
    [
        ("fused_linear_param_grad_add_pass", ["fused_linear_param_grad_add"], "float32", 1e-5),
        ("fused_gemm_epilogue_pass", ["fused_gemm_epilogue", "fused_gemm_epilogue_grad"], "bfloat16", 2e-2),
    ],
)
def test_ops_that_a_pass_fuses(launch, fusing, kernels, precision, tolerance):
    expected, _ = launch(lambda rank: compiled_mlp(rank, [], precision), "tp2-pir")[0]
    actual, noted = launch(lambda rank: compiled_mlp(rank, [fusing], precision), "tp2-pir")[0]
    assert {f"stand-in: {kernel}" for kernel in kernels} <= set(noted)
    for update, wanted in zip(actual, expected, strict=True):
        assert np.linalg.norm(update - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("full_graph", [True, False], ids=["rewritten", "traced"])
def test_to_static_with_any_batch_and_length(launch, full_graph):
    def job(rank):
        import fused_ln
        import paddle
        import paddle.nn.functional as F
        from paddle.incubate.nn.functional import fused_rotary_position_embedding

        from .calls import draw

        def attend(x, table, rows):
            q, k, _ = fused_rotary_position_embedding(x, x[:, :, :2], None, table, table)
            v = fused_ln.fused_rms_norm(k, table[0], 0.1)[0]
            return F.flashmask_attention(q, k, v, rows, causal=True) + F.flashmask_attention(
                q, k, v, causal=True
            )

        specs = [([None, None, 4, 8], "float32"), ([None, 8], "float32"), ([None, 1, None, 1], "int32")]
        specs = [paddle.static.InputSpec(*spec) for spec in specs]
        compiled = paddle.jit.to_static(
            attend, specs if full_graph else None, full_graph=full_graph, backend=None
        )
        for batch, length in [(2, 5), (3, 7)]:
            x, table = (
                paddle.to_tensor(draw(shape), "float32") for shape in [(batch, length, 4, 8), (length, 8)]
            )
            inputs = x, table, paddle.full([batch, 1, length, 1], 4, "int32")
            np.testing.assert_allclose(compiled(*inputs), attend(*inputs), atol=1e-5)

    launch(job, "single")


def test_the_branches_around_the_kernels_count_as_covered(pytester):
    pytester.makepyfile(
        f"""
        import sys
        sys.path.append({str(Path(__file__).parents[3])!r})
        from cases.fused.test_fused import HALF, fused, jobs

        def test_eager(launch):
            launch(jobs.train("Llama", fused(HALF), "sparse"), "pp2")

        def test_compiled(launch):
            launch(jobs.auto_parallel("auto_trainer", fused(HALF), {{}}), "tp2-sp-pir")
        """
    )
    llama = Path(find_spec("paddlenlp").origin).with_name("transformers") / "llama"
    pytester.runpytest_subprocess(f"--cov={llama}", "--cov-report=json").assert_outcomes(passed=2)
    files = json.loads((pytester.path / "coverage.json").read_text())["files"]
    ran = {
        Path(file).name: [Path(file).read_text().splitlines()[n - 1].strip() for n in lines["executed_lines"]]
        for file, lines in files.items()
    }
    assert "query_states, key_states, _ = fused_rotary_position_embedding(" in ran["modeling_auto.py"]
    assert "attn_output = F.scaled_dot_product_attention(" in ran["modeling_auto.py"]
    assert "attn_weights = attn_weights + attention_mask" not in ran["modeling_auto.py"]
    assert "query_states, key_states, _ = fused_rotary_position_embedding(" in ran["fusion_ops.py"]
    assert "return fused_ln.fused_rms_norm(x_in, w, eps)[0]" in ran["fusion_ops.py"]
    assert 'if hasattr(F, "flashmask_attention"):' in ran["fusion_ops.py"]
