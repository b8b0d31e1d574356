"""A check that could not have failed is no pass, and a layout counts only if its effect was seen."""

import pytest

from harness import JobError, ParityError


def job(name="train", **options):
    def run(rank):
        from . import blind_spots

        getattr(blind_spots, name)(rank, **options)

    return run


def mesh(**options):
    return job("train_on_a_mesh", **options)


@pytest.mark.parametrize(
    ("healthy", "layout"),
    [
        (job(), "dp2"),
        (job(call="loss"), "dp2"),
        (job(call="functional_loss"), "dp2"),
        (job(seeded=False), "dp2"),
        (job(rate=1e-6), "dp2"),
        (mesh(sequence=True), "tp2-sp"),
        (mesh(sequence=True), "tp2-sp-pir"),
        (mesh(stage=1), "sharding2"),
        (mesh(stage=2), "sharding2-stage2"),
    ],
)
def test_a_healthy_job_passes(parity, healthy, layout):
    assert not any(
        check.name.startswith(("buffer ", "frozen ")) for check in parity(healthy, layout).verdict.checks
    )


@pytest.mark.parametrize(
    ("unproven", "layout", "cause"),
    [
        (job(whole_batch=True, call="loss"), "dp2", "the same batch"),
        (job(whole_batch=True, call="forward"), "dp2", "the same batch"),
        (job(whole_batch=True, call="functional_loss"), "dp2", "the same batch"),
        (job(), "dp2-ep2", "the ep ranks all hold the same weights"),
        (job("bloom"), "tp2-sp", "no activation is split along the sequence"),
        (mesh(), "tp2-sp", "no activation is split along the sequence"),
        (mesh(), "tp2-sp-pir", "no activation is split along the sequence"),
        (mesh(split=False), "tp2", "no weight is split over tp"),
        (mesh(), "dp2-ep2", "the ep ranks all hold the same weights"),
        (mesh(), "sharding2", "every rank updates every weight"),
        (mesh(), "sharding2-pir", "every rank updates every weight"),
        (mesh(stage=1), "sharding2-stage2", "sharding is not at stage 2"),
    ],
)
def test_a_word_without_effect_is_refused(launch, unproven, layout, cause):
    with pytest.raises(JobError, match=f"did not run as {layout.replace('ding2', 'ding2.*')}.*{cause}"):
        launch(unproven, layout)


@pytest.mark.parametrize("rate", [0.0, "warm-up"])
@pytest.mark.parametrize("seeded", [True, False])
def test_updates_that_are_too_small_check_nothing(parity, rate, seeded):
    with pytest.raises(ParityError, match=r"does not check the optimiser: \d of 4 weights move too little"):
        parity(job(rate=rate, seeded=seeded), "dp2")


@pytest.mark.parametrize(
    ("state", "name"),
    [
        ("mean", "buffer mean"),
        ("unsaved", "buffer unsaved"),
        ("count", "buffer count"),
        ("teacher", "frozen teacher"),
    ],
)
def test_state_that_changes_is_compared(parity, state, name):
    assert parity(job(state=state, synced=True), "dp2").tensor(name, 2).any()
    with pytest.raises(ParityError, match=f"first: +{name} +error"):
        parity(job(state=state), "dp2")


def test_state_that_changes_on_one_rank_only_fails(parity):
    with pytest.raises(ParityError, match="buffer mean was recorded by dp2 only"):
        parity(job(state="one rank"), "dp2")


@pytest.mark.parametrize("leak", ["weight", "bias"])
@pytest.mark.parametrize("seeded", [True, False])
def test_following_does_not_hide_a_leak_into_what_gets_no_gradient(parity, leak, seeded):
    with pytest.raises(ParityError, match=f"first: +grad down.{leak} has values up to 1.0e-08 in elements"):
        parity(job(leak=leak, seeded=seeded), "dp2")
