"""The stages around training. Each fault is one that training alone, from seeded weights, would pass."""

import functools
from pathlib import Path

import numpy as np
import pytest

from harness import JobError, ParityError, Script

from . import stage_scripts as lines
from .stage_scripts import DATA, SAVE, TRAIN, before
from .test_script import FLAGS, edited  # noqa: F401

DRAW = "head.set_value(0.02 * paddle.randn(head.shape))"
EVALUATE = (SAVE, "    trainer.evaluate(Corpus(config))\n")


@pytest.fixture
def script(edited):  # noqa: F811
    return lambda *edits, flags="", **options: Script(edited(*edits), *FLAGS, *flags.split(), **options)


def names(result):
    return {check.name for check in result.verdict.checks}


def test_set_weights_are_kept_and_nudged_and_random_ones_are_seeded(parity, script):
    drawn = before(
        lines.BUILD, "model.llama.norm.weight.set_value(1 + np.random.randn(16).astype('float32'))"
    )
    result = parity(script(lines.loading("args.tensor_parallel_rank"), drawn), "tp2")
    whole = np.random.default_rng(7).standard_normal((16, 20), np.float32)
    assert (result.tensor("loaded lm_head.weight") == whole).all()
    assert abs(result.tensor("weight lm_head.weight") - whole).max() < 1e-3
    seeded = result.baseline_trace.facts["seeded_weights"]
    assert {"llama.embed_tokens.weight", "llama.norm.weight"} <= set(seeded)
    assert not [name for name in seeded if "layernorm" in name or "lm_head" in name]
    assert result.verdict.tolerances == "measured"


@pytest.mark.parametrize(
    ("edits", "layout", "failure"),
    [
        ([lines.loading(0)], "tp2", r"loaded lm_head.weight .*\n  loading: .*\n  slices are repeated"),
        (
            [lines.initialising(f"paddle.seed(1); {DRAW}")],
            "tp2",
            r"initialised lm_head.weight has identical shards on ranks 0 and 1.*\n  initialising: ",
        ),
        (
            [lines.initialising("head.set_value(head * max(args.tensor_parallel_degree, 1) ** 1.5)")],
            "tp2",
            r"initialised lm_head.weight has a spread of 0.0[56]\d* on rank 0, and one card's is 0.0[12]",
        ),
        (
            [lines.initialising(f"head.no_sync = True; paddle.seed(args.dataset_rank); {DRAW}")],
            "dp2",
            r"initialised lm_head.weight has copies that disagree on ranks 0 and 1",
        ),
        ([lines.sampling(rank=0)], "dp2", r"input sampler gives the same rows to ranks 0 and 1.*\n  data: "),
        (
            [lines.sampling("self.args.world_size", "self.args.process_index")],
            "tp2",
            "input sampler gives different rows to ranks 0 and 1, which hold one model",
        ),
        (
            [lines.sampling(rows="1000 // self.args.dataset_world_size")],
            "dp2",
            "input sampler gives no rank 500 of the 1000 rows",
        ),
        (
            [lines.sampling(rows="1000 - 4 * self.args.dataset_rank")],
            "dp2",
            "input sampler gives the ranks different numbers of batches",
        ),
        (lines.streaming("range(12 + 4 * rank)"), "dp2", "input sampler .* rank 0 has 6, rank 1 has 8"),
        (
            [lines.dropping("with tracker().rng_state('local_seed'): return drop(x)")],
            "tp2",
            r"dropout in llama.norm.drop draws different masks on ranks 0 and 1.*\n  dropout: ",
        ),
        (
            [lines.dropping("return recompute(drop, x, preserve_rng_state=False)")],
            "single",
            "dropout in llama.norm.drop draws another mask on rank 0 when it is recomputed",
        ),
        (
            [lines.dropping("return drop(x) if args.world_size == 1 else x")],
            "dp2",
            r"dropout in the model drops at the rates \[0\], and the baseline at \[0.3\]",
        ),
        (
            [EVALUATE, before(TRAIN, "trainer.compute_metrics = lambda seen: {'rows': len(seen.label_ids)}")],
            "tp2",
            r"evaluated eval_rows .*\(8 against 4\).*\n  evaluation: ",
        ),
        (
            [before(SAVE, "args.should_save or setattr(trainer, '_save', lambda **_: None)")],
            "tp2",
            r"saved llama.embed_tokens.weight of rank 1 is in none of the files \(trainer\)\n  saving: ",
        ),
        (
            [
                before(
                    SAVE,
                    "trainer._save_ckpt_func = lambda s, f: paddle.save({k: s[k].flip(0) for k in s}, f)",
                )
            ],
            "single",
            r"saved \S+ of rank 0 is not what model_state.pdparams holds: .* another order",
        ),
    ],
)
def test_a_fault_is_named_with_its_stage(parity, script, edits, layout, failure):
    with pytest.raises(ParityError, match=f"first: +{failure}"):
        parity(script(*edits), layout)


@pytest.mark.parametrize(
    "forward",
    [
        "return recompute(drop, x)",
        "return recompute(drop, x, use_reentrant=False)",
        "return paddle.nn.functional.dropout(x, 0.3, axis=2)",
        "return paddle.distributed.fleet.layers.mpu.random.dropout(x, 0.3, rng_name='global_seed')",
    ],
)
def test_right_dropout_passes_and_is_not_applied(parity, script, forward):
    without = parity(script(), "single").tensor("loss")
    result = parity(script(lines.dropping(forward)), "tp2")
    assert "dropout in the model" in names(result)
    assert result.baseline_tensor("loss") == without


