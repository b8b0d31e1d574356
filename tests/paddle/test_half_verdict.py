"""The verdict on plain loops in half precision. None of them tells the harness its precision."""

import pytest

from harness import JobError, ParityError

BOTH = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def job(dtype, features):
    def run(rank):
        from .half_loops import train

        train(rank, dtype, features.split(", "))

    return run


@BOTH
@pytest.mark.parametrize(
    ("features", "layout"),
    [("O1", "tp2"), ("O2, clip", "dp2"), ("O2, master gradients", "tp2"), ("O2, no master weights", "tp2")],
)
def test_a_right_job_passes(parity, dtype, features, layout):
    names = {check.name for check in parity(job(dtype, features), layout).verdict.checks}
    assert ("weight head.weight (master)" in names) == (features.startswith("O2") and "no" not in features)
    assert ("loss_scale" in names) == (dtype == "float16")


@pytest.mark.parametrize(("dtype", "master_grad"), [("bfloat16", True), ("float16", False)])
def test_a_right_job_on_a_mesh_passes(parity, dtype, master_grad):
    def run(rank):
        from .half_loops import train_on_mesh

        train_on_mesh(rank, dtype, master_grad)

    parity(run, "dp2-tp2")


@BOTH
@pytest.mark.parametrize(
    ("features", "first"),
    [
        ("O2, clip, wrong head", r"grad head\.weight"),
        ("O1, wrong norm", r"grad norm\.weight"),
        ("O1, wrong shard", r"grad down\.weight (is 1\.0\d+ times the baseline in \[1\d:\d+, :\]|  error)"),
    ],
)
def test_a_gradient_that_is_slightly_wrong_is_named_alone(parity, dtype, features, first):
    with pytest.raises(ParityError, match=f"first: +{first}") as failure:
        parity(job(dtype, features), "tp2")
    assert len({c.name for c in failure.value.verdict.failures if c.name.startswith("grad ")}) == 1


@pytest.mark.parametrize(
    ("dtype", "features", "cause"),
    [
        ("bfloat16", "O2, fast", r"first: +weight embed\.weight \(master\)"),
        ("bfloat16", "O2, stale copy", r"first: +weight head\.weight differs in \d+ of 264 elements"),
        ("bfloat16", "O2, master gradients, 16-bit gradients", "reaches the optimiser as bfloat16"),
        ("bfloat16", "no autocast", "meant to run in bfloat16, but ranks 0 and 1 of tp2 computed in float32"),
        (
            "bfloat16",
            "declared, never cast",
            "meant to run in bfloat16, but the baseline computed in float32",
        ),
        ("float16", "other scale", "first: +loss_scale is 64, and the baseline's is 128"),
        ("float16", "huge scale", "checks nothing: the loss scaler skipped every step"),
    ],
)
def test_a_slip_fails_with_its_cause(parity, dtype, features, cause):
    with pytest.raises(ParityError, match=cause):
        parity(job(dtype, features), "tp2")


def test_ranks_that_disagree_about_an_overflow_are_named(launch):
    with pytest.raises(JobError, match="skipped on rank 1, but not on rank 0: the loss scaler's found_inf"):
        launch(job("float16", "overflow, local scaler"), "tp2")
