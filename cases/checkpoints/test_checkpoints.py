"""Each job loads a pretrained Llama, trains, writes a checkpoint and saves the model, merged under tp."""

import pytest

from harness import known_bug

from ..remote import Jobs
from .settings import AUTO, Finetune

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

SETUPS = {
    "plain": Finetune(),
    "unified": Finetune(unified=True),
    "fused": Finetune(fused=True),
    "fused-unified": Finetune(fused=True, unified=True),
    "lora": Finetune(lora=True),
    "lora-unified": Finetune(lora=True, unified=True),
}


def saved(result):
    return {check.name for check in result.verdict.checks if check.name.startswith("saved ")}


@pytest.mark.parametrize(
    ("setup", "layout"),
    [("plain", "tp2-pp2"), ("unified", "tp2-sharding2"), ("fused", "tp2"), ("lora", "pp2")],
)
def test_load_and_save(parity, setup, layout):
    result = parity(jobs.finetune(SETUPS[setup]), layout)
    assert result.tensor("loaded lm_head.weight").any()
    assert saved(result) == {"saved checkpoint-2", "saved trainer"}


@pytest.mark.parametrize(
    ("setup", "layout", "then"),
    [
        # Without a unified checkpoint, each rank's files fit that rank alone.
        ("plain", "sharding2", "sharding2"),
        ("plain", "sharding2-stage2", "sharding2-stage2"),
        ("plain", "single", "dp2"),
        ("fused", "pp2", "pp2"),
        ("lora", "tp2", "tp2"),
        ("unified", "tp2", "pp2"),
        ("unified", "pp2", "sharding2"),
        ("unified", "dp2", "single"),
        ("fused-unified", "sharding2", "tp2"),
        ("fused-unified", "tp2", "pp2"),
        ("lora-unified", "single", "tp2"),
        ("lora-unified", "tp2", "pp2"),
    ],
)
def test_resume(parity, setup, layout, then):
    result = parity(jobs.finetune(SETUPS[setup]), layout, resume_under=then)
    assert any(check.name.startswith("restored moment2 of ") for check in result.verdict.checks)


@pytest.mark.parametrize(("layout", "then"), [("tp2", "dp2"), ("tp2-pir", "dp2-pir")])
def test_auto_parallel(parity, layout, then):
    job = jobs.auto_parallel(AUTO)
    result = parity(job, layout, resume_under=then, baseline=jobs.plain(AUTO), workarounds="B51, B55")
    assert saved(result) == {"saved checkpoint-2", "saved trainer"}


@known_bug("B51", symptom=r"first: +saved llama.embed_tokens.weight of ranks 0 and 1 is in none of the files")
def test_saving_a_compiled_model(parity):
    parity(jobs.auto_parallel(AUTO), "tp2-pir", baseline=jobs.plain(AUTO))


@known_bug("B53", symptom=r"first: +loaded llama.layers.0.self_attn.qkv_proj.weight ")
def test_fusing_a_model_of_many_small_files(parity):
    job = jobs.finetune(Finetune(fused=True, small_files=True))
    parity(job, "single", baseline=jobs.finetune(SETUPS["fused"]))


@known_bug("B54", symptom=r"Optimizer set error, \S+ should in state dict")
def test_resuming_a_unified_checkpoint_on_one_card(parity):
    parity(jobs.finetune(SETUPS["unified"]), "tp2", resume_under="single")


@known_bug("B55", symptom=r"(?s)should be a paddle.Tensor.*in check_resumable_locally")
def test_resuming_auto_trainer(parity):
    parity(jobs.auto_parallel(AUTO), "tp2", resume_under="tp2", baseline=jobs.plain(AUTO))
