"""Ways in which users train, and their slips. Above all, a job that checks too little must not pass."""

import pytest

from harness import JobError, ParityError


def job(features):
    def run(rank):
        from .loops import train

        train(rank, features.split(", "))

    return run


@pytest.mark.parametrize(
    ("features", "layout"),
    [
        ("multi tensor", "tp2"),
        ("multi tensor, groups", "tp2"),
        ("two optimisers", "dp2"),
        ("fused, stated", "tp2"),
        ("sequence parallel", "tp2-sp"),
        ("batch norm", "tp2"),
        ("split_param", "sharding2"),
        ("split_param", "tp2-sharding2"),
        ("group sharded", "sharding2"),
        ("group sharded", "sharding2-stage2"),
    ],
)
def test_a_correct_job_passes(parity, features, layout):
    checks = parity(job(features), layout).verdict.checks
    assert sum(check.name.startswith("grad ") for check in checks) >= 6


@pytest.mark.parametrize(
    ("features", "layout", "first"),
    [
        ("split_param, one wrong element", "tp2-sharding2", r"grad 0\.weight"),
        ("multi tensor, one wrong element", "tp2", r"grad 0\.weight"),
        ("batch norm, other momentum", "tp2", r"running 0\._mean"),
        ("no seed", "tp2", r"initial 0\.weight \(no seed_weights\)"),
    ],
)
def test_a_fault_is_named_first(parity, features, layout, first):
    with pytest.raises(ParityError, match=f"first: +{first}"):
        parity(job(features), layout)


@pytest.mark.parametrize(
    ("features", "layout", "cause"),
    [
        ("plain layers", "tp2", "no weight is split over tp"),
        ("none", "tp2-sp", "no activation is split along the sequence"),
        ("whole batch", "dp2", "data-parallel ranks gave the model the same batch"),
        ("plain layers, no wrappers", "pp2", "every stage holds the whole model"),
        ("no wrappers", "sharding2", "every rank updates every weight"),
        ("none", "sharding2-stage2", "sharding is not at stage 2"),
        ("fused", "tp2", r"mix.weight looks fused.*splits=\{'mix\.\*'"),
        ("no loss", "single", "got no loss"),
        ("step twice", "single", "updated no weight in step 1"),
    ],
)
def test_a_job_that_checks_too_little_is_refused(launch, features, layout, cause):
    with pytest.raises(JobError, match=cause):
        launch(job(features), layout)


def test_auto_parallel_jobs_are_refused_too(launch):
    def run(rank):
        from .loops import train_on_a_whole_batch

        train_on_a_whole_batch(rank)

    with pytest.raises(JobError, match="gave the model the same batch"):
        launch(run, "dp2-pir")
