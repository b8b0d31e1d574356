"""A parity check's jobs: the baseline, its calibration, the layout, and the rerun after a failure."""

import functools
from pathlib import Path

import numpy as np
import pytest

from harness import JobError, ParityError
from harness.parity import Case, check_parity


def descend(rank, error=0.0, nudge=2.0**-23):
    """Least squares by gradient descent. It obeys the probe, as the Paddle helpers do."""
    generator = np.random.default_rng(rank.seed)
    inputs, weight = (generator.standard_normal(shape, np.float32) for shape in ((16, 6), (6, 5)))
    if rank.probe.perturbation:
        signs = np.random.default_rng(rank.probe.perturbation).integers(-1, 2, weight.shape, np.int8)
        weight += weight * signs * np.float32(nudge)
    rank.declare("seeded", True)
    rank.declare("layer_probes", True)
    rows = np.split(inputs, rank.layout.dp)[rank.batch_shard]
    for step in range(3):
        output = rows @ weight * np.float32(1 + error * (rank.world_size > 1))
        gradient = rows.T @ output / np.float32(len(rows))
        if rank.probe.layers:
            rank.record("output linear", output.ravel(), step=step)
        rank.record("grad w", gradient, step=step, mean_over="dp")
        followed = rank.followed("grad w", step)
        weight -= (inputs.T @ (inputs @ weight) / 16 if followed is None else followed) / 8
        rank.record("weight w", weight, step=step)
    return rank.index


@pytest.fixture
def case(runner):
    return Case(runner, "job")


def kinds(case):
    return sorted(job.kind for job in case.jobs if not job.shared)


def test_a_seeded_job_is_calibrated_once_for_all_its_layouts(case):
    first = check_parity(case, descend, "dp2")
    assert (first.results, first.baseline_result, first.verdict.tolerances) == ([0, 1], 0, "measured")
    np.testing.assert_array_equal(first.tensor("weight w", 2), first.baseline_tensor("weight w", 2))
    assert check_parity(case, descend, "dp4").verdict.passed
    assert kinds(case) == ["baseline", "calibration", "calibration", "layout", "layout"]


def test_without_following_the_noise_is_measured_without_following(case):
    result = check_parity(case, descend, "dp2", follow=False)
    assert not result.trace.followed
    assert (result.baseline_trace.folder / "calibration.json").exists()


def test_a_failure_is_run_again_to_name_the_layer(case):
    with pytest.raises(ParityError, match="first wrong layer: linear") as failure:
        check_parity(case, functools.partial(descend, error=1e-3), "dp2")
    assert (failure.value.verdict.first.name, failure.value.verdict.first.step) == ("grad w", 0)


def test_a_rerun_that_breaks_leaves_the_failure_standing(case):
    def job(rank):
        return 1 / 0 if rank.probe.layers else descend(rank, error=1e-3)

    with pytest.raises(ParityError, match=r"(?s)first:  grad w.*the rerun .* failed: ZeroDivisionError"):
        check_parity(case, job, "dp2")


def test_a_sensitive_job_is_too_noisy_to_judge(case):
    with pytest.raises(ParityError, match="grad w is too noisy to judge"):
        check_parity(case, functools.partial(descend, nudge=1e-3), "dp2")


def test_a_calibration_that_breaks_is_no_pass(case):
    with pytest.raises(JobError, match="a calibration run of the single-card baseline failed"):
        check_parity(case, lambda rank: 1 / 0 if rank.probe.perturbation else descend(rank), "dp2")


def test_another_job_may_be_the_baseline(case):
    with pytest.raises(ParityError, match=r"\(1 against 2\)"):
        check_parity(case, lambda rank: rank.record("x", 1), "dp2", baseline=lambda rank: rank.record("x", 2))


def test_the_folder_outlasts_the_job_and_the_scratch_folder_does_not_lie_in_it(case):
    [(folder, scratch), same] = case.launch(lambda rank: (rank.folder, rank.scratch), "dp2")
    assert (folder, scratch) == same
    assert folder == Path(case.jobs[0].folder)
    assert (folder / "rank1.safetensors").exists()
    assert not scratch.is_relative_to(folder)


def test_a_model_that_fills_the_memory_runs_one_job_at_a_time(parity, monkeypatch):
    monkeypatch.setattr("harness.parity.baseline._MEMORY_PER_STEP", 2**60)
    run, others = Case.run, []

    def run_alone(case, kind, *rest):
        others.append((kind, len(case.running)))
        return run(case, kind, *rest)

    monkeypatch.setattr(Case, "run", run_alone)
    assert parity(functools.partial(descend, nudge=2.0**-24), "dp2").verdict.tolerances == "measured"
    assert others == [("baseline", 0), ("layout", 0), ("calibration", 0), ("calibration", 0)]