def test_a_script_evaluates_and_saves_and_writes_only_to_its_scratch_folder(
    parity, script, tmp_path, monkeypatch
):
    writes = """\
trainer.save_model("final", merge_tensor_parallel=True)
model.save_pretrained("kept", safe_serialization=True, merge_tensor_parallel=True)
Path("kept/notes.txt").write_text("theirs"), Path("results.txt").write_text("done")
assert Path("results.txt").exists() and Path("kept/notes.txt").is_file()
import shutil; shutil.rmtree("old", ignore_errors=True)"""
    flags = "--evaluation_strategy steps --eval_steps 500 --max_steps 1000"
    job = script(before(SAVE, writes), (DATA, f"{DATA}, eval_dataset=Corpus(config)"), flags=flags)
    monkeypatch.chdir(tmp_path)
    for folder in ("kept", "old"):
        Path(folder).mkdir()
        Path(folder, "notes.txt").write_text("mine")
    listed = set(tmp_path.rglob("*"))
    assert {"evaluated eval_loss", "saved checkpoint-2", "saved final", "saved kept"} <= names(
        parity(job, "tp2")
    )
    assert set(tmp_path.rglob("*")) == listed
    assert Path("kept/notes.txt").read_text() == "mine"


def test_a_save_on_one_rank_alone_does_not_wait_for_the_others(parity, script):
    result = parity(script((SAVE, "    args.should_save and trainer.save_model()\n")), "dp2")
    assert "saved trainer" in names(result)


@pytest.mark.parametrize("precision", ["", "--fp16 1 --fp16_opt_level O2 --scale_loss 128"])
def test_a_script_resumes_under_another_layout(parity, script, precision):
    flags = f"--unified_checkpoint 1 --num_hidden_layers 2 --gradient_accumulation_steps 2 {precision}"
    result = parity(script(flags=f"{flags} --learning_rate 0.01", steps=4), "tp2", resume_under="pp2")
    assert result.verdict.layout == "tp2 resumed under pp2"
    assert {check.step for check in result.verdict.checks if check.name == "loss"} == {2, 3}
    assert {"restored learning rate", "restored moment1 of lm_head.weight"} <= names(result)
    assert ("restored loss scaler's scale" in names(result)) == bool(precision)


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("trainer._load_from_checkpoint = lambda _: None", "restored llama.embed_tokens.weight "),
        ("paddle.optimizer.lr.LRScheduler.set_state_dict = lambda *_: None", "restored learning rate "),
        ("paddle.optimizer.AdamW.set_state_dict = lambda *_: None", r"restored moment1 of \S+ is missing"),
        ("args.ignore_data_skip = True", "input samples .*\n.*lost its place in the data"),
        ("args.ignore_load_lr_and_optim = True", "restored step count is wrong"),
    ],
)
def test_what_a_resumed_run_lost_is_named(parity, script, fault, failure):
    with pytest.raises(ParityError, match=f"first: +{failure}") as error:
        parity(script(before(TRAIN, fault)), "dp2", resume_under="dp2")
    assert "\n  resuming: " in str(error.value)


def test_a_job_that_cannot_stop_midway_is_refused(parity, script):
    with pytest.raises(JobError, match="two steps or more"):
        parity(script(steps=1), "dp2", resume_under="single")
    with pytest.raises(ParityError, match="did not stop midway"):
        parity(lambda rank: rank.record("x", 1), "dp2", resume_under="single")


def test_a_checkpoint_that_the_user_gives_is_resumed(launch, parity, script, tmp_path):
    job = script((TRAIN, "    trainer.train(args.resume_from_checkpoint)\n"), flags="--unified_checkpoint 1")

    def keep_checkpoint(rank):
        import shutil

        job(rank)
        shutil.copytree(rank.scratch / "trainer" / "checkpoint-2", tmp_path / "checkpoint-2")

    launch(keep_checkpoint, "single")
    resumed = Script(job.path, *job.arguments, "--resume_from_checkpoint", tmp_path / "checkpoint-2")
    result = parity(resumed, "tp2")
    assert {check.step for check in result.verdict.checks if check.name == "loss"} == {2, 3}
    assert result.baseline_trace.facts["seeded_weights"] == []


def loop(rank, fault=None):
    from .whole_loop import train

    train(rank, fault)


def test_a_plain_loop_reaches_every_stage(parity):
    assert {"loaded 2.weight", "initialised weights", "input sampler", "saved weights"} <= names(
        parity(loop, "dp2-tp2")
    )
    assert (
        min(
            check.step
            for check in parity(loop, "tp2", resume_under="tp2").verdict.checks
            if check.name == "loss"
        )
        == 1
    )


@pytest.mark.parametrize(("fault", "stage"), [("slice", "loading"), ("rows", "data"), ("stale", "saving")])
def test_a_plain_loop_fails_with_the_stage(parity, fault, stage):
    with pytest.raises(ParityError, match=f"\n  {stage}: "):
        parity(functools.partial(loop, fault=fault), "tp2")
