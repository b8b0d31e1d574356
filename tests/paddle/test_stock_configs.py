"""What upstream's own configs ask of a script: half precision, low rates, plans and a distributed loader."""

import pytest

from harness import ParityError, Script
from harness.cli import main
from harness.plugin.outcomes import CASE
from harness.results import changes_of

from .test_script import FLAGS, edited  # noqa: F401 - a fixture

HALF = ["--bf16", 1, "--fp16_opt_level", "O2"]
EVALUATING = ("train_dataset=Corpus(config))", "train_dataset=Corpus(config), eval_dataset=Corpus(config))")
#: Every second row has fewer labels.
UNEVEN = ("self.rows[index, 1:]}", "np.where(np.arange(6) >= index % 2 * 4, self.rows[index, 1:], -100)}")
AUTO_IMPORTS = """\
from paddlenlp.trainer import AutoTrainingArguments as TrainingArguments
from paddlenlp.trainer.auto_trainer import AutoTrainer as Trainer
from paddlenlp.transformers import LlamaForCausalLMNet as LlamaForCausalLM, LlamaPretrainingCriterionNet
"""
PLANNED = [
    ("@dataclass\n", f"{AUTO_IMPORTS}\n@dataclass\n"),
    ("args=args,", "args=args, criterion=LlamaPretrainingCriterionNet(config),"),
]
WITH_A_PLAN = ("--enable_auto_parallel", 1, "--use_intermediate_api", 1)


@pytest.fixture
def script(edited):  # noqa: F811
    return lambda *flags, edits=(): Script(edited(*edits), *FLAGS, *flags)


def test_a_script_keeps_its_precision_and_a_low_rate_is_raised(parity, script, request):
    parity(script(*HALF, "--learning_rate", 1e-6), "tp2")
    changes = changes_of(request.node.stash[CASE].jobs)
    assert any(change.startswith("stand-in: 16-bit kernels") for change in changes)
    assert "override: learning_rate=3e-05 (was 1e-06)" in changes


@pytest.mark.parametrize(
    ("flags", "expected"),
    [((), "enable_clear_every_step_cache"), (("--pipeline_parallel_degree", 4), "")],
    ids=["added", "own"],
)
def test_only_a_pipeline_that_the_layout_adds_gets_flags(launch, script, flags, expected):
    demand = ("    config = ", f"    assert args.pipeline_parallel_config == {expected!r}\n    config = ")
    launch(script("--num_hidden_layers", 2, *flags, edits=[demand]), "pp2")


def test_a_model_with_a_plan_has_a_baseline(parity, script):
    result = parity(script(*WITH_A_PLAN, edits=PLANNED), "tp2")
    assert result.tensor("grad lm_head.weight").any()


def test_ranks_that_are_sent_their_batches_are_compared(parity, script):
    data = "Corpus(config) if args.should_load_dataset else None"
    edits = [("train_dataset=Corpus(config))", f"train_dataset={data}, eval_dataset={data})")]
    flags = ("--distributed_dataloader", 1, "--evaluation_strategy", "steps", "--eval_steps", 2)
    result = parity(script(*flags, edits=edits), "dp2-tp2", workarounds="B36")
    assert {"input samples", "evaluated eval_loss"} <= {check.name for check in result.verdict.checks}


def test_a_metric_that_is_all_rounding_is_left_out_with_a_notice(parity, script, request):
    metrics = "compute_metrics=lambda seen: {'bits': float(seen.predictions.view('uint32').sum() % 997)},"
    edits = [EVALUATING, ("args=args,", f"args=args, {metrics}")]
    result = parity(script("--evaluation_strategy", "steps", "--eval_steps", 2, edits=edits), "dp2")
    assert request.node.stash[CASE].notices == ["too noisy to judge, and left out: eval_bits"]
    assert "evaluated eval_loss" in {check.name for check in result.verdict.checks}


def test_two_silent_bugs_at_once_are_both_named(parity, script):
    """Rows of different lengths meet B23, and a tied weight under clipping B26."""
    edits = [
        UNEVEN,
        ("use_cache=False", "use_cache=False, tie_word_embeddings=True"),
    ]
    tied = script("--num_hidden_layers", 2, "--max_grad_norm", 0.01, edits=edits)
    with pytest.raises(ParityError, match=r'bug B23: .*\n.*bug B26: .*\n.*workarounds="B23, B26"'):
        parity(tied, "dp2-pp2")


def test_record_names_a_crash_and_applies_workarounds(script, tmp_path, capsys):
    data = "train_dataset=Corpus(config) if args.should_load_dataset else None"
    edits = [("train_dataset=Corpus(config)", data), UNEVEN]
    job = script("--distributed_dataloader", 1, edits=edits)

    def record(name, *options):
        return main(["record", "-o", str(tmp_path / name), *options, str(job.path), *job.arguments])

    assert record("crash", "--layout", "tp2") != 0
    assert 'to get past it, pass --workarounds "B36"' in capsys.readouterr().err
    assert record("one", "--workarounds", "B23") == 2
    assert "name it with --baseline-for" in capsys.readouterr().err
    assert record("one", "--workarounds", "B23,B36", "--baseline-for", "dp2-tp2") == 0
    assert record("four", "--workarounds", "B23,B36", "--layout", "dp2-tp2") == 0
    assert main(["compare", str(tmp_path / "one"), str(tmp_path / "four")]) == 0


def test_weights_may_be_gathered_during_the_next_step(parity, script):
    flags = ("--sharding_parallel_config", "enable_stage2_overlap", "--logging_steps", 10)
    parity(script(*flags), "sharding2-stage2")


def test_the_cache_of_a_json_data_set_ends_with_the_job(launch, script, tmp_path):
    (tmp_path / "rows.json").write_text('{"text": "a"}')
    load = f"""\
    from paddlenlp.datasets import load_dataset
    [rows] = load_dataset("json", data_files={str(tmp_path / "rows.json")!r})
    assert Path(rows.data.cache_files[0]["filename"]).is_relative_to(Path(args.output_dir).parent)
"""
    launch(script(edits=[("    config = ", f"{load}    config = ")]), "dp2")


def test_a_compiled_program_runs_without_tensor_fusion(launch, script, request):
    edits = [*PLANNED, ("trainer.save_model()", "pass")]
    flags = (*WITH_A_PLAN, "--sharding_parallel_config", "enable_tensor_fusion")
    launch(script(*flags, edits=edits), "sharding2-pir")
    override = "override: sharding_parallel_config='' (was 'enable_tensor_fusion')"
    assert override in changes_of(request.node.stash[CASE].jobs)
