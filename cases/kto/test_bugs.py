"""Upstream's bugs, as docs/upstream-bugs.md lists them. Each test passes once its bug is fixed."""

import pytest

from harness import known_bug

from ..recipe import Recipe
from .checks import check_head, check_trainer
from .settings import Dpo, Kto

pytestmark = pytest.mark.multigpu


def bug(name, what, layout, head, setup, symptom):
    marks = known_bug(name, symptom=f"(?s){symptom}")
    return pytest.param(layout, setup.with_head(head), marks=marks, id=f"{name}-{what}")


#: The first half of the row holds no label, and the response is one token.
LONG_PROMPT = {"recipe": Recipe(batch=1), "lengths": (17, 1, 3)}
RESPONSE_LOST = r"first: +logps/chosen .*?\(-?0 against -\d"
MISMATCH = r"In operator matmul, the \[1\] dimension of Input\(X\) must be equal"
WANTS_NONE = "FusedHeadAndCrossEntropy's backward function should return None at {} position"

# fmt: off
HEADS = [
    bug("B1", "negative_kl", "single", "dense-tied", Kto(negative_kl=True),
        r"first: +kl .*?\(-[\d.]+ against 0\)"),
    bug("B4", "long_prompt", "tp2-sp", "sparse-fused-bias", Kto(**LONG_PROMPT), RESPONSE_LOST),
    bug("B4", "long_prompt_dpo", "tp2-sp", "sparse-fused-bias", Dpo(**LONG_PROMPT), RESPONSE_LOST),
    bug("B5", "untied", "single", "sparse", Kto(), rf"{MISMATCH}.*llama/modeling.py"),
    bug("B5", "gathered", "tp2", "sparse-tied-gathered", Kto(), rf"{MISMATCH}.*llama/modeling.py"),
    bug("B5", "tied_bias", "single", "sparse-bias-tied", Kto(), rf"{MISMATCH}.*in parallel_linear"),
    bug("B6", "split_bias", "tp2", "sparse-bias", Kto(), r": 1 of \d+ tensors\s+first: +grad bias +error"),
    bug("B6", "no_bias", "single", "fused", Kto(expose="B6"), r"FusedHeadAndCrossEntropy.*zeros_like"),
    bug("B7", "fused_sp", "tp2-sp", "fused-bias", Kto(expose="B7"),
        r"Too many indices \(1\) for tensor of dimension 0.*in kto_logps"),
    bug("B12", "stock_config", "single", "fused-bias", Kto(expose="B12"),
        "'LlamaConfig' object has no attribute 'fused_linear'"),
    bug("B14", "frozen_weight", "single", "fused-bias", Kto(frozen=("weight",)),
        r": 1 of \d+ tensors\s+first: +grad bias was recorded by the baseline only"),
    bug("B14", "frozen_bias", "single", "fused-bias", Kto(frozen=("bias",)), WANTS_NONE.format(2)),
    bug("B14", "frozen_hidden", "single", "fused-bias", Kto(frozen=("hidden",)), WANTS_NONE.format(0)),
]

NO_FLEET = "no attribute '_user_defined_strategy'.*in _wrap_ref_model"
TRAINERS = [
    bug("B2", "one_card", "single", "dense", Kto(expose="B2"), NO_FLEET),
    bug("B2", "dp", "dp2", "dense", Kto(expose="B2"), NO_FLEET),
    bug("B3", "pure_pipeline", "pp2", "dense", Kto(expose="B3"),
        "The group should not be None.*kto_criterion.py[^\n]* in _nested_gather"),
    bug("B8", "counts", "pp2", "dense", Kto(metrics=("count/chosen",)),
        r": 2 of \d+ tensors\s+first: +count/chosen .*?\(8 against 4\)"),
    bug("B8", "rewards", "dp2", "dense", Kto(desirable="111100", metrics=("rewards/rejected",)),
        r": 2 of \d+ tensors\s+first: +rewards/rejected .*it is 1/2 of the baseline"),
    bug("B13", "sparse_evaluation", "pp2", "sparse-fused", Kto(Recipe(accumulation=2), evaluate=True),
        r": 2 of \d+ tensors\s+first: +eval_loss holds NaN"),
    bug("B14", "dpo_reference", "single", "fused", Dpo(), WANTS_NONE.format(0)),
    bug("B15", "dropout", "tp2", "dense", Kto(lora=True, lora_dropout=0.1), "dropout is still on"),
]
# fmt: on


@pytest.mark.parametrize(("layout", "setup"), HEADS)
def test_head(parity, layout, setup):
    check_head(parity, setup, layout)


@pytest.mark.parametrize(("layout", "setup"), TRAINERS)
def test_trainer(parity, layout, setup):
    check_trainer(parity, setup, layout)
