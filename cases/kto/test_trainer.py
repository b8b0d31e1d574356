"""``KTOTrainer`` and ``DPOTrainer`` give one card's loss, metrics, gradients and weights."""

from dataclasses import replace

import pytest

from ..half.checks import assert_master_weights
from ..recipe import O2, Recipe
from ..remote import Jobs
from .checks import check_trainer
from .settings import Dpo, Kto

pytestmark = pytest.mark.multigpu

COUNTS = ("count/chosen", "count/rejected")
MEANS = ("logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected")
#: These three accumulate, clip and evaluate. A pipeline's counts meet B8.
STAGED = Kto(
    Recipe(accumulation=2, clip=1.0),
    # Fleet's clipping adds 1e-6 to the norm, and one card's does not. On a large norm that is only rounding.
    desirable_weight=80,
    undesirable_weight=130,
    evaluate=True,
    metrics=("kl", *MEANS, "rewards/margins"),
)
FULL = replace(STAGED, metrics=(*STAGED.metrics, *COUNTS))
LORA = replace(STAGED, lora=True)
#: On a pipeline, clipping a tied weight meets B26, and evaluating a sparse head's second micro-batch B13.
TIED = Kto(Recipe(batch=5), evaluate=True, metrics=("kl",))
#: Micro-batches that are all desirable, all undesirable, and one of each in the last step.
ONE_CLASS = Kto(Recipe(accumulation=2, steps=3), desirable="".join(c * 6 for c in "110010"), metrics=("kl",))


@pytest.mark.parametrize(
    ("layout", "head"),
    [
        ("single", "dense"),
        ("dp2", "dense"),
        ("tp2", "dense-gathered"),
        ("tp2-sp", "dense"),
        ("tp2-sp", "fused"),
        ("dp2-tp2", "dense"),
        ("sharding2-stage1", "dense"),
        ("sharding2-stage2", "dense"),
    ],
)
def test_kto(parity, layout, head):
    result = check_trainer(parity, FULL.with_head(head), layout)
    assert result.tensor("kl") > 0, "a KL that is clamped to 0 hides how it was gathered"


@pytest.mark.parametrize(
    ("layout", "head"), [("pp2", "dense"), ("dp2-pp2", "dense"), ("tp2-pp2-sp", "fused")]
)
def test_kto_pipeline(parity, layout, head):
    result = check_trainer(parity, STAGED.with_head(head), layout)
    assert result.tensor("kl") > 0, "a KL that is clamped to 0 hides how it was gathered"


@pytest.mark.parametrize(("layout", "head"), [("tp2-sp", "sparse-tied"), ("pp2", "sparse-fused-tied")])
def test_kto_tied(parity, layout, head):
    check_trainer(parity, TIED.with_head(head), layout)


@pytest.mark.parametrize("layout", ["tp2-sp", "pp2"])
def test_kto_lora(parity, layout):
    result = check_trainer(parity, LORA, layout)
    trained = [check.name for check in result.verdict.checks if check.name.startswith("grad ")]
    assert {name.rpartition(".")[2] for name in trained} == {"lora_A", "lora_B"}


@pytest.mark.parametrize("layout", ["dp2", "pp2"])
def test_kto_batches_of_one_class(parity, layout):
    check_trainer(parity, ONE_CLASS, layout)


@pytest.mark.parametrize(("layout", "head"), [("tp2-sp", "sparse-tied"), ("pp2", "fused-tied")])
def test_dpo(parity, layout, head):
    check_trainer(parity, Dpo(Recipe(accumulation=2), evaluate=True, metrics=MEANS).with_head(head), layout)


def test_dpo_lora(parity):
    """The reference is the policy with its adapters turned off."""
    check_trainer(parity, Dpo(Recipe(accumulation=2), lora=True, evaluate=True, metrics=MEANS), "pp2")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ["tp2-sp"])
def test_half_precision(parity, layout, precision):
    """The baseline is the same Trainer, since the formula would not round as it does."""
    # Flash attention needs heads whose size is a multiple of 8.
    flash = {"hidden": 96, "heads": 4, "config": {"use_flash_attention": True}}
    kto = Kto(Recipe(precision=precision, arguments=O2, **flash), metrics=("kl",))
    result = parity(Jobs(__package__, "jobs").train(kto), layout)
    assert all(ran["split weights"] for ran in result.results)
    assert_master_weights(result)
