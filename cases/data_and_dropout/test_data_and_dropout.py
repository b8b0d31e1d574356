"""Each job initialises its own model, and keeps the Trainer's sampler, evaluation and recompute."""

from dataclasses import replace

import pytest

from harness import known_bug

from ..checkpoints.settings import AUTO, SMALL
from ..remote import Jobs

pytestmark = pytest.mark.multigpu
jobs = Jobs(__package__, "jobs")

NO_DECAY = replace(SMALL, arguments={"weight_decay": 0.0})


def checked(result):
    return {check.name for check in result.verdict.checks}


@pytest.mark.parametrize(
    ("source", "layout", "held_out"),
    [
        # 13 rows leave one for the last batch, so the rank that pads it adds nothing to the loss.
        ("rows", "dp2-tp2", 13),
        ("rows", "sharding2-stage2", 13),
        ("rows", "pp2", 24),
        ("stream", "tp2", 13),
        ("stream", "dp2-pp2", 24),
    ],
)
def test_data_and_evaluation(parity, source, layout, held_out):
    result = parity(jobs.read(SMALL, source == "stream", held_out), layout)
    assert {"initialised weights", "input sampler", "evaluated eval_loss"} <= checked(result)


def test_distributed_dataloader(parity):
    result = parity(jobs.read_on_one_rank(AUTO), "tp2", workarounds="B36")
    assert {"evaluated eval_loss", "evaluated test_loss"} <= checked(result)


@known_bug("B126", symptom=r"(?s)'__len__' should not be called.*in get_test_dataloader")
def test_predicting_a_stream(launch):
    launch(jobs.predict_a_stream(AUTO), "single")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("adapters", "dp2-tp2"),
        ("adapters", "dp2"),
        ("adapters", "pp2"),
        ("gpt", "tp2-sp"),
        ("gpt", "tp2-pp2"),
    ],
)
def test_dropout_with_recompute(parity, model, layout):
    result = parity(getattr(jobs, model)(NO_DECAY), layout)
    assert any(mask["recomputed"] for rank in result.trace.ranks for mask in rank.facts["masks"])


@known_bug("B50", symptom=r"lora_A is 1\.[345]\d times as wide")
def test_spread_of_a_split_adapter(parity):
    result = parity(jobs.adapters(NO_DECAY), "tp2")
    split, whole = (
        next(made["spread"] for made in trace.facts["made_weights"] if "down_proj.lora_A" in made["name"])
        for trace in (result.trace, result.baseline_trace)
    )
    assert split < 1.2 * whole, f"lora_A is {split / whole:.2f} times as wide as on one card"


@known_bug("B52", symptom=r"(?s)first: +evaluated eval_loss .*do not divide the \d+ rows")
@pytest.mark.parametrize(("layout", "held_out"), [("dp2", 15), ("pp2", 13)])
def test_padding_in_the_last_batch(parity, layout, held_out):
    parity(jobs.read(SMALL, False, held_out), layout)


@known_bug("B56", symptom=r"(?s)first: +weight gpt.decoder.norm.weight .*it is 0.9999 times the baseline")
def test_weight_decay_of_a_pipelines_last_norm(parity):
    parity(jobs.gpt(SMALL), "pp2")
