"""Unmodified training scripts as jobs."""

import shutil
from pathlib import Path

import pytest

from harness import HarnessError, JobError, ParityError, Script

EXAMPLE = Path(__file__).parents[2] / "examples" / "script"
SMALL = (
    "--vocab_size 20 --hidden_size 16 --intermediate_size 24 --num_hidden_layers 1 --num_attention_heads 2"
)
FLAGS = [*SMALL.split(), "--seq_length", "6", "--output_dir", "out", "--per_device_train_batch_size", "2"]


@pytest.fixture
def edited(tmp_path):
    """The example's script, with some lines replaced."""

    def edit(*replacements):
        path = Path(shutil.copy(EXAMPLE / "run_pretrain.py", tmp_path))
        for old, new in replacements:
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))
        return path

    return edit


def test_flags_alone_will_do_and_the_run_is_cut_short(parity, edited):
    result = parity(Script(edited(), *FLAGS, "--max_steps", 9999, steps=3, batch_size=6), "dp2")
    assert {check.step for check in result.verdict.checks} == {0, 1, 2}


def test_a_script_for_auto_trainer_is_compiled_under_pir(parity, edited):
    imports = """\
from paddlenlp.trainer.auto_trainer import AutoTrainer as Trainer
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments as TrainingArguments
from paddlenlp.transformers.llama import modeling_auto as auto
LlamaForCausalLM = auto.LlamaForCausalLM3DAuto
"""
    script = edited(
        ("@dataclass\n", f"{imports}\n@dataclass\n"),
        ("    trainer.save_model()\n", ""),  # It writes no weights (B51).
        ("args=args,", "args=args, criterion=auto.LlamaPretrainingCriterion3DAuto(config),"),
    )
    result = parity(Script(script, *FLAGS, "--enable_auto_parallel", 1), "tp2-sp-pir")
    assert result.tensor("grad lm_head.weight", step=1).shape == (16, 20)


def test_an_edit_to_the_script_is_not_hidden_by_a_shared_baseline(parity, edited):
    before = parity(Script(edited(), *FLAGS), "dp2").baseline_tensor("loss")
    after = parity(Script(edited(("default_rng(0)", "default_rng(1)")), *FLAGS), "dp2").baseline_tensor(
        "loss"
    )
    assert before != after


def test_data_that_depends_on_the_layout_is_named(parity, edited):
    script = edited(("default_rng(0)", "default_rng(paddle.distributed.get_rank())"))
    with pytest.raises(ParityError, match=r"(?s)first: +input samples.*different"):
        parity(Script(script, *FLAGS), "dp2")


@pytest.mark.parametrize(
    ("removed", "layout", "cause"),
    [
        ("trainer.train()\n    trainer.save_model()", "dp2", r"ended without calling train\(\)"),
        ("config.sequence_parallel = args.sequence_parallel", "tp2-sp", "implements sequence_parallel"),
        ("config.tensor_parallel_degree = args.tensor_parallel_degree", "tp2", "the model tensor_parallel"),
        ("trainer.save_model()", "tp2-pir", "needs a script for AutoTrainer"),
        ("trainer.save_model()", "dp4", "make the global batch size a multiple of 4"),
    ],
)
def test_a_script_that_cannot_run_as_the_layout_is_refused(launch, edited, removed, layout, cause):
    with pytest.raises(JobError, match=cause):
        launch(Script(edited((removed, "pass")), *FLAGS), layout)


def test_a_script_that_drops_its_virtual_stages_is_refused(launch, edited):
    script = edited(("use_cache=False)", "use_cache=False); config.virtual_pp_degree = 1"))
    with pytest.raises(JobError, match="does not have 2 virtual stages"):
        launch(Script(script, *FLAGS, "--num_hidden_layers", 4), "pp2-vpp2")


def test_a_script_that_exits_before_it_trains_is_refused(launch, edited):
    with pytest.raises(JobError, match=r"ended without calling train\(\)"):
        launch(Script(edited(("trainer.train()", "sys.exit(0)")), *FLAGS), "single")


