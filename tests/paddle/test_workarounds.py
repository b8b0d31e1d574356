"""A job that meets an upstream bug is told so, and one argument gets it past, until the bug is fixed."""

import re
from pathlib import Path

import pytest

from cases.kto import checks
from cases.kto.settings import Kto
from cases.recipe import Recipe
from cases.remote import Jobs
from harness import HarnessError, JobError, ParityError
from harness.plugin.outcomes import CASE
from harness.results import changes_of
from harness.upstream import BUGS

llama, bugs, pipeline = (Jobs("cases", f"{name}.jobs") for name in ("llama_pir_sp", "bugs", "pipeline"))
UNEVEN = Recipe(layers=1, steps=1, uneven=True)


@pytest.fixture
def case(request):
    return lambda: request.node.stash[CASE]


def test_a_silent_bug_is_named_and_its_workaround_is_listed(parity, case):
    with pytest.raises(ParityError, match=r'this is upstream bug B23: .*\n.*workarounds="B23"'):
        parity(llama.plain_trainer(UNEVEN), "dp2")
    assert [job.verdict.passed for job in case().jobs if job.verdict] == [False]
    parity(llama.plain_trainer(UNEVEN), "dp2", workarounds="b23")
    assert f"workaround: B23 {BUGS['B23'].workaround}, in the baseline" in changes_of(case().jobs)


def test_a_fault_with_the_same_symptom_is_not_blamed_on_a_known_bug(parity):
    def train(rank):
        from paddlenlp.transformers.llama.modeling import LlamaPretrainingCriterion as Criterion

        loss = Criterion.forward
        Criterion.forward = lambda *arguments: loss(*arguments) * rank.world_size
        llama.plain_trainer(UNEVEN)(rank)

    with pytest.raises(ParityError, match=r"first: +loss") as caught:
        parity(train, "dp2")
    assert "upstream bug" not in str(caught.value)


def test_a_workaround_steps_aside_once_its_bug_is_fixed(parity, case):
    def train(rank):
        import paddle
        from paddlenlp.transformers.llama.modeling import LlamaPretrainingCriterion as Criterion

        loss = Criterion.forward

        def token_mean(criterion, logits, labels):
            own = (labels != -100).astype("float32").sum()
            total = own.clone()
            if rank.world_size > 1:
                paddle.distributed.all_reduce(total)
            return loss(criterion, logits, labels) * own * rank.world_size / total

        Criterion.forward = token_mean
        llama.plain_trainer(UNEVEN)(rank)

    parity(train, "dp2", workarounds=["B23"])
    assert case().notices == ["it passes only without the workaround for B23, which it no longer needs"]
    assert not any("B23" in change for change in changes_of(case().jobs))


def test_a_crash_is_named_and_got_past(parity):
    def load(rank):
        rank.record("sum", bugs.distributed_dataloader()(rank))

    options = {"baseline": lambda rank: rank.record("sum", 6)}
    with pytest.raises(JobError, match=r'this is upstream bug B36: .*\n.*workarounds="B3, B36"'):
        parity(load, "tp2", workarounds="B3", **options)
    parity(load, "tp2", workarounds="B36", **options)


def test_one_card_clamps_the_kl_with_the_workaround(parity):
    def with_b1(*arguments, **options):
        return parity(*arguments, workarounds="B1", **options)

    assert (
        checks.check_head(with_b1, Kto(negative_kl=True).with_head("dense-tied"), "single").tensor("kl") == 0
    )


def test_a_workaround_that_changes_nothing_is_not_listed(parity, case):
    untied = Recipe(layers=2, steps=1, accumulation=2)
    parity(pipeline.pipelined(untied), "pp2", baseline=pipeline.plain(untied))
    assert not any("workaround" in change for change in changes_of(case().jobs))


def test_an_unknown_workaround_is_refused(parity):
    with pytest.raises(HarnessError, match="there is no workaround 'B5': choose from B1, B2"):
        parity(print, "dp2", workarounds="B1,B5")


def test_the_manual_lists_every_bug_and_workaround():
    page = (Path(__file__).parents[2] / "docs" / "upstream-bugs.md").read_text()
    assert set(BUGS) <= set(re.findall(r"^\| \[(B\d+)\]", page, re.MULTILINE))
    with_workarounds = re.findall(r"^\| \[(B\d+)\].*\| [^|]+ \|$", page, re.MULTILINE)
    assert with_workarounds == [name for name, bug in BUGS.items() if bug.workaround]
    assert sorted(re.findall(r"^\| \[B(\d+)\]", page, re.MULTILINE)) == sorted(
        re.findall(r'<a id="b(\d+)">', page)
    )
