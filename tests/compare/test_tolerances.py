"""Allowances: fixed by dtype and scale, overridden by name, or measured from nudged runs."""

from dataclasses import replace

import numpy as np
import pytest

from harness import HarnessError, Probe, Tolerance
from harness.compare.calibration import calibrate, read_calibration, write_calibration
from harness.compare.explanation import describe
from harness.compare.judge import judge
from tests.compare.jobs import compare, is_parallel, record, values


def off_by(share, name="w", scale=1.0, dtype="float32", **options):
    def job(rank):
        value = values(8, 8, dtype="float64") * scale * (1 + share * is_parallel(rank))
        rank.record(name, value.astype(dtype), **options)

    return job


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize(
    ("dtype", "within", "beyond"),
    [("float64", 1e-11, 1e-9), ("float32", 1e-5, 1e-4), ("float16", 5e-3, 5e-2)],
)
def test_the_allowance_follows_the_dtype_and_the_tensors_own_scale(dtype, within, beyond, scale):
    assert compare(off_by(within, scale=scale, dtype=dtype), "dp2").passed
    assert compare(off_by(beyond, scale=scale, dtype=dtype), "dp2").first.differs


def test_a_value_may_state_the_precision_that_it_was_computed_in():
    assert compare(off_by(0.05, dtype="float32"), "dp2").first.differs
    assert compare(lambda r: r.record("w", 1 + 0.05 * is_parallel(r), dtype="bfloat16"), "dp2").passed


def test_a_run_that_drops_to_half_precision_earns_no_wider_allowance():
    def job(rank):
        if is_parallel(rank):
            rank.declare("precision", "float16")
        rank.record("w", values(8, 8, dtype="float16" if is_parallel(rank) else "float32"))

    assert compare(job, "dp2").first.differs


def test_a_reordered_float32_sum_stays_green():
    terms = values(4096, 32)

    def job(rank):
        mine = terms[rank.index :: rank.world_size]
        rank.record("grad w", np.cumsum(mine, axis=0)[-1], sum_over="dp")

    verdict = compare(job, "dp4")
    assert verdict.passed
    assert verdict.worst.error > 0


@pytest.mark.parametrize("number", [7, 2**62, -(2**63)])
def test_integers_compare_exactly_whatever_the_overrides(number):
    assert compare(lambda rank: rank.record("n", number), "dp2").passed
    verdict = compare(lambda rank: rank.record("n", number + rank.index), "dp2", tolerances={"n": 0.5})
    assert (verdict.first.error, verdict.first.allowed, verdict.first.ranks) == (1, 0, (1,))


def test_an_override_applies_to_the_names_that_match_and_the_first_match_wins():
    def job(rank):
        for name in ("grad norm", "grad head", "w[0]"):
            off_by(1e-3, name)(rank)

    def failing(tolerances):
        return [check.name for check in compare(job, "dp2", tolerances=tolerances).failures]

    assert failing({"grad *": 1e-2}) == ["w[0]"]
    assert failing({"w[0]": Tolerance(atol=0.01)}) == ["grad norm", "grad head"]
    assert failing({"*norm": 1e-6, "*": 1e-2}) == ["grad norm"]


def test_an_override_that_matches_nothing_fails():
    verdict = compare(off_by(0), "dp2", tolerances={"wieght *": 1e-3})
    assert not verdict.passed
    assert "the tolerance pattern 'wieght *' matches no recorded name" in describe(verdict)


@pytest.mark.parametrize("bad", [{"w": -1}, {"w": float("inf")}, {"w": float("nan")}, {"w": "1e-3"}, 1e-3])
def test_a_bad_override_is_refused(bad):
    with pytest.raises(HarnessError, match="tolerance"):
        compare(off_by(0), "dp2", tolerances=bad)


@pytest.fixture
def measured(tmp_path):
    def measure(job, **options):
        baseline = record(tmp_path / "single", job)
        nudged = [record(tmp_path / str(n), job, probe=Probe(perturbation=n)) for n in (1, 2)]
        other = record(tmp_path / "other", job, "dp2")
        return judge(baseline, other, calibration=calibrate(baseline, nudged), **options)

    return measure


def noisy(noise, error=0.0):
    def job(rank):
        share = noise * bool(rank.probe.perturbation) + error * is_parallel(rank)
        rank.record("grad w", values(8, 8) * np.float32(1 + share))

    return job


@pytest.mark.parametrize(("noise", "share"), [(0, 4e-6), (2e-6, 1.6e-5), (1.5e-5, 5e-5)])
def test_the_allowance_is_eight_times_the_noise_between_a_floor_and_a_ceiling(measured, noise, share):
    verdict = measured(noisy(noise))
    assert (verdict.passed, verdict.tolerances) == (True, "measured")
    assert verdict.worst.allowed / verdict.worst.scale == pytest.approx(share, rel=0.1)


