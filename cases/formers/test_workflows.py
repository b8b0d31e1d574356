"""The workflows of ``paddleformers-cli train``, from the installed package, in their default precision."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import Script, known_bug

from .assets import LENGTH, write_assets

pytestmark = pytest.mark.multigpu

#: What the command starts on each card.
LAUNCHER = Path(find_spec("paddleformers").origin).parent / "cli" / "launcher.py"
SAVES_ALONE = r"(?s)different order.*all_gather\S+ on ranks \[0, 1, 2, 3\] at \S*flex_checkpoint"
NO_EVALUATION = {"do_eval": False, "evaluation_strategy": "no"}
COMMON = {
    "output_dir": "checkpoints",
    "do_train": True,
    "do_eval": True,
    "evaluation_strategy": "steps",
    "eval_steps": 100,
    "fine_tuning": "full",
    "max_seq_len": LENGTH,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "fp16_opt_level": "O2",
    "template": "empty",
    # A pipeline's rows must be of one length.
    "packing": True,
    "truncate_packing": False,
}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    write_assets(folder)
    return folder


@pytest.fixture
def workflow(assets, tmp_path):
    before = set(assets.rglob("*"))

    def script(stage, **settings):
        config = COMMON | {"stage": stage, "model_name_or_path": str(assets / "model")}
        for split in ("train", "eval"):
            config[f"{split}_dataset_path"] = str(assets / f"{stage.lower()}-{split}.jsonl")
            config |= {f"{split}_dataset_type": "erniekit", f"{split}_dataset_prob": "1.0"}
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config | settings))
        return Script(LAUNCHER, "train", path, batch_size=2)

    yield script
    assert set(assets.rglob("*")) == before


@pytest.mark.parametrize(
    ("stage", "layout", "workarounds"),
    [
        ("SFT", "tp2-sp", ""),
        ("SFT", "sharding2", "B23,B106"),
        ("SFT", "pp2", ""),
        ("PT", "tp2", ""),
        ("PT", "sharding2-stage2", "B23,B106"),
        ("DPO", "tp2", ""),
        ("DPO", "pp2", ""),
        ("DPO", "sharding2", "B106"),
        pytest.param("PT", "sharding2", "B23", marks=known_bug("B106", symptom=r"first: +evaluated eval_")),
        pytest.param("PT", "dp2-tp2", "", marks=known_bug("B37", symptom=SAVES_ALONE)),
    ],
)
def test_workflow(parity, workflow, stage, layout, workarounds):
    result = parity(workflow(stage), layout, workarounds=workarounds)
    check_whole_run(result)


def test_lora(parity, workflow):
    result = parity(workflow("SFT", fine_tuning="LoRA", **NO_EVALUATION), "tp2")
    trained = [check.name for check in result.verdict.checks if check.name.startswith("grad ")]
    assert trained
    assert all("lora_" in name for name in trained)


@known_bug("B38", symptom="name 'GPTModel' is not defined")
def test_lora_evaluates(launch, workflow):
    launch(workflow("SFT", fine_tuning="LoRA"), "single")


@known_bug("B66", symptom="'ModelArguments' object has no attribute 'num_hidden_layers'")
def test_auto_parallel(launch, workflow):
    settings = {"dataset_type": "pretrain", "enable_auto_parallel": True, "use_intermediate_api": True}
    launch(workflow("auto-parallel", **settings), "dp2")


def check_whole_run(result):
    """The checkpoint was loaded, trained in half precision, evaluated and saved."""
    kinds = {check.name.split()[0] for check in result.verdict.checks}
    assert kinds >= {"loaded", "grad", "evaluated", "saved"}
    assert any(check.name.endswith("(master)") for check in result.verdict.checks)