def test_a_trainer_with_its_own_loader_log_and_length(parity, edited):
    subclass = """\
class Trainer(Trainer):
    def get_train_dataloader(self):
        return paddle.io.DataLoader(self.train_dataset, batch_sampler=self._get_train_sampler())

    def log(self, logs, **_):
        print(logs)
"""
    script = edited(
        ("@dataclass\n", f"{subclass}\n@dataclass\n"),
        ("trainer.train()", "args.max_steps = 5; trainer.train()"),
    )
    checks = parity(Script(script, *FLAGS), "dp2").verdict.checks
    assert [check.step for check in checks if check.name == "loss"] == [0, 1]


@pytest.mark.parametrize("layout", ["tp2", "tp2-sharding2", "dp2-pp2"])
def test_the_switches_of_a_large_run(parity, edited, layout):
    switches = "--bf16 1 --fp16_opt_level O2 --amp_master_grad 1 --warmup_steps 2000"
    switches += " --sharding_parallel_config split_param"
    switches += " --tensor_parallel_config enable_mp_async_allreduce --num_hidden_layers 2"
    switches += " --pipeline_parallel_config enable_sharding_comm_overlap"
    result = parity(Script(edited(), *FLAGS, *switches.split()), layout)
    first, second = (result.tensor("weight lm_head.weight", step) for step in (0, 1))
    assert abs(second - first).max() > 1e-5


def test_bad_arguments_are_refused_at_once(edited):
    with pytest.raises(HarnessError, match=r"there is no script absent\.py"):
        Script("absent.py")
    with pytest.raises(HarnessError, match="steps is a whole number, 1 or more, not 0"):
        Script(edited(), steps=0)


def test_modules_that_read_the_rank_at_import_see_their_own(launch):
    def job(rank):
        from paddlenlp.data import blendable_dataset, causal_dataset

        return blendable_dataset.local_rank, causal_dataset.local_rank

    assert launch(job, "dp2") == [(0, 0), (1, 1)]


KTO = """\
from paddlenlp.trainer import PdArgumentParser, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from paddlenlp.trl import KTOTrainer
from cases import data
from cases.kto.settings import Kto
from cases.recipe import Recipe

[args] = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses()
config = LlamaConfig(vocab_size=132, hidden_size=16, intermediate_size=24, num_hidden_layers=1)
config.num_attention_heads = config.num_key_value_heads = 2
config.tensor_parallel_degree = args.tensor_parallel_degree
config.tensor_parallel_rank = args.tensor_parallel_rank
policy, reference = LlamaForCausalLM(config), LlamaForCausalLM(config)
reference.lm_head.register_forward_post_hook(lambda layer, inputs, logits: 3 * logits)  # A positive KL.
options = {"kto_config": Kto(), "train_dataset": data.preferences(Recipe(), 0)}
KTOTrainer(policy, data.stack_preferences, reference, args=args, **options).train()
"""


def test_a_kto_script_has_a_baseline_and_its_reference_is_seeded(parity, tmp_path):
    (tmp_path / "run_kto.py").write_text(KTO)
    script = Script(
        tmp_path / "run_kto.py", "--output_dir", "out", "--remove_unused_columns", 0, batch_size=6
    )
    assert parity(script, "tp2").tensor("grad lm_head.weight").any()


def test_one_card_runs_a_script_for_one_survey_the_baseline_and_its_calibration(parity, edited, tmp_path):
    count = f"    print(args.world_size, file=open('{tmp_path}/runs', 'a'), flush=True)\n    trainer = "
    parity(Script(edited(("    trainer = ", count)), *FLAGS, "--bf16", 0), "dp2")
    assert sorted((tmp_path / "runs").read_text().split()) == [*"1111", *"22"]


def test_a_script_that_fails_in_its_survey_is_reported_from_a_run_under_its_own_seed(parity, edited):
    fails = "    raise KeyError(paddle.seed(42).initial_seed())\n    trainer = "
    with pytest.raises(JobError, match=r"(?s)baseline failed: .*KeyError: 42\n.*/baseline-"):
        parity(Script(edited(("    trainer = ", fails)), *FLAGS), "dp2")