def test_a_measured_allowance_catches_what_the_fixed_one_lets_through(measured):
    job = noisy(2e-7, error=2e-5)
    assert compare(job, "dp2").passed
    assert measured(job).first.differs


@pytest.mark.parametrize(("row", "passes"), [(0, True), (1, False)], ids=["used", "unused"])
def test_following_does_not_hide_a_tiny_gradient_in_a_row_that_should_have_none(tmp_path, row, passes):
    def job(rank):
        gradient = values(3, 20) * np.float32([[1], [0], [1]])
        gradient[row] += 1e-7 * is_parallel(rank)
        rank.record("grad embedding", gradient)

    baseline, other = record(tmp_path / "single", job), record(tmp_path / "other", job, "dp2")
    other = replace(other, ranks=tuple(replace(rank, followed=True) for rank in other.ranks))
    calibration = replace(calibrate(baseline, [baseline]), followed=True)
    verdict = judge(baseline, other, calibration=calibration)
    assert verdict.passed == passes
    assert passes or "up to 1.0e-07 in elements that get no gradient in the baseline" in describe(verdict)
    assert judge(baseline, other, calibration=calibration, tolerances={"grad *": 1e-5}).passed
    # Zeros that a calibration run does not keep had cancelled by chance.
    assert judge(baseline, other, calibration=calibrate(baseline, [other])).passed


def test_a_noisy_case_fails_as_such_though_both_runs_agree(measured):
    verdict = measured(noisy(1e-3))
    assert (verdict.passed, verdict.first.error) == (False, 0)
    assert "dp2 cannot be judged against a single card" in describe(verdict)
    assert "grad w is too noisy to judge" in describe(verdict)
    assert measured(noisy(1e-3), tolerances={"grad w": 1e-2}).passed


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda r: r.record("n", r.probe.perturbation), "a repeat of the baseline changes it by 2"),
        (
            lambda r: r.record("input ids", r.probe.perturbation),
            "repeats of the baseline read different data",
        ),
        (
            lambda r: r.record("w", [1.0, np.nan, 1.0][r.probe.perturbation]),
            "repeat of the baseline it holds NaN",
        ),
        (lambda r: r.record("grad w", np.zeros(20, "float32")), "every gradient is zero"),
    ],
)
def test_a_baseline_that_shows_nothing_fails(measured, job, message):
    verdict = measured(job)
    assert not verdict.passed
    assert message in describe(verdict)


@pytest.mark.parametrize(("size", "passes"), [(1e-8, True), (1e-5, False)])
def test_a_gradient_that_cancels_to_nothing_is_allowed_its_noise_and_no_more(measured, size, passes):
    def job(rank):
        rank.record("grad w", values(8, 8))
        seed = rank.probe.perturbation + 10 * is_parallel(rank)
        rank.record("grad key.bias", values(32, seed=seed) * np.float32(size if is_parallel(rank) else 1e-8))

    assert measured(job).passed == passes


@pytest.mark.parametrize(("name", "passes"), [("kl", True), ("loss", False)])
def test_a_logged_number_may_be_noisier_than_the_loss(measured, name, passes):
    assert (
        measured(lambda r: r.record(name, np.float32(1 + 1e-4 * bool(r.probe.perturbation)))).passed == passes
    )


@pytest.mark.parametrize(("follows", "passes"), [(False, True), (True, False)])
def test_a_weight_that_applied_the_baselines_gradient_gets_only_its_own_rounding(tmp_path, follows, passes):
    def job(rank):
        rank.followed("grad w")
        rank.record("grad w", values(8, 8))
        share = 2.0**-23 * rank.probe.perturbation + 2e-6 * is_parallel(rank)
        rank.record("weight w", values(8, 8) * np.float32(1 + share))

    baseline = record(tmp_path / "single", job)
    follow = baseline.folder if follows else None
    nudged = record(tmp_path / "nudged", job, probe=Probe(1, follow=follow))
    other = record(tmp_path / "other", job, "dp2", probe=Probe(follow=follow))
    assert judge(baseline, other, calibration=calibrate(baseline, [nudged])).passed == passes


def test_a_calibration_holds_only_for_the_trace_that_it_was_measured_on(tmp_path):
    baseline = record(tmp_path / "single", noisy(0))
    calibration = calibrate(baseline, [record(tmp_path / "nudged", noisy(1e-6), probe=Probe(1))])
    write_calibration(baseline, calibration)
    assert read_calibration(baseline, followed=False) == calibration
    assert read_calibration(baseline, followed=True) is None
    with pytest.raises(HarnessError, match="was measured on another trace"):
        read_calibration(record(baseline.folder, off_by(0, scale=2)), followed=False)
